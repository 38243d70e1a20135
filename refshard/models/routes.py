"""Who sends what to whom when one kind of tensor moves by direct exchange.

A rank takes each part of its new shard from itself, else from the next rank of its host that has it, else from one
copy elsewhere. Only pairs of ranks that share a host are ever listed, so totals cost little however many pairs meet.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import IntArray, same_size_dtype
from refshard.layout.overlap import Blocks, LayoutOverlap, holders_of
from refshard.layout.segments import SparseTable, run_starts, sum_by
from refshard.layout.splits import to_global
from refshard.models.kinds import Group, Placed, TensorKind
from refshard.models.links import Links


class BoxTransfer(NamedTuple):
    """A box of `lengths` that goes from `source_offsets` in the sender's shard to `target_offsets` in the receiver's.

    `offsets` says where it is in the whole tensor.
    """

    key: str
    sender: int
    receiver: int
    offsets: tuple[int, ...]
    source_offsets: tuple[int, ...]
    target_offsets: tuple[int, ...]
    lengths: tuple[int, ...]
    bytes: int


class ExchangeBytes(NamedTuple):
    """Bytes per rank: near is within a host, and far is between hosts."""

    near_sent: IntArray
    near_received: IntArray
    far_sent: IntArray
    far_received: IntArray


class _Side:
    """Which shard each rank of the world holds. A *cell* is a distinct shard, and its holders are its *copies*."""

    def __init__(self, placed: Placed, links: Links) -> None:
        layout, self.ranks, self._host_size = placed.layout, placed.parts.ranks, links.host_size
        self.layout, (self.part, self.position) = layout, placed.parts.locate(links.world_size)
        self.pieces = [placed.by_position(of_dim)[self.position] for of_dim in layout.pieces.T]
        self.holders: IntArray = layout.mesh.positions[holders_of(layout)]
        """`(cells, copies)`: positions in a part."""
        self.cell, self.copy = np.empty((2, layout.mesh.size), np.int64)
        self.cell[self.holders], self.copy[self.holders] = np.indices(self.holders.shape)
        self.shard = np.where(self.part < 0, -1, self.part * len(self.holders) + self.cell[self.position])

    def stand_in(self, rank: int) -> int:
        """The rank of `layout` that is in `rank`'s position."""
        return int(self.layout.mesh.ranks.flat[self.position[rank]])

    @cached_property
    def _previous_holder(self) -> IntArray:
        """The rank before each, round its host, that holds the same shard. That is itself if no other does."""
        hosts = np.arange(len(self.shard)) // self._host_size
        order = np.lexsort((self.shard, hosts))
        firsts = run_starts(hosts[order], self.shard[order])
        before = np.roll(order, 1)
        before[firsts] = order[np.append(firsts[1:], len(order)) - 1]
        previous = np.empty_like(order)
        previous[order] = before
        return previous

    @cached_property
    def gap(self) -> IntArray:
        """How many steps round its host each rank is after the previous holder of its shard, and 0 if it has none."""
        steps: IntArray = (np.arange(len(self.shard)) - self._previous_holder - 1) % self._host_size + 1
        return steps * (self.part >= 0)

    @property
    def is_first_on_host(self) -> IntArray:
        return (self._previous_holder >= np.arange(len(self.shard))).astype(np.int64)


