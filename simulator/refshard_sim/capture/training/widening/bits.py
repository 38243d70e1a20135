"""Where a script reads bytes as narrow floats, or those as bytes. What cannot keep its meaning is refused."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from refshard_sim.bridge.nominal_dtypes import (
    NARROW,
    builtin_to,
    keep_narrow_while_viewed,
    label,
    label_of,
    nominal_of,
    storage_of,
    without_modes,
)
from refshard_sim.capture.training.widening.callers import caller, is_told_the_truth
from refshard_sim.capture.training.widening.calls import TorchCall

_COPIES: weakref.WeakSet[Any] = weakref.WeakSet()
"""The storages that hold the bits of widened tensors."""


def view(call: TorchCall) -> Any:
    """FSDP and the savers use a view as another dtype only to carry whole tensors as bytes."""
    tensor, nominal = call.args[0], call.nominal()
    if call.dtype is None or (nominal not in NARROW and call.dtype not in NARROW):
        return call.as_given()
    if call.dtype is nominal or caller().startswith("torch.distributed.fsdp"):
        return call.widened()
    if nominal not in NARROW:
        with without_modes():
            keep_narrow_while_viewed(tensor)
    if nominal not in NARROW or is_told_the_truth():
        return call.as_given()
    bits = call.function(builtin_to(tensor, nominal), call.dtype)
    with without_modes():
        _COPIES.add(storage_of(bits))
    return bits


def refuse_lost_write(call: TorchCall) -> None:
    """The bits of a widened tensor are a copy, so a write to them would not reach it."""
    if not _COPIES:
        return
    with without_modes():
        are_bits = [storage_of(tensor) in _COPIES for tensor in call.inputs]
    if any(are_bits):
        is_written = call.writes and are_bits[-1 if "out" in call.kwargs else 0]
        if is_written or caller("refshard_sim.").startswith("torch.distributed"):
            raise RuntimeError("the bits of a 16-bit float tensor cannot be written or sent once it is widened")


def set_storage(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.set_`. A file's or a buffer's memory cannot be resized, and holds narrow floats if the script says so."""
    source: Any = args[0] if args else kwargs.get("source")
    is_raw = isinstance(source, torch.UntypedStorage) and source.nbytes() and label_of(source) not in NARROW
    with without_modes():
        if is_raw and (nominal := nominal_of(tensor)) is not tensor.dtype and not is_told_the_truth():
            if source.resizable():
                raise RuntimeError(
                    "a 16-bit float tensor cannot be given a storage of unknown dtype once it is widened"
                )
            tensor.data = tensor.new_empty(0, dtype=nominal)
    return original(tensor, *args, **kwargs)


def with_narrow_inputs(call: TorchCall) -> Any:
    """Some inputs must stay narrow. They are viewed and written as they are, and widened to be mixed with others."""

    def widened(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(widened, value))
        if not isinstance(value, torch.Tensor) or value.dtype not in NARROW:
            return value
        label(copy := value.float(), value.dtype)
        return copy

    with without_modes():
        if not call.writes and any(tensor.dtype is torch.float32 for tensor in call.inputs):
            call.args, call.kwargs = widened(call.args), {key: widened(value) for key, value in call.kwargs.items()}
    return call.as_given()
