"""Torch's choice among an op's strategies, and the redistributes that follow from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from refshard.dtypes import is_integral
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.placements import Shard
from refshard.layout.shard_order import encode_order
from refshard.ops.registry import STRATEGIES, no_rule
from refshard.ops.schema import DTensorSpec, OpSchema, OpSpec, OpStrategy, as_spec, format_rule, listed_outputs
from refshard.redistribute.plan import RedistributePlan, plan_redistribute
from refshard.redistribute.steps import without_division
from refshard.text import counted, quoted


def _select(strategy: OpStrategy, op_schema: OpSchema | None) -> tuple[int, str]:
    """The winner's index, and why it wins."""
    candidates = strategy.strategies
    if not candidates:
        raise UnsupportedError(f"no strategy fits {op_schema or 'the op'}. Add one that replicates every tensor.")
    if len(candidates) == 1:
        return 0, "it is the only one"
    costs = [candidate.cost for candidate in candidates]
    lowest = min(costs)
    tied = [index for index, cost in enumerate(costs) if cost == lowest]
    if lowest == 0 and op_schema is not None and op_schema.release.ops.prefers_unmoved:
        present = list(enumerate(op_schema.args_spec))
        unmoved = [
            index
            for index in tied
            if all(candidates[index].input_spec(at).placements == spec.placements for at, spec in present)
        ]
        if unmoved:
            return unmoved[-1], "it moves no input" + (
                f", and is the last of {len(unmoved)} such" if unmoved[1:] else ""
            )
    if lowest == math.inf:
        return 0, "torch prices every strategy at infinity, and then takes the first"
    return tied[0], f"it is the first of {len(tied)} that tie for cheapest" if tied[1:] else "it is the cheapest"


def select_min_cost_strategy(strategy: OpStrategy, op_schema: OpSchema | None = None) -> OpSpec:
    """The first of the cheapest. Given the schema, among free strategies the last that moves no input wins."""
    return strategy.strategies[_select(strategy, op_schema)[0]]


def plan_move(src: Layout, dst: Layout, dtype: object, op_schema: OpSchema) -> RedistributePlan:
    """Torch's plan, or ours between layouts that torch cannot write down. An op's operand keeps its dtype."""
    foreign = any(layout.is_strided and not layout.has_default_order for layout in (src, dst))
    planner = "direct" if foreign else "torch"
    plan = plan_redistribute(src, dst, dtype=dtype, topology=op_schema.topology, planner=planner, torch=op_schema.torch)
    if is_integral(plan.dtype) and any(step.divides for step in plan.steps):
        return replace(plan, steps=tuple(without_division(step, plan.dtype) for step in plan.steps))
    return plan


@dataclass(frozen=True, repr=False)
class Choice:
    """An op's strategies, the one that wins, and why."""

    op_schema: OpSchema
    candidates: tuple[OpSpec, ...]
    index: int
    reason: str

    @property
    def strategy(self) -> OpSpec:
        return self.candidates[self.index]

    @property
    def operands(self) -> tuple[DTensorSpec, ...]:
        """The tensor arguments, as they were given."""
        return self.op_schema.args_spec + self.op_schema.kwargs_spec

    @cached_property
    def inputs(self) -> tuple[Layout, ...]:
        """Where each tensor argument must be for the op to run on local shards."""
        return tuple(
            self.layout_for(self.strategy.input_spec(at), operand.shape) for at, operand in enumerate(self.operands)
        )

    @property
    def output_specs(self) -> tuple[DTensorSpec | None, ...]:
        return tuple(spec and as_spec(spec) for spec in listed_outputs(self.strategy.output_specs))

    @cached_property
    def outputs(self) -> tuple[Layout, ...]:
        """The results' layouts. A user's rule must give its output specs a `tensor_meta` for this."""
        return tuple(self.layout_for(spec, spec.shape) for spec in self.output_specs if spec)

    @cached_property
    def plans(self) -> tuple[RedistributePlan, ...]:
        """One redistribute for each tensor argument. Most have no steps."""
        return tuple(
            plan_move(operand.layout, wanted, operand.dtype, self.op_schema)
            for operand, wanted in zip(self.operands, self.inputs)
        )

    def layout_for(self, spec: DTensorSpec, shape: tuple[int, ...]) -> Layout:
        """Strategies see a shard order as strided placements. This reads them back as the operand's order."""
        try:
            layout = Layout(shape, self.operands[0].mesh, as_spec(spec).placements)
        except InputError as error:
            raise InputError(f"the rule for {self.op_schema} chose {self.strategy}, but {error}") from None
        for operand in self.operands:
            if not operand.layout.has_default_order:
                layout = _with_order_of(layout, operand.layout)
        return layout

    def __str__(self) -> str:
        return format_rule(self.inputs, self.output_specs)

    def __repr__(self) -> str:
        return f"<Choice for {self.op_schema}: {self}, since {self.reason}>"


def _with_order_of(layout: Layout, ordered: Layout) -> Layout:
    orders = dict(zip(zip(ordered.shape, encode_order(ordered).splits), ordered.splits))
    chains = tuple(orders.get(pair, pair[1]) for pair in zip(layout.shape, layout.splits))
    placements = list(layout.placements)
    for dim, chain in enumerate(chains):
        for split in chain:
            if chain != layout.splits[dim] and split.blocks == 1:
                placements[split.mesh_dim] = Shard(dim)
    return Layout.from_splits(layout.shape, layout.mesh, tuple(placements), chains)


def propagate_op_sharding(op_schema: OpSchema) -> Choice:
    """Run the op's rule and choose as torch does, from shapes alone.

    >>> from refshard import Mesh
    >>> a, b = Layout((8, 6), Mesh(2), "S(1)"), Layout((6, 4), Mesh(2), "R")
    >>> print(propagate_op_sharding(OpSchema("matmul", [a, b])))
    [S(1)] [S(0)] -> [P(sum)]
    """
    if op_schema.op not in STRATEGIES:
        raise no_rule(quoted(op_schema.op) if isinstance(op_schema.op, str) else op_schema.name)
    op_schema.get_mesh_from_args()
    operands = op_schema.args_spec + op_schema.kwargs_spec
    for operand in operands:
        operand.layout.pending_reduction()
    strategy = STRATEGIES[op_schema.op](op_schema)
    if not isinstance(strategy, OpStrategy):
        raise InputError(f"the rule for {op_schema} returned {quoted(strategy)}. Return an OpStrategy.")
    for candidate in strategy.strategies:
        if candidate.input_specs is not None and len(candidate.input_specs) != len(operands):
            raise InputError(
                f"the rule for {op_schema} offers {candidate}, "
                f"but the op has {counted(len(operands), 'tensor input')}. "
                "Give a spec for each."
            )
    return Choice(op_schema, tuple(strategy.strategies), *_select(strategy, op_schema))
