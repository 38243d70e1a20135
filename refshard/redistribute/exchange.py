"""Who sends what to whom in a direct plan's exchange."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refshard.dtypes import IntArray
from refshard.layout.layout import Layout
from refshard.layout.overlap import LayoutOverlap
from refshard.layout.placements import Shard
from refshard.layout.segments import expand_ranges, run_starts
from refshard.layout.splits import Split


class Parcel(NamedTuple):
    """All that one rank takes from one source shard. The sender is the receiver itself for what it already holds."""

    sender: int
    source_index: tuple[Any, ...]
    target_index: tuple[Any, ...]
    shape: tuple[int, ...]


class Routing:
    """The routing between two layouts that have the same Partials, or none."""

    def __init__(self, src: Layout, dst: Layout) -> None:
        self.src, self.dst = src, dst
        self.world_size = max(src.mesh.world_size, dst.mesh.world_size)
        self._overlap = LayoutOverlap(_terms_as_dims(src), _terms_as_dims(dst))

    def _widened(self, counts: IntArray) -> IntArray:
        return np.pad(counts, (0, self.world_size - len(counts)))

    @cached_property
    def _own_cell(self) -> IntArray:
        holders, cells = self._overlap.holders, np.full(self.world_size, -1)
        cells[holders] = np.arange(len(holders))[:, None]
        return cells

    @cached_property
    def _copy_asked(self) -> IntArray:
        """Which copy of each cell a rank asks. A Latin square, so neither a cell's holders nor a copy's all agree."""
        holders = self._overlap.holders
        cells, copies = holders.shape
        asked: IntArray = np.cumsum(self._own_cell < 0) % copies
        asked[holders] = (np.arange(cells)[:, None] + np.arange(copies)) % copies
        return asked

    @cached_property
    def received(self) -> IntArray:
        """Elements per rank."""
        return self._widened(self.dst.local_numels - self._overlap.already_held())

    @cached_property
    def sent(self) -> IntArray:
        """Elements per rank, from totals per cell: the pairs of ranks are never listed."""
        holders, held = self._overlap.holders, self._widened(self._overlap.already_held())
        sent = np.zeros(self.world_size, np.int64)
        sent[holders] = self._overlap.count_taken(self._copy_asked, holders.shape[1])
        keepers = np.flatnonzero(held)
        np.subtract.at(sent, holders[self._own_cell[keepers], self._copy_asked[keepers]], held[keepers])
        return sent

    def parcels(self, rank: int) -> Iterator[Parcel]:
        """The parts of a target rank's shard."""
        pieces = self._overlap.target.pieces[rank].tolist()
        senders, own_cell = self._overlap.holders[:, self._copy_asked[rank]], self._own_cell[rank]
        ndim = self.dst.ndim
        for parts in itertools.product(*(self._parts(axis, piece) for axis, piece in enumerate(pieces))):
            cell = 0
            for dim, part in zip(self._overlap.dims, parts):
                cell = cell * len(dim.source_lengths) + part.piece
            yield Parcel(
                rank if cell == own_cell else int(senders[cell]),
                _outer_index([part.source for part in parts[:ndim]]),
                _outer_index([part.target for part in parts[:ndim]]),
                tuple(part.length for part in parts[:ndim]),
            )

    def _parts(self, axis: int, piece: int) -> list["_SlicePair"]:
        dim = self._overlap.dims[axis]
        segments = np.arange(dim.bounds[piece], dim.bounds[piece + 1])
        segments = segments[np.argsort(dim.source[segments], kind="stable")]
        parts = []
        for same in np.split(segments, run_starts(dim.source[segments]))[1:]:
            lengths = dim.length[same]
            source, target = _selection(dim.source_local[same], lengths), _selection(dim.target_local[same], lengths)
            parts.append(_SlicePair(int(dim.source[same[0]]), source, target, int(lengths.sum())))
        return parts

    def sent_to(self, rank: int) -> dict[int, int]:
        """The elements that each other rank sends to `rank`."""
        parcels = self.parcels(rank) if rank < self.dst.mesh.world_size and self.dst.mesh.on_mesh[rank] else ()
        return {parcel.sender: math.prod(parcel.shape) for parcel in parcels if parcel.sender != rank}


class _SlicePair(NamedTuple):
    piece: int
    source: slice | IntArray
    target: slice | IntArray
    length: int


def _selection(starts: IntArray, lengths: IntArray) -> slice | IntArray:
    if starts[-1] + lengths[-1] - starts[0] == lengths.sum():
        return slice(int(starts[0]), int(starts[-1] + lengths[-1]))
    return expand_ranges(starts, lengths)[1]


def _outer_index(selections: list[slice | IntArray]) -> tuple[Any, ...]:
    if sum(not isinstance(selection, slice) for selection in selections) < 2:
        return (*selections, ...)
    return np.ix_(
        *(
            np.arange(selection.start, selection.stop) if isinstance(selection, slice) else selection
            for selection in selections
        )
    )


def _terms_as_dims(layout: Layout) -> Layout:
    """Give each Partial's terms a tensor dim of their own, so that no rank takes another term for a copy."""
    shape, placements, chains = list(layout.shape), list(layout.placements), list(layout.splits)
    for mesh_dim in layout.partials:
        placements[mesh_dim] = Shard(len(shape))
        shape.append(layout.mesh.shape[mesh_dim])
        chains.append((Split(mesh_dim, shape[-1]),))
    return Layout.from_splits(tuple(shape), layout.mesh, tuple(placements), tuple(chains))
