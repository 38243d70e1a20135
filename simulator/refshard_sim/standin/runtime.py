"""`torch.cuda` and `torch.accelerator`: which GPUs there are, which is current, and their memory."""

import contextlib
import resource
import sys
import threading
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.flop_counter  # Imported later, it would warn that a CUDA build has no Triton.

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.locations import gpu_named
from refshard_sim.standin.missing import refusing
from refshard_sim.standin.patching import Table, constant, do_nothing, is_called_from, under
from refshard_sim.standin.tensors import TRACERS

_TOTAL_MEMORY = 80 * 2**30
_NEVER_SEE_A_GPU = (*TRACERS, "torch.autograd.profiler", "torch.profiler", "torch.utils._triton")
# These act otherwise merely because a GPU is there, which would disturb a script that was written for CPUs.
_SEE_A_GPU_ONCE_USED = ("torch.distributed", "torch.optim", "torch.random", "torch._utils")


def _is_available() -> bool:
    if is_called_from(_NEVER_SEE_A_GPU, depth=1):
        return False
    return GPUS.is_used or not is_called_from(_SEE_A_GPU_ONCE_USED, depth=1)


def _current_accelerator(check_available: bool = False) -> Any:
    is_hidden = is_called_from(_NEVER_SEE_A_GPU, depth=1)
    return None if is_hidden and check_available else torch.device("cuda")


def _set_device(device: Any) -> None:
    if isinstance(device, int) and device < 0:
        return
    index = gpu_named(device)
    # A DataLoader's thread for pinning sets the current GPU again, even in a script that uses none.
    if index != GPUS.current or threading.current_thread() is threading.main_thread():
        GPUS.choose(index)


class _DeviceContext:
    """`torch.cuda.device`. None or a negative index leaves the current GPU as it is."""

    def __init__(self, device: Any) -> None:
        self.idx = -1 if device is None or (isinstance(device, int) and device < 0) else gpu_named(device)

    def __enter__(self) -> None:
        self._outer = GPUS.current
        if self.idx >= 0:
            GPUS.current = self.idx

    def __exit__(self, *_: object) -> None:
        GPUS.current = self._outer


def _device_properties(device: Any = None) -> SimpleNamespace:
    """An H100's, so that scripts take the paths that they take on a cluster."""
    return SimpleNamespace(
        name="refshard stand-in for an NVIDIA H100",
        major=9,
        minor=0,
        total_memory=_TOTAL_MEMORY,
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        L2_cache_size=50 * 2**20,
        is_integrated=False,
        is_multi_gpu_board=False,
        gcnArchName="",
        uuid=f"stand-in-{gpu_named(device)}",
    )


def _memory_in_use(*_: object, **__: object) -> int:
    """The process's peak of resident memory, in bytes, stands for every figure of memory in use."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory_stats(*_: object, **__: object) -> dict[str, int]:
    kinds = ("allocated", "reserved", "active", "requested")
    used = {f"{kind}_bytes.all.{when}": _memory_in_use() for kind in kinds for when in ("current", "peak")}
    return defaultdict(int, used, num_alloc_retries=0, num_ooms=0)


def _free_and_total_memory(*_: object, **__: object) -> tuple[int, int]:
    return _TOTAL_MEMORY - _memory_in_use(), _TOTAL_MEMORY


_BOTH_MODULES: Table = {
    "is_available": _is_available,
    "device_count": lambda: GPUS.count,
    "memory_stats": _memory_stats,
    **dict.fromkeys(("memory_allocated", "max_memory_allocated"), _memory_in_use),
    **dict.fromkeys(("memory_reserved", "max_memory_reserved"), _memory_in_use),
    **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "reset_accumulated_memory_stats"), do_nothing),
}

_CUDA: Table = {
    "init": GPUS.start,
    "is_initialized": lambda: GPUS.usual is not None,  # Until then, a DeviceMesh chooses the GPU.
    "_lazy_call": lambda function, **_: function(),
    "_is_in_bad_fork": constant(False),  # Once GPUs have been counted, a forked rank's `manual_seed` would skip them.
    "_lazy_init": refusing("this call, which starts CUDA itself"),
    "current_device": lambda: GPUS.current,
    "set_device": _set_device,
    "device": _DeviceContext,
    "device_of": lambda tensor: _DeviceContext(tensor.get_device()),
    "get_device_properties": _device_properties,
    "get_device_name": lambda device=None: _device_properties(device).name,
    "get_device_capability": constant((9, 0)),
    "get_arch_list": lambda: ["sm_90"],
    "get_allocator_backend": constant("native"),
    **dict.fromkeys(("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"), constant(True)),
    "mem_get_info": _free_and_total_memory,
    "device_memory_used": _memory_in_use,
    "memory_summary": lambda *_, **__: f"A stand-in for CUDA, in a process of {_memory_in_use():,} bytes.",
    "memory_snapshot": lambda *_, **__: [],
    "memory._snapshot": lambda *_, **__: {"segments": [], "device_traces": []},
    **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"), constant(0)),
    **dict.fromkeys(("ipc_collect", "set_per_process_memory_fraction", "set_sync_debug_mode", "_sleep"), do_nothing),
    "get_sync_debug_mode": constant(0),
    "get_per_process_memory_fraction": constant(1.0),
    **dict.fromkeys(("reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats"), do_nothing),
    **dict.fromkeys(("reset_max_memory_allocated", "reset_max_memory_cached", "check_error"), do_nothing),
    **dict.fromkeys(("memory._record_memory_history", "memory._dump_snapshot"), do_nothing),
    **dict.fromkeys(("memory._set_allocator_settings", "profiler.start", "profiler.stop"), do_nothing),
    "nccl.version": constant((2, 27, 3)),
    **under("nvtx", dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), constant(0))),
    **dict.fromkeys(("graphs.CUDAGraph.__new__", "graph_pool_handle"), refusing("CUDA graphs")),
    "make_graphed_callables": refusing("CUDA graphs"),
}

_ACCELERATOR: Table = {
    "current_accelerator": _current_accelerator,
    **dict.fromkeys(("current_device_index", "current_device_idx"), lambda: GPUS.current),
    **dict.fromkeys(("set_device_index", "set_device_idx"), _set_device),
    "device_index": _DeviceContext,
    "get_memory_info": _free_and_total_memory,
    "empty_host_cache": do_nothing,
}

TABLE: Table = {
    **under("torch.cuda", {**_BOTH_MODULES, **_CUDA}),
    **under("torch.accelerator", {**_BOTH_MODULES, **_ACCELERATOR}),
    "torch._C._get_accelerator": lambda *_: torch.device("cuda" if GPUS.is_used else "cpu"),
    "torch._C._cuda_clearCublasWorkspaces": do_nothing,
    "torch._C._host_emptyCache": do_nothing,
    "torch.version.cuda": torch.version.cuda or "12.8",
    "torch.backends.cuda.is_built": constant(True),
    "torch.backends.cudnn.is_acceptable": constant(False),
    "torch.autograd.profiler.emit_nvtx": lambda *_, **__: contextlib.nullcontext(),
    "torch.distributed._symmetric_memory.empty": refusing("symmetric memory"),
}

TABLE_ON_FIRST_USE: Table = {"torch.cuda._initialized": True}
