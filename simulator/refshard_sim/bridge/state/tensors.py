"""Building torch's tensors from plain Python values, and describing them as such."""

import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from refshard.layout import Mesh
from refshard_sim.bridge.meshes import device_mesh
from refshard_sim.bridge.private import private


def mesh_of(ranks: list[Any]) -> Any:
    """Torch 2.7 finds a slice's root by equality, so each shape of mesh gets names of its own."""
    mesh = Mesh(ranks=ranks)
    return device_mesh(Mesh(names=[f"dim{dim}of{mesh}" for dim in range(mesh.ndim)], ranks=ranks))


def group_of(ranks: list[int]) -> Any:
    mesh = mesh_of(ranks)
    return mesh.get_group() if dist.get_rank() in ranks else None


def attempt(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (ValueError, RuntimeError):
        return "refused"


def build_plain(recipe: SimpleNamespace) -> Any:
    data = torch.tensor(recipe.values, dtype=getattr(torch, recipe.dtype)).reshape(recipe.shape)
    return torch.empty_permuted(data.shape, recipe.order, dtype=data.dtype, device=recipe.device).copy_(data)


def build_placement(name: str, *arguments: Any) -> Any:
    if name == "StridedShard":
        return private("tensor.placement_types:_StridedShard")(arguments[0], split_factor=arguments[1])
    return {"Replicate": Replicate, "Shard": Shard, "Partial": Partial}[name](*arguments)


def build_distributed(recipe: SimpleNamespace, mesh: Any, owner: int) -> Any:
    whole, placements = torch.empty(recipe.shape), [build_placement(*placement) for placement in recipe.placements]
    local = build_plain(recipe.locals.get(owner) or next(iter(recipe.locals.values())))
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def build_shards(boxes: list[Any]) -> list[Any]:
    metadata = private("_shard.metadata:ShardMetadata")
    return [metadata(list(offsets), list(sizes), f"rank:{rank}/cpu") for offsets, sizes, rank in boxes]


def build_spec(recipe: SimpleNamespace) -> Any:
    if recipe.dim is None:
        return private("_shard.sharding_spec:EnumerableShardingSpec")(build_shards(recipe.boxes))
    return private("_shard.sharding_spec:ChunkShardingSpec")(recipe.dim, [f"rank:{box[2]}/cpu" for box in recipe.boxes])


def build_sharded(recipe: SimpleNamespace, group: Any = None) -> Any:
    warnings.filterwarnings("ignore", ".*(deprecating ShardedTensor|tensor with zero elements)")
    options = {
        "dtype": getattr(torch, recipe.dtype),
        "layout": torch.strided,
        "pin_memory": False,
        "requires_grad": False,
    }
    tensor = private("_shard.sharded_tensor:ShardedTensor")(
        build_spec(recipe), recipe.shape, process_group=group, **options
    )
    mine = [piece for box, piece in zip(recipe.boxes, recipe.pieces) if box[2] == dist.get_rank()]
    for shard, piece in zip(tensor.local_shards(), mine, strict=True):
        shard.tensor.copy_(build_plain(piece))
    return tensor


class SelfDescribing(torch.Tensor):
    pieces: dict[tuple[int, ...], Any]

    def __create_chunk_list__(self) -> list[Any]:
        return [dcp.ChunkStorageMetadata(torch.Size(at), piece.shape) for at, piece in self.pieces.items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        properties = dcp.metadata.TensorProperties(self.dtype)
        data = [TensorWriteData(chunk, properties, self.shape) for chunk in self.__create_chunk_list__()]
        return [
            WriteItem(dcp.metadata.MetadataIndex(fqn, piece.chunk.offsets), WriteItemType.SHARD, tensor_data=piece)
            for piece in data
        ]

    def __get_tensor_shard__(self, index: Any) -> Any:
        return self.pieces[tuple(index.offset)]


def build_self_describing(recipe: SimpleNamespace) -> Any:
    tensor = torch.empty(recipe.shape, dtype=getattr(torch, recipe.dtype)).as_subclass(SelfDescribing)
    held = zip(recipe.boxes, recipe.pieces)
    tensor.pieces = {box[0]: build_plain(piece) for box, piece in held if box[2] == dist.get_rank()}
    return tensor


def build(value: Any) -> Any:
    if isinstance(value, dict):
        return type(value)((key, build(entry)) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return type(value)(build(entry) for entry in value)
    if not isinstance(value, SimpleNamespace):
        return value
    kind = value.kind
    if kind == "distributed":
        return build_distributed(value, mesh_of(value.mesh), dist.get_rank())
    if kind == "sharded":
        return build_sharded(value)
    if kind == "self-describing":
        return build_self_describing(value)
    return build_plain(value)


def describe_plain(tensor: Any) -> str:
    tensor = tensor.wait() if hasattr(tensor, "wait") else tensor
    values = "meta" if tensor.is_meta else tensor.tolist()
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} {values}"


def describe(value: Any, plain: Callable[[Any], str] = describe_plain) -> Any:
    if isinstance(value, dict):
        return type(value)((key, describe(entry, plain)) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return type(value)(describe(entry, plain) for entry in value)
    if isinstance(value, DTensor):
        return "distributed", tuple(value.shape), plain(value.to_local())
    if hasattr(value, "local_shards"):
        shards = [(tuple(shard.metadata.shard_offsets), plain(shard.tensor)) for shard in value.local_shards()]
        return "sharded", tuple(value.size()), shards
    if hasattr(value, "pieces"):
        return "sharded", tuple(value.size()), [(offsets, plain(piece)) for offsets, piece in value.pieces.items()]
    return plain(value) if isinstance(value, torch.Tensor) else value


def describe_boxes(shards: list[Any]) -> list[Any]:
    return [(tuple(shard.shard_offsets), tuple(shard.shard_sizes), str(shard.placement)) for shard in shards]
