"""A case's tensors in three forms: what the meaning says of them, the model's objects, and recipes for torch."""

import dataclasses
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from refshard.arrays.dist_array import DistArray, from_locals
from refshard.cases.state import TensorCase
from refshard.checkpoint import TensorWriteData, WriteItem, WriteItemType
from refshard.dtypes import Array, as_dtype
from refshard.layout.meaning import shard_of
from refshard.layout.shard_order import encode_order
from refshard.layout.specs import ShardedTensorMetadata, ShardMetadata
from refshard.reads import ChunkStorageMetadata, MetadataIndex
from refshard.releases import Release
from refshard.sharded.sharded_array import ShardedArray, properties_of, region
from refshard.sharded.tensors import Sharded, place, traits_of

_TOO_FINE_FOR_FLOAT32 = {"int32": 2**24, "int64": 2**40, "float64": 2.0**-30}


def map_cases(tree: Any, change: Callable[[TensorCase], Any], plain: bool = False) -> Any:
    """A state dict with each tensor changed. With `plain`, an `OrderedDict` becomes a dict."""
    if isinstance(tree, dict):
        return (dict if plain else type(tree))((key, map_cases(value, change, plain)) for key, value in tree.items())
    if isinstance(tree, list | tuple):
        return type(tree)(map_cases(value, change, plain) for value in tree)
    return change(tree) if isinstance(tree, TensorCase) else tree


def whole_of(tensor: TensorCase) -> Array:
    """The tensor's values: a count from `first_value`, which any number of ranks divides if it is Partial."""
    counted = (np.arange(math.prod(tensor.shape)) + tensor.first_value).reshape(tensor.shape) % 251
    if tensor.layout and tensor.layout.partials:
        return np.asarray(counted * tensor.layout.mesh.size).astype(tensor.dtype)
    values = counted % 3 > 0 if tensor.dtype == "bool" else counted + _TOO_FINE_FOR_FLOAT32.get(tensor.dtype, 0)
    return np.asarray(values).astype(as_dtype(tensor.dtype))


def local_of(tensor: TensorCase, whole: Array, rank: int) -> Array:
    """A rank's shard of a distributed tensor. The terms of a Partial sum are equal."""
    assert tensor.layout is not None
    shard = shard_of(whole, tensor.layout, rank)
    for mesh_dim in tensor.layout.partials:
        shard = np.asarray(shard / tensor.layout.mesh.shape[mesh_dim])
    return shard


def show_array(array: Array, device: str = "cpu") -> str:
    return f"{array.dtype}{list(array.shape)} {'meta' if device == 'meta' else array.tolist()}"


def expected(tensor: TensorCase, rank: int, whole: Array | None = None) -> Any:
    """What a rank sees of the tensor, or of one like it that holds `whole`, by slicing alone."""
    values, device = (whole_of(tensor), tensor.device) if whole is None else (whole, "cpu")
    if tensor.layout:
        return "distributed", tensor.shape, show_array(local_of(tensor, values, rank), device)
    if tensor.is_plain:
        return show_array(values, device)
    held = [shard for shard in tensor.shards if shard.rank == rank]
    return "sharded", tensor.shape, [(shard.shard_offsets, show_array(region(values, shard))) for shard in held]


def _plain_recipe(array: Array, tensor: TensorCase) -> SimpleNamespace:
    order = tensor.memory_order if tensor.memory_order and array.shape == tensor.shape else tuple(range(array.ndim))
    values = array.ravel().tolist()
    return SimpleNamespace(
        kind="plain", dtype=tensor.dtype, shape=array.shape, values=values, order=order, device=tensor.device
    )


