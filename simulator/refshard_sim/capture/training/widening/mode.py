"""The function mode that makes narrow floats as float32, and hands their labels from op to op."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from refshard_sim.bridge.nominal_dtypes import (
    DEMAND,
    NARROW,
    builtin_to,
    keep_narrow_while_viewed,
    label,
    label_of,
    nominal_of,
    storage_of,
    wide,
    widen_in_place,
    without_modes,
)
from refshard_sim.capture.training.widening.callers import caller, is_loader, is_told_the_truth
from refshard_sim.capture.training.widening.promotion import result_dtype

Function = Callable[..., Any]

_TYPE_NAMES = {torch.float32: "FloatTensor", torch.float16: "HalfTensor", torch.bfloat16: "BFloat16Tensor"}
_METHOD_DTYPES = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
# Their dtypes are asked about, or say what some bytes mean.
_UNTOUCHED = ("parse_to", "promote_types", "can_cast", "frombuffer", "from_file")
_MAKE_NOTHING = {
    "shape", "ndim", "device", "layout", "requires_grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta",
    "is_nested", "is_sparse", "size", "dim", "numel", "stride", "data_ptr", "is_contiguous", "is_floating_point",
    "untyped_storage", "element_size", "itemsize", "nbytes", "len", "hash", "item", "data", "detach", "backward",
}  # fmt: skip
_WRITE = ("set_data", "set_grad", "setitem", "iand", "ior", "ixor", "ilshift", "irshift")
_NAMES: dict[Any, str] = {}
_COPIES_OF_BITS: weakref.WeakSet[Any] = weakref.WeakSet()


class WideningMode(TorchFunctionMode):
    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        name = _NAMES.get(function) or _name_of(function)
        inputs: list[torch.Tensor] = []
        with without_modes():
            dtype = _scan((*args, *kwargs.values()) if kwargs else args, inputs)
            has_narrow = any(tensor.dtype in NARROW for tensor in inputs)
        if has_narrow or dtype in NARROW:
            if name in _UNTOUCHED or is_loader():
                return function(*args, **kwargs)
            if has_narrow and not _widen_inputs(inputs):
                return _with_narrow_inputs(name, function, args, kwargs)
        elif name in _MAKE_NOTHING or not (DEMAND.is_here or name in ("half", "bfloat16", "type")):
            return function(*args, **kwargs)
        return _SPECIAL.get(name, _op)(_Call(name, function, args, kwargs, inputs, dtype))


class _Call:
    def __init__(
        self, name: str, function: Function, args: Any, kwargs: Any, inputs: list[Any], dtype: torch.dtype | None
    ) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.inputs, self.dtype = inputs, dtype

    def as_given(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def widened(self) -> Any:
        if self.dtype not in NARROW:
            return self.as_given()
        DEMAND.note()
        return self.function(*map(wide, self.args), **{key: wide(value) for key, value in self.kwargs.items()})

    def nominal(self, index: int = 0) -> torch.dtype:
        with without_modes():
            return nominal_of(self.inputs[index])


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = ("set_" if name == "__set__" else "") + getattr(function.__self__, "__name__", "")
    name = name.partition(".")[0]
    _NAMES[function] = name = name[2:-2] if name.endswith("__") else name.lstrip("_")
    return name


def _scan(values: Any, tensors: list[torch.Tensor]) -> torch.dtype | None:
    """Collect the tensors among a call's arguments, and return the dtype that it names."""
    dtype = None
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif type(value) is torch.dtype:
            dtype = value
        elif type(value) in (list, tuple) and value and isinstance(value[0], torch.Tensor | list):
            _scan(value, tensors)
    return dtype


def _widen_inputs(inputs: list[torch.Tensor]) -> bool:
    with without_modes():
        return not [tensor for tensor in inputs if tensor.dtype in NARROW and not widen_in_place(tensor)]


def _with_narrow_inputs(name: str, function: Function, args: Any, kwargs: Any) -> Any:
    """Some inputs must stay narrow. They are viewed and written as they are, and widened for mixing with others."""

    def widened(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(widened, value))
        if not isinstance(value, torch.Tensor) or value.dtype not in NARROW:
            return value
        label(copy := value.float(), value.dtype)
        return copy

    floats: list[torch.Tensor] = []
    with without_modes():
        _scan((*args, *kwargs.values()), floats)
        is_mixed = any(tensor.dtype is torch.float32 for tensor in floats)
        if is_mixed and not _writes(name, kwargs):
            args, kwargs = widened(args), {key: widened(value) for key, value in kwargs.items()}
    return function(*args, **kwargs)


def _writes(name: str, kwargs: Any) -> bool:
    return name.endswith("_") or name in _WRITE or "out" in kwargs


def _refuse_lost_write(call: _Call) -> None:
    """The bits of a widened tensor are a copy, so a write to them would not reach it."""
    with without_modes():
        of_bits = [storage_of(tensor) in _COPIES_OF_BITS for tensor in call.inputs]
    if any(of_bits):
        is_written = _writes(call.name, call.kwargs) and of_bits[-1 if "out" in call.kwargs else 0]
        if is_written or caller("refshard_sim.").startswith("torch.distributed"):
            raise RuntimeError("the bits of a 16-bit float tensor cannot be written or sent once it is widened")


