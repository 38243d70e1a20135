"""The dtype that an op's result would have had in the script's own precision."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from refshard_sim.bridge.nominal_dtypes import NARROW, label, nominal_of, storage_of, without_modes
from refshard_sim.capture.training.widening.calls import ScannedCall
from refshard_sim.capture.training.widening.defaults import DEFAULT, autocast_dtype
from refshard_sim.standin.autocast import cuda_policies

_PRODUCTS = {
    "linear", "bilinear", "matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm", "einsum",
    "tensordot", "prelu", "scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "lstm_cell",
    "gru_cell", *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)),
}  # fmt: skip
_LOSSES = ("_loss", "cross_entropy", "_with_logits", "kl_div")
_AS_THE_FIRST = ("_norm", "_as", "masked_fill")


@functools.cache
def _float32_on_cuda() -> set[str]:
    ops = (op.partition(".")[0] for op, policy in cuda_policies().items() if policy == "float32")
    return {"softmin", "normalize", "rpow", "interpolate", *ops}


def with_labels(call: ScannedCall) -> Any:
    """Run an op, and label the new tensors among its results."""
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


def result_dtype(name: str, inputs: Sequence[torch.Tensor]) -> torch.dtype:
    """For an op that names no dtype, and whose result is really float32."""
    floats = [tensor for tensor in inputs if tensor.dtype is torch.float32]
    if not floats:
        return DEFAULT.dtype
    on_cuda = torch.is_autocast_enabled("cuda")
    if on_cuda or torch.is_autocast_enabled("cpu"):
        if name in _PRODUCTS:
            return autocast_dtype("cuda" if on_cuda else "cpu")
        if name.endswith(_LOSSES) or (on_cuda and name in _float32_on_cuda()):
            return torch.float32
    if len(floats) == 1 or name.endswith(_AS_THE_FIRST):
        return nominal_of(floats[0])
    dtypes = {nominal_of(tensor) for tensor in [tensor for tensor in floats if tensor.ndim] or floats}
    if name in _PRODUCTS:  # These take one dtype, so an operand that seems to be float32 has lost its label.
        dtypes = dtypes - {torch.float32} or dtypes
    return functools.reduce(torch.promote_types, dtypes)
