"""Elementwise ops with broadcasting, casts, and which Partials pass through them."""

import math
from collections.abc import Sequence

import numpy as np

from refshard.cases.op_names import Op
from refshard.dtypes import as_dtype, is_integral
from refshard.errors import InputError
from refshard.layout.placements import LINEAR_OPS, AnyShard, Partial, Placement, Shard
from refshard.layout.placements import REPLICATE as R
from refshard.layout.shard_order import encode_order
from refshard.ops.expand import cannot_write
from refshard.ops.registry import register_op_strategy
from refshard.ops.rules.common import (
    AVG,
    MAX,
    MIN,
    SUM,
    Rows,
    expand,
    has_exact_terms,
    only,
    operands,
    shard_or_whole,
    with_exact_terms,
)
from refshard.ops.schema import DTensorSpec, OpSchema, OpStrategy, describe
from refshard.ops.utils import infer_broadcast_dims_map, on_dim
from refshard.releases import Release

TORCH_NAMES: dict[str, str] = {
    "subtract": Op.SUB, "multiply": Op.MUL, "divide": Op.DIV, "negative": Op.NEG, "absolute": Op.ABS, "power": "pow",
    "arcsinh": "asinh", "arctan": "atan", "rint": Op.ROUND, "radians": "deg2rad", "degrees": "rad2deg",
    "clip": Op.CLAMP,
}  # fmt: skip
"""Torch's name for a numpy function, where the two differ and it matters."""
UFUNCS = {
    TORCH_NAMES.get(ufunc.__name__, ufunc.__name__): ufunc
    for ufunc in vars(np).values()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None
}
ARITIES = {name: ufunc.nin for name, ufunc in UFUNCS.items()} | {
    "relu": 1, "sigmoid": 1, "erf": 1, "gelu": 1, "silu": 1, "rsqrt": 1, Op.WHERE: 3, Op.CLAMP: 3,
    Op.POINTWISE: 1,
}  # fmt: skip
"""The elementwise ops, and how many operands each has. `pointwise` is any other, with no rule for Partials."""

_LINEAR: Rows = [(SUM, SUM), (AVG, AVG)]
_LINEAR_IN_FIRST: Rows = [(SUM, SUM, R), (AVG, AVG, R)]
_RISING: Rows = [(MAX, MAX), (MIN, MIN)]
_RISING_IN_BOTH: Rows = [(MAX, MAX, R), (MAX, R, MAX), (MIN, MIN, R), (MIN, R, MIN)]
_ADDITIVE: Rows = [(SUM, SUM, SUM), (AVG, AVG, AVG), (AVG, AVG, R)]
_RISING_NAMES = "asinh atan ceil deg2rad erf exp exp2 expm1 floor rad2deg relu round sigmoid sinh tanh trunc"

_PARTIAL_ROWS: dict[str, Rows] = {
    **dict.fromkeys((Op.ADD, Op.SUB), (*_ADDITIVE, (AVG, R, AVG))),
    Op.MUL: [*_LINEAR, *_LINEAR_IN_FIRST, (SUM, R, SUM), (AVG, R, AVG)],
    Op.DIV: [*_LINEAR, *_LINEAR_IN_FIRST],
    Op.NEG: [*_LINEAR, (MIN, MAX), (MAX, MIN)],
    "positive": [*_LINEAR, *_RISING],
    **dict.fromkeys(_RISING_NAMES.split(), _RISING),
    **dict.fromkeys(("logaddexp", "logaddexp2", Op.MAXIMUM, Op.MINIMUM), _RISING_IN_BOTH),
}
_TRUSTING_ROWS: dict[str, Rows] = {
    **_PARTIAL_ROWS,
    **dict.fromkeys((Op.ADD, Op.SUB), (*_ADDITIVE, (MAX, MAX, R), (MIN, MIN, R), (AVG, R, AVG))),
    **dict.fromkeys((Op.MAXIMUM, "fmax"), (*_RISING_IN_BOTH, (MAX, MAX, MAX))),
    **dict.fromkeys((Op.MINIMUM, "fmin"), (*_RISING_IN_BOTH, (MIN, MIN, MIN))),
    Op.SIGN: _RISING,
}
_FOLLOWED_PARTIALS: dict[str, dict[str, tuple[Partial, ...]]] = {
    "follow-first": {Op.ADD: (SUM, AVG)},
    "follow-widest": {
        **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG), (SUM, AVG)),
        Op.MAXIMUM: (MAX,),
        Op.MINIMUM: (MIN,),
    },
}
"""The Partials that the releases which follow one input let through."""


def broadcast_shape(op_schema: OpSchema) -> tuple[int, ...]:
    specs = op_schema.args_spec + op_schema.out_specs
    ndim = max(spec.ndim for spec in specs)
    lengths = [
        set(lengths) - {1} or {1} for lengths in zip(*((1,) * (ndim - spec.ndim) + spec.shape for spec in specs))
    ]
    for dim, found in enumerate(lengths):
        if len(found) > 1:
            raise InputError(
                f"{op_schema.name} cannot broadcast {' with '.join(map(describe, specs))}: dim {dim - ndim} has the "
                f"lengths {' and '.join(map(str, sorted(found)))}. Counted from the right, lengths must be equal or 1."
            )
    shape = tuple(found.pop() for found in lengths)
    for written in _written(op_schema):
        if written.shape != shape:
            raise InputError(f"{op_schema} does not fit into {describe(written)}. Compute a new tensor instead.")
    return shape


