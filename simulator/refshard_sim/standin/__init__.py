"""CUDA and NCCL on CPU ranks, so that a script written for GPUs runs unchanged without one.

Every tensor stays in host memory. What changes is what Python is told: each module here has a table from torch's names
to what stands in for them, and `installation` lists the tables. Importing this package does not import torch.
"""

import os

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.missing import NoStandInError, missing_stand_in
from refshard_sim.standin.replacements import describe_replaced, replaced

__all__ = [
    "NOTICE",
    "NoStandInError",
    "describe_replaced",
    "install",
    "install_in_pool",
    "is_installed",
    "is_used",
    "missing_stand_in",
    "replaced",
]

NOTICE = "The CPU stood in for CUDA and NCCL; --device cpu turns that off."


def install(gpus: int | None = None) -> None:
    """Stand in for a host with this many GPUs, by default one per local rank, for the rest of the process's life.

    Call it on a rank, before any process group exists. Ops cost nothing extra until the script first uses a GPU.
    """
    from refshard_sim.standin.installation import install_tables

    is_first_call = not is_installed()
    GPUS.count = gpus or int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Autograd would start the driver for any real GPU that it saw.
    if is_first_call:
        install_tables()


def install_in_pool() -> None:
    """Install on a rank whose Gloo group is made for it: its GPU is current, and GPU tensors get NCCL's collectives."""
    install()
    GPUS.current, GPUS.is_nccl_everywhere = int(os.environ["LOCAL_RANK"]), True


def is_installed() -> bool:
    """Whether this process has the stand-in."""
    return GPUS.count > 0


def is_used() -> bool:
    """Whether this process has chosen a GPU, put a tensor on one, or made an NCCL group."""
    return GPUS.is_used
