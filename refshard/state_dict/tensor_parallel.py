"""The FSDP extension for tensor-parallel weights.

Such a weight is a `DistArray` on a 1-D mesh, like `mesh["tp"]`. Every data-parallel copy of it is taken to be equal.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from refshard.arrays.dist_array import DistArray, from_locals
from refshard.dtypes import Array
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE, Replicate, Shard
from refshard.layout.specs.metadata import ShardedTensorMetadata, ShardMetadata
from refshard.sharded.nested_array import NestedShardedArray
from refshard.sharded.sharded_array import LocalShard, ShardedArray, properties_of
from refshard.state_dict.fsdp import (
    FSDPExtensions,
    as_mesh,
    create_chunk_sharded_tensor,
    replicate,
    shard_rows,
    shards_by_rank,
)
from refshard.text import counted, quoted


def _check_weight(tensor: DistArray) -> None:
    if tensor.mesh.ndim != 1 or not isinstance(tensor.placements[0], Shard | Replicate):
        raise UnsupportedError(
            f"{tensor!r} is not a tensor-parallel weight, which is S(d) or R on a 1-D mesh. Put it on mesh['tp']."
        )


def create_sharded_tensor_md_from_dt(dt: DistArray) -> ShardedTensorMetadata:
    """A tensor-parallel weight's boxes. A replicated one has a single box."""
    _check_weight(dt)
    ranks = dt.mesh.members if dt.placements[0].is_shard() else dt.mesh.members[:1]
    properties = replace(properties_of(dt.local(ranks[0])), requires_grad=False)
    return ShardedTensorMetadata([_box_of(dt, rank) for rank in ranks], dt.shape, properties)


def _box_of(tensor: DistArray, rank: int) -> ShardMetadata:
    layout = tensor.layout
    return ShardMetadata(layout.offsets[rank], layout.local_shape(rank), f"rank:{rank}/{tensor.topology.device_type}")


def _group_of(rank: int, pg: Any, world_size: int) -> list[int]:
    if isinstance(pg, Mesh):
        groups = pg.groups(tuple(range(max(pg.ndim - 1, 1))))
    else:
        groups = [[rank]] if pg is None and world_size == 1 else np.atleast_2d([] if pg is None else pg).tolist()
    for group in groups:
        if rank in group:
            return group
    raise InputError(
        f"pg is {quoted(pg)}, which gives rank {rank} no data-parallel group. Pass the whole mesh, with the "
        "tensor-parallel dim last, or a list of groups."
    )


class DTensorExtensions(FSDPExtensions):
    """Torch's extension for FSDP over tensor parallelism. Unlike torch's, it is right for uneven shards."""

    def __init__(self, device_handle: object = None) -> None:
        self.device_handle = device_handle

    def pre_flatten_transform(self, tensor: Any) -> tuple[Any, Layout | None]:
        """A `DistArray`'s shards, indexed by rank, and its layout."""
        return (tensor.locals(), tensor.layout) if isinstance(tensor, DistArray) else (tensor, None)

    def post_unflatten_transform(self, tensor: Any, param_extension: Layout) -> DistArray:
        return from_locals(tensor, param_extension)

    def chunk_tensor(
        self, tensor: Any, world_size: int, num_devices_per_node: int = 1, pg: Any = None, device: str | None = None
    ) -> ShardedArray | NestedShardedArray:
        """Chunk each tensor-parallel shard over its data-parallel group. `pg` is the whole mesh, or those groups."""
        if isinstance(tensor, DistArray):
            metadata = create_sharded_tensor_md_from_dt(tensor)
            outer = [LocalShard(tensor.local(rank), _box_of(tensor, rank)) for rank in tensor.mesh.members]
        elif isinstance(tensor, ShardedArray):
            metadata = tensor.metadata()
            metadata = replace(metadata, tensor_properties=replace(metadata.tensor_properties, requires_grad=False))
            outer = [
                LocalShard(tensor.local_tensor(rank), tensor.local_shards(rank)[0].metadata)
                for rank in tensor.process_group
            ]
        else:
            return create_chunk_sharded_tensor(tensor, world_size, num_devices_per_node, pg)
        groups = [_group_of(shard.metadata.rank, pg, world_size) for shard in outer]
        if len({group[0] for group in groups}) < len(groups):
            raise InputError(
                f"pg is {quoted(pg)}, which puts two tensor-parallel ranks in one group. Give each its own."
            )
        inner = [
            LocalShard(
                create_chunk_sharded_tensor(shard.tensor, world_size, num_devices_per_node, group), shard.metadata
            )
            for shard, group in zip(outer, groups)
        ]
        return NestedShardedArray(metadata, inner)

    def chunk_dtensor(self, tensor: Any, device_mesh: Mesh) -> DistArray:
        """On the whole mesh: a plain tensor gets `S(0)` first; a weight gets `S(0)` and then its own placement last."""
        mesh = as_mesh(device_mesh)
        if mesh.ndim < 2:
            raise InputError(f"mesh {mesh} has 1 dim. Pass the whole mesh, with the tensor-parallel dim last.")
        if not isinstance(tensor, DistArray):
            return shard_rows(tensor, mesh, 0)
        _check_weight(tensor)
        if tensor.mesh.size != mesh.shape[-1]:
            raise InputError(
                f"the weight is on {counted(tensor.mesh.size, 'rank')}, but mesh {mesh} ends in a dim of "
                f"{mesh.shape[-1]}. Put the tensor-parallel dim last."
            )
        leading = [REPLICATE] * (mesh.ndim - 2)
        layout = Layout(tensor.shape, mesh, [*leading, REPLICATE, *tensor.placements])
        pieces = [tensor.local(rank) for rank in tensor.mesh.members]
        shards = {rank: piece for group in mesh.groups((mesh.ndim - 1,)) for rank, piece in zip(group, pieces)}
        copies = DistArray(layout, shards, tensor.topology, tensor.torch)
        return copies.redistribute([*leading, Shard(0), *tensor.placements])

    def pre_load_state_dict_transform(self, tensor: Any) -> tuple[Any, list[list[LocalShard]]]:
        """Unwrap one level. For a nested array the first result lists each rank's inner `ShardedArray`."""
        shards = shards_by_rank(tensor)
        if not isinstance(tensor, NestedShardedArray):
            return tensor, shards
        inner = [held[0].tensor if held else None for held in shards]
        return inner, [array.local_shards(rank) if array else [] for rank, array in enumerate(inner)]

    def all_gather_dtensor(self, tensor: DistArray, parent_mesh: Mesh | None) -> list[Array]:
        """Replicate every mesh dim but the last, which leaves each rank its tensor-parallel shard."""
        return replicate(tensor, parent_mesh, range(parent_mesh.ndim - 1) if isinstance(parent_mesh, Mesh) else ())
