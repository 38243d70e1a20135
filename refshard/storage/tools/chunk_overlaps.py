"""Which wanted boxes meet which saved chunks, summed without listing the pairs where the chunks form a grid.

Loading rows as columns pairs every rank with every chunk, which is hundreds of millions of reads on a large job.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from refshard.dtypes import IntArray
from refshard.layout.boxes import overlapping_pairs
from refshard.layout.segments import distinct_rows, sum_by
from refshard.storage.entries import StoredTensor


class PairOverlaps:
    """Overlaps with any of a tensor's chunks, listed one by one."""

    def __init__(self, saved: StoredTensor, chunks: IntArray, offsets: IntArray, sizes: IntArray) -> None:
        self._boxes, met = overlapping_pairs(offsets, sizes, saved.offsets[chunks], saved.sizes[chunks])
        self._chunks, self._box_count, self._chunk_count = chunks[met], len(offsets), len(saved.records)

    def sum_per_box(self, per_chunk: IntArray) -> IntArray:
        return sum_by(self._boxes, per_chunk[self._chunks], self._box_count)

    def count_per_chunk(self) -> IntArray:
        return np.bincount(self._chunks, minlength=self._chunk_count)

    def chunk_sets(self) -> tuple[IntArray, list[IntArray]]:
        """For each box, an index into the list of the sets of chunks that boxes meet."""
        ends = np.cumsum(np.bincount(self._boxes, minlength=self._box_count))
        return np.arange(self._box_count), np.split(self._chunks[np.argsort(self._boxes)], ends[:-1])


class GridOverlaps:
    """The same answers for chunks in a grid, where each box meets a block of cells."""

    def __init__(self, cells: IntArray, lows: IntArray, highs: IntArray, chunk_count: int) -> None:
        self._cells, self._chunk_count = cells, chunk_count
        self._meets = np.asarray((lows < highs).all(axis=1))
        self._cut = [dim for dim, count in enumerate(cells.shape) if count > 1]
        self._lows, self._highs = lows * self._meets[:, None], highs * self._meets[:, None]

    def _corners(self) -> Iterator[tuple[int, tuple[IntArray, ...]]]:
        """Each corner of every block along the cut dims, signed for inclusion and exclusion."""
        for is_low in itertools.product((False, True), repeat=len(self._cut)):
            corner = tuple((self._lows if low else self._highs)[:, dim] for dim, low in zip(self._cut, is_low))
            yield (-1) ** sum(is_low), corner

    def sum_per_box(self, per_chunk: IntArray) -> IntArray:
        running = per_chunk[self._cells].squeeze()
        for axis in range(running.ndim):
            running = np.insert(running.cumsum(axis), 0, 0, axis)
        totals: IntArray = np.sum([sign * running[corner] for sign, corner in self._corners()], axis=0) * self._meets
        return totals

    def count_per_chunk(self) -> IntArray:
        counts = np.zeros(self._chunk_count, np.int64)
        if not self._cut:
            counts[self._cells] = self._meets.sum()
            return counts
        steps = np.zeros([self._cells.shape[dim] + 1 for dim in self._cut], np.int64)
        for sign, corner in self._corners():
            np.add.at(steps, corner, sign * (-1) ** len(self._cut))
        for axis in range(steps.ndim):
            steps = steps.cumsum(axis)
        counts[self._cells.squeeze()] = steps[(slice(-1),) * steps.ndim]
        return counts

    def chunk_sets(self) -> tuple[IntArray, list[IntArray]]:
        firsts, inverse = distinct_rows(np.hstack([self._lows, self._highs]))
        blocks = zip(self._lows[firsts].tolist(), self._highs[firsts].tolist())
        return inverse, [self._cells[tuple(map(slice, lows, highs))] for lows, highs in blocks]


def overlaps(saved: StoredTensor, offsets: IntArray, sizes: IntArray) -> list[PairOverlaps | GridOverlaps]:
    """How boxes meet the chunks that tile `saved`, in parts that add up. An empty box inside another counts."""
    is_solid = saved.sizes.all(axis=1)
    solid = np.flatnonzero(is_solid)
    axes = [np.unique(saved.offsets[solid, dim], return_inverse=True) for dim in range(saved.ndim)]
    shape = [len(starts) for starts, _ in axes]
    if not saved.size or not saved.ndim or math.prod(shape) != len(solid):
        return [PairOverlaps(saved, np.arange(len(saved.records)), offsets, sizes)]
    cells = np.empty(shape, np.int64)
    cells[tuple(axis for _, axis in axes)] = solid
    lows, highs = np.empty_like(offsets), np.empty_like(offsets)
    for dim, (starts, _) in enumerate(axes):
        lows[:, dim] = np.searchsorted(np.append(starts[1:], saved.shape[dim]), offsets[:, dim], side="right")
        highs[:, dim] = np.searchsorted(starts, offsets[:, dim] + sizes[:, dim])
    grid = GridOverlaps(cells, lows, highs, len(saved.records))
    inner_empties = np.flatnonzero(~is_solid & (saved.offsets < saved.shape).all(axis=1))
    return [grid, PairOverlaps(saved, inner_empties, offsets, sizes)] if len(inner_empties) else [grid]
