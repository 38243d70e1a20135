"""Where a script reads bytes as narrow floats, or those as bytes. What cannot keep its meaning is refused."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from refshard_sim.bridge.nominal_dtypes import (
    NARROW,
    builtin_to,
    copy_location,
    keep_narrow_while_viewed,
    label,
    label_of,
    nominal_of,
    storage_of,
    without_modes,
)
from refshard_sim.bridge.training import out_of_sight
from refshard_sim.capture.training.widening.callers import caller, is_told_the_truth
from refshard_sim.capture.training.widening.calls import ScannedCall
from refshard_sim.capture.training.widening.promotion import with_labels

_COLLECTIVES = "torch.distributed.distributed_c10d"


class _Bits:
    """A widened tensor has no 16 bits to view, so the script gets those of a rounded copy."""

    def __init__(self) -> None:
        self.sources: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()
        """The widened tensor, by the storage of its copy."""
        self.have_spread = False
        """Whether such bits have been copied further, so that other bytes may hold rounded values."""

    def source_of(self, bits: torch.Tensor) -> torch.Tensor | None:
        storage = storage_of(bits)
        return None if storage is None else self.sources.get(storage)

    def refresh(self, bits: torch.Tensor, source: torch.Tensor) -> None:
        bits.new_empty(0, dtype=nominal_of(source)).set_(storage_of(bits), 0, source.shape).copy_(source)

    def widened(self, bits: torch.Tensor) -> torch.Tensor:
        """The part of the widened tensor that a view of its bits stands for."""
        source, start = self.source_of(bits), bits.storage_offset() * bits.itemsize
        if source is None or not (source.is_contiguous() and bits.is_contiguous()) or start % 2 or bits.nbytes % 2:
            _refuse()
        part = source.view(-1)[start // 2 :][: bits.nbytes // 2]
        return part.view(bits.shape if bits.itemsize == 2 else (*bits.shape[:-1], bits.shape[-1] * bits.itemsize // 2))


_BITS = _Bits()


def _refuse() -> NoReturn:
    raise RuntimeError("this use of the bits of 16-bit floats would lose its meaning once they are widened")


def view(call: ScannedCall) -> Any:
    """`Tensor.view`. FSDP and the savers view as another dtype only to carry whole tensors as bytes."""
    tensor, nominal = call.args[0], call.nominal()
    if call.dtype is None or (nominal not in NARROW and call.dtype not in NARROW):
        return call.as_given()
    if call.dtype is nominal or caller().startswith("torch.distributed.fsdp"):
        return call.widened()
    if nominal not in NARROW:
        with without_modes():
            if (source := _BITS.source_of(tensor)) is not None and nominal_of(source) is call.dtype:
                return _BITS.widened(tensor)
            if _BITS.have_spread and not is_told_the_truth():
                _refuse()
            keep_narrow_while_viewed(tensor)
    if nominal not in NARROW or is_told_the_truth():
        return call.as_given()
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        _refuse()
    with out_of_sight():
        copy = builtin_to(tensor.detach(), nominal, memory_format=torch.contiguous_format)
        copy_location(storage_of(tensor), storage_of(copy))
        _BITS.sources[storage_of(copy)] = tensor.detach()
        return copy.view(call.dtype)


def has_bits(call: ScannedCall) -> bool:
    if not _BITS.sources or call.name == "view":
        return False
    with without_modes():
        return any(_BITS.source_of(tensor) is not None for tensor in call.inputs)


def with_bits(call: ScannedCall) -> Any:
    """A call on such bits. They may be read, and a collective that only moves them moves the widened tensors."""
    is_moved = getattr(call.function, "__module__", None) == _COLLECTIVES and "reduce" not in call.name
    with out_of_sight():
        if is_moved:
            call.replace_tensors(_BITS.widened)
        else:
            is_written = call.writes and _BITS.source_of(call.inputs[-1 if "out" in call.kwargs else 0]) is not None
            if is_written or "reduce" in call.name or caller("refshard_sim.").startswith("torch.distributed"):
                _refuse()
            for tensor in call.inputs:
                if (source := _BITS.source_of(tensor)) is not None:
                    _BITS.refresh(tensor, source)
    result = call.as_given()
    if isinstance(result, torch.Tensor) and not is_moved:
        with without_modes():
            _BITS.have_spread |= _BITS.source_of(result) is None and result.ndim > 0
    return result


def set_storage(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.set_`. A file's or a buffer's memory cannot be resized, and holds narrow floats if the script says so."""
    source: Any = args[0] if args else kwargs.get("source")
    is_raw = isinstance(source, torch.UntypedStorage) and source.nbytes() and label_of(source) not in NARROW
    with without_modes():
        if is_raw and (nominal := nominal_of(tensor)) is not tensor.dtype and not is_told_the_truth():
            if source.resizable():
                _refuse()
            tensor.data = tensor.new_empty(0, dtype=nominal)
    return original(tensor, *args, **kwargs)


def with_narrow_inputs(call: ScannedCall) -> Any:
    """A call on tensors that must stay narrow. They are viewed and written as they are, and widened to be mixed."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in NARROW:
            return tensor
        label(copy := tensor.float(), tensor.dtype)
        return copy

    with without_modes():
        is_mixed = not call.writes and any(tensor.dtype is torch.float32 for tensor in call.inputs)
        if is_mixed:
            call.replace_tensors(widened)
    return with_labels(ScannedCall(call.function, call.args, call.kwargs)) if is_mixed else call.as_given()
