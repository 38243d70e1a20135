"""Transposes, broadcasts and reshapes. They move no values, so every Partial passes."""

import math
from collections.abc import Iterator, Sequence

from refshard.cases.op_names import Op
from refshard.errors import InputError
from refshard.layout.integers import as_ints, as_shape
from refshard.layout.layout import split_of
from refshard.layout.placements import REPLICATE, AnyShard, Placement, Shard, StridedShard
from refshard.layout.splits import Split, chunk_length
from refshard.ops.registry import register_op_strategy
from refshard.ops.rules.common import AVG, MAX, MIN, SUM, Rows, checked_dims, expand, moving_dims, only, operands
from refshard.ops.schema import OpSchema, OpStrategy
from refshard.ops.utils import on_dim
from refshard.text import format_shape, quoted


@register_op_strategy(Op.PERMUTE)
def permute_strategy(op_schema: OpSchema) -> OpStrategy:
    """Each shard goes with its dim. With no `dim`, the dims are reversed."""
    (spec,), given = operands(op_schema, 1), op_schema.kwargs_schema.get("dim")
    order = checked_dims(range(spec.ndim)[::-1] if given is None else given, op_schema)
    if len(order) != spec.ndim:
        raise InputError(f"{quoted(given)} is not an order for {op_schema}. List each of its {spec.ndim} dims once.")
    return moving_dims(op_schema, [order.index(dim) for dim in range(spec.ndim)], [spec.shape[dim] for dim in order])


@register_op_strategy(Op.T)
def t_strategy(op_schema: OpSchema) -> OpStrategy:
    """The transpose of a matrix, as the backward of `mm` takes it."""
    if not op_schema.release.ops.expands_t:
        return permute_strategy(op_schema)
    rows: Rows = [(Shard(1), Shard(0)), (Shard(0), Shard(1)), *((partial, partial) for partial in (SUM, AVG, MAX, MIN))]
    return expand(op_schema, rows, operands(op_schema, 1)[0].shape[::-1], allow_uneven=False)


@register_op_strategy(Op.EXPAND)
def expand_strategy(op_schema: OpSchema) -> OpStrategy:
    """A dim that is new or stretched is whole on every rank."""
    (spec,) = operands(op_schema, 1)
    shape = as_shape(as_ints(op_schema.kwargs_schema.get("shape", spec.shape), "each size"))
    extra = len(shape) - spec.ndim
    if extra < 0 or any(old not in (1, new) for old, new in zip(spec.shape, shape[extra:])):
        raise InputError(
            f"{op_schema} cannot make shape {format_shape(shape)}. Counted from the right, keep each length but 1."
        )
    new_dims = [dim + extra if length == shape[dim + extra] else -1 for dim, length in enumerate(spec.shape)]
    return moving_dims(op_schema, new_dims, shape)


def _new_shape(op_schema: OpSchema) -> tuple[int, ...]:
    given, numel = as_ints(op_schema.kwargs_schema.get("shape", -1), "each size"), op_schema.args_spec[0].layout.numel
    known = math.prod(length for length in given if length != -1)
    shape = [numel // known if length == -1 and known and given.count(-1) == 1 else length for length in given]
    if min(shape, default=0) < 0 or math.prod(shape) != numel:
        raise InputError(
            f"{op_schema} cannot make shape {format_shape(given)} from {numel:,} elements. "
            "Keep the product of the sizes; one of them may be -1."
        )
    return as_shape(shape)


class _DimGroup:
    """Neighbouring dims of the input that hold the same elements as neighbouring dims of the result.

    The lengths are local: they shrink with each split that is carried across.
    """

    def __init__(self, old: dict[int, int], new: dict[int, int]) -> None:
        self.old, self.new = old, new
        self.is_even = True

    def carry(self, placement: AnyShard, split: Split, may_stride: bool) -> Placement:
        """The shard of the result that owns the same elements in the same order, or R if there is none."""
        if len(self.old) == len(self.new) == 1:
            return on_dim(placement, next(iter(self.new)))
        length = self.old[placement.dim]
        if not self.is_even or length % split.blocks:
            return REPLICATE
        before, after = _around(self.old, placement.dim)
        piece = chunk_length(length // split.blocks, split.parts) * after
        for dim, new_length in self.new.items():
            new_before, new_after = _around(self.new, dim)
            blocks, rest = divmod(before * split.blocks, new_before)
            if rest or new_length % blocks or chunk_length(new_length // blocks, split.parts) * new_after != piece:
                continue
            if blocks > 1 and not may_stride:
                continue
            self.is_even = not length % (split.blocks * split.parts) and not new_length % (blocks * split.parts)
            self.old[placement.dim] //= split.parts
            self.new[dim] //= split.parts
            return Shard(dim) if blocks == 1 else StridedShard(dim, blocks)
        return REPLICATE


def _around(lengths: dict[int, int], dim: int) -> tuple[int, int]:
    """How many elements the dims before `dim` span, and those after it."""
    return (
        math.prod(length for other, length in lengths.items() if other < dim),
        math.prod(length for other, length in lengths.items() if other > dim),
    )


def _groups(old_shape: Sequence[int], new_shape: Sequence[int]) -> Iterator[_DimGroup]:
    """Dims of length 1 belong to no group."""
    old_dims, new_dims = (
        iter([numbered for numbered in enumerate(shape) if numbered[1] > 1]) for shape in (old_shape, new_shape)
    )
    for first in old_dims:
        old, new = dict([first]), dict([next(new_dims)])
        while (excess := math.prod(old.values()) - math.prod(new.values())) != 0:
            lengths, dims = (new, new_dims) if excess > 0 else (old, old_dims)
            lengths.update([next(dims)])
        yield _DimGroup(old, new)


@register_op_strategy(Op.RESHAPE)
def reshape_strategy(op_schema: OpSchema) -> OpStrategy:
    """Keep each split that some shard of the result describes exactly, strided or not, and gather the others."""
    (spec,), shape = operands(op_schema, 1), _new_shape(op_schema)
    if shape == spec.shape:
        return moving_dims(op_schema, range(spec.ndim), shape)
    groups = {dim: group for group in (_groups(spec.shape, shape) if math.prod(shape) else ()) for dim in group.old}
    rows = []
    for mesh_dim, placement in enumerate(spec.placements):
        after = placement
        if isinstance(placement, AnyShard):
            group = groups.get(placement.dim)
            after = (
                group.carry(placement, split_of(placement, spec.mesh, mesh_dim), op_schema.release.ops.strided_views)
                if group
                else REPLICATE
            )
        rows.append((after, REPLICATE if after == REPLICATE else placement))
    return only(op_schema, rows, shape)
