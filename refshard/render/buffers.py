"""One rank's memory, as bands of global indices and as grids."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refshard.layout.layout import Layout
from refshard.render.bands import GAP, Band, held_bands, shortened, single_indices
from refshard.render.grids import shows_elements, tensor_grids
from refshard.render.scene import Cell, CellGrid, Room
from refshard.render.wording import format_sizes
from refshard.text import format_shape

ValueText = Callable[[int, tuple[int, ...]], str]
"""Given a rank and a global index, the text for that element."""


class Buffer(NamedTuple):
    """An array on one rank."""

    shape: tuple[int, ...]
    dims: list[list[Band]]


def shard_buffer(layout: Layout, rank: int, most: int) -> Buffer:
    """A rank's shard, in at most `most` bands per dim."""
    return Buffer(layout.local_shape(rank), [held_bands(layout, rank, dim, most) for dim in range(layout.ndim)])


class BufferPainter:
    """Turns the buffers of one tensor into grids: of numbered elements if it is small, or else of sized blocks."""

    def __init__(self, shape: tuple[int, ...], room: Room, value_text: ValueText | None = None) -> None:
        self._shape, self._room, self._value_text = shape, room, value_text
        self.elements = shows_elements(shape, room.buffer_elements, room)
        self.most_bands = max(room.element_rows, room.element_columns) if self.elements else room.buffer_blocks

    @property
    def key(self) -> str:
        """How to read the cells."""
        if not self.elements:
            return "Each block gives its size, beside its global indices."
        return "" if self._value_text else "Elements are numbered in row-major order of the whole tensor."

    def grids(self, title: str, rank: int, buffer: Buffer, *, is_partial: bool = False) -> list[CellGrid]:
        """One buffer. Cells take the colour of the rank that sent them, or else of `rank`."""

        def cell_of(bands: tuple[Band, ...]) -> Cell:
            sender = next((band.sender for band in bands if band.sender is not None), rank)
            return Cell(self._text(rank, bands), (sender,), tip=f"on rank {rank}")

        # Padding may add a band or two to a dim that just fits.
        most = self.most_bands + 2
        dims = [single_indices(bands, most) if self.elements else shortened(bands, most, GAP) for bands in buffer.dims]
        grids = tensor_grids(title, dims, cell_of, elements=self.elements, panels=self._room.panels)
        return [dataclasses.replace(grid, rank=rank, is_partial=is_partial) for grid in grids]

    def shard_grids(self, layout: Layout, rank: int, padded: Buffer | None = None) -> list[CellGrid]:
        """A rank's shard, or the padded buffer that it becomes."""
        if rank >= layout.mesh.world_size or not layout.mesh.on_mesh[rank]:
            return [CellGrid(f"rank {rank}: off the mesh", rank=rank)]
        shape, buffer = layout.local_shape(rank), padded or shard_buffer(layout, rank, self.most_bands)
        sizes = format_sizes(shape) + ("" if buffer.shape == shape else f"→{format_shape(buffer.shape)}")
        term = ", a term" if layout.partials else ""
        return self.grids(f"rank {rank}: {sizes}{term}", rank, buffer, is_partial=bool(layout.partials))

    def _text(self, rank: int, bands: tuple[Band, ...]) -> str:
        if not self.elements:
            return format_shape(band.size for band in bands)
        index = tuple(band.start for band in bands)
        return self._value_text(rank, index) if self._value_text else str(np.ravel_multi_index(index, self._shape))
