"""FSDP's extension hooks. A hook answers for every rank at once, so none takes torch's `rank` argument."""

import abc
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refshard.arrays.dist_array import DistArray, distribute
from refshard.arrays.shards import copied
from refshard.dtypes import Array
from refshard.errors import InputError, UnsupportedError
from refshard.layout.integers import as_int
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE, Shard
from refshard.layout.specs.chunks import chunk_shards
from refshard.layout.specs.devices import GroupLike, as_device, as_group, device_type
from refshard.layout.specs.metadata import ShardedTensorMetadata
from refshard.sharded.placed import Traits, array_traits, labelled
from refshard.sharded.sharded_array import LocalShard, ShardedArray, properties_of, region
from refshard.sharded.tensors import Sharded
from refshard.state_dict.world import ranks_needed
from refshard.text import counted, quoted


class FSDPExtensions(abc.ABC):
    """How FSDP handles a tensor that something else has already split. `check_extension` tests a subclass."""

    @abc.abstractmethod
    def pre_flatten_transform(self, tensor: Any) -> tuple[Any, Any]:
        """What FSDP should flatten, and a value with which to undo that. With None, FSDP keeps the original."""

    @abc.abstractmethod
    def post_unflatten_transform(self, tensor: Any, param_extension: Any) -> Any:
        """Undo `pre_flatten_transform`."""

    @abc.abstractmethod
    def chunk_tensor(
        self, tensor: Any, world_size: int, num_devices_per_node: int, pg: Any, device: str | None = None
    ) -> Any:
        """Cut the tensor over FSDP's ranks, as a `ShardedArray`."""

    @abc.abstractmethod
    def chunk_dtensor(self, tensor: Any, device_mesh: Mesh) -> DistArray:
        """Cut the tensor over FSDP's ranks, as a `DistArray`."""

    @abc.abstractmethod
    def pre_load_state_dict_transform(self, tensor: Any) -> tuple[Any, list[list[LocalShard]]]:
        """The tensor that FSDP loads from, and each rank's shards of it."""

    @abc.abstractmethod
    def all_gather_dtensor(self, tensor: DistArray, parent_mesh: Mesh | None) -> list[Array]:
        """Each rank's tensor once FSDP's cut is undone."""


_registered: list[FSDPExtensions | None] = [None]


def set_fsdp_extensions(flattener: FSDPExtensions | None) -> None:
    """Register an extension. As in torch, the dispatchers ignore it, and use only the one that they are passed."""
    if not isinstance(flattener, FSDPExtensions | None):
        raise InputError(f"{quoted(flattener)} is not an extension. Give an instance of a subclass of FSDPExtensions.")
    _registered[0] = flattener


def get_fsdp_extensions() -> FSDPExtensions | None:
    """What `set_fsdp_extensions` last stored."""
    return _registered[0]


def plain_copy(tensor: ArrayLike | DistArray | Sharded) -> Array:
    if isinstance(tensor, DistArray | Sharded):
        raise UnsupportedError(
            f"{tensor!r} is already distributed, which needs an extension. Pass DTensorExtensions()."
        )
    return copied(tensor, "the tensor")


