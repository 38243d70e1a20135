"""Whatever goes by torch's idea of a shard's box: distributing a tensor, saving it and loading it."""

from collections.abc import Mapping

import numpy as np

from refshard.cases.layouts import Box, LayoutCase
from refshard.defects.dtensor.strided_shards import evenly_split_boxes
from refshard.dtypes import Array
from refshard.layout import Layout, Partial
from refshard.layout.overlap import box_slices
from refshard.layout.placements import AnyShard
from refshard.layout.reductions import partition
from refshard.layout.shard_order import encode_order
from refshard.releases import Release
from refshard_sim.conformance.replay.redistribute import cut, resized


def torch_boxes(layout: Layout, release: Release) -> list[Box]:
    """The offsets and sizes that torch computes for each rank, which read any shard order left to right."""
    encoded = encode_order(layout)
    offsets, sizes = encoded.reported_offsets(release), encoded.local_shapes
    if release.strided_is_shard and encoded.is_strided:
        offsets, sizes = evenly_split_boxes(encoded)
    return [(tuple(at), tuple(size)) for at, size in zip(offsets.tolist(), sizes.tolist())]


def replay_distribute(case: LayoutCase, array: Array) -> list[Array]:
    """Each rank's shard. A scatter deals the lowest rank's pieces in rank order, and each rank trims by coordinate."""
    mesh = case.layout.mesh
    held = dict.fromkeys(mesh.members, array)
    for mesh_dim, placement in enumerate(encode_order(case.layout).placements):
        for group in mesh.groups((mesh_dim,)):
            lowest, parts = held[min(group)], len(group)
            for at, rank in enumerate(group):
                source = lowest if case.scatter else held[rank]
                if isinstance(placement, AnyShard):
                    dealt = cut(source, placement, parts, sorted(group).index(rank) if case.scatter else at)
                    source = resized(dealt, placement.dim, cut(source, placement, parts, at).shape[placement.dim])
                held[rank] = partition(source, placement.reduce_op, parts) if isinstance(placement, Partial) else source
    return [held.get(rank, np.empty(0, array.dtype)) for rank in range(mesh.world_size)]


def _region(whole: Array, box: Box) -> Array:
    """A view, even of a 0-d array."""
    return whole[box_slices(*box)] if whole.ndim else whole


def _copy_corner(source: Array, target: Array) -> None:
    shared = box_slices([0] * source.ndim, np.minimum(source.shape, target.shape).tolist())
    target[shared] = source[shared]


def replay_save(shards: Mapping[int, Array], layout: Layout, release: Release) -> Array:
    """The tensor that a checkpoint holds, once each shard has been filed under its box."""
    whole, boxes = np.zeros(layout.shape, shards[layout.mesh.members[0]].dtype), torch_boxes(layout, release)
    for rank in sorted(layout.mesh.members, reverse=True):
        _copy_corner(shards[rank], _region(whole, boxes[rank]))
    return whole


def replay_load(whole: Array, shard: Array, saved: Layout | None, layout: Layout, rank: int, release: Release) -> Array:
    """`shard`, once each saved chunk's part of its box has been read into it."""
    loaded, (starts, sizes) = shard.copy(), torch_boxes(layout, release)[rank]
    if not layout.mesh.on_mesh[rank]:
        return loaded
    _copy_corner(_region(whole, (starts, sizes)), loaded)
    # A read as long as the shard fills it whatever its offset, which shows only where the box is longer than that.
    if saved and any(np.greater(sizes, shard.shape)):
        for at, lengths in sorted(set(torch_boxes(saved, release))):
            first, past = np.maximum(at, starts), np.minimum(np.add(at, lengths), np.add(starts, sizes))
            read = whole[box_slices(first.tolist(), np.maximum(past - first, 0).tolist())]
            offsets = np.where(np.less(read.shape, shard.shape), first - starts, 0)
            _copy_corner(read, loaded[box_slices(offsets.tolist(), read.shape)])
    return loaded
