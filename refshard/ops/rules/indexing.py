"""Slicing, concatenation and embedding lookup."""

from collections.abc import Sequence
from typing import TypeAlias

from refshard.cases.op_names import Op
from refshard.errors import InputError
from refshard.layout.integers import as_int
from refshard.layout.placements import REPLICATE, Partial, Placement, Shard
from refshard.ops.registry import register_op_strategy
from refshard.ops.rules.common import AVG, MAX, MIN, SUM, checked_dim, expand, moving_dims, operands
from refshard.ops.schema import DTensorSpec, OpSchema, OpStrategy, TensorMeta, describe
from refshard.text import quoted

Key: TypeAlias = list[int | range | None]
"""An int or a range for every dim of a tensor, and None for each new dim."""


class OutOfRangeError(InputError, IndexError):
    """An index past the end of a dim."""


def read_key(key: object, spec: DTensorSpec) -> Key:
    """Numpy's basic indexing, spelt out."""
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [at for at, part in enumerate(parts) if part is Ellipsis]
    spare = spec.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0 or len(dots) > 1:
        raise OutOfRangeError(f"{quoted(key)} does not fit {describe(spec)}. Give at most one index per dim.")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    lengths = iter(spec.shape)
    return [None if part is None else _read_index(part, next(lengths), spec) for part in parts]


def _read_index(part: object, length: int, spec: DTensorSpec) -> int | range:
    if isinstance(part, slice):
        try:
            return range(length)[part]
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot cut {describe(spec)} with {part}: {error}.") from None
    index = as_int(part, "an index that is not a slice, None or ...")
    if not -length <= index < length:
        raise OutOfRangeError(f"index {index} is out of range for a dim of length {length} in {describe(spec)}.")
    return index % length


def _sliced(op_schema: OpSchema, spec: DTensorSpec) -> tuple[list[int], list[int]]:
    """The slice's shape, and where each dim of `spec` is in it: -1 if it is cut."""
    shape: list[int] = []
    new_dims: list[int] = []
    for part in read_key(op_schema.kwargs_schema.get("key", ...), spec):
        if part is not None:
            new_dims.append(len(shape) if part == range(spec.shape[len(new_dims)]) else -1)
        if not isinstance(part, int):
            shape.append(1 if part is None else len(part))
    return shape, new_dims


@register_op_strategy(Op.SLICE)
def slice_strategy(op_schema: OpSchema) -> OpStrategy:
    """As in torch, a dim that is cut is gathered first. The others keep their shards."""
    shape, new_dims = _sliced(op_schema, operands(op_schema, 1)[0])
    return moving_dims(op_schema, new_dims, shape)


@register_op_strategy(Op.SLICE_BACKWARD)
def slice_backward_strategy(op_schema: OpSchema) -> OpStrategy:
    """Put zeros round a slice's gradient, up to `shape`. The dims that were not cut keep their shards."""
    (grad,), shape = operands(op_schema, 1), op_schema.kwargs_schema["shape"]
    _, new_dims = _sliced(op_schema, DTensorSpec(grad.mesh, [REPLICATE] * grad.mesh.ndim, TensorMeta(shape)))
    return moving_dims(op_schema, [new_dims.index(dim) if dim in new_dims else -1 for dim in range(grad.ndim)], shape)


def _present_partials(specs: Sequence[DTensorSpec]) -> list[Partial]:
    return list(
        dict.fromkeys(placement for spec in specs for placement in spec.placements if isinstance(placement, Partial))
    )


@register_op_strategy(Op.CAT)
def cat_strategy(op_schema: OpSchema) -> OpStrategy:
    """All operands alike, sharded on any dim but the one that is joined."""
    specs, along = op_schema.args_spec, checked_dim(op_schema, 0)
    first = specs[0]
    for spec in specs:
        if spec.ndim != first.ndim or any(
            spec.shape[dim] != first.shape[dim] for dim in range(spec.ndim) if dim != along
        ):
            raise InputError(
                f"cannot join {describe(first)} and {describe(spec)} along dim {along}. Make their other lengths equal."
            )
    shape = [
        sum(spec.shape[dim] for spec in specs) if dim == along else length for dim, length in enumerate(first.shape)
    ]
    shared: list[Placement] = [Shard(dim) for dim in range(first.ndim) if dim != along]
    makeable = op_schema.release.partition_ops
    present = _present_partials(specs)
    # A cost that does not follow the plan calls a change of reduce op free, though no step can make one.
    if op_schema.release.cost_follows_plan or len(present) == 1:
        shared += [partial for partial in present if partial in (SUM, AVG, MAX, MIN) and partial.reduce_op in makeable]
    return expand(op_schema, [[partial] * (1 + len(specs)) for partial in shared], shape)


@register_op_strategy(Op.EMBEDDING)
def embedding_strategy(op_schema: OpSchema) -> OpStrategy:
    """Look up ids along `dim` of a table. A rank that lacks a row gives zeros, and the sum is left pending."""
    (table, ids), along = operands(op_schema, 2), checked_dim(op_schema, 0)
    rows: list[tuple[Placement, ...]] = [
        (SUM if dim == along else Shard(dim + (ids.ndim - 1) * (dim > along)), Shard(dim), REPLICATE)
        for dim in reversed(range(table.ndim))
    ]
    rows += [(Shard(along + dim), REPLICATE, Shard(dim)) for dim in range(ids.ndim)]
    rows += [
        (partial, partial, REPLICATE)
        for partial in _present_partials([table])
        if partial.reduce_op in op_schema.release.partition_ops
    ]
    return expand(op_schema, rows, (*table.shape[:along], *ids.shape, *table.shape[along + 1 :]))


@register_op_strategy(Op.EMBEDDING_BACKWARD)
def embedding_backward_strategy(op_schema: OpSchema) -> OpStrategy:
    """Add each looked-up row's gradient into a table of `shape`. Ranks with different ids hold terms of a sum."""
    (grad, ids), along = operands(op_schema, 2), op_schema.kwargs_schema["dim"]
    shape = op_schema.kwargs_schema["shape"]
    rows: list[tuple[Placement, ...]] = [
        (Shard(dim), Shard(dim + (ids.ndim - 1) * (dim > along)), REPLICATE)
        for dim in range(len(shape))
        if dim != along
    ]
    rows += [(SUM, Shard(along + dim), Shard(dim)) for dim in range(ids.ndim)]
    rows += [(partial, partial, REPLICATE) for partial in _present_partials([grad]) if partial in (SUM, AVG)]
    return expand(op_schema, rows, shape)
