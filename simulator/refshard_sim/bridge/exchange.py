"""Showing every rank what the others hold, as pickled bytes, so that no DTensor collective has a hand in it."""

from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from refshard_sim.bridge.private import private
from refshard_sim.bridge.snapshots import Snapshot, take_snapshot

T = TypeVar("T")


def share(value: T, group: dist.ProcessGroup | None = None) -> dict[int, T]:
    """Each member's value, by global rank."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank(), value), group)
    return dict(sorted(gathered, key=lambda pair: pair[0]))


def share_over(mesh: DeviceMesh, value: T) -> dict[int, T]:
    """Each value of a mesh's ranks. Ranks off the mesh take no part, and get nothing."""
    if mesh.get_coordinate() is None:
        return {}
    if mesh.size() == dist.get_world_size():  # This also serves ranks that disagree on the mesh's shape.
        return share(value)
    values = {dist.get_rank(): value}
    for dim in range(mesh.ndim):
        values = {rank: value for part in share(values, mesh.get_group(dim)).values() for rank, value in part.items()}
    return values


class Box(NamedTuple):
    """One entry of a ShardedTensor's metadata. `rank` is None where the placement names none."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int | None


class RankShards(NamedTuple):
    """What one rank says of a ShardedTensor, and the shards that it holds."""

    shape: tuple[int, ...]
    dtype: str
    boxes: tuple[Box, ...]
    shards: list[tuple[Box, Snapshot]]


def is_sharded_tensor(value: object) -> bool:
    """Whether `value` is a ShardedTensor."""
    return isinstance(value, private("_shard.sharded_tensor:ShardedTensor"))


def share_sharded_tensor(tensor: Any) -> dict[int, RankShards]:
    """The holding of each rank of a ShardedTensor's group."""

    def box(metadata: Any) -> Box:
        return Box(tuple(metadata.shard_offsets), tuple(metadata.shard_sizes), metadata.placement.rank())

    metadata = tensor.metadata()
    dtype = str(metadata.tensor_properties.dtype).removeprefix("torch.")
    shards = [(box(shard.metadata), take_snapshot(shard.tensor)) for shard in tensor.local_shards()]
    holding = RankShards(tuple(metadata.size), dtype, tuple(map(box, metadata.shards_metadata)), shards)
    return share(holding, tensor._process_group)
