"""The steps that plans are made of."""

import enum
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from refshard.dtypes import DTYPES, DType, is_integral
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, Shard


class Collective(enum.StrEnum):
    """What a step puts on the wire."""

    NONE = "none"
    """Nothing: a local slice, division or filling with zeros, or a step that is skipped."""
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    EXCHANGE = "exchange"
    """Ours, not torch's: each rank is sent just the elements that it lacks."""


class Move(NamedTuple):
    """A planner's decision to change one mesh dim's placement."""

    mesh_dim: int
    before: Placement
    after: Placement


@dataclass(frozen=True)
class Step:
    """One collective, with the padding before it and the trimming after it."""

    mesh_dims: tuple[int, ...]
    """More than one for a merged collective."""
    src: Layout
    dst: Layout
    collective: Collective
    dtype: DType
    """The dtype on the wire."""
    before: Placement = field(repr=False)
    after: Placement = field(repr=False)
    """The move, as the planner reads it: a strided placement that encodes a shard order is a `Shard` here."""
    whole: Layout = field(repr=False)
    """`src` with `mesh_dims` replicated. Its local shapes are what each group of ranks holds between them."""
    unmerged: tuple["Step", ...] = field(default=(), repr=False)
    unmerged_ranks: frozenset[int] = field(default=frozenset(), repr=False)
    """Each group decides by itself whether to merge. These ranks don't, and run the steps in `unmerged`."""
    skipped: bool = field(default=False, repr=False)
    """Whether torch passes over the step, as most releases do on a mesh dim of one rank."""
    first_rank_keeps: bool = field(default=False, repr=False)
    """Ours: whether R becomes P(sum) with the value on the first rank and zeros elsewhere, and not by division."""

    @property
    def group_size(self) -> int:
        size = 1
        for dim in self.mesh_dims:
            size *= self.src.mesh.shape[dim]
        return size

    @property
    def divides(self) -> bool:
        """Whether the step makes terms of a sum by division, which turns integers into floats."""
        makes_terms = self.after.is_partial("sum") and self.before.is_replicate()
        return makes_terms and not self.skipped and not self.first_rank_keeps

    @property
    def zero_fills(self) -> bool:
        """Whether the step makes terms of a sum from shards, with zeros for what other ranks hold."""
        return self.after.is_partial() and self.before.is_shard() and not self.skipped

    @property
    def action(self) -> str:
        """The step in a word or two."""
        if self.skipped:
            return "skip"
        if self.first_rank_keeps:
            return "keep on first rank"
        if self.collective is Collective.NONE and isinstance(self.after, Partial):
            return "zero-fill" if self.zero_fills else "partition"
        if self.collective is Collective.NONE:
            return "slice"
        whole_first = self.collective in (Collective.ALL_GATHER, Collective.ALL_REDUCE)
        return (
            f"{self.collective} + slice" if whole_first and isinstance(self.after, AnyShard) else str(self.collective)
        )

    def __str__(self) -> str:
        return f"{self.src} -> {self.dst}: {self.action} on {','.join(map(self.src.mesh.dim_name, self.mesh_dims))}"


def make_step(layout: Layout, move: Move, dtype: DType, device_type: str, skips_one_rank: bool = True) -> Step:
    """The step that carries out `move`. A CPU mesh has no all-to-all, and gathers instead."""
    mesh_dim, before, after = move
    whole = layout if before.is_replicate() else layout.with_placement(mesh_dim, REPLICATE)
    # From one Partial to another there is never anything to run.
    skipped = layout.mesh.shape[mesh_dim] == 1 and (skips_one_rank or (before.is_partial() and after.is_partial()))
    if skipped or before.is_replicate() or isinstance(after, Partial):
        collective = Collective.NONE
    elif isinstance(before, Partial):
        collective = Collective.REDUCE_SCATTER if isinstance(after, Shard) else Collective.ALL_REDUCE
    elif isinstance(before, Shard) and isinstance(after, Shard) and device_type != "cpu":
        collective = Collective.ALL_TO_ALL
    else:
        collective = Collective.ALL_GATHER
    dst = whole if after.is_replicate() else whole.with_placement(mesh_dim, after)
    return Step((mesh_dim,), layout, dst, collective, dtype, before, after, whole, skipped=skipped)


def make_steps(
    layout: Layout, moves: list[Move], dtype: DType, device_type: str, skips_one_rank: bool = True
) -> list[Step]:
    """One step per move, each starting where the last ended."""
    steps = []
    for move in moves:
        steps.append(make_step(layout, move, dtype, device_type, skips_one_rank))
        layout = steps[-1].dst
        if steps[-1].divides:
            dtype = after_division(dtype)
    return steps


def without_division(step: Step, dtype: DType) -> Step:
    """`step` for integers that must stay integers."""
    unmerged = tuple(without_division(part, dtype) for part in step.unmerged)
    return replace(step, dtype=dtype, unmerged=unmerged, first_rank_keeps=step.divides)


def after_division(dtype: DType) -> DType:
    """Torch's true division turns integers and booleans into float32."""
    return DTYPES["float32"] if is_integral(dtype) else dtype
