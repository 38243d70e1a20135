"""Torch's plan where it is right, and a right one where it is not."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from refshard.cases.layouts import Flaw, RedistributeCase
from refshard.dtypes import DType
from refshard.errors import UnsupportedError
from refshard.layout.layout import Layout, split_of
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Shard, StridedShard
from refshard.layout.segments import same_split
from refshard.layout.shard_order import UnevenCut, encode_order, same_ownership, uneven_cut
from refshard.redistribute.merge import merge_steps
from refshard.redistribute.refusals import check_step, refusal_of
from refshard.redistribute.route import Route, torch_route
from refshard.redistribute.steps import Collective, Move, Step, make_steps
from refshard.redistribute.strided_as_shard import changes_split_factor, executed_moves
from refshard.redistribute.topology import Topology
from refshard.redistribute.traffic import buffer_shapes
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
    route: Route | None = None
    """The moves that torch runs, unless its planner refuses."""

    def diagnose(self, case: RedistributeCase) -> RedistributeCase:
        """`case` with what the ledger's predicates need to know of its plan."""
        collectives = tuple((step.collective.value, step.mesh_dims) for step in self.attempted)
        return dataclasses.replace(case, flaws=self.flaws, collectives=collectives)


def plan_like_torch(
    src: Layout, dst: Layout, dtype: DType, topology: Topology, release: Release, *, always_search: bool = False
) -> TorchPlan:
    """Plan between two layouts on one mesh. A refusal is returned, since torch may go wrong before it gets there."""
    try:
        route = torch_route(src, dst, dtype, topology, release, always_search=always_search)
    except UnsupportedError as error:
        return TorchPlan((), (), False, frozenset(), error)
    flaws, refusal = set(), None
    if route.strided_is_shard:
        # Such a move does nothing, and torch fails an assertion if it comes first.
        if route.moves and changes_split_factor(route.moves[0]):
            flaws.add(Flaw.OWNERSHIP)
        route = dataclasses.replace(route, moves=executed_moves(route.moves))
    strided = src.is_strided or dst.is_strided or route.strided_is_shard
    start = _as_believed(src, route.start) if strided else src
    lay_out = dtype, topology.device_type, release.skips_one_rank_steps
    attempted = make_steps(start, route.moves, *lay_out)
    if strided and not is_sound(route, attempted, start, dst):
        flaws.add(Flaw.OWNERSHIP)
    if route.strided_is_shard and (cut := _first_uneven_cut(route, attempted, encode_order(dst))):
        if cut.everywhere:
            refusal = refusal_of(cut, release)
        else:
            flaws.add(Flaw.STRIDED_UNEVEN_ON_SOME)
    if route.strided_is_shard and any(map(_gathers_a_trimmed_strided_shard, attempted, attempted[1:])):
        flaws.add(Flaw.STRIDED_AFTER_TRIM)
    if not release.pads_empty_tensors and any(map(_pads_an_empty_shard, attempted)):
        flaws.add(Flaw.PADS_EMPTY)
    if src.mesh.flattened and release.merges_collectives:
        attempted, merge_flaws = merge_steps(attempted, route)
        flaws |= merge_flaws
    try:
        for step in attempted:
            check_step(step, topology.device_type, release)
    except UnsupportedError as error:
        refusal = error
    steps = make_steps(src, _plain_moves(src, dst), *lay_out) if Flaw.OWNERSHIP in flaws else attempted
    return TorchPlan(_with_ends(steps, src, dst), tuple(attempted), route.searched, frozenset(flaws), refusal, route)


def _first_uneven_cut(route: Route, steps: list[Step], dst: Layout) -> UnevenCut | None:
    for index, step in enumerate(steps):
        mesh_dim, cut = step.mesh_dims[0], None
        target = dst.placements[mesh_dim]
        if isinstance(step.before, StridedShard):
            cut = uneven_cut(route.believed_whole(index), mesh_dim, step.before)
        elif isinstance(step.after, StridedShard):
            cut = uneven_cut(step.whole, mesh_dim, step.after)
        elif step.before.is_partial() and step.after.is_shard() and isinstance(target, StridedShard):
            # A reduce-scatter cuts its input only to pad it.
            cut = uneven_cut(step.whole, mesh_dim, target, step.whole.local_shapes[:, target.dim] % step.group_size)
        if cut:
            return cut
    return None


def _gathers_a_trimmed_strided_shard(previous: Step, step: Step) -> bool:
    if previous.collective is Collective.NONE or not isinstance(step.before, StridedShard):
        return False
    return bool((buffer_shapes(previous) > previous.src.local_shapes)[:, 1:].any())


def _pads_an_empty_shard(step: Step) -> bool:
    if step.collective is Collective.NONE:
        return False
    held, padded = step.src.local_shapes, buffer_shapes(step)
    return any(((padded[:, dim] > held[:, dim]) & ~padded[:, dim:].all(axis=1)).any() for dim in range(step.src.ndim))


def _plain_moves(src: Layout, dst: Layout) -> list[Move]:
    """Moves that are always right: reduce, undo splits from the inside out, then make new ones from the outside in."""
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


def _as_believed(actual: Layout, believed: Layout) -> Layout:
    """`actual`, but with the splits that torch believes in on each tensor dim where the two own the same indices."""
    placements, chains = list(actual.placements), list(actual.splits)
    for dim, chain in enumerate(believed.splits):
        if same_split(actual.shape[dim], actual.mesh, actual.splits[dim], chain):
            chains[dim] = chain
            for split in chain:
                placements[split.mesh_dim] = believed.placements[split.mesh_dim]
    return Layout.from_splits(actual.shape, actual.mesh, tuple(placements), tuple(chains))


def is_sound(route: Route, steps: list[Step], start: Layout, dst: Layout | None) -> bool:
    """Whether each step undoes the split that it thinks it does, and the last one reaches `dst`, if given."""
    for index, step in enumerate(steps):
        undoes_a_split = isinstance(step.before, AnyShard) and step.group_size > 1
        if undoes_a_split and not _undoes_innermost_split(step, route.believed_whole(index)):
            return False
    return dst is None or same_ownership(steps[-1].dst if steps else start, dst)


def _undoes_innermost_split(step: Step, believed: Layout) -> bool:
    assert isinstance(step.before, AnyShard)
    dim, mesh = step.before.dim, step.src.mesh
    as_innermost = (*step.whole.splits[dim], split_of(step.before, mesh, step.mesh_dims[0]))
    if not same_split(step.src.shape[dim], mesh, step.src.splits[dim], as_innermost):
        return False
    if not (isinstance(step.before, Shard) and isinstance(step.after, Shard)):
        return np.array_equal(step.whole.local_shapes[:, dim], believed.local_shapes[:, dim])
    # An all-to-all uses the lengths only to pad, so a wrong length does no harm where neither needs padding.
    ours, theirs = (layout.local_shapes[:, [dim, step.after.dim]] for layout in (step.whole, believed))
    return bool(np.all((ours == theirs) | ((ours % step.group_size == 0) & (theirs % step.group_size == 0))))
