"""From what one mesh dim can do to every strategy on a whole mesh, with costs."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import read_placements
from refshard.layout.mesh import Mesh
from refshard.layout.placements import LINEAR_OPS, REPLICATE, Partial, Placement
from refshard.ops.schema import (
    DTensorSpec,
    OpSchema,
    OpSpec,
    OpStrategy,
    OutputSpecs,
    Row,
    SpecLike,
    TensorMeta,
    as_spec,
)
from refshard.ops.utils import is_tensor_shardable
from refshard.redistribute.cost import redistribute_cost
from refshard.text import counted, quoted

MAX_STRATEGIES = 600_000

RowLike: TypeAlias = Sequence[Placement | str | None] | str
OutputMeta: TypeAlias = TensorMeta | Sequence[TensorMeta | None] | None


def generate_redistribute_costs(src_strategy: OpStrategy | SpecLike, dst_spec: SpecLike) -> list[float]:
    """Torch's cost of reaching `dst_spec` from each spec that the argument may have, in microseconds."""
    source = src_strategy if isinstance(src_strategy, OpStrategy) else OpStrategy([OpSpec(as_spec(src_strategy))])
    target = as_spec(dst_spec)
    costs = []
    for strategy in source.strategies:
        src = strategy.output_spec
        dst = (
            target
            if target.tensor_meta == src.tensor_meta
            else DTensorSpec(target.mesh, target.placements, src.tensor_meta)
        )
        unmoved = src.placements == dst.placements and src.mesh == dst.mesh
        costs.append(
            0.0
            if unmoved
            else redistribute_cost(
                src.encoded_layout, dst.encoded_layout, dtype=src.dtype, topology=source.topology, torch=source.torch
            )
        )
    return costs


def mixes_partials(placements: Sequence[Placement]) -> bool:
    """Whether the value would depend on the order of reduction."""
    ops = {placement.reduce_op for placement in placements if isinstance(placement, Partial)}
    return len(ops) > 1 and ops != LINEAR_OPS


class _Column(NamedTuple):
    """One tensor's part in the strategies. Rows repeat placements, so each distinct spec is made and priced once."""

    specs: list[DTensorSpec]
    picks: list[int]
    """For each combination of rows, in order, which of `specs` the tensor has."""


def _column(mesh: Mesh, placements: Sequence[Placement], meta: TensorMeta | None) -> _Column:
    kinds = list(dict.fromkeys(placements))
    digits, picks = [kinds.index(placement) for placement in placements], [0]
    for _ in range(mesh.ndim):
        picks = [pick * len(kinds) + digit for pick in picks for digit in digits]
    return _Column(
        [DTensorSpec(mesh, placements, meta) for placements in itertools.product(kinds, repeat=mesh.ndim)], picks
    )


def _read_rows(rows: Sequence[RowLike], op_schema: OpSchema, mesh: Mesh) -> list[Row]:
    read: list[Row] = [
        read_placements(row)[0]
        if isinstance(row, str)
        else [cell if cell is None or isinstance(cell, Placement) else _read_cell(cell) for cell in row]
        for row in rows
    ]
    for row in read:
        if [cell is None for cell in row] != [cell is None for cell in read[0]]:
            raise InputError(
                f"the rule for {op_schema} has the rows {_shown(read[0])} and {_shown(row)}. Every row lists the same "
                "tensors, outputs first, with None for the same absent ones."
            )
    if len(read) ** mesh.ndim > MAX_STRATEGIES:
        raise InputError(
            f"{op_schema} has {len(read)} choices on each of {mesh.ndim} mesh dims, above the limit of "
            f"{MAX_STRATEGIES:,} strategies. Use fewer mesh dims."
        )
    return read


def _read_cell(cell: object) -> Placement:
    placements = read_placements(str(cell))[0]
    if len(placements) != 1:
        raise InputError(f"{quoted(cell)} is not one placement. A row covers one mesh dim, like ['S(0)', 'S(0)', 'R'].")
    return placements[0]


def _shown(row: Row) -> str:
    return f"[{', '.join(map(str, row))}]"


def _columns(
    mesh: Mesh, op_schema: OpSchema, rows: list[Row], output_meta: OutputMeta, input_index: int
) -> tuple[list[_Column | None], list[_Column]]:
    sources = op_schema.args_strategy + op_schema.kwargs_strategy
    cells = [[placement for placement in column if placement is not None] for column in zip(*rows)]
    input_cells = [column for column in cells[input_index:] if column]
    if len(input_cells) != len(sources) or not sources or (input_index == 1 and not cells[0]):
        raise InputError(
            f"the rule for {op_schema} has the row {_shown(rows[0])}, but needs {counted(input_index, 'output')} and "
            f"then {counted(len(sources), 'input')}. Give one placement for each, or set input_index."
        )
    lone = output_meta is None or isinstance(output_meta, TensorMeta)
    metas = itertools.repeat(output_meta) if lone else iter(output_meta)  # type: ignore[arg-type]
    outputs = [_column(mesh, column, next(metas, None)) if column else None for column in cells[:input_index]]  # type: ignore[arg-type]
    return outputs, [_column(mesh, column, source.tensor_meta) for column, source in zip(input_cells, sources)]


def _keep(combinations: Sequence[int], column: _Column, test: Callable[[DTensorSpec], bool]) -> Sequence[int]:
    passed = [test(spec) for spec in column.specs]
    return (
        combinations
        if all(passed)
        else [combination for combination in combinations if passed[column.picks[combination]]]
    )


