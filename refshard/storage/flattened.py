"""The tensors that Megatron's distributed optimizer saves as flattened ranges.

A tensor is cut into a grid of equal blocks, each block is flattened, and ranks save ranges of that. So 6x4 in two
blocks of 3x4 is stored as 2x1x12, and the stored chunk [1, 0, 2:9] is the true [3, 2:4], [4, 0:4] and [5, 0:1].
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from refshard.dtypes import Array, IntArray
from refshard.storage.entries import StoredTensor
from refshard.storage.findings import CheckpointFinding
from refshard.storage.formats.catalog import Chunks, Declaration
from refshard.storage.records.payload import Piece, Shape
from refshard.storage.selection import Selection
from refshard.storage.sources.source import Span
from refshard.storage.store import Store


class FlattenedTensor(StoredTensor):
    """It has its true shape. `offsets` and `sizes` give a box around each chunk, and `stored` the chunks as saved."""

    def __init__(self, key: str, declared: Declaration, chunks: Chunks, store: Store) -> None:
        self._stored = stored = StoredTensor(key, declared, chunks, store)
        shape = declared.unflattened_shape or ()
        self._block = tuple(length // count for length, count in zip(shape, stored.shape))
        block = np.array(self._block, np.int64)
        offsets, sizes = chunks.offsets[:, :-1] * block, chunks.sizes[:, :-1] * block
        if shape and (row := math.prod(self._block[1:])):
            starts, stops = chunks.offsets[:, -1], chunks.offsets[:, -1] + chunks.sizes[:, -1]
            offsets[:, 0] += starts // row
            sizes[:, 0] -= starts // row + (stored.shape[-1] - stops) // row
        super().__init__(key, replace(declared, shape=shape), chunks._replace(offsets=offsets, sizes=sizes), store)

    @property
    def stored(self) -> StoredTensor:
        return self._stored

    def layout_findings(self, selection: Selection | None = None) -> list[CheckpointFinding]:
        return self._stored.layout_findings()

    def is_unfit(self, chunks: IntArray) -> Array:
        return self._stored.is_unfit(chunks)

    def _chunk_spans(self, chunk: int, selection: Selection) -> Iterator[Span]:
        return self.store.spans(int(self.records[chunk]))

    def _chunk_pieces(self, chunk: int, selection: Selection) -> Iterator[Piece]:
        for (*first_cell, start), ranges in self._stored._chunk_pieces(chunk, self._stored._everything):
            for cell in np.ndindex(ranges.shape[:-1]):
                corner = [(first + step) * size for first, step, size in zip(first_cell, cell, self._block)]
                rest = ranges[cell]
                for at, sizes in range_as_boxes(start, start + len(rest), self._block):
                    box, rest = np.split(rest, [math.prod(sizes)])
                    yield tuple(map(int.__add__, corner, at)), box.reshape(sizes)


def range_as_boxes(start: int, stop: int, shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and sizes of the boxes that a range of row-major positions covers, in order."""
    if not shape:
        yield from [((), ())] * (stop - start)
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_size)
        if whole_rows := 0 if within else (stop - start) // row_size:
            yield (row, *(0,) * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_size
        else:
            count = min(stop - start, row_size - within)
            yield from (((row, *at), (1, *sizes)) for at, sizes in range_as_boxes(within, within + count, shape[1:]))
            start += count
