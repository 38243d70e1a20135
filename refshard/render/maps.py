"""Maps of the whole tensor: who owns each part, and who reads it from whom."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from refshard.layout.layout import Layout
from refshard.layout.splits import locate
from refshard.render.bands import Band, BandKind, global_bands, single_indices
from refshard.render.grids import CellMaker, shows_elements, tensor_grids
from refshard.render.scene import Cell, CellGrid, Edge, Room
from refshard.render.trace import holders
from refshard.text import format_ranks

_MOST_NAMED = 4


class Owners:
    """Labels a layout's cells: `2` for one owner, `0,1` for copies, `0+1` for terms that await a reduction."""

    def __init__(self, layout: Layout, *, lowest_only: bool = False) -> None:
        self._layout, self._lowest_only = layout, lowest_only
        self._piece = cache(lambda dim, index: locate(layout.shape[dim], layout.splits[dim], index)[0])
        self._of_pieces = cache(self._describe)

    def __call__(self, bands: tuple[Band, ...]) -> Cell:
        return self._of_pieces(tuple([self._piece(dim, band.start) for dim, band in enumerate(bands)]))

    def _describe(self, pieces: tuple[int, ...]) -> Cell:
        copies = holders(self._layout, pieces)
        copies = copies.min(keepdims=True) if self._lowest_only else copies[np.argsort(copies[:, 0])]
        tip = format_ranks(np.sort(copies, axis=None))
        if copies.size <= _MOST_NAMED:
            text = ",".join("+".join(map(str, terms)) for terms in copies.tolist())
            return Cell(text, tuple(copies.ravel().tolist()), tip=tip)
        first = int(copies[0, 0])
        return Cell(f"{first}{'+…' if copies.shape[1] > 1 else ''}{',…' if len(copies) > 1 else ''}", (first,), tip=tip)


def _map_bands(layout: Layout, room: Room, over: Layout | None) -> list[list[Band]]:
    """Bands for every dim, with the longest lists cut down until the cells fit the room."""
    upper = over.splits if over else [()] * layout.ndim

    def bands_of(dim: int, most: int) -> list[Band]:
        bands = global_bands(layout.shape[dim], layout.splits[dim], most, upper[dim])
        return bands if over else [band._replace(edge=Edge.THIN) for band in bands]

    if shows_elements(layout.shape, room.map_elements, room):
        return [single_indices(bands_of(dim, length), length) for dim, length in enumerate(layout.shape)]
    dims = [bands_of(dim, room.map_blocks if dim >= layout.ndim - 2 else room.panels) for dim in range(layout.ndim)]
    cells = room.map_cells // max(min(math.prod(map(len, dims[:-2])), room.panels), 1)
    is_whole = all(band.kind is BandKind.DATA for bands in dims[-2:] for band in bands)
    if not is_whole or math.prod(map(len, dims[-2:])) > cells:
        # What cannot be shown whole is better shown small.
        most = min(room.element_rows, room.map_blocks, math.isqrt(cells))
        dims[-2:] = [bands_of(dim, most) for dim in range(layout.ndim)[-2:]]
    return dims


def _map(title: str, layout: Layout, cell_of: CellMaker, room: Room, over: Layout | None = None) -> list[CellGrid]:
    elements = shows_elements(layout.shape, room.map_elements, room)
    return tensor_grids(title, _map_bands(layout, room, over), cell_of, elements=elements, panels=room.panels)


def owner_map(title: str, layout: Layout, room: Room) -> list[CellGrid]:
    """The tensor, with each part labelled by the ranks that hold it."""
    return _map(title, layout, Owners(layout), room)


def chunk_map(title: str, saved: Layout, room: Room) -> list[CellGrid]:
    """The tensor, with each part labelled by the one rank that saves it."""
    return _map(title, saved, Owners(saved, lowest_only=True), room)


def read_map(saved: Layout, wanted: Layout, room: Room) -> list[CellGrid]:
    """The saved chunks, in heavy lines, over the wanted shards."""
    writers, readers = Owners(saved, lowest_only=True), Owners(wanted)

    def cell_of(bands: tuple[Band, ...]) -> Cell:
        writer, reader = writers(bands), readers(bands)
        return Cell(f"{reader.text}←{writer.text}", reader.ranks, tip=f"{reader.tip}, from the chunk of {writer.tip}")

    return _map("", wanted, cell_of, room, over=saved)


def map_key(layouts: Sequence[Layout]) -> str:
    """How to read the labels of these layouts' maps."""
    key = []
    if any(_spread(layout, layout.replica_dims) for layout in layouts):
        key.append("Ranks joined by a comma hold copies.")
    ops = sorted({op for layout in layouts for dim, op in layout.partials.items() if _spread(layout, [dim])})
    if ops:
        key.append(f"Ranks joined by + hold terms of a pending {' and '.join(ops)}.")
    for count in sorted({layout.mesh.size // layout.num_shards for layout in layouts}):
        key += [f"A label with … names the first of {count:,} ranks."] if count > _MOST_NAMED else []
    return " ".join(key)


def _spread(layout: Layout, mesh_dims: Sequence[int]) -> bool:
    return any(layout.mesh.shape[dim] > 1 for dim in mesh_dims)


def empty_shards(layout: Layout) -> str:
    """A sentence on the ranks that a map cannot show, if there are any."""
    empty = np.flatnonzero(layout.mesh.on_mesh & (layout.local_numels == 0))
    return f"Empty: {format_ranks(empty)}." if len(empty) else ""
