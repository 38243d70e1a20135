"""What one rank has in memory before, during and after a step, padding included, from shapes alone."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.layout.layout import Layout
from refshard.layout.placements import AnyShard, Shard
from refshard.redistribute.steps import Collective, Step
from refshard.redistribute.traffic import buffer_shapes
from refshard.render.bands import GAP, Band, Kind, held_bands, shortened, single_indices
from refshard.render.grids import shows_elements, tensor_grids
from refshard.render.scene import Cell, Edge, Grid, Room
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


def _padded(buffer: Buffer, shape: Sequence[int]) -> Buffer:
    dims = [
        [*bands, Band(0, wanted - held, Kind.PADDING)] if wanted > held else bands
        for bands, held, wanted in zip(buffer.dims, buffer.shape, shape)
    ]
    return Buffer(tuple(shape), dims)


class StepBuffers:
    """The input and output of one step's collective."""

    def __init__(self, step: Step, most: int) -> None:
        self._step, self._most = step, most

    @cached_property
    def _shapes(self) -> np.ndarray:
        return buffer_shapes(self._step)

    def has_buffers(self, rank: int) -> bool:
        """Whether `rank` hands the step one padded array. In a local step or an exchange it does not."""
        step = self._step
        return step.collective not in (Collective.NONE, Collective.EXCHANGE) and rank not in step.unmerged_ranks

    def sent(self, rank: int) -> Buffer:
        shard = shard_buffer(self._step.src, rank, self._most)
        return _padded(shard, self._shapes[rank].tolist()) if self.has_buffers(rank) else shard

    def received(self, rank: int) -> Buffer:
        """The collective's output, before it is trimmed, reordered or sliced."""
        step, sent = self._step, self.sent(rank)
        shape, dims = list(sent.shape), list(sent.dims)
        if step.collective in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL):
            assert isinstance(step.after, Shard)
            shape[step.after.dim] //= step.group_size
            dims[step.after.dim] = _padded(shard_buffer(step.dst, rank, self._most), shape).dims[step.after.dim]
        if isinstance(step.before, AnyShard):
            shape[step.before.dim] *= step.group_size
            dims[step.before.dim] = self._joined(rank, step.before.dim)
        return Buffer(tuple(shape), dims)

    def _joined(self, rank: int, dim: int) -> list[Band]:
        joined = []
        for sender in shortened(group_of(self._step, rank).tolist(), self._most, None):
            if sender is None:
                joined.append(GAP)
                continue
            for place, band in enumerate(self.sent(sender).dims[dim]):
                joined.append(band._replace(sender=sender, edge=Edge.THIN if place else Edge.HEAVY))
        return joined


def group_of(step: Step, rank: int) -> np.ndarray:
    """The ranks that take part in a step together with `rank`, in coordinate order."""
    mesh = step.src.mesh
    coordinate = mesh.coordinate(rank) or ()
    return mesh.ranks[tuple(slice(None) if dim in step.mesh_dims else at for dim, at in enumerate(coordinate))].ravel()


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

    def grids(self, title: str, rank: int, buffer: Buffer, *, is_partial: bool = False) -> list[Grid]:
        """One buffer. Cells take the colour of the rank that sent them, or else of `rank`."""

        def cell_of(bands: tuple[Band, ...]) -> Cell:
            sender = next((band.sender for band in bands if band.sender is not None), rank)
            return Cell(self._text(rank, bands), (sender,), tip=f"on rank {rank}")

        # Padding may add a band or two to a dim that just fits.
        most = self.most_bands + 2
        dims = [shortened(single_indices(bands) if self.elements else bands, most, GAP) for bands in buffer.dims]
        grids = tensor_grids(title, dims, cell_of, elements=self.elements, panels=self._room.panels)
        return [dataclasses.replace(grid, rank=rank, is_partial=is_partial) for grid in grids]

    def shard_grids(self, layout: Layout, rank: int, padded: Buffer | None = None) -> list[Grid]:
        """A rank's shard, or the padded buffer that it becomes."""
        if rank >= layout.mesh.world_size or not layout.mesh.on_mesh[rank]:
            return [Grid(f"rank {rank}: off the mesh", rank=rank)]
        shape, buffer = layout.local_shape(rank), padded or shard_buffer(layout, rank, self.most_bands)
        sizes = format_sizes(shape) + ("" if buffer.shape == shape else f"→{format_shape(buffer.shape)}")
        term = ", a term" if layout.partials else ""
        return self.grids(f"rank {rank}: {sizes}{term}", rank, buffer, is_partial=bool(layout.partials))

    def _text(self, rank: int, bands: tuple[Band, ...]) -> str:
        if not self.elements:
            return format_shape(band.size for band in bands)
        index = tuple(band.start for band in bands)
        return self._value_text(rank, index) if self._value_text else str(np.ravel_multi_index(index, self._shape))