def recipe(tensor: TensorCase) -> SimpleNamespace:
    """The plain values from which torch's side builds the tensor."""
    whole, layout = whole_of(tensor), tensor.layout
    if tensor.is_plain:
        return _plain_recipe(whole, tensor)
    if layout:
        placements = [
            (type(placement).__name__, *dataclasses.astuple(placement)) for placement in encode_order(layout).placements
        ]
        shards = {rank: _plain_recipe(local_of(tensor, whole, rank), tensor) for rank in layout.mesh.members}
        mesh = layout.mesh.ranks.tolist()
        return SimpleNamespace(kind="distributed", shape=tensor.shape, mesh=mesh, placements=placements, locals=shards)
    return SimpleNamespace(
        kind="self-describing" if tensor.describes_itself else "sharded",
        shape=tensor.shape,
        dtype=tensor.dtype,
        dim=tensor.dim if tensor.owners else None,
        boxes=[(shard.shard_offsets, shard.shard_sizes, shard.rank) for shard in tensor.shards],
        pieces=[_plain_recipe(region(whole, shard), tensor) for shard in tensor.shards],
    )


class SelfDescribing:
    """One rank's pieces of a tensor, as an object that tells the planners about its own chunks."""

    def __init__(self, whole: Array, shards: list[ShardMetadata]) -> None:
        self.shape, self.properties = whole.shape, properties_of(whole)
        self.pieces = {shard.shard_offsets: region(whole, shard).copy() for shard in shards}

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in self.pieces.items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        data = [TensorWriteData(chunk, self.properties, self.shape) for chunk in self.__create_chunk_list__()]
        return [WriteItem(MetadataIndex(fqn, piece.chunk.offsets), WriteItemType.SHARD, piece) for piece in data]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Array:
        return self.pieces[index.offset or ()]


def in_memory_order(whole: Array, order: tuple[int, ...] | None) -> Array:
    return whole if order is None else whole.transpose(order).copy().transpose(np.argsort(order))


def modelled(tensor: TensorCase, release: Release, rank: int = 0) -> Any:
    """The model's object for the tensor. Only a self-describing one depends on `rank`."""
    whole, layout = whole_of(tensor), tensor.layout
    if tensor.describes_itself:
        return SelfDescribing(whole, [shard for shard in tensor.shards if shard.rank == rank])
    if tensor.is_sharded:
        metadata = ShardedTensorMetadata(tensor.shards, tensor.shape, properties_of(whole))
        return ShardedArray(metadata, [region(whole, shard).copy() for shard in tensor.shards])
    if layout:
        shards = {member: local_of(tensor, whole, member) for member in layout.mesh.members}
        return place(from_locals(shards, layout, torch=release.name), tensor.device)
    return place(in_memory_order(whole, tensor.memory_order), tensor.device)


def _show_placed(array: Array) -> str:
    return show_array(array, traits_of(array).device)


def described(value: Any, rank: int, plain: Callable[[Array], str] = _show_placed) -> Any:
    """What a rank sees of the model's value, in the form that torch's side reports."""
    if isinstance(value, dict):
        return type(value)((key, described(entry, rank, plain)) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return type(value)(described(entry, rank, plain) for entry in value)
    if isinstance(value, DistArray):
        local = value.local(rank) if value.mesh.on_mesh[rank] else place(value.local(rank), **_flags(value))
        return "distributed", value.shape, plain(local)
    if isinstance(value, Sharded):
        return (
            "sharded",
            value.shape,
            [(shard.metadata.shard_offsets, plain(shard.tensor)) for shard in value.local_shards(rank)],
        )
    if isinstance(value, SelfDescribing):
        return "sharded", value.shape, [(offsets, plain(piece)) for offsets, piece in value.pieces.items()]
    return plain(value) if isinstance(value, np.ndarray) else value


def _flags(tensor: DistArray) -> dict[str, Any]:
    """The traits of a tensor, which the empty vector of a rank off its mesh shares."""
    return dataclasses.asdict(traits_of(tensor))


def described_boxes(shards: list[ShardMetadata]) -> list[Any]:
    return [(shard.shard_offsets, shard.shard_sizes, str(shard.placement)) for shard in shards]
