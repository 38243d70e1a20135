"""What really crosses the wire, per rank, from shapes alone.

A collective is counted as its bandwidth-optimal form: no rank is sent a byte twice, and an all-reduce is a
reduce-scatter followed by an all-gather.
"""

import math
from typing import NamedTuple

import numpy as np

from refshard.dtypes import DType, IntArray
from refshard.errors import InputError
from refshard.layout.integers import check_byte_count
from refshard.layout.layout import Layout, split_of
from refshard.layout.overlap import LayoutOverlap
from refshard.layout.placements import AnyShard, Shard, StridedShard
from refshard.layout.splits import chunk_length, piece_length
from refshard.redistribute.exchange import Routing
from refshard.redistribute.steps import Collective, Step

MAX_MATRIX_RANKS = 4096


class Traffic(NamedTuple):
    """Bytes per rank."""

    sent: IntArray
    received: IntArray
    padding: IntArray
    """The part of `received` that is padding."""
    peak_buffer: IntArray
    """The collective's input and output buffers together."""


def buffer_shapes(step: Step) -> IntArray:
    """`(ranks, ndim)`: the padded array that each rank hands to the step's collective."""
    shapes, parts = step.whole.local_shapes.copy(), step.group_size
    if isinstance(step.before, StridedShard):
        split = split_of(step.before, step.src.mesh, step.mesh_dims[0])
        shapes[:, step.before.dim] = split.size(shapes[:, step.before.dim], 0)
    elif isinstance(step.before, Shard):
        shapes[:, step.before.dim] = chunk_length(shapes[:, step.before.dim], parts)
    if isinstance(step.after, Shard) and not isinstance(step.before, StridedShard):
        shapes[:, step.after.dim] = chunk_length(shapes[:, step.after.dim], parts) * parts
    return shapes


def _buffer_elements(step: Step) -> IntArray:
    shapes = buffer_shapes(step)
    check_byte_count(math.prod(shapes.max(axis=0).tolist()) * (step.group_size + 1) * step.dtype.itemsize)
    elements: IntArray = shapes.prod(axis=1) * step.src.mesh.on_mesh
    return elements


def _reduced_here(step: Step, elements: IntArray) -> IntArray:
    """How many of an all-reduce's elements each rank is the one to reduce."""
    mesh = step.src.mesh
    mine: IntArray = piece_length(elements, step.group_size, mesh.by_rank(mesh.axis(*step.mesh_dims)))
    return mine


def step_traffic(step: Step) -> Traffic:
    """One step's bytes."""
    traffic = Traffic(*(elements * step.dtype.itemsize for elements in _element_traffic(step)))
    if not step.unmerged:
        return traffic
    apart = np.isin(np.arange(len(traffic.sent)), list(step.unmerged_ranks))
    return Traffic(*np.where(apart, total_traffic(step.unmerged, len(apart)), traffic))


def _element_traffic(step: Step) -> tuple[IntArray, ...]:
    if step.collective is Collective.EXCHANGE:
        most_sent = int(step.src.local_numels.max()) * (step.dst.mesh.size // step.dst.num_shards)
        check_byte_count((most_sent + int(step.dst.local_numels.max())) * step.dtype.itemsize)
        exchange = Routing(step.src, step.dst)
        return exchange.sent, exchange.received, exchange.sent * 0, exchange.sent + exchange.received
    if step.collective is Collective.NONE:
        return (np.zeros(step.src.mesh.world_size, np.int64),) * 4
    buffer, parts = _buffer_elements(step), step.group_size
    if step.collective is Collective.ALL_REDUCE:
        moved = buffer + (parts - 2) * _reduced_here(step, buffer)
        return moved, moved, moved * 0, 2 * buffer
    if step.collective is Collective.ALL_GATHER:
        moved = (parts - 1) * buffer
        return moved, moved, moved - (step.whole.local_numels - step.src.local_numels), (parts + 1) * buffer
    moved = (parts - 1) * (buffer // parts)
    if step.collective is Collective.REDUCE_SCATTER:
        return moved, moved, moved - (parts - 1) * step.dst.local_numels, buffer + buffer // parts
    assert isinstance(step.before, AnyShard)
    lacked = step.dst.local_shapes.copy()
    lacked[:, step.before.dim] -= step.src.local_shapes[:, step.before.dim]
    return moved, moved, moved - lacked.prod(axis=1), 2 * buffer


def total_traffic(steps: tuple[Step, ...], world_size: int) -> Traffic:
    """Bytes over several steps. Buffers are freed between steps, so the peak is the largest one's."""
    totals = np.zeros((4, world_size), np.int64)
    for step in steps:
        bytes_ = np.array(step_traffic(step))
        check_byte_count(int(totals.max()) + int(bytes_.max()))
        ranks = totals[:, : bytes_.shape[1]]
        ranks[:3] += bytes_[:3]
        ranks[3] = np.maximum(ranks[3], bytes_[3])
    return Traffic(*totals)


def traffic_matrix(step: Step) -> IntArray:
    """`[sender, receiver]` bytes for one step."""
    world_size = max(step.src.mesh.world_size, step.dst.mesh.world_size)
    if world_size > MAX_MATRIX_RANKS:
        raise InputError(f"a traffic matrix of {world_size:,} ranks is above the limit of {MAX_MATRIX_RANKS:,}.")
    matrix = np.zeros((world_size, world_size), np.int64)
    if step.collective is Collective.EXCHANGE:
        exchange = Routing(step.src, step.dst)
        for rank in range(world_size):
            sent = exchange.sent_to(rank)
            matrix[list(sent), rank] = list(sent.values())
    elif step.collective is not Collective.NONE:
        groups, buffer = step.src.mesh.group_array(step.mesh_dims), _buffer_elements(step)
        senders, receivers = groups[:, :, None], groups[:, None, :]
        if step.collective is Collective.ALL_REDUCE:
            reduced = _reduced_here(step, buffer)
            matrix[senders, receivers] = reduced[senders] + reduced[receivers]
        else:
            share = 1 if step.collective is Collective.ALL_GATHER else step.group_size
            matrix[senders, receivers] = buffer[senders] // share
        np.fill_diagonal(matrix, 0)
    matrix *= step.dtype.itemsize
    if step.unmerged:
        apart = sorted(step.unmerged_ranks)
        matrix[apart] = np.sum([traffic_matrix(part)[apart] for part in step.unmerged], axis=0)
    return matrix


def lower_bound(src: Layout, dst: Layout, dtype: DType) -> IntArray:
    """The bytes that each rank needs and lacks. Where terms must be reduced, it lacks every element that it needs."""
    check_byte_count(dst.numel * dtype.itemsize)
    stays_partial = dst.partials if src.mesh.same_grid(dst.mesh) else {}
    reduces = any(src.mesh.shape[dim] > 1 and dim not in stays_partial for dim in src.partials)
    lacked = dst.local_numels if reduces else dst.local_numels - LayoutOverlap(src, dst).already_held()
    return np.pad(lacked, (0, max(src.mesh.world_size - len(lacked), 0))) * dtype.itemsize
