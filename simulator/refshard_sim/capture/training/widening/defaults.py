"""The default dtype and autocast's. Torch holds float32 for both, and the script reads back what it has set."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from refshard_sim.bridge.nominal_dtypes import DEMAND, NARROW, wide
from refshard_sim.capture.training.widening.callers import caller, is_told_the_truth
from refshard_sim.standin.patching import Wrap, apply, under

_get_default_dtype, _set_default_dtype = torch.get_default_dtype, torch.set_default_dtype
_get_autocast_dtype, _set_autocast_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype


class _Autocast(threading.local):
    def __init__(self) -> None:
        self.dtypes = {"cpu": torch.bfloat16, "cuda": torch.float16}


class _Default:
    dtype = torch.float32


_AUTOCAST, DEFAULT = _Autocast(), _Default()


def autocast_dtype(device: str) -> torch.dtype:
    return _AUTOCAST.dtypes.get(device) or _get_autocast_dtype(device)


def _set_autocast(device: str, dtype: torch.dtype) -> None:
    _set_autocast_dtype(device, wide(dtype))
    _AUTOCAST.dtypes[device] = dtype
    if dtype in NARROW and torch.is_autocast_enabled(device):
        DEMAND.note()


def _enable_autocast(original: Any, *args: Any) -> None:
    original(*args)
    if not caller().startswith(("torch.amp", "refshard_sim.")):  # These set the dtype next.
        for device, dtype in _AUTOCAST.dtypes.items():
            _set_autocast(device, dtype)


def _set_default(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    DEFAULT.dtype = _get_default_dtype()
    if DEFAULT.dtype in NARROW:
        DEMAND.note()
        _set_default_dtype(torch.float32)


def _set_matmul_precision(original: Any, precision: str) -> None:
    """At "medium", a CPU that has bfloat16 multiplies float32 matrices in it."""
    original(precision)
    if hasattr(torch.backends.mkldnn, "matmul"):
        torch.backends.mkldnn.matmul.fp32_precision = "ieee"


def widen_defaults() -> None:
    DEFAULT.dtype = _get_default_dtype()
    table: dict[str, Callable[..., Any]] = {
        "get_default_dtype": lambda original: original() if is_told_the_truth() else DEFAULT.dtype,
        "set_default_dtype": _set_default,
        "set_default_tensor_type": _set_default,
        "get_autocast_dtype": lambda _, device_type: autocast_dtype(device_type),
        "get_autocast_cpu_dtype": lambda _: autocast_dtype("cpu"),
        "get_autocast_gpu_dtype": lambda _: autocast_dtype("cuda"),
        "set_autocast_dtype": lambda _, device_type, dtype: _set_autocast(device_type, dtype),
        "set_autocast_cpu_dtype": lambda _, dtype: _set_autocast("cpu", dtype),
        "set_autocast_gpu_dtype": lambda _, dtype: _set_autocast("cuda", dtype),
        "set_float32_matmul_precision": _set_matmul_precision,
        "set_autocast_enabled": _enable_autocast,
        "set_autocast_cpu_enabled": _enable_autocast,
    }
    apply(under("torch", {name: Wrap(wrapper) for name, wrapper in table.items()}))
