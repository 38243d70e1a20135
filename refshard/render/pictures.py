"""The picture of a layout, an array, a redistribute and a load."""

from typing import TYPE_CHECKING

import numpy as np

from refshard.dtypes import Array
from refshard.layout.layout import Layout
from refshard.reads.plan import ReadPlan
from refshard.redistribute.plan import RedistributePlan
from refshard.render.buffers import BufferPainter, ValueText
from refshard.render.maps import chunk_map, empty_shards, map_key, owner_map, read_map
from refshard.render.scene import Frame, Picture, Room, Section
from refshard.render.steps import step_frame
from refshard.render.trace import local_index
from refshard.render.wording import describe_layout, describe_reads, describe_redistribute, sentences, some_of

if TYPE_CHECKING:
    from refshard.arrays import DistArray


def _layout_frame(layout: Layout, room: Room, only: int | None, value_text: ValueText | None = None) -> Frame:
    caption = sentences("The ranks that hold each part.", map_key([layout]), empty_shards(layout))
    sections = [Section(caption, owner_map("", layout, room))]
    painter = BufferPainter(layout.shape, room, value_text)
    if painter.elements or not room.is_brief:
        ranks = some_of(np.flatnonzero(layout.mesh.on_mesh), room.ranks) if only is None else [only]
        shown = f"{len(ranks)} of {layout.mesh.size:,} ranks are shown." if len(ranks) < layout.mesh.size else ""
        grids = [grid for rank in ranks for grid in painter.shard_grids(layout, rank)]
        sections.append(Section(sentences("Each rank's shard.", painter.key, shown), grids))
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


def redistribute_picture(plan: RedistributePlan, room: Room, only: int | None) -> Picture:
    painter = BufferPainter(plan.src.shape, room)
    frames = [step_frame(number, step, painter, room, only) for number, step in enumerate(plan.steps, 1)]
    if not (room.is_brief and frames):
        maps = [*owner_map(f"from {plan.src}", plan.src, room), *owner_map(f"to {plan.dst}", plan.dst, room)]
        caption = sentences("The ranks that hold each part.", map_key([plan.src, plan.dst]))
        frames.insert(0, Frame("Start and end", [Section(caption, maps)]))
    return Picture(describe_redistribute(plan), frames)


def reads_picture(plan: ReadPlan, room: Room, only: int | None) -> Picture:
    saved, wanted = plan.saved, plan.wanted
    caption = sentences(
        "Saved chunks, in heavy lines, over the wanted shards. In 1←2, rank 1 reads from the chunk that rank 2 saved.",
        map_key([wanted]),
        empty_shards(wanted),
    )
    sections = [Section(caption, read_map(saved, wanted, room))]
    if not room.is_brief:
        maps = [*chunk_map("saved by", saved, room), *owner_map("wanted by", wanted, room)]
        painter = BufferPainter(wanted.shape, room)
        ranks = some_of(np.flatnonzero(wanted.mesh.on_mesh), room.ranks) if only is None else [only]
        shards = [grid for rank in ranks for grid in painter.shard_grids(wanted, rank)]
        sections += [Section("The two grids apart.", maps), Section(sentences("Loaded shards.", painter.key), shards)]
    return Picture(describe_reads(plan), [Frame("", sections)])
