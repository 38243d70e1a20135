"""The picture of a layout, an array and a load."""

from typing import TYPE_CHECKING

import numpy as np

from refshard.dtypes import Array
from refshard.layout.layout import Layout
from refshard.render.buffers import BufferPainter, ValueText
from refshard.render.maps import chunk_map, empty_shards, map_key, owner_map, read_map
from refshard.render.scene import Frame, Picture, Room, Section
from refshard.render.trace import local_index
from refshard.render.wording import describe_layout, describe_reads, how_many_shown, sentences, some_of

if TYPE_CHECKING:
    from refshard.arrays import DistArray
    from refshard.reads.plan import ReadPlan


def _shards(caption: str, layout: Layout, painter: BufferPainter, room: Room, only: int | None) -> Section:
    ranks = some_of(np.flatnonzero(layout.mesh.on_mesh), room.ranks) if only is None else [only]
    grids = [grid for rank in ranks for grid in painter.shard_grids(layout, rank)]
    return Section(sentences(caption, painter.key, how_many_shown(ranks, layout.mesh.size)), grids)


def _layout_frame(layout: Layout, room: Room, only: int | None, value_text: ValueText | None = None) -> Frame:
    caption = sentences("The ranks that hold each part.", map_key([layout]), empty_shards(layout))
    sections = [Section(caption, owner_map("", layout, room))]
    painter = BufferPainter(layout.shape, room, value_text)
    if painter.elements or not room.is_brief:
        sections.append(_shards("Each rank's shard.", layout, painter, room, only))
    return Frame("", sections)


def layout_picture(layout: Layout, room: Room, only: int | None) -> Picture:
    return Picture(describe_layout(layout), [_layout_frame(layout, room, only)])


def array_picture(array: "DistArray", room: Room, only: int | None) -> Picture:
    """A layout's picture, with the values that each rank has."""

    def value_text(rank: int, index: tuple[int, ...]) -> str:
        return _format_value(array.local(rank)[local_index(array.layout, index)])

    return Picture(describe_layout(array.layout, array.dtype), [_layout_frame(array.layout, room, only, value_text)])


def _format_value(value: Array) -> str:
    plain = value.item()
    return f"{plain:.4g}" if isinstance(plain, float | complex) else str(plain)


def reads_picture(plan: "ReadPlan", room: Room, only: int | None) -> Picture:
    saved, wanted = plan.saved, plan.wanted
    caption = sentences(
        "Saved chunks, in heavy lines, over the wanted shards. In 1←2, rank 1 reads from the chunk that rank 2 saved.",
        map_key([wanted]),
        empty_shards(wanted),
    )
    sections = [Section(caption, read_map(saved, wanted, room))]
    if not room.is_brief:
        maps = [*chunk_map("saved by", saved, room), *owner_map("wanted by", wanted, room)]
        shards = _shards("Loaded shards.", wanted, BufferPainter(wanted.shape, room), room, only)
        sections += [Section("The two grids apart.", maps), shards]
    return Picture(describe_reads(plan), [Frame("", sections)])