class Routes:
    """The exchange of one kind of tensor."""

    def __init__(self, kind: TensorKind, links: Links) -> None:
        self._kind, self._links = kind, links
        self._src, self._dst = (_Side(placed, links) for placed in kind.sides)
        self._overlap = LayoutOverlap(self._src.layout, self._dst.layout)

    @cached_property
    def _copy_asked(self) -> IntArray:
        """By position in the target: which copy on another host to ask. A Latin square spreads the load."""
        src, dst = self._src, self._dst
        on_src = np.full(self._links.world_size, -1)
        on_src[src.layout.mesh.ranks.ravel()] = src.cell + src.copy
        turn = on_src[dst.layout.mesh.ranks.ravel()]
        return np.asarray(np.where(turn < 0, dst.cell + dst.copy, turn) % src.holders.shape[1])

    def _mates(self, ranks: IntArray, step: int) -> IntArray:
        """The rank `step` further round each rank's host, or -1 where the last host has none."""
        size = self._links.host_size
        mates = ranks + step - size * (self._links.place_on_host[ranks] >= size - step)
        return np.where(mates < self._links.world_size, mates, -1)

    def _far_senders(self, parts: IntArray | int, cells: IntArray, receivers: IntArray) -> IntArray:
        copies = self._copy_asked[self._dst.position[receivers]]
        return np.asarray(self._src.ranks[parts, self._src.holders[cells, copies]])

    def _senders(self, part: int, cells: IntArray, receivers: IntArray) -> IntArray:
        """Who sends each cell of a source part to each receiver."""
        senders, shards = self._far_senders(part, cells, receivers), part * len(self._src.holders) + cells
        for step in reversed(range(self._links.host_size)):
            mates = self._mates(receivers, step)
            senders = np.where((mates >= 0) & (self._src.shard[mates] == shards), mates, senders)
        return senders

    @cached_property
    def totals(self) -> ExchangeBytes:
        """As if every byte came from another host, then corrected by what each rank's own host has."""
        src, dst, kind, world_size = self._src, self._dst, self._kind, self._links.world_size
        labels, taken = np.zeros((2, world_size), np.int64)
        labels[dst.layout.mesh.ranks.ravel()] = self._copy_asked
        taken[self._overlap.holders] = self._overlap.count_taken(labels, src.holders.shape[1])
        far_sent, far_received = kind.total(0, taken, world_size), kind.total(1, dst.layout.local_numels, world_size)
        near_sent, near_received = np.zeros((2, world_size), np.int64)
        for step, senders, receivers, shared in self._within_hosts():
            far_received[receivers] -= shared
            spared = self._far_senders(src.part[senders], src.cell[src.position[senders]], receivers)
            np.subtract.at(far_sent, spared, shared)
            if step:
                near_sent[senders] += shared
                near_received[receivers] += shared
        return ExchangeBytes(near_sent, near_received, far_sent, far_received)

    def _within_hosts(self) -> Iterator[tuple[int, IntArray, IntArray, IntArray]]:
        """For each step round a host, the senders that far from their receivers, the receivers, and the bytes."""
        src, dst, (sources, targets) = self._src, self._dst, self._kind.parts
        pairs, which = np.unique(sources * len(dst.ranks) + targets, return_inverse=True)
        per_element = sum_by(which, self._kind.weights, len(pairs))
        weights = SparseTable((len(src.ranks), len(dst.ranks)), *np.divmod(pairs, len(dst.ranks)), per_element)
        members = np.flatnonzero(dst.part >= 0)
        for step in range(src.gap.max()):
            mates = self._mates(members, step)
            is_nearest = (mates >= 0) & (src.gap[mates] > step)
            senders, receivers = mates[is_nearest], members[is_nearest]
            shared = weights.at(src.part[senders], dst.part[receivers])
            for dim, held, needed in zip(self._overlap.dims, src.pieces, dst.pieces):
                some = np.flatnonzero(shared)
                senders, receivers = senders[some], receivers[some]
                shared = shared[some] * dim.shared_length(held[senders], needed[receivers])
            yield step, senders, receivers, shared

    @property
    def needed_from_afar(self) -> IntArray:
        """The bytes that must reach each host from others, counted at one rank of it that needs them."""
        return self.totals.far_received * self._dst.is_first_on_host

    @property
    def box_count(self) -> int:
        """How many boxes all ranks take, those that they keep included."""
        copies = len(self._dst.holders.T)
        return len(self._kind.keys) * copies * math.prod(len(dim.length) for dim in self._overlap.dims)

    def taken_by(self, rank: int) -> Iterator[BoxTransfer]:
        """The boxes that make up `rank`'s new shards."""
        if not (groups := [group for group in self._kind.groups if group.parts[1] == self._dst.part[rank]]):
            return
        blocks = self._overlap.blocks(self._dst.stand_in(rank))
        boxes = _global_offsets(self._dst, rank, blocks), blocks.source_offsets, blocks.target_offsets, blocks.lengths
        receivers = np.full(len(blocks.cells), rank)
        for group in groups:
            yield from _transfers(group, self._senders(group.parts[0], blocks.cells, receivers), receivers, *boxes)

    def given_by(self, rank: int) -> Iterator[BoxTransfer]:
        """The boxes that `rank` takes from its old shards, for others or for itself."""
        if not (groups := [group for group in self._kind.groups if group.parts[0] == self._src.part[rank]]):
            return
        blocks = self._reverse_overlap.blocks(self._src.stand_in(rank))
        boxes = _global_offsets(self._src, rank, blocks), blocks.target_offsets, blocks.source_offsets, blocks.lengths
        cell = self._src.cell[self._src.position[[rank]]]
        for group in groups:
            needing = self._dst.ranks[group.parts[1], self._dst.holders[blocks.cells]]
            rows, copies = np.nonzero(self._senders(group.parts[0], cell, needing) == rank)
            yield from _transfers(group, np.full(len(rows), rank), needing[rows, copies], *(box[rows] for box in boxes))

    @cached_property
    def _reverse_overlap(self) -> LayoutOverlap:
        return LayoutOverlap(self._dst.layout, self._src.layout)


def _global_offsets(side: _Side, rank: int, blocks: Blocks) -> IntArray:
    """Where the blocks of `rank`'s shard are in the whole tensor."""
    layout, offsets = side.layout, blocks.target_offsets.copy()
    coordinate = layout.mesh.coordinate(side.stand_in(rank)) or ()
    for dim, (length, chain) in enumerate(zip(layout.shape, layout.splits)):
        offsets[:, dim] = to_global(length, chain, coordinate, offsets[:, dim])
    return offsets


def _transfers(group: Group, senders: IntArray, receivers: IntArray, *boxes: IntArray) -> Iterator[BoxTransfer]:
    sizes = boxes[-1].prod(axis=1) * same_size_dtype(group.dtype).itemsize
    rows = list(zip(senders.tolist(), receivers.tolist(), *(map(tuple, box.tolist()) for box in boxes), sizes.tolist()))
    return (BoxTransfer(key, *row) for key in group.keys for row in rows)
