"""The steps that plans are made of."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from refshard.dtypes import DTYPES, DType, is_integral
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, Shard


class Collective(enum.StrEnum):
    """What a step puts on the wire."""

    NONE = "none"
    """Nothing: a local slice, a local division, or a mesh dim of one rank."""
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

    @property
    def group_size(self) -> int:
        size = 1
        for dim in self.mesh_dims:
            size *= self.src.mesh.shape[dim]
        return size

    @property
    def action(self) -> str:
        """The step in a word or two."""
        if self.collective is Collective.NONE:
            return "skip" if self.group_size == 1 else "slice" if isinstance(self.after, AnyShard) else "partition"
        whole_first = self.collective in (Collective.ALL_GATHER, Collective.ALL_REDUCE)
        return (
            f"{self.collective} + slice" if whole_first and isinstance(self.after, AnyShard) else str(self.collective)
        )

    def __str__(self) -> str:
        return f"{self.src} -> {self.dst}: {self.action} on {','.join(map(self.src.mesh.dim_name, self.mesh_dims))}"


def make_step(layout: Layout, move: Move, dtype: DType, device_type: str) -> Step:
    """The step that carries out `move`. A CPU mesh has no all-to-all, and gathers instead."""
    mesh_dim, before, after = move
    whole = layout if before.is_replicate() else layout.with_placement(mesh_dim, REPLICATE)
    if layout.mesh.shape[mesh_dim] == 1 or before.is_replicate():
        collective = Collective.NONE
    elif isinstance(before, Partial):
        collective = Collective.REDUCE_SCATTER if isinstance(after, Shard) else Collective.ALL_REDUCE
    elif isinstance(before, Shard) and isinstance(after, Shard) and device_type != "cpu":
        collective = Collective.ALL_TO_ALL
    else:
        collective = Collective.ALL_GATHER
    dst = whole if after.is_replicate() else whole.with_placement(mesh_dim, after)
    return Step((mesh_dim,), layout, dst, collective, dtype, before, after, whole)


def make_steps(layout: Layout, moves: list[Move], dtype: DType, device_type: str) -> list[Step]:
    """One step per move, each starting where the last ended."""
    steps = []
    for move in moves:
        steps.append(make_step(layout, move, dtype, device_type))
        layout = steps[-1].dst
        if move.after.is_partial("sum") and layout.mesh.shape[move.mesh_dim] > 1:
            dtype = after_division(dtype)
    return steps


def after_division(dtype: DType) -> DType:
    """Torch's true division turns integers and booleans into float32."""
    return DTYPES["float32"] if is_integral(dtype) else dtype
