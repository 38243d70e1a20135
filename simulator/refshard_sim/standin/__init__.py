"""CUDA and NCCL on CPU ranks, so that a script written for GPUs runs unchanged without one.

Every tensor stays in host memory. What changes is what Python is told: each module here has a table from torch's names
to what stands in for them, and `installation` lists the tables. Importing this package does not import torch.
"""

import os
import sys

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.missing import NoStandInError, missing_stand_in
from refshard_sim.standin.replacements import describe_lacking, describe_replaced, lacking, replaced

__all__ = [
    "NOTICE",
    "ON_REAL_GPUS",
    "NoStandInError",
    "describe_lacking",
    "describe_replaced",
    "install",
    "install_in_pool",
    "is_installed",
    "is_used",
    "lacking",
    "missing_stand_in",
    "replaced",
    "variables_for_children",
]

NOTICE = "The CPU stood in for CUDA and NCCL; --device cpu turns that off."
ON_REAL_GPUS = "The ranks ran on real GPUs, where races are not looked for. Leave out --device cuda to check for them."


def install(gpus: int | None = None) -> None:
    """Stand in for a host with this many GPUs, by default one per local rank, for the rest of the process's life.

    Call it on a rank, before any process group exists. Ops cost nothing extra until the script first uses a GPU.
    """
    from refshard_sim.standin.installation import install_tables

    is_first_call = not is_installed()
    GPUS.count = gpus or int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    os.environ.update(variables_for_children(GPUS.count))
    if is_first_call:
        install_tables()


def variables_for_children(gpus: int) -> dict[str, str]:
    """With these in its environment, another process of this Python gets the stand-in as it imports torch."""
    startup = os.path.join(os.path.dirname(__file__), "startup")
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", startup)]
    return {
        "CUDA_VISIBLE_DEVICES": "",  # Autograd would start the driver for any real GPU that it saw.
        "PYTHONPATH": os.pathsep.join([startup, *others]),
        "REFSHARD_STAND_IN": f"{gpus} {sys.prefix}",
    }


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
