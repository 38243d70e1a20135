"""The function mode that makes narrow floats as float32, and tells the script what they stand for."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from refshard_sim.bridge.nominal_dtypes import DEMAND, NARROW, label, nominal_of, widen_in_place, without_modes
from refshard_sim.capture.training.widening import bits
from refshard_sim.capture.training.widening.callers import is_loader, is_told_the_truth
from refshard_sim.capture.training.widening.calls import ScannedCall
from refshard_sim.capture.training.widening.casts import CASTS
from refshard_sim.capture.training.widening.promotion import result_dtype, with_labels

# Their dtypes are asked about, or say what some bytes mean.
_UNTOUCHED = ("parse_to", "promote_types", "can_cast", "from_file")
_MAKE_NOTHING = {
    "shape", "ndim", "device", "layout", "requires_grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta",
    "is_nested", "is_sparse", "size", "dim", "numel", "stride", "data_ptr", "is_contiguous", "is_floating_point",
    "untyped_storage", "element_size", "itemsize", "nbytes", "len", "hash", "item", "data", "detach", "backward",
}  # fmt: skip
_MAY_NARROW_UNASKED = ("half", "bfloat16", "type")


class WideningMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs or {})
        call = ScannedCall(function, args, kwargs or {})
        with without_modes():
            narrow = [tensor for tensor in call.inputs if tensor.dtype in NARROW]
        if narrow or call.dtype in NARROW:
            if call.name in _UNTOUCHED or is_loader():
                return call.as_given()
            with without_modes():
                narrow = [tensor for tensor in narrow if tensor.dtype in NARROW and not widen_in_place(tensor)]
            if narrow:
                return bits.with_narrow_inputs(call)
        elif call.name in _MAKE_NOTHING or not (DEMAND.is_here or call.name in _MAY_NARROW_UNASKED):
            return call.as_given()
        if bits.has_bits(call):
            return bits.with_bits(call)
        return _SPECIAL.get(call.name, with_labels)(call)


def _dtype(call: ScannedCall) -> Any:
    nominal = call.nominal()
    return nominal if nominal in NARROW and not is_told_the_truth() else call.as_given()


def _result_type(call: ScannedCall) -> Any:
    real = call.as_given()
    with without_modes():
        return result_dtype("", call.inputs) if real is torch.float32 and not is_told_the_truth() else real


def _grad(call: ScannedCall) -> Any:
    """The attribute, or `torch.autograd.grad`. A gradient has its tensor's dtype."""
    result = call.as_given()
    with without_modes():
        pairs = zip(result, call.args[1]) if isinstance(result, tuple) else [(result, call.args[0])]
        for gradient, tensor in pairs:
            if isinstance(tensor, torch.Tensor):
                label(gradient, nominal_of(tensor))
    return result


def _register_hook(call: ScannedCall) -> Any:
    if len(call.args) < 2 or (nominal := call.nominal()) not in NARROW:
        return call.as_given()
    hook = call.args[1]

    def labelling(gradient: Any) -> Any:
        with without_modes():
            label(gradient, nominal)
        return hook(gradient)

    return call.function(call.args[0], labelling)


_SPECIAL: dict[str, Callable[[ScannedCall], Any]] = {
    **dict.fromkeys(_MAKE_NOTHING, ScannedCall.as_given),
    **CASTS,
    "dtype": _dtype,
    "result_type": _result_type,
    "grad": _grad,
    "register_hook": _register_hook,
    "view": bits.view,
}