def _placed_like(spec: DTensorSpec) -> Callable[[DTensorSpec], bool]:
    return lambda other: other.placements == spec.placements


def _fits(source: OpStrategy, allow_uneven: bool) -> Callable[[DTensorSpec], bool]:
    shape, present = source.shape, source.spec.placements
    return lambda spec: (
        is_tensor_shardable(shape, spec, torch=source.torch) or (allow_uneven and spec.placements == present)
    )


def expand_to_full_mesh_op_strategy(
    mesh: Mesh,
    op_schema: OpSchema,
    single_mesh_dim_strategies: Sequence[RowLike],
    *,
    output_tensor_meta: OutputMeta = None,
    input_index: int = 1,
    inplace_op: bool = False,
    allow_uneven_sharding: bool = False,
    is_valid_strategy_cb: Callable[[list[DTensorSpec], OutputSpecs], bool] | None = None,
) -> OpStrategy:
    """Every way to give each mesh dim one row, the last mesh dim varying fastest, less those that torch drops.

    A row lists `input_index` outputs, then the inputs, with None for an absent tensor. `allow_uneven_sharding`
    lets an input that is too short to shard stay as it is.

    >>> from refshard import Layout
    >>> x = Layout((8, 6), Mesh(2), "S(1)")
    >>> print(expand_to_full_mesh_op_strategy(x.mesh, OpSchema("f", [x]), ["R,R", "P(sum),S(1)"]))
    [R] -> [R]
    [S(1)] -> [P(sum)]
    """
    rows, behaviour = _read_rows(single_mesh_dim_strategies, op_schema, mesh), op_schema.release.ops
    strategies: list[OpSpec] = []
    blocked = False
    if rows:
        outputs, inputs = _columns(mesh, op_schema, rows, output_tensor_meta, input_index)
        kept, blocked = _allowed(op_schema, outputs, inputs, inplace_op)
        for column, source in zip(inputs, op_schema.args_strategy + op_schema.kwargs_strategy):
            kept = _keep(kept, column, _fits(source, allow_uneven_sharding))
        strategies = _priced(op_schema, outputs, inputs, kept)
    if is_valid_strategy_cb is not None and input_index:
        strategies = [
            strategy
            for strategy in strategies
            if is_valid_strategy_cb(list(strategy.input_specs or ()), strategy.output_specs)
        ]
    if not strategies and blocked and behaviour.checks_written_args:
        raise cannot_write(op_schema)
    if not strategies and behaviour.refuses_empty_expansion:
        raise UnsupportedError(f"no strategy fits {op_schema}. Add a row that replicates every tensor.")
    return OpStrategy(strategies, op_schema.topology, op_schema.torch)


def cannot_write(op_schema: OpSchema) -> UnsupportedError:
    return UnsupportedError(
        f"no strategy for {op_schema} keeps the placements of the tensor that it writes to, and an op in place cannot "
        "change them. Compute a new tensor instead: x = x + y."
    )


def _allowed(
    op_schema: OpSchema, outputs: list[_Column | None], inputs: list[_Column], inplace_op: bool
) -> tuple[Sequence[int], bool]:
    """The combinations whose placements the op can have, and whether any fell because the op is in place."""
    behaviour, columns = op_schema.release.ops, [*outputs, *inputs]
    kept: Sequence[int] = range(len(inputs[0].picks))
    if behaviour.drops_mixed_partials:
        for column in filter(None, columns):
            kept = _keep(kept, column, lambda spec: not mixes_partials(spec.placements))
    before = len(kept)
    if inplace_op:
        written = (op_schema.args_spec + op_schema.kwargs_spec)[0]
        for column in filter(None, [inputs[0], columns[0] if behaviour.inplace_keeps_output else None]):
            kept = _keep(kept, column, _placed_like(written))
    blocked = len(kept) < before
    if behaviour.checks_written_args:
        for output, spec in zip(columns, op_schema.out_specs):
            kept = _keep(kept, output, _placed_like(spec)) if output else []
    return kept, blocked


def _priced(
    op_schema: OpSchema, outputs: list[_Column | None], inputs: list[_Column], kept: Sequence[int]
) -> list[OpSpec]:
    input_specs, costs = [], []
    for column, source in zip(inputs, op_schema.args_strategy + op_schema.kwargs_strategy):
        picks = [column.picks[index] for index in kept]
        prices = {pick: generate_redistribute_costs(source, column.specs[pick]) for pick in set(picks)}
        input_specs.append([column.specs[pick] for pick in picks])
        costs.append([prices[pick][:] for pick in picks])
    made = [[column and column.specs[column.picks[index]] for index in kept] for column in outputs]
    output_specs: Sequence[OutputSpecs] = made[0] if len(made) == 1 else list(zip(*made)) or [None] * len(kept)
    return [
        OpSpec(output, list(specs), list(prices))
        for output, specs, prices in zip(output_specs, zip(*input_specs), zip(*costs))
    ]


def replicate_op_strategy(op_schema: OpSchema, *, num_outputs: int | None = None) -> OpStrategy:
    """The strategy that is right for any op: replicate everything.

    Torch reads the number of outputs from the op's signature. Here it is `num_outputs`, a ufunc's `nout`, or 1.
    """
    outputs = getattr(op_schema.op, "nout", 1) if num_outputs is None else num_outputs
    row = [REPLICATE] * (outputs + len(op_schema.args_strategy + op_schema.kwargs_strategy))
    return expand_to_full_mesh_op_strategy(op_schema.get_mesh_from_args(), op_schema, [row], input_index=outputs)