def as_mesh(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise InputError(f"the mesh must be a Mesh, not {quoted(mesh)}. The model's hooks take no rank: leave it out.")
    return mesh


def create_chunk_sharded_tensor(
    tensor: ArrayLike, world_size: int, num_devices_per_node: int = 1, pg: GroupLike = None, device: str | None = None
) -> ShardedArray:
    """Rows in equal chunks, with nothing sent. Ranks past the last row get no shard, unless there are no rows."""
    whole, traits = plain_copy(tensor), array_traits(tensor) if isinstance(tensor, np.ndarray) else Traits()
    if min(as_int(world_size, "world_size"), as_int(num_devices_per_node, "num_devices_per_node")) < 1:
        raise InputError(
            f"world_size is {world_size} and num_devices_per_node is {num_devices_per_node}, but each must be 1 or "
            "more. The model's hooks take no rank: leave it out."
        )
    group = as_group(pg, world_size)
    if len(group) != world_size:
        raise InputError(f"world_size is {world_size}, but pg has {counted(len(group), 'rank')}. Make them equal.")
    if not whole.ndim:
        raise InputError("a 0-d tensor has no rows to chunk. Reshape it to one dim.")
    kind = device_type(as_device(device or traits.device))
    places = [f"rank:{rank}/{kind}" + ("" if kind == "cpu" else f":{rank % num_devices_per_node}") for rank in group]
    shards = [shard for shard in chunk_shards(whole.shape, 0, places) if shard.shard_sizes[0] or not len(whole)]
    properties = replace(properties_of(whole), pin_memory=traits.pin_memory)
    tensors = [labelled(region(whole, shard), Traits(shard.device)) for shard in shards]
    return ShardedArray(ShardedTensorMetadata(shards, whole.shape, properties), tensors, group)


def shard_rows(tensor: ArrayLike, mesh: Mesh, mesh_dim: int) -> DistArray:
    placements = [Shard(0) if dim == mesh.dim(mesh_dim) else REPLICATE for dim in range(mesh.ndim)]
    return distribute(plain_copy(tensor), mesh, placements)


def replicate(tensor: DistArray, parent_mesh: Mesh | None, mesh_dims: Iterable[int]) -> list[Array]:
    if not isinstance(tensor, DistArray):
        raise InputError(f"{quoted(tensor)} is not a DistArray. Give what chunk_dtensor returned.")
    if not isinstance(parent_mesh, Mesh) or not parent_mesh.same_grid(tensor.mesh):
        raise InputError(f"parent_mesh is {quoted(parent_mesh)}, but the tensor is on {tensor.mesh!r}. Pass that mesh.")
    dims = {tensor.mesh.dim(dim) for dim in mesh_dims}
    return tensor.redistribute(
        [REPLICATE if dim in dims else placement for dim, placement in enumerate(tensor.placements)]
    ).locals()


def shards_by_rank(tensor: Any) -> list[list[LocalShard]]:
    if not isinstance(tensor, Sharded):
        raise InputError(f"{quoted(tensor)} is not a ShardedArray. Give what chunk_tensor returned.")
    return [tensor.local_shards(rank) for rank in range(ranks_needed(tensor))]


def ext_pre_flatten_transform(tensor: Any, fsdp_extension: FSDPExtensions | None = None) -> tuple[Any, Any]:
    """The extension's result, unless there is no extension or its value is None: then `(tensor, None)`."""
    changed, value = fsdp_extension.pre_flatten_transform(tensor) if fsdp_extension is not None else (tensor, None)
    return (tensor, None) if value is None else (changed, value)


def ext_post_unflatten_transform(
    tensor: Any, param_extension: Any, fsdp_extension: FSDPExtensions | None = None
) -> Any:
    """The extension's result, unless there is no extension or the value is None: then `tensor`."""
    if fsdp_extension is None or param_extension is None:
        return tensor
    return fsdp_extension.post_unflatten_transform(tensor, param_extension)


def ext_chunk_tensor(
    tensor: Any,
    world_size: int,
    num_devices_per_node: int = 1,
    pg: Any = None,
    fsdp_extension: FSDPExtensions | None = None,
) -> Any:
    """By default, `create_chunk_sharded_tensor`."""
    chunk = create_chunk_sharded_tensor if fsdp_extension is None else fsdp_extension.chunk_tensor
    return chunk(tensor, world_size, num_devices_per_node, pg)


def ext_chunk_dtensor(tensor: Any, device_mesh: Mesh, fsdp_extension: FSDPExtensions | None = None) -> DistArray:
    """By default, `S(0)` on the last mesh dim and replicas along the others."""
    if fsdp_extension is not None:
        return fsdp_extension.chunk_dtensor(tensor, device_mesh)
    return shard_rows(tensor, as_mesh(device_mesh), -1)


def ext_pre_load_state_dict_transform(
    tensor: Any, fsdp_extension: FSDPExtensions | None = None
) -> tuple[Any, list[list[LocalShard]]]:
    """By default, a `ShardedArray` and each rank's shards."""
    if fsdp_extension is not None:
        return fsdp_extension.pre_load_state_dict_transform(tensor)
    return tensor, shards_by_rank(tensor)


def ext_all_gather_dtensor(
    tensor: DistArray, parent_mesh: Mesh | None, fsdp_extension: FSDPExtensions | None = None
) -> list[Array]:
    """By default, each rank's tensor once the last mesh dim is replicated."""
    if fsdp_extension is not None:
        return fsdp_extension.all_gather_dtensor(tensor, parent_mesh)
    return replicate(tensor, parent_mesh, [-1])
