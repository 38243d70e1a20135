"""Sums, means, extrema, norms and softmax."""

import math

from refshard.cases.op_names import ARG_EXTREMA, EXTREMA, Op
from refshard.dtypes import DTYPES, accumulator, is_integral
from refshard.errors import InputError
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, Shard
from refshard.layout.shard_order import encode_order
from refshard.ops.choice import Choice, plan_move
from refshard.ops.registry import register_op_strategy
from refshard.ops.rules.common import (
    AVG,
    MAX,
    MIN,
    SUM,
    Rows,
    checked_dim,
    checked_dims,
    expand,
    inexact_partials,
    moving_dims,
    only,
    operands,
)
from refshard.ops.schema import DTensorSpec, OpSchema, OpStrategy
from refshard.ops.utils import is_tensor_evenly_shardable_on_dim, on_dim
from refshard.redistribute.plan import RedistributePlan

PENDING: dict[str, Partial] = {
    Op.SUM: SUM, Op.MEAN: AVG, Op.PROD: Partial("product"), Op.MAX: MAX, Op.AMAX: MAX, Op.MIN: MIN, Op.AMIN: MIN,
}  # fmt: skip
"""What each reduction leaves pending along a mesh dim that splits what it reduces."""
SELF_REDUCING = (Op.ARGMAX, Op.ARGMIN, Op.NORM)
"""No placement describes these when half done, so they finish their own all-reduces."""


def reduced_dims(op_schema: OpSchema) -> tuple[int, ...]:
    operands(op_schema, 1)
    return checked_dims(op_schema.kwargs_schema.get("dim"), op_schema)


def _result(op_schema: OpSchema) -> tuple[list[int], list[int]]:
    """The result's shape, and where each input dim is in it: -1 if reduced."""
    dims, keepdim = reduced_dims(op_schema), op_schema.kwargs_schema.get("keepdim", False)
    shape: list[int] = []
    new_dims = []
    for dim, length in enumerate(op_schema.args_spec[0].shape):
        if length == 0 and dim in dims and op_schema.name in (*EXTREMA, *ARG_EXTREMA):
            raise InputError(f"{op_schema} has no value: dim {dim} is empty. Reduce a dim that has elements.")
        new_dims.append(-1 if dim in dims else len(shape))
        shape += [length] if dim not in dims else [1] if keepdim else []
    return shape, new_dims


def _follow(op_schema: OpSchema, pending: Placement, keeps_partials: bool) -> OpStrategy:
    """Leave every shard where it is. One that splits a reduced dim becomes `pending`."""
    shape, new_dims = _result(op_schema)
    rows: list[tuple[Placement, Placement]] = []
    for placement in op_schema.args_spec[0].placements:
        if isinstance(placement, AnyShard):
            rows.append(
                (pending if new_dims[placement.dim] < 0 else on_dim(placement, new_dims[placement.dim]), placement)
            )
        else:
            rows.append((placement, placement) if keeps_partials else (REPLICATE, REPLICATE))
    return only(op_schema, rows, shape)


def _is_even(op_schema: OpSchema, spec: DTensorSpec) -> bool:
    """Whether a mean of the shards' means is the mean."""
    dims, layout = list(reduced_dims(op_schema)), spec.layout
    if not op_schema.release.ops.mean_needs_whole_blocks and encode_order(layout).is_strided:
        lengths = layout.local_shapes[layout.mesh.on_mesh][:, dims]
        return bool((lengths == lengths[0]).all())
    return all(is_tensor_evenly_shardable_on_dim(spec.shape, spec, dim) for dim in dims)


@register_op_strategy(list(PENDING))
def reduction_strategy(op_schema: OpSchema) -> OpStrategy:
    """Reduce each shard and leave the rest pending. An uneven mean, or a Partial of another op, is gathered first."""
    pending, (shape, new_dims), spec = PENDING[op_schema.name], _result(op_schema), op_schema.args_spec[0]
    lenient = op_schema.release.ops.reductions == "follow-any" and pending in (SUM, AVG)
    passing: set[Placement] = {SUM, AVG} if lenient else {pending}
    if pending not in (MAX, MIN):
        passing -= inexact_partials(op_schema)
    if op_schema.release.ops.reductions == "expand":
        rows: Rows = [
            *((pending if new < 0 else Shard(new), Shard(dim)) for dim, new in enumerate(new_dims)),
            *((partial, partial) for partial in passing - {MAX, MIN}),
        ]
        strategy = expand(op_schema, rows, shape, allow_uneven=pending != AVG)
        if pending == AVG:
            strategy.strategies = [
                candidate for candidate in strategy.strategies if _is_even(op_schema, candidate.input_spec())
            ]
        return strategy
    partials = {placement for placement in spec.placements if isinstance(placement, Partial)}
    if partials <= passing and (pending != AVG or _is_even(op_schema, spec)):
        return _follow(op_schema, pending, keeps_partials=True)
    return moving_dims(op_schema, new_dims, shape, keeps_partials=False)


@register_op_strategy(list(SELF_REDUCING))
def self_reducing_strategy(op_schema: OpSchema) -> OpStrategy:
    """Shards stay where they are, and only results are combined: see `inner_plans`."""
    return _follow(op_schema, REPLICATE, keeps_partials=False)


def inner_plans(choice: Choice) -> tuple[RedistributePlan, ...]:
    """The all-reduces inside an op: a norm's sum of powers, or an argmax's peak and then its first position."""
    op_schema = choice.op_schema
    if op_schema.op not in SELF_REDUCING:
        return ()
    dtype, dims = op_schema.args_spec[0].dtype, reduced_dims(op_schema)
    if op_schema.name == Op.NORM:
        pending = {math.inf: MAX, -math.inf: MIN}.get(op_schema.kwargs_schema.get("ord", 2), SUM)
        real = DTYPES[f"float{dtype.itemsize * 4}"] if dtype.kind == "c" else accumulator(dtype)
        stages = [(pending, DTYPES["float64"] if is_integral(dtype) else real)]
    else:
        stages = [(MAX if op_schema.name == Op.ARGMAX else MIN, dtype), (MIN, DTYPES["int64"])]
    (source,), (result,) = choice.inputs, choice.outputs
    plans = []
    for pending, stage_dtype in stages:
        half_done: Layout = result
        for split in (split for dim in dims for split in source.splits[dim]):
            half_done = half_done.with_placement(split.mesh_dim, pending)
        plans.append(plan_move(half_done, result, stage_dtype, op_schema))
    return tuple(plans)


@register_op_strategy([Op.SOFTMAX, Op.LOG_SOFTMAX])
def softmax_strategy(op_schema: OpSchema) -> OpStrategy:
    """As in torch, each rank needs whole rows."""
    (spec,), along = operands(op_schema, 1), checked_dim(op_schema, -1)
    new_dims = [-1 if dim == along else dim for dim in range(spec.ndim)]
    return moving_dims(op_schema, new_dims, spec.shape, keeps_partials=False)
