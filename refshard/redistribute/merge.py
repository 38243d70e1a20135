"""Torch's merging of consecutive like collectives into one on a flattened mesh."""

import dataclasses
import itertools

import numpy as np

from refshard.cases.layouts import Flaw
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import LINEAR_OPS, REPLICATE, AnyShard, Partial, StridedShard
from refshard.layout.splits import piece_length
from refshard.redistribute.route import Route
from refshard.redistribute.steps import Collective, Step, after_division


def merge_steps(steps: list[Step], route: Route) -> tuple[list[Step], set[Flaw]]:
    """Merge where torch does. Where its merge would be wrong, keep the steps apart and name the flaw."""
    merged: list[Step] = []
    flaws = set()
    divided = False
    for kind, numbered in itertools.groupby(enumerate(steps), key=lambda pair: merge_kind(pair[1])):
        indices, found = zip(*numbered)
        run = [dataclasses.replace(step, dtype=after_division(step.dtype)) if divided else step for step in found]
        outcome = _merge(run, [route.believed_whole(index) for index in indices]) if kind and can_merge(run) else None
        if isinstance(outcome, Step) and _averages_a_sum(outcome):
            outcome = Flaw.MERGED_AVERAGE
        if isinstance(outcome, Step):
            merged.append(outcome)
            divided |= isinstance(outcome.before, Partial) and outcome.src.pending_reduction(outcome.mesh_dims)[1] > 1
            continue
        merged += run
        if outcome:
            flaws.add(outcome)
    return merged, flaws


def merge_kind(step: Step) -> tuple[object, ...] | None:
    """Equal for steps that may merge, and None for a step that never does."""
    if isinstance(step.before, Partial) and not isinstance(step.after, Partial):
        return "sum" if step.before.reduce_op in LINEAR_OPS else step.before.reduce_op, step.after
    return (step.before, step.after) if isinstance(step.before, AnyShard) and step.after.is_replicate() else None


def _averages_a_sum(merged: Step) -> bool:
    """Torch turns a merged average into a divided sum only if the divisor is above 1."""
    return merged.before.is_partial("avg") and merged.src.pending_reduction(merged.mesh_dims)[1] == 1


def _spanned(mesh: Mesh, dims: list[int] | tuple[int, ...]) -> set[int]:
    return {dim for dim in dims if mesh.shape[dim] > 1}


def can_merge(run: list[Step]) -> bool:
    """Whether like steps are in an order that merges, and a flattened mesh spans them."""
    mesh, dims = run[0].src.mesh, [step.mesh_dims[0] for step in run]
    if isinstance(run[0].before, AnyShard):
        in_order = dims == sorted(dims, reverse=True)
    else:
        in_order = run[0].after.is_replicate() or dims == sorted(dims)
    return len(run) > 1 and in_order and any(_spanned(mesh, flat) == _spanned(mesh, dims) for flat in mesh.flattened)


def _merge(run: list[Step], believed: list[Layout]) -> Step | Flaw | None:
    first, last = run[0], run[-1]
    dims, whole = tuple(sorted(step.mesh_dims[0] for step in run)), first.src
    for dim in dims:
        whole = whole.with_placement(dim, REPLICATE)
    step = Step(dims, first.src, last.dst, Collective.ALL_REDUCE, first.dtype, first.before, first.after, whole)
    mesh, shard = whole.mesh, first.before if isinstance(first.before, AnyShard) else first.after
    if not isinstance(shard, AnyShard):
        return step if step.group_size > 1 else None
    gathers, merging = shard is first.before, mesh.on_mesh
    if not gathers:
        lengths = np.max([layout.local_shapes[:, shard.dim] for layout in believed], axis=0)
        merging = merging & (lengths % step.group_size == 0)
    if isinstance(shard, StridedShard) and merging.any():
        return Flaw.MERGED_STRIDED
    if step.group_size == 1 or not merging.any():
        return None
    flat = piece_length(whole.local_shapes[:, shard.dim], step.group_size, mesh.by_rank(mesh.axis(*dims)))
    if (flat != (first.src if gathers else last.dst).local_shapes[:, shard.dim])[merging].any():
        return Flaw.MERGED_GATHER if gathers else Flaw.MERGED_SCATTER
    apart = frozenset(np.flatnonzero(mesh.on_mesh & ~merging).tolist())
    collective = Collective.ALL_GATHER if gathers else Collective.REDUCE_SCATTER
    return dataclasses.replace(step, collective=collective, unmerged=tuple(run) if apart else (), unmerged_ranks=apart)
