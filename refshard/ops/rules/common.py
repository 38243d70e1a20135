"""What the shipped rules share."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from refshard.dtypes import DType
from refshard.errors import InputError
from refshard.layout.integers import as_ints
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, Shard
from refshard.ops.expand import (
    cannot_write,
    expand_to_full_mesh_op_strategy,
    generate_redistribute_costs,
    mixes_partials,
)
from refshard.ops.schema import DTensorSpec, OpSchema, OpSpec, OpStrategy, TensorMeta, describe, listed_outputs
from refshard.ops.utils import on_dim
from refshard.text import counted, quoted

SUM, AVG, MAX, MIN = Partial("sum"), Partial("avg"), Partial("max"), Partial("min")

Rows: TypeAlias = Sequence[Sequence[Placement]]
"""Outputs first, then inputs. A `Shard` here stands for any kind of shard of that dim."""


def shard_or_whole(dim: int) -> Placement:
    return Shard(dim) if dim >= 0 else REPLICATE


def operands(op_schema: OpSchema, count: int) -> tuple[DTensorSpec, ...]:
    """The op's tensor arguments, which must be `count`."""
    specs = op_schema.args_spec
    if len(specs) != count:
        raise InputError(f"{op_schema} has {counted(len(specs), 'tensor')}, but {op_schema.name} takes {count}.")
    return specs


def checked_dims(dims: Any, op_schema: OpSchema) -> tuple[int, ...]:
    """Dims of the first operand, counted from 0. None is all of them."""
    spec = op_schema.args_spec[0]
    given = tuple(range(spec.ndim)) if dims is None else as_ints(dims, "a dim")
    found = tuple(dim % spec.ndim for dim in given if -spec.ndim <= dim < spec.ndim)
    if len(set(found)) != len(given):
        repair = f"Name dims from {-spec.ndim} to {spec.ndim - 1}, once each." if spec.ndim else "It has no dims."
        raise InputError(f"{op_schema.name} cannot use dim {quoted(dims)} of {describe(spec)}. {repair}")
    return found


def checked_dim(op_schema: OpSchema, default: int) -> int:
    """The op's one `dim`."""
    dims = checked_dims(op_schema.kwargs_schema.get("dim", default), op_schema)
    if len(dims) != 1:
        raise InputError(f"{op_schema} works along one dim, not {quoted(dims)}. Name one.")
    return dims[0]


def has_exact_terms(reduce_op: str, dtype: DType) -> bool:
    """Whether arithmetic on a Partial's terms stands for arithmetic on its value.

    A boolean sum is an OR, an integer average truncates, and narrow or unsigned integers wrap.
    """
    return dtype.kind not in "biu" or (dtype.kind == "i" and dtype.itemsize >= 4 and reduce_op != "avg")


def inexact_partials(op_schema: OpSchema) -> set[Placement]:
    """The operands' Partials that must be reduced before any arithmetic."""
    return {
        placement
        for spec in op_schema.args_spec
        for placement in spec.placements
        if isinstance(placement, Partial) and not has_exact_terms(placement.reduce_op, spec.dtype)
    }


def with_exact_terms(rows: Rows, op_schema: OpSchema, num_outputs: int = 1) -> Rows:
    inexact = inexact_partials(op_schema)
    return [row for row in rows if inexact.isdisjoint(row[num_outputs:])]


def expand(
    op_schema: OpSchema,
    rows: Rows,
    shape: Sequence[int],
    *,
    num_outputs: int = 1,
    allow_uneven: bool = True,
    shard_kinds: Iterable[Placement] | None = None,
) -> OpStrategy:
    """Expand as torch does its single-dim rules: replication first, and only the kinds of shard that operands have."""
    specs = op_schema.args_spec + op_schema.kwargs_spec
    if shard_kinds is None:
        shard_kinds = (
            on_dim(placement, 0) for spec in specs for placement in spec.placements if isinstance(placement, AnyShard)
        )
    kinds = list(dict.fromkeys(shard_kinds))
    filled: list[Sequence[Placement]] = [[REPLICATE] * (num_outputs + len(specs))]
    for row in rows:
        if any(isinstance(placement, Shard) for placement in row):
            filled += [
                [on_dim(kind, placement.dim) if isinstance(placement, Shard) else placement for placement in row]
                for kind in kinds
            ]
        else:
            filled.append(row)
    strategy = expand_to_full_mesh_op_strategy(
        specs[0].mesh,
        op_schema,
        filled,
        output_tensor_meta=TensorMeta(tuple(shape)),
        input_index=num_outputs,
        inplace_op=op_schema.is_inplace_op(),
        allow_uneven_sharding=allow_uneven,
    )
    if not op_schema.release.ops.drops_mixed_partials:
        strategy.strategies = [candidate for candidate in strategy.strategies if not _mixes(candidate)]
    if not strategy.strategies:
        raise cannot_write(op_schema)
    return strategy


def _mixes(strategy: OpSpec) -> bool:
    specs = [*listed_outputs(strategy.output_specs), *(strategy.input_specs or ())]
    return any(spec and mixes_partials(spec.placements) for spec in specs)


def only(op_schema: OpSchema, rows: Rows, shape: Sequence[int], num_outputs: int = 1) -> OpStrategy:
    """The one strategy that gives each mesh dim its own row, for a rule that follows its input."""
    sources, columns = op_schema.args_strategy + op_schema.kwargs_strategy, list(zip(*rows))
    outputs = tuple(DTensorSpec(sources[0].mesh, column, TensorMeta(tuple(shape))) for column in columns[:num_outputs])
    inputs = [source.spec.with_placements(column) for source, column in zip(sources, columns[num_outputs:])]
    costs = list(map(generate_redistribute_costs, sources, inputs))
    return OpStrategy([OpSpec(outputs[0] if num_outputs == 1 else outputs, inputs, costs)])


def moving_dims(
    op_schema: OpSchema, new_dims: Sequence[int], shape: Sequence[int], keeps_partials: bool = True
) -> OpStrategy:
    """For an op of one tensor that takes dim `d` to `new_dims[d]`, and needs whole the dims that map to -1."""
    rows = []
    for placement in operands(op_schema, 1)[0].placements:
        if isinstance(placement, AnyShard):
            after = on_dim(placement, new_dims[placement.dim])
        else:
            after = placement if keeps_partials else REPLICATE
        rows.append((after, REPLICATE if after == REPLICATE else placement))
    return only(op_schema, rows, shape)
