"""Torch's plan where it is right, and a right one where it is not."""

import dataclasses
from dataclasses import dataclass

from refshard.defects.cases import Flaw, RedistributeCase
from refshard.dtypes import DType
from refshard.errors import UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, Partial
from refshard.redistribute.audit import as_believed, is_sound
from refshard.redistribute.merge import merge_steps
from refshard.redistribute.refusals import check_step
from refshard.redistribute.route import torch_route
from refshard.redistribute.steps import Move, Step, make_steps
from refshard.redistribute.topology import Topology
from refshard.releases import Release


@dataclass(frozen=True)
class TorchPlan:
    """What torch attempts, and the steps that are right."""

    steps: tuple[Step, ...]
    attempted: tuple[Step, ...]
    """Torch's own steps, less any wrong merge. With a flaw of ownership, their layouts are not to be trusted."""
    searched: bool
    flaws: frozenset[Flaw]
    refusal: UnsupportedError | None

    def diagnose(self, case: RedistributeCase) -> RedistributeCase:
        """`case` with what the ledger's predicates need to know of its plan."""
        collectives = tuple((step.collective.value, step.mesh_dims) for step in self.attempted)
        return dataclasses.replace(case, flaws=self.flaws, collectives=collectives)


def plan_like_torch(
    src: Layout, dst: Layout, dtype: DType, topology: Topology, release: Release, *, always_search: bool = False
) -> TorchPlan:
    """Plan between two layouts on one mesh. A refusal is returned, since torch may go wrong before it gets there."""
    route = torch_route(src, dst, dtype, topology, always_search=always_search)
    strided = src.is_strided or dst.is_strided
    start = as_believed(src, route.start) if strided else src
    attempted = make_steps(start, route.moves, dtype, topology.device_type)
    flaws = set()
    if strided and not is_sound(route, attempted, start, dst):
        flaws.add(Flaw.OWNERSHIP)
    if src.mesh.flattened:
        attempted, merge_flaws = merge_steps(attempted, route)
        flaws |= merge_flaws
    refusal = None
    try:
        for step in attempted:
            check_step(step, topology.device_type, release)
    except UnsupportedError as error:
        refusal = error
    steps = (
        make_steps(src, _plain_moves(src, dst), dtype, topology.device_type) if Flaw.OWNERSHIP in flaws else attempted
    )
    return TorchPlan(_with_ends(steps, src, dst), tuple(attempted), route.searched, frozenset(flaws), refusal)


def _plain_moves(src: Layout, dst: Layout) -> list[Move]:
    """Moves that are always right: reduce, undo splits from the inside out, then make the new ones from the outside in."""
    moves = [Move(at, src.placements[at], REPLICATE) for at in src.partials if src.placements[at] != dst.placements[at]]
    additions = []
    for old, new in zip(src.splits, dst.splits):
        shared = next(
            (depth for depth, pair in enumerate(zip(old, new)) if pair[0] != pair[1]), min(len(old), len(new))
        )
        moves += [Move(split.mesh_dim, src.placements[split.mesh_dim], REPLICATE) for split in reversed(old[shared:])]
        additions += [Move(split.mesh_dim, REPLICATE, dst.placements[split.mesh_dim]) for split in new[shared:]]
    created = [Move(at, REPLICATE, Partial(op)) for at, op in dst.partials.items() if src.partials.get(at) != op]
    return moves + additions + created


def _with_ends(steps: list[Step], src: Layout, dst: Layout) -> tuple[Step, ...]:
    """Start and end at the caller's layouts, which own the same indices as the planner's spelling of them."""
    steps = list(steps)
    if steps and steps[0].src is not src and steps[0].src != src:
        steps[0] = dataclasses.replace(steps[0], src=src)
    if steps and steps[-1].dst != dst:
        steps[-1] = dataclasses.replace(steps[-1], dst=dst)
    return tuple(steps)
