"""Casts, which copy just where they would have in the script's own precision."""

from collections.abc import Callable
from typing import Any

import torch

from refshard_sim.bridge.nominal_dtypes import NARROW, builtin_to, label, nominal_of, storage_of, without_modes
from refshard_sim.capture.training.widening.calls import ScannedCall
from refshard_sim.capture.training.widening.promotion import with_labels

_TYPE_NAMES = {torch.float32: "FloatTensor", torch.float16: "HalfTensor", torch.bfloat16: "BFloat16Tensor"}
_METHOD_DTYPES = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


def _as(result: Any, call: ScannedCall, dtype: torch.dtype) -> Any:
    """Finish a cast. One between dtypes that are both really float32 has made no copy yet."""
    with without_modes():
        if result.dtype is not torch.float32:
            return result
        is_shared = bool(call.inputs) and storage_of(result) is storage_of(call.inputs[0])
        must_copy = is_shared and nominal_of(result) is not dtype
    if must_copy:
        result = builtin_to(result, copy=True)
    with without_modes():
        label(result, dtype)
    return result


def _to(call: ScannedCall) -> Any:
    return _as(call.widened(), call, call.dtype or call.nominal(-1))


def _named_cast(call: ScannedCall) -> Any:
    return _as(builtin_to(call.args[0], torch.float32, **call.kwargs), call, _METHOD_DTYPES[call.name])


def _convert(call: ScannedCall) -> Any:
    """`as_tensor` shares an array's memory if it can, and `asarray` reads any buffer as the dtype that it is given."""
    source = call.args[0] if call.args else next(iter(call.kwargs.values()))
    if isinstance(source, torch.Tensor):
        return _to(call)
    if isinstance(source, bytes | bytearray | memoryview | torch.UntypedStorage):
        return call.as_given()
    if hasattr(source, "__array__"):
        return _as(call.widened().clone(), call, call.dtype) if call.dtype in NARROW else call.as_given()
    return with_labels(call)


def _type(call: ScannedCall) -> Any:
    kind = call.args[1] if len(call.args) > 1 else call.kwargs.get("dtype")
    if kind is None:
        return call.as_given().replace("FloatTensor", _TYPE_NAMES.get(call.nominal(), "FloatTensor"))
    if call.dtype is not None:
        return _to(call)
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    for dtype, type_name in _TYPE_NAMES.items():
        if name.endswith(f".{type_name}"):
            return _as(call.function(call.args[0], name.replace(type_name, "FloatTensor")), call, dtype)
    return call.as_given()


def _set_data(call: ScannedCall) -> Any:
    """A leaf whose dtype changes gets a new node in the graph, without the old one's hooks. DDP relies on that."""
    tensor = call.args[0]
    with without_modes():
        is_plain = type(tensor) is torch.nn.Parameter and tensor.is_leaf and tensor.layout == torch.strided
        if is_plain and tensor.dtype is torch.float32 and call.nominal() is not call.nominal(-1):
            old = tensor.data
            tensor.data = old.new_empty(0, dtype=torch.float64)
            tensor.data = old
    return call.as_given()


CASTS: dict[str, Callable[[ScannedCall], Any]] = {
    **dict.fromkeys(_METHOD_DTYPES, _named_cast),
    **dict.fromkeys(("to", "type_as"), _to),
    **dict.fromkeys(("as_tensor", "asarray", "tensor"), _convert),
    "type": _type,
    "set_data": _set_data,
}