def _written(op_schema: OpSchema) -> tuple[DTensorSpec, ...]:
    return op_schema.args_spec[:1] if op_schema.is_inplace_op() else op_schema.out_specs


def _partial_rows(op_schema: OpSchema, name: str) -> Rows:
    table = _TRUSTING_ROWS if op_schema.release.ops.trusts_extrema else _PARTIAL_ROWS
    if name == Op.DIV and np.isscalar(op_schema.args_schema[0]):
        return []
    rows = [row for row in table.get(name, ()) if len(row) == 1 + len(op_schema.args_spec)]
    if any(spec.dtype.kind == "c" for spec in op_schema.args_spec):
        rows = [row for row in rows if row[0] in (SUM, AVG)]
    return with_exact_terms(rows, op_schema)


@register_op_strategy([name + suffix for name in ARITIES for suffix in ("", "_")])
def pointwise_strategy(op_schema: OpSchema) -> OpStrategy:
    """Shard any dim of the result, with broadcast operands whole; or pass a Partial where the op allows it."""
    name, shape = op_schema.name.removesuffix("_"), broadcast_shape(op_schema)
    num_outputs = op_schema.kwargs_schema.get("num_outputs", UFUNCS[name].nout if name in UFUNCS else 1)
    maps = [infer_broadcast_dims_map(shape, spec.shape) for spec in op_schema.args_spec]
    rows: Rows = [
        *(
            [shard_or_whole(dim)] * num_outputs + [shard_or_whole(dims_map[dim]) for dims_map in maps]
            for dim in range(len(shape))
        ),
        *_partial_rows(op_schema, name),
    ]
    rows = [[*row, *[row[0]] * len(op_schema.out_specs)] for row in rows]
    if op_schema.release.ops.pointwise == "expand":
        return expand(op_schema, rows, shape, num_outputs=num_outputs)
    return _follow(op_schema, rows, shape, num_outputs)


def _counted_shards(spec: DTensorSpec, release: Release) -> int:
    """Once a strided shard is no `Shard`, torch leaves it out of the count."""
    counted = AnyShard if release.strided_is_shard else Shard
    placements = encode_order(spec.layout).placements
    return math.prod(
        size for size, placement in zip(spec.layout.mesh.shape, placements) if isinstance(placement, counted)
    )


def followed_index(op_schema: OpSchema) -> int:
    """Which tensor argument the older releases copy their placements from."""
    if _written(op_schema):
        return 0 if op_schema.is_inplace_op() else len(op_schema.args_spec)
    by_ndim = op_schema.release.ops.pointwise == "follow-widest"
    weights = [(_counted_shards(spec, op_schema.release), spec.ndim * by_ndim) for spec in op_schema.args_spec]
    return weights.index(max(weights))


def _follow(op_schema: OpSchema, rows: Rows, shape: tuple[int, ...], num_outputs: int) -> OpStrategy:
    """Copy one operand's placements. Where torch would pass a Partial wrongly, or could not make one, reduce it."""
    specs, leader = op_schema.args_spec + op_schema.kwargs_spec, followed_index(op_schema)
    passing = _FOLLOWED_PARTIALS[op_schema.release.ops.pointwise].get(op_schema.name.removesuffix("_"), ())
    chosen = []
    for present in zip(*(spec.placements for spec in specs)):
        placement, row = present[leader], [R] * (num_outputs + len(specs))
        options: Rows = []
        if isinstance(placement, AnyShard):
            like = rows[placement.dim + len(shape) - specs[leader].ndim]
            options = [[on_dim(placement, other.dim) if isinstance(other, Shard) else other for other in like]]
        elif placement in passing:
            options = [row for row in rows if row[0] == row[1 + leader] == placement]
            options = [option for option in options if _reachable(present, option[1:], op_schema)]
            options.sort(key=lambda option: option.count(R))
        chosen.append(options[0] if options else row)
    if _written(op_schema) and tuple(row[0] for row in chosen) != specs[leader].placements:
        raise cannot_write(op_schema)
    return only(op_schema, chosen, shape, num_outputs)


def _reachable(present: tuple[Placement, ...], wanted: Sequence[Placement], op_schema: OpSchema) -> bool:
    return all(
        now == target
        or not isinstance(target, Partial)
        or (now == R and target.reduce_op in op_schema.release.partition_ops)
        for now, target in zip(present, wanted)
    )


@register_op_strategy(Op.TO)
def cast_strategy(op_schema: OpSchema) -> OpStrategy:
    """Follow the input. A Partial passes only where casting each term casts their reduction."""
    (spec,) = operands(op_schema, 1)
    target = as_dtype(op_schema.kwargs_schema.get("dtype", spec.dtype))

    def passes(placement: Placement) -> bool:
        if not isinstance(placement, Partial) or target == spec.dtype:
            return True
        if not has_exact_terms(placement.reduce_op, spec.dtype):
            return False
        if placement.reduce_op in LINEAR_OPS:
            return not is_integral(target) or (is_integral(spec.dtype) and has_exact_terms("sum", target))
        return placement in (MAX, MIN) and target.kind != "c" and has_exact_terms("max", target)

    return only(
        op_schema,
        [(placement, placement) if passes(placement) else (R, R) for placement in spec.placements],
        spec.shape,
    )