def _op(call: _Call) -> Any:
    if _COPIES_OF_BITS:
        _refuse_lost_write(call)
    result = call.widened()
    outputs = result if isinstance(result, list | tuple) else (result,)
    if not outputs or not isinstance(outputs[0], torch.Tensor):
        return result
    with without_modes():
        if call.name.startswith("foreach_") and call.dtype is None:
            for output, tensor in zip(outputs, call.inputs):
                label(output, nominal_of(tensor))
        elif (dtype := call.dtype or result_dtype(call.name, call.inputs)) in NARROW:
            old = [storage_of(tensor) for tensor in call.inputs]
            for output in outputs:
                if isinstance(output, torch.Tensor) and storage_of(output) not in old:
                    label(output, dtype)
    return result


def _as(result: Any, call: _Call, dtype: torch.dtype) -> Any:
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


def _to(call: _Call) -> Any:
    return _as(call.widened(), call, call.dtype or call.nominal(-1))


def _named_cast(call: _Call) -> Any:
    return _as(builtin_to(call.args[0], torch.float32, **call.kwargs), call, _METHOD_DTYPES[call.name])


def _convert(call: _Call) -> Any:
    """`as_tensor` shares an array's memory if it can, and `asarray` reads any buffer as the dtype that it is given."""
    if call.inputs:
        return _as(call.widened(), call, call.dtype or call.nominal())
    source = call.args[0] if call.args else None
    if isinstance(source, bytes | bytearray | memoryview | torch.UntypedStorage):
        return call.as_given()
    if hasattr(source, "__array__"):
        return _as(call.widened().clone(), call, call.dtype) if call.dtype in NARROW else call.as_given()
    return _op(call)


def _type(call: _Call) -> Any:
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


def _dtype(call: _Call) -> Any:
    nominal = call.nominal()
    return nominal if nominal in NARROW and not is_told_the_truth() else call.as_given()


def _result_type(call: _Call) -> Any:
    real = call.as_given()
    with without_modes():
        return result_dtype("", call.inputs) if real is torch.float32 and not is_told_the_truth() else real


def _grad(call: _Call) -> Any:
    """The attribute, or `torch.autograd.grad`. A gradient has its tensor's dtype."""
    result = call.as_given()
    with without_modes():
        pairs = zip(result, call.args[1]) if isinstance(result, tuple) else [(result, call.args[0])]
        for gradient, tensor in pairs:
            if isinstance(tensor, torch.Tensor):
                label(gradient, nominal_of(tensor))
    return result


def _register_hook(call: _Call) -> Any:
    if len(call.args) < 2 or (nominal := call.nominal()) not in NARROW:
        return call.as_given()
    hook = call.args[1]

    def labelling(gradient: Any) -> Any:
        with without_modes():
            label(gradient, nominal)
        return hook(gradient)

    return call.function(call.args[0], labelling)


def _view(call: _Call) -> Any:
    """With a dtype, it means the bits. Torch and the loaders use it only to carry whole tensors as bytes."""
    tensor, nominal = call.args[0], call.nominal()
    if call.dtype is None or (nominal not in NARROW and call.dtype not in NARROW):
        return call.as_given()
    if call.dtype is nominal or caller().startswith("torch.distributed.fsdp"):
        return call.widened()
    if is_told_the_truth() and nominal in NARROW:
        return call.as_given()
    with without_modes():
        if nominal not in NARROW:
            keep_narrow_while_viewed(tensor)
            return call.as_given()
    bits = call.function(builtin_to(tensor, nominal), call.dtype)
    with without_modes():
        _COPIES_OF_BITS.add(storage_of(bits))
    return bits


def _set_storage(call: _Call) -> Any:
    """Bytes that are given to a narrow tensor are narrow, unless they were a widened tensor's."""
    source = call.args[1] if len(call.args) > 1 else call.kwargs.get("source")
    is_raw = isinstance(source, torch.UntypedStorage) and label_of(source) not in NARROW
    if is_raw and (nominal := call.nominal()) in NARROW and not is_told_the_truth():
        with without_modes():
            call.args[0].data = call.args[0].new_empty(0, dtype=nominal)
    return call.as_given()


def _set_data(call: _Call) -> Any:
    """A leaf whose dtype changes gets a new node in the graph, without the old one's hooks. DDP relies on that."""
    tensor = call.args[0]
    with without_modes():
        is_plain_leaf = type(tensor) is torch.nn.Parameter and tensor.is_leaf and tensor.layout == torch.strided
        if is_plain_leaf and tensor.dtype is torch.float32 and call.nominal() is not call.nominal(-1):
            old = tensor.data
            tensor.data = old.new_empty(0, dtype=torch.float64)
            tensor.data = old
    return call.as_given()


_SPECIAL: dict[str, Callable[[_Call], Any]] = {
    **dict.fromkeys((*_MAKE_NOTHING, *_UNTOUCHED), _Call.as_given),
    **dict.fromkeys(_METHOD_DTYPES, _named_cast),
    **dict.fromkeys(("to", "type_as"), _to),
    **dict.fromkeys(("as_tensor", "asarray", "tensor"), _convert),
    "type": _type,
    "dtype": _dtype,
    "result_type": _result_type,
    "grad": _grad,
    "register_hook": _register_hook,
    "view": _view,
    "set_": _set_storage,
    "set_data": _set_data,
}
