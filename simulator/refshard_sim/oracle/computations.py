"""What each recorded operation computes, on whole tensors."""

from typing import Any

import numpy as np
import torch

from refshard.dtypes import Array
from refshard_sim.bridge.op_facts import facts_of, find_op, leaves
from refshard_sim.bridge.snapshots import Snapshot
from refshard_sim.capture.records import MemoryFormat, Operation, Slot
from refshard_sim.oracle.reference import Computation, torch_may_refuse

_COPIES = frozenset({"clone", "_to_copy", "copy_", "_unsafe_view", "_foreach_copy_", "contiguous", "to"})
_MOVES = _COPIES | {"cat", "stack", "embedding", "index", "index_select", "gather", "flip", "roll", "repeat"}
_LINEAR = frozenset(
    {
        *("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "matmul", "linear", "convolution", "convolution_backward"),
        *("sum", "mean", "cumsum", "add", "add_", "mul", "mul_", "embedding_dense_backward", "index_add", "trace"),
    }
)
# These choose among equal elements, and may choose differently from shards.
_CHOICES = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue", "median", "mode"})
_NORMS = ("layer_norm", "batch_norm", "rms_norm")
_NARROW = (torch.float16, torch.bfloat16)
_TF32_ROUNDOFF = 2.0**-10
"""Tensor cores may cut an operand's last 13 bits off, and not round them."""


def only_copies(record: Operation) -> bool:
    """Whether an operation passes values along without looking at them."""
    op = find_op(record.name) if record.category == "op" else None
    return op is not None and (facts_of(op).is_view or facts_of(op).family in _COPIES)


def computation_of(record: Operation) -> Computation | None:
    """What a record's outputs should be, or None for an op that only the script has registered."""
    if record.category != "op":
        return _transfer(record)
    op = find_op(record.name)
    if op is None:
        return None
    facts = facts_of(op)
    slots, named_slots = record.arguments
    arguments = facts.bind(slots, named_slots)
    # A slot is a tuple of its position, so flattening leaves just that.
    changed = set(leaves([arguments.get(name) for name in facts.written]))
    # CUDA keeps the statistics of a narrow tensor in float32, and the host's kernels neither give nor take that.
    is_cuda_norm = record.kernels != "cpu" and any(norm in facts.family for norm in _NORMS)

    def run(tensors: list[torch.Tensor]) -> list[Any]:
        is_widened = is_cuda_norm and any(tensor.dtype in _NARROW for tensor in tensors)
        tensors = [tensor.float() if is_widened and tensor.dtype in _NARROW else tensor for tensor in tensors]
        tensors = [tensor.clone() if position in changed else tensor for position, tensor in enumerate(tensors)]
        args, kwargs = _fill(slots, tensors), {name: _fill(value, tensors) for name, value in named_slots.items()}
        with torch_may_refuse():
            result = op(*args, **kwargs)
        outputs = facts.outputs(facts.bind(args, kwargs), result)
        return list(map(_as_recorded, outputs, record.outputs)) if is_widened else outputs

    moves_data = facts.is_view or facts.family in _MOVES
    is_linear = moves_data or facts.family in _LINEAR
    is_tf32 = record.kernels == "tf32" and any(operand.dtype == "float32" for operand in record.inputs)
    return Computation(
        run,
        moves_data,
        is_linear,
        facts.is_pointwise,
        tests_equality=facts.family in ("eq", "ne"),
        least_roundoff=_TF32_ROUNDOFF if is_tf32 else 0.0,
    )


def _as_recorded(value: Any, recorded: Any) -> Any:
    is_both = isinstance(value, torch.Tensor) and isinstance(recorded, Snapshot)
    return value.to(getattr(torch, recorded.dtype)) if is_both else value


def _transfer(record: Operation) -> Computation:
    options = record.arguments[1]
    via, divisor = options.get("via"), options.get("divisor")
    dtype = getattr(torch, record.outputs[0].dtype)

    def run(tensors: list[torch.Tensor]) -> list[Any]:
        with torch_may_refuse():
            value = tensors[0].to(via or tensors[0].dtype)
            value = (value if divisor is None else value / divisor).to(dtype)
            return [sum(tensors[1:], value).to(dtype)]

    return Computation(
        run, moves_data=divisor is None, is_linear=True, is_pointwise=True, via=via and str(via).removeprefix("torch.")
    )


def _fill(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, Slot):
        return tensors[value.position]
    if isinstance(value, MemoryFormat):
        return getattr(torch, value.name)
    if isinstance(value, list):
        return [_fill(item, tensors) for item in value]
    return torch.device("cpu") if isinstance(value, torch.device) else value


def chooses_equally(record: Operation, source: Array, actual: Array, expected: Array) -> bool:
    """Whether two arrays of indices, from an op such as argmax or topk, pick equal elements of `source`."""
    facts = facts_of(find_op(record.name)) if record.category == "op" else None
    if facts is None or facts.family not in _CHOICES or actual.dtype != np.int64 or not source.ndim:
        return False
    dim = (facts.defaults | facts.bind(*record.arguments)).get("dim")
    if dim is None:
        source, dim, actual, expected = source.reshape(-1), 0, actual.reshape(-1), expected.reshape(-1)
    if actual.ndim < source.ndim:
        actual, expected = np.expand_dims(actual, dim), np.expand_dims(expected, dim)
    in_range = ((actual >= 0) & (actual < source.shape[dim])).all()
    if not in_range or (np.diff(np.sort(actual, axis=dim), axis=dim) == 0).any():
        return False
    return bool(np.array_equal(np.take_along_axis(source, actual, dim), np.take_along_axis(source, expected, dim)))
