"""The picture of a redistribute: each step's buffers before, on arrival and after, and who sends how much to whom."""

import numpy as np

from refshard.dtypes import IntArray
from refshard.redistribute.exchange import Routing
from refshard.redistribute.plan import RedistributePlan
from refshard.redistribute.steps import Collective, Step
from refshard.redistribute.traffic import MAX_MATRIX_RANKS, traffic_matrix
from refshard.render.bands import BandKind
from refshard.render.buffers import BufferPainter
from refshard.render.maps import map_key, owner_map
from refshard.render.scene import Cell, CellGrid, Edge, Frame, Picture, Room, Section, Tick
from refshard.render.step_buffers import StepBuffers, group_of
from refshard.render.wording import (
    describe_redistribute,
    format_mesh_dims,
    format_sizes,
    how_many_shown,
    ranks_on,
    sentences,
    some_of,
)
from refshard.text import format_bytes, format_ranks

_FEW_RANKS = 4
_SAME_FOR_THE_GROUP = (Collective.ALL_GATHER, Collective.ALL_REDUCE)


def _step_frame(number: int, step: Step, painter: BufferPainter, room: Room, only: int | None) -> Frame:
    """One step, for all ranks or for a telling few. With `only`, just that rank's buffers."""
    members = ranks_on(step.src.mesh, step.dst.mesh)
    peers = _telling_ranks(step, members, room.ranks, only)
    is_cramped = room.is_brief and not painter.elements and len(peers) > _FEW_RANKS
    ranks = some_of(peers, _FEW_RANKS - 1 if is_cramped else room.ranks) if only is None else [only]
    buffers = StepBuffers(step, painter.most_bands)
    sent = {rank: buffers.sent(rank) for rank in ranks if _is_member(step, rank)}
    is_padded = any(
        band.kind is BandKind.PADDING for buffer in sent.values() for bands in buffer.dims for band in bands
    )
    apart = sorted(step.unmerged_ranks)
    before = sentences(
        f"Before, with padding{' as dots' if painter.elements else ''}." if is_padded else "Before.",
        painter.key if number == 1 else "",
        how_many_shown(ranks, len(members)),
        f"One mesh dim at a time, not merged: {format_ranks(apart)}." if apart else "",
    )
    sections = [
        Section(before, [grid for rank in ranks for grid in painter.shard_grids(step.src, rank, sent.get(rank))]),
        *_arrivals(step, buffers, painter, list(sent)),
        Section("After.", [grid for rank in ranks for grid in painter.shard_grids(step.dst, rank)]),
        *_traffic(step, peers),
    ]
    where = format_mesh_dims(step.src.mesh, step.mesh_dims)
    return Frame(f"Step {number}: {step.action} on {where}, {step.src} to {step.dst}", sections)


def _is_member(step: Step, rank: int) -> bool:
    return rank < step.src.mesh.world_size and bool(step.src.mesh.on_mesh[rank])


def _telling_ranks(step: Step, members: IntArray, most: int, only: int | None) -> list[int]:
    """All of a few ranks. Of many, some that talk to each other."""
    if len(members) <= most or step.collective is Collective.EXCHANGE:
        ranks = some_of(members, most)
    else:
        through = [only] if only is not None and _is_member(step, only) else step.src.mesh.ranks.flat[[0, -1]].tolist()
        groups = [group_of(step, rank) for rank in through[: 1 if 2 * step.group_size > most else 2]]
        ranks = some_of(np.flatnonzero(np.bincount(np.concatenate(groups))), most)
    return ranks if only is None or only in ranks else sorted([*ranks[:-1], only])


def _arrivals(step: Step, buffers: StepBuffers, painter: BufferPainter, ranks: list[int]) -> list[Section]:
    """The collective's output, where it shows something that the result does not."""
    shared = step.collective in _SAME_FOR_THE_GROUP
    receivers = [rank for rank in ranks if buffers.has_buffers(rank)]
    if shared:
        receivers = sorted({int(group_of(step, rank)[0]): rank for rank in reversed(receivers)}.values())
    received = {rank: buffers.received(rank) for rank in receivers}
    reduces = step.before.is_partial()
    if not received or (
        reduces and all(buffer.shape == step.dst.local_shape(rank) for rank, buffer in received.items())
    ):
        return []
    grids = []
    for rank, buffer in received.items():
        who = format_ranks(np.sort(group_of(step, rank))) if shared else f"rank {rank}"
        grids += painter.grids(f"{who}: {format_sizes(buffer.shape)}", rank, buffer, is_partial=bool(step.dst.partials))
    return [Section("Reduced, before trimming." if reduces else "As it arrives.", grids)]


def _bytes_between(step: Step, ranks: list[int]) -> list[list[int]]:
    if step.collective is not Collective.EXCHANGE:
        between: list[list[int]] = traffic_matrix(step)[np.ix_(ranks, ranks)].tolist()
        return between
    # The whole matrix of an exchange walks every pair of ranks.
    exchange = Routing(step.src, step.dst)
    columns = [exchange.sent_to(rank) for rank in ranks]
    return [[column.get(sender, 0) * step.dtype.itemsize for column in columns] for sender in ranks]


def _traffic(step: Step, ranks: list[int]) -> list[Section]:
    if step.collective is Collective.NONE:
        return [Section("Nothing is sent.")]
    world_size = max(step.src.mesh.world_size, step.dst.mesh.world_size)
    if world_size > MAX_MATRIX_RANKS:
        return [Section(f"The traffic matrix is drawn for up to {MAX_MATRIX_RANKS:,} ranks.")]
    ranks = [rank for rank in ranks if rank < world_size]
    cells = [
        [
            Cell(format_bytes(count).replace(" ", ""), (sender,), tip=f"{count:,} bytes from {sender} to {receiver}")
            if count
            else Cell("-")
            for receiver, count in zip(ranks, row)
        ]
        for sender, row in zip(ranks, _bytes_between(step, ranks))
    ]
    rows, columns = ([Tick(f"{word} {rank}", Edge.NONE) for rank in ranks] for word in ("from", "to"))
    return [Section("Traffic.", [CellGrid("", rows, columns, cells)])]


def redistribute_picture(plan: RedistributePlan, room: Room, only: int | None) -> Picture:
    painter = BufferPainter(plan.src.shape, room)
    frames = [_step_frame(number, step, painter, room, only) for number, step in enumerate(plan.steps, 1)]
    if not (room.is_brief and frames):
        maps = [*owner_map(f"from {plan.src}", plan.src, room), *owner_map(f"to {plan.dst}", plan.dst, room)]
        caption = sentences("The ranks that hold each part.", map_key([plan.src, plan.dst]))
        frames.insert(0, Frame("Start and end", [Section(caption, maps)]))
    return Picture(describe_redistribute(plan), frames)
