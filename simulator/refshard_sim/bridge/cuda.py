"""What a rank needs in order to run on a GPU, its own or one that it shares. Nothing here may run before a fork."""

import os
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from refshard.errors import UnavailableError

# Torch 2.7 gives a 1-D mesh a group with NCCL in it when the world's backend is spelt plain "gloo", and NCCL refuses
# two ranks on one GPU.
_GLOO_FOR_BOTH = "cpu:gloo,cuda:gloo"


def visible_gpus() -> list[str]:
    """An id for each GPU, in torch's order, that is the same in every process which sees that GPU."""
    if not torch.cuda.is_available():
        built = f"was built for CUDA {torch.version.cuda}, but finds no GPU" if torch.version.cuda else "has no CUDA"
        raise UnavailableError(
            f"cannot run on the device 'cuda': torch {torch.__version__} {built}. "
            "Use a CUDA build of torch on a host with a GPU, or the device 'cpu'."
        )
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def is_spoilt_by_fork() -> bool:
    """Whether this process was forked from one that had started CUDA, and so cannot use it."""
    return bool(torch.cuda._is_in_bad_fork())


def take_gpu(local_rank: int, backend: str) -> str:
    """Make GPU `local_rank`, modulo their number, this rank's. Returns the backend to name to `init_process_group`."""
    index = local_rank % len(visible_gpus())
    os.environ["LOCAL_RANK"] = str(index)  # DeviceMesh may pick its GPU from this.
    torch.cuda.set_device(index)
    if backend == "gloo":
        _stage_gathers()
        return _GLOO_FOR_BOTH
    if backend == "nccl" and not dist.is_nccl_available():
        raise UnavailableError(f"torch {torch.__version__} was built without NCCL. Use another build, or 'cpu'.")
    return backend


def is_on_real_gpu(tensor: torch.Tensor) -> bool:
    """Whether a tensor is really on a GPU, whatever the stand-in says."""
    return bool(torch._C._dispatch_keys(getattr(tensor, "_local_tensor", tensor)).has(torch._C.DispatchKey.CUDA))


def allows_tf32(for_convolutions: bool = False) -> bool:
    """Whether TF32 is allowed. Once a script has set `fp32_precision`, the older getters raise."""
    backends = torch.backends
    if not hasattr(backends.cudnn, "conv"):  # Before torch 2.9, where setting `fp32_precision` does nothing.
        return bool((backends.cudnn if for_convolutions else backends.cuda.matmul).allow_tf32)
    return bool((backends.cudnn.conv if for_convolutions else backends.cuda.matmul).fp32_precision == "tf32")


def kernels_of(tensor: torch.Tensor, family: str) -> str:
    """Which kernels an op on this tensor runs with: `cpu`, `cuda`, or `tf32` if CUDA's may round its operands."""
    if not is_on_real_gpu(tensor):
        return "cpu"
    is_convolution = "convolution" in family
    is_product = is_convolution or family.strip("_").endswith(("mm", "matmul", "linear", "mv"))
    return "tf32" if is_product and allows_tf32(is_convolution) else "cuda"


def keep_backward_on_this_thread() -> None:
    """Keep backward passes on the calling thread. Autograd's own has none of the script's lines on its stack."""
    torch.autograd.set_multithreading_enabled(False)


def gather_through_host(tensor: torch.Tensor, group_size: int, group: Any) -> torch.Tensor:
    """The functional all-gather, on a copy in host memory."""
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_gather_into_tensor(tensor.cpu(), group_size, group)).to(tensor.device)


@cache
def _stage_gathers() -> Any:
    """Gloo copies CUDA tensors to the host for its other collectives, but reads this one's as if they were there.

    The cache keeps the registration alive.
    """
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", gather_through_host, "CUDA")
    return library
