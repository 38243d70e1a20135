"""A redistribute as torch runs it: groups in sorted rank order, lengths as its planner believes them, its merges."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refshard.cases.layouts import RedistributeCase
from refshard.defects.symptom import Observation, Replay
from refshard.dtypes import Array
from refshard.errors import UnsupportedError
from refshard.execution.transport import narrow, pad, piece
from refshard.layout import Layout, Mesh, Partial, Placement, Shard, StridedShard
from refshard.layout.meaning import shard_of
from refshard.layout.placements import AnyShard
from refshard.layout.reductions import partition, reduce_terms
from refshard.layout.splits import chunk_length, piece_length
from refshard.redistribute.merge import can_merge, merge_kind
from refshard.redistribute.route import Route
from refshard.redistribute.steps import make_steps
from refshard.releases import Release, since
from refshard_sim.conformance.redistribute_cases import torch_plan_of


class _RaisesError(Exception):
    """Torch raises on a rank. Its text is the symptom then, so there is nothing to predict."""


class _UnequalBuffersError(Exception):
    """The ranks of a group hand a collective buffers of different sizes."""


class _Move(NamedTuple):
    mesh_dims: tuple[int, ...]
    before: Placement
    after: Placement
    shapes: Mapping[int, tuple[int, ...]]
    """By rank, the shape that the planner believes the group to hold between its ranks."""
    divisor: int = 1


def cut(array: Array, placement: AnyShard, parts: int, index: int) -> Array:
    """The piece that one coordinate keeps."""
    return shard_of(array, Layout(array.shape, Mesh(parts), [placement]), index)


def resized(array: Array, dim: int, length: int) -> Array:
    """`array` padded with zeros, or trimmed, to `length` along `dim`."""
    if length < 0:
        raise _RaisesError
    return pad(narrow(array, dim, 0, length), dim, length)


def _padding(length: int, parts: int) -> int:
    return -length % parts


def _shortened(array: Array, dim: int, by: int) -> Array:
    return resized(array, dim, array.shape[dim] - by)


class _Group:
    """One move on one process group. `ranks` are in coordinate order, and collectives follow `sorted(ranks)`."""

    def __init__(self, move: _Move, ranks: list[int], release: Release, backend: str) -> None:
        self.move, self.ranks, self.size, self.release, self.backend = move, ranks, len(ranks), release, backend

    def run(self, held: dict[int, Array]) -> dict[int, Array]:
        before, after = self.move.before, self.move.after
        if isinstance(before, Shard) and isinstance(after, Shard):
            return self._all_to_all(held, before.dim, after.dim)
        if isinstance(before, Shard) and isinstance(after, Partial):
            return {rank: self._zero_filled(rank, array, before.dim) for rank, array in held.items()}
        if isinstance(before, Partial) and isinstance(after, Shard):
            return self._reduce_scatter(held, before.reduce_op, after.dim)
        if isinstance(after, Partial):
            return (
                held
                if before.is_partial()
                else {rank: partition(held[rank], after.reduce_op, self.size) for rank in held}
            )
        if isinstance(before, Partial):
            held = {rank: self._reduced(self._received(held, rank), before.reduce_op) for rank in held}
        elif isinstance(before, StridedShard):
            held = self._gather_strided(held, before)
        elif isinstance(before, Shard):
            held = self._gather(held, before.dim)
        if isinstance(after, AnyShard):
            return {rank: cut(held[rank], after, self.size, self.ranks.index(rank)) for rank in held}
        return held

    def _length(self, rank: int, dim: int) -> int:
        return self.move.shapes[rank][dim]

    def _received(self, buffers: dict[int, Array], rank: int) -> list[Array]:
        """Each rank's buffer as `rank` reads it. Only bytes travel, so it takes them to have its own shape."""
        if len({buffer.size for buffer in buffers.values()}) > 1:
            raise _UnequalBuffersError
        return [buffers[sender].reshape(buffers[rank].shape) for sender in sorted(buffers)]

    def _padded(self, rank: int, array: Array, dim: int, chunks: int = 1) -> Array:
        length = self._length(rank, dim)
        return resized(array, dim, chunk_length(length, self.size) * chunks) if length % self.size else array

    def _gather(self, held: dict[int, Array], dim: int) -> dict[int, Array]:
        padded, result = {rank: self._padded(rank, held[rank], dim) for rank in held}, {}
        trims = self.release.name in since("2.13")
        for rank in held:
            length = self._length(rank, dim)
            whole = _shortened(np.concatenate(self._received(padded, rank), dim), dim, _padding(length, self.size))
            if trims and whole.shape[dim] < length:
                raise _RaisesError
            result[rank] = narrow(whole, dim, 0, length) if trims else whole
        return result

    def _gather_strided(self, held: dict[int, Array], placement: StridedShard) -> dict[int, Array]:
        dim, blocks = placement.dim, placement.split_factor
        if self.release.strided_is_shard:
            order = [index % self.size * blocks + index // self.size for index in range(self.size * blocks)]
            wholes = {rank: np.concatenate(self._received(held, rank), dim) for rank in held}
            return {
                rank: np.concatenate([piece(wholes[rank], dim, len(order), at) for at in order], dim) for rank in held
            }
        owned = {
            rank: [
                cut(np.arange(self._length(rank, dim)), StridedShard(0, blocks), self.size, at)
                for at in range(self.size)
            ]
            for rank in held
        }
        padded, result = {rank: resized(held[rank], dim, len(owned[rank][0])) for rank in held}, {}
        for rank, indices in owned.items():
            pieces = [narrow(part, dim, 0, len(index)) for part, index in zip(self._received(padded, rank), indices)]
            result[rank] = np.concatenate(pieces, dim).take(np.argsort(np.concatenate(indices)), dim)
        return result

    def _all_to_all(self, held: dict[int, Array], old: int, new: int) -> dict[int, Array]:
        padded = {rank: self._padded(rank, self._padded(rank, held[rank], old), new, self.size) for rank in held}
        result = {}
        for turn, rank in enumerate(sorted(held)):
            mine = piece(np.concatenate(self._received(padded, rank), old), new, self.size, turn)
            mine = _shortened(mine, old, _padding(self._length(rank, old), self.size))
            result[rank] = self._unpadded_piece(rank, mine, new, self._length(rank, new))
        return result

    def _unpadded_piece(self, rank: int, array: Array, dim: int, length: int) -> Array:
        kept = piece_length(length, self.size, self.ranks.index(rank))
        return _shortened(array, dim, chunk_length(length, self.size) - kept)

    def _reduce_scatter(self, held: dict[int, Array], op: str, dim: int) -> dict[int, Array]:
        lengths = {rank: array.shape[dim] for rank, array in held.items()}
        padded = {rank: pad(held[rank], dim, length + _padding(length, self.size)) for rank, length in lengths.items()}
        stacked = {rank: np.stack(np.split(array, self.size, dim)) for rank, array in padded.items()}
        result = {}
        for turn, rank in enumerate(sorted(held)):
            terms = [pieces[turn] for pieces in self._received(stacked, rank)]
            result[rank] = self._unpadded_piece(rank, self._scattered(terms, op), dim, lengths[rank])
        return result

    def _scattered(self, terms: list[Array], op: str) -> Array:
        if self.backend == "gloo" and not self.release.gloo_averages:
            return self._reduced(terms, "sum")
        if self.backend == "gloo" and terms[0].dtype.kind == "c":
            real, imaginary = (self._reduced(list(map(part, terms)), op) for part in (np.real, np.imag))
            return np.asarray(real + 1j * imaginary, terms[0].dtype)
        return self._reduced(terms, op)

    def _reduced(self, terms: list[Array], op: str) -> Array:
        if op == "avg":
            return reduce_terms(terms, "sum", self.size)
        if self.move.divisor > 1:
            return partition(reduce_terms(terms, op), "sum", self.move.divisor)
        return reduce_terms(terms, op)

    def _zero_filled(self, rank: int, array: Array, dim: int) -> Array:
        term = pad(narrow(array, dim, 0, 0), dim, self._length(rank, dim))
        mine = piece(term, dim, self.size, self.ranks.index(rank))
        if mine.shape != array.shape:
            raise _RaisesError
        mine[...] = array
        return term


def _merged(run: Sequence[_Move], mesh: Mesh) -> tuple[_Move, set[int]]:
    """The one move that stands for a run, and the ranks that choose to make it."""
    first, dims = run[0], tuple(sorted(move.mesh_dims[0] for move in run))
    shapes = {rank: tuple(map(max, zip(*(move.shapes[rank] for move in run)))) for rank in mesh.members}
    divisor = math.prod(mesh.shape[move.mesh_dims[0]] for move in run if move.before.is_partial("avg"))
    size = math.prod(mesh.shape[dim] for dim in dims)
    merging = set(mesh.members)
    if isinstance(first.after, AnyShard):
        merging = {rank for rank in merging if shapes[rank][first.after.dim] % size == 0}
    return _Move(dims, Partial() if divisor > 1 else first.before, first.after, shapes, divisor), merging


def _moves(case: RedistributeCase, route: Route, release: Release) -> list[tuple[_Move, set[int]]]:
    """Each move that torch makes, with the ranks that make it."""
    mesh, found = case.src.mesh, []
    steps = make_steps(route.start, route.moves, np.dtype("float32"), case.device_type)
    for kind, numbered in itertools.groupby(enumerate(steps), key=lambda pair: merge_kind(pair[1])):
        indices, run = zip(*numbered)
        believed = [{rank: route.believed_whole(at).local_shape(rank) for rank in mesh.members} for at in indices]
        moves = [_Move(step.mesh_dims, step.before, step.after, shapes) for step, shapes in zip(run, believed)]
        apart = set(mesh.members)
        if kind and release.merges_collectives and can_merge(list(run)):
            found.append(_merged(moves, mesh))
            apart -= found[-1][1]
        found += [(move, apart) for move in moves]
    return found


def _run_route(
    case: RedistributeCase, route: Route, shards: Mapping[int, Array], release: Release, backend: str
) -> Replay:
    mesh, held = case.src.mesh, dict(shards)
    for move, movers in _moves(case, route, release):
        for ranks in mesh.groups(move.mesh_dims):
            if movers.isdisjoint(ranks) or (len(ranks) == 1 and release.skips_one_rank_steps):
                continue
            buffers = {rank: held.pop(rank) for rank in ranks if rank in held}
            # A rank that has raised, or that has chosen another collective, leaves its group waiting.
            if movers & buffers.keys() != set(ranks):
                continue
            try:
                held |= _Group(move, ranks, release, backend).run(buffers)
            except _UnequalBuffersError:
                return Replay(buffers_differ=True)
            except (_RaisesError, UnsupportedError):
                continue
    if not held.keys() >= set(mesh.members):
        return Replay()
    return Replay([held.get(rank, np.empty(0, case.dtype)) for rank in range(mesh.world_size)])


def replay_redistribute(
    case: RedistributeCase,
    shards: Mapping[int, Array],
    release: Release,
    backend: str = "gloo",
    is_public: bool = False,
) -> Replay:
    """Each rank's shard after torch's own steps, right or wrong. The public method then restores the dtype."""
    route = torch_plan_of(case, release).route
    replay = _run_route(case, route, shards, release, backend) if route else Replay()
    if is_public and release.name in since("2.13"):
        return dataclasses.replace(replay, values=[value.astype(case.dtype) for value in replay.values])
    return replay


def every_step_is_right(case: RedistributeCase, release: Release) -> bool:
    """Whether each of torch's moves has the true lengths and puts every index in its place, on a plain mesh.

    This finds out by moving data, and so is a second opinion on the model's audit, which compares splits.
    """
    if not case.src.numel or case.src.partials or case.dst.partials or release.strided_is_shard:
        return False
    mesh, indices = Mesh(case.src.mesh.shape), np.arange(1, case.src.numel + 1).reshape(case.src.shape)
    src, dst = (
        Layout.from_splits(layout.shape, mesh, layout.placements, layout.splits) for layout in (case.src, case.dst)
    )
    case = dataclasses.replace(case, src=src, dst=dst)
    plan, shards = torch_plan_of(case, release), {rank: shard_of(indices, src, rank) for rank in mesh.members}
    route = plan.route
    if route is None:
        return False

    def reaches(moves: int, layout: Layout) -> bool:
        replay = _run_route(case, dataclasses.replace(route, moves=route.moves[:moves]), shards, release, "gloo")
        return Observation(case, actual=[shard_of(indices, layout, rank) for rank in mesh.members]).shows(replay.values)

    return reaches(len(route.moves), dst) and all(
        reaches(at + 1, step.dst)
        and (
            step.before.is_replicate() or np.array_equal(step.whole.local_shapes, route.believed_whole(at).local_shapes)
        )
        for at, step in enumerate(plan.attempted)
    )
