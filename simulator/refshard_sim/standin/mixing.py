"""Refusing a call whose tensors are on two devices, as CUDA does. Only locations that are known for certain count."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from refshard_sim.bridge.op_facts import leaves
from refshard_sim.standin.locations import HOST, known_location

_MODULES_OF_OPS = re.compile(r"torch(\._C\._\w+|\._tensor|\.functional|\.nn\.functional)?")
# These move tensors or indices, read only a shape, pair their tensors up by device, or keep lengths on the host.
_MAY_MIX = re.compile(
    r"to|cpu|cuda|type|copy_|_copy_from\w*|module_load|backward|__set__|__deepcopy__|as_?(tensor|array)|new\w*"
    r"|tensor|pad_sequence|__setitem__|index_put_?|(slice|select|diagonal|as_strided)_scatter"
    r"|\w+_(as_?|like)|_?is_\w+|_has_\w+|result_type|atleast_\w+|broadcast_tensors|_assert\w*|\w*unflatten\w*"
    r"|_(foreach|fused|amp)_\w+|\w*(split|sparse|nested|packed|pack_padded|ctc_loss|quantize)\w*|lstm|gru|rnn_\w+"
)
_ARITHMETIC = re.compile(r"_*[ir]?(add|sub|mul|div|truediv)_*")


@functools.lru_cache(maxsize=4096)
def keeps_to_one_device(function: Any) -> bool:
    """Whether it is one of torch's ops, whose tensors and results are all in one place."""
    module = getattr(function, "__module__", None) or "torch"
    return bool(_MODULES_OF_OPS.fullmatch(module)) and not _MAY_MIX.fullmatch(getattr(function, "__name__", "to"))


def refuse_mixing(name: str, arguments: Sequence[Any]) -> None:
    """Raise if a call's tensors are on two devices. One with a single element may pass for a number."""
    with torch._C.DisableTorchFunction():
        if name == "__getitem__":
            indices = _locations([leaf for leaf in leaves(arguments[1]) if _is_an_array(leaf)]) - {HOST}
            places = indices and indices | _locations(arguments[:1])
        else:
            tensors = [leaf for leaf in leaves(arguments) if _is_an_array(leaf)]
            places = _locations(tensors)
            if _ARITHMETIC.fullmatch(name):
                is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
                places |= (_locations(arguments[:2]) - {HOST}) | _locations(arguments[:is_in_place])
    if len(places) > 1:
        devices = " and ".join("cpu" if place == HOST else f"cuda:{place}" for place in sorted(places, reverse=True))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got them on {devices}.")


def refuse_numpy(tensor: Any, options: dict[str, Any]) -> None:
    if known_location(tensor) is not None and not options.get("force"):
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Call cpu() on it first.")


def is_host_array(value: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return _is_an_array(value) and known_location(value) == HOST


def _is_an_array(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return bool(value.numel() > 1 or (value.numel() and value.ndim and value.is_floating_point()))


def _locations(values: Sequence[Any]) -> set[int]:
    known = (known_location(value) for value in values if isinstance(value, torch.Tensor))
    return {location for location in known if location is not None}
