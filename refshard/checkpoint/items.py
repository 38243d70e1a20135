"""One rank's write items, chunks and read items for one value. `rank` may be left out for values not distributed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refshard.arrays.dist_array import DistArray
from refshard.checkpoint.plans import (
    BytesStorageMetadata,
    SavePlan,
    TensorStorageMetadata,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from refshard.dtypes import Array
from refshard.errors import InputError, UnsupportedError
from refshard.layout.integers import as_int
from refshard.layout.specs.conversion import boxes_of, empty_shard_shares_offsets
from refshard.layout.specs.metadata import ShardMetadata
from refshard.reads.chunks import (
    ChunkStorageMetadata,
    LoadItemType,
    MetadataIndex,
    ReadItem,
    create_read_items_for_chunk_list,
)
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.sharded.nested_array import NestedShardedArray
from refshard.sharded.sharded_array import LocalShard, ShardedArray, box_view, properties_of
from refshard.sharded.tensors import Sharded
from refshard.state_dict.nesting import StateDict
from refshard.state_dict.world import ranks_needed
from refshard.text import quoted


def _rank_for(tensor: object, rank: int | None) -> int:
    if rank is None:
        raise InputError(f"{tensor!r} differs from rank to rank. Say whose view you want, as in rank=0.")
    return as_int(rank, "rank")


def _held(tensor: ShardedArray | NestedShardedArray, rank: int | None) -> list[LocalShard]:
    if isinstance(tensor, NestedShardedArray):
        return tensor.inner_shards(_rank_for(tensor, rank))
    shards = tensor.local_shards(_rank_for(tensor, rank))
    if not any(shard.metadata.is_empty for shard in shards):
        return shards
    # A checkpoint names a chunk by its offsets, so an empty shard must not take the name of a real one.
    return [
        shard for shard in shards if not (shard.metadata.is_empty and shard.metadata.shard_offsets in tensor.starts)
    ]


def _boxes(tensor: DistArray, rank: int | None, fqn: str, saving: bool) -> list[tuple[tuple[int, ...], ...]]:
    """An empty shard lies where torch reports it, unless saving it there would take the name of a real one."""
    if tensor.layout.partials:
        raise UnsupportedError(
            f"{quoted(fqn)} is {tensor.layout}, but a checkpoint cannot hold terms. Redistribute it to R or a shard."
        )
    rank = _rank_for(tensor, rank)
    layout = tensor.layout
    boxes = boxes_of(layout, rank) if rank < layout.mesh.world_size else []
    is_moved = boxes and not layout.local_numels[rank] and not get_release(tensor.torch).empty_offset_is_length
    if is_moved and not (saving and empty_shard_shares_offsets(layout, tensor.torch)):
        return [(tuple(layout.reported_offsets(tensor.torch)[rank].tolist()), *boxes[0][1:])]
    return list(boxes)


def create_chunk_from_tensor(tensor: Array) -> ChunkStorageMetadata:
    return ChunkStorageMetadata((0,) * tensor.ndim, tensor.shape)


def chunk_for_shard(shard_md: ShardMetadata) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(shard_md.shard_offsets, shard_md.shard_sizes)


def _chunks_of(
    tensor: DistArray, rank: int | None, fqn: str = "the tensor", saving: bool = False
) -> list[ChunkStorageMetadata]:
    """One chunk on the mesh, even if it is empty, and none off it. A strided shard with holes needs one per run."""
    return [ChunkStorageMetadata(offsets, sizes) for offsets, sizes, _ in _boxes(tensor, rank, fqn, saving)]


def create_chunk_from_dtensor(tensor: DistArray, rank: int) -> ChunkStorageMetadata:
    """A rank's one chunk. Where torch would describe a strided shard's several runs as one box, this refuses."""
    chunks = _chunks_of(tensor, rank)
    if len(chunks) != 1:
        raise InputError(f"rank {rank} holds {len(chunks)} boxes of {tensor!r}, not one. Use create_chunk_list.")
    return chunks[0]


def create_chunk_list(tensor: Any, rank: int | None = None, fqn: str = "the value") -> list[ChunkStorageMetadata]:
    """The chunks of `tensor` that a rank holds. An object may list its own in `__create_chunk_list__()`."""
    if hasattr(tensor, "__create_chunk_list__"):
        return list(tensor.__create_chunk_list__())
    if isinstance(tensor, DistArray):
        return _chunks_of(tensor, rank, fqn)
    if isinstance(tensor, Sharded):
        return [chunk_for_shard(shard.metadata) for shard in _held(tensor, rank)]
    if isinstance(tensor, np.ndarray):
        return [create_chunk_from_tensor(tensor)]
    raise InputError(f"{quoted(fqn)} is {quoted(tensor)}, which has no chunks. Give an array of the saved shape.")


def chunk_views(
    fqn: str, tensor: Any, rank: int, local: Array | None = None, saving: bool = False
) -> dict[tuple[int, ...] | None, Array]:
    """A view of each of a rank's chunks, by its offsets. `local` may stand in for a `DistArray`'s shard."""
    if isinstance(tensor, DistArray):
        boxes = _boxes(tensor, rank, fqn, saving)
        shard = tensor.local(rank) if boxes and local is None else np.asarray(local)
        return {offsets: box_view(shard, at, sizes) for offsets, sizes, at in boxes}
    if isinstance(tensor, Sharded):
        return {shard.metadata.shard_offsets: shard.tensor for shard in _held(tensor, rank)}
    return {(0,) * tensor.ndim: tensor}


def sharded_tensor_metadata(
    sharded_tensor: ShardedArray | NestedShardedArray, shard_md: ShardMetadata
) -> TensorWriteData:
    return TensorWriteData(chunk_for_shard(shard_md), sharded_tensor.metadata().tensor_properties, sharded_tensor.shape)


def create_write_items_for_dtensor(fqn: str, tensor: DistArray, rank: int | None) -> list[WriteItem]:
    chunks = _chunks_of(tensor, rank, fqn, saving=True)
    properties = properties_of(tensor.local(tensor.mesh.members[0]))
    return [
        WriteItem(
            MetadataIndex(fqn, chunk.offsets), WriteItemType.SHARD, TensorWriteData(chunk, properties, tensor.shape)
        )
        for chunk in chunks
    ]


def create_write_item_for_shard(
    fqn: str, sharded_tensor: ShardedArray | NestedShardedArray, shard_md: ShardMetadata
) -> WriteItem:
    data = sharded_tensor_metadata(sharded_tensor, shard_md)
    return WriteItem(MetadataIndex(fqn, shard_md.shard_offsets), WriteItemType.SHARD, data)


def create_write_item_for_tensor(fqn: str, tensor: Array) -> WriteItem:
    data = TensorWriteData(create_chunk_from_tensor(tensor), properties_of(tensor), tensor.shape)
    return WriteItem(MetadataIndex(fqn, data.chunk.offsets), WriteItemType.TENSOR, data)


def create_write_item_for_bytesio(fqn: str, bytes: object) -> WriteItem:
    return WriteItem(MetadataIndex(fqn), WriteItemType.BYTE_IO)


def create_write_items(fqn: str, object: Any, rank: int | None = None) -> list[WriteItem]:
    """What a rank would write of one value. An object may list its own items in `__create_write_items__(fqn, self)`."""
    if hasattr(object, "__create_write_items__"):
        return list(object.__create_write_items__(fqn, object))
    if isinstance(object, DistArray):
        return create_write_items_for_dtensor(fqn, object, rank)
    if isinstance(object, Sharded):
        return [create_write_item_for_shard(fqn, object, shard.metadata) for shard in _held(object, rank)]
    if isinstance(object, np.ndarray):
        return [create_write_item_for_tensor(fqn, object)]
    return [create_write_item_for_bytesio(fqn, object)]


def create_default_metadata_only_plan(state_dict: StateDict, rank: int | None = None) -> SavePlan:
    """A rank's items for a flat state dict, but with every rank's shards of each sharded tensor."""
    items: list[WriteItem] = []
    for fqn, value in state_dict.items():
        if isinstance(value, Sharded):
            items += [create_write_item_for_shard(fqn, value, shard) for shard in value.metadata().shards_metadata]
        else:
            items += create_write_items(fqn, value, rank)
    return SavePlan(items)


def create_read_item_for_byteio(
    dest_index: MetadataIndex, dest_offset: int, storage_index: MetadataIndex, storage_offset: int, length: int
) -> ReadItem:
    return ReadItem(dest_index, (dest_offset,), storage_index, (storage_offset,), (length,), LoadItemType.BYTE_IO)


def create_read_item_for_tensor(
    dest_index: MetadataIndex,
    dest_offsets: Sequence[int],
    storage_index: MetadataIndex,
    storage_offsets: Sequence[int],
    lengths: Sequence[int],
) -> ReadItem:
    return ReadItem(dest_index, tuple(dest_offsets), storage_index, tuple(storage_offsets), tuple(lengths))


def create_read_items(
    fqn: str,
    md: TensorStorageMetadata | BytesStorageMetadata,
    obj: Any,
    rank: int | None = None,
    *,
    torch: str = DEFAULT_RELEASE,
) -> Sequence[ReadItem]:
    """The reads that fill a rank's part of `obj` from the saved value that `md` describes."""
    if isinstance(md, BytesStorageMetadata):
        return [create_read_item_for_byteio(MetadataIndex(fqn), 0, MetadataIndex(fqn), 0, 0)]
    return create_read_items_for_chunk_list(fqn, md, create_chunk_list(obj, rank, fqn), torch=torch)


def read_items_by_rank(
    fqn: str, md: TensorStorageMetadata, tensor: DistArray | ShardedArray | NestedShardedArray, torch: str
) -> dict[int, list[ReadItem]]:
    """`create_read_items` for every rank in one search, where a search per rank would take ranks times chunks."""
    chunks = {rank: create_chunk_list(tensor, rank, fqn) for rank in range(ranks_needed(tensor))}
    held = [(rank, turn, chunk) for rank, own in chunks.items() for turn, chunk in enumerate(own)]
    found: dict[int, list[ReadItem]] = defaultdict(list)
    # A chunk past the end can change which dim torch sweeps, and so the order of that one rank's reads.
    apart = {rank for rank, _, chunk in held if any(at > length for at, length in zip(chunk.offsets, md.size))}
    held = [entry for entry in held if entry[0] not in apart]
    for item in create_read_items_for_chunk_list(fqn, md, [chunk for *_, chunk in held], torch=torch):
        rank, turn, chunk = held[item.dest_index.index or 0]
        found[rank].append(replace(item, dest_index=MetadataIndex(fqn, chunk.offsets, turn)))
    for rank in apart:
        found[rank] += create_read_items_for_chunk_list(fqn, md, chunks[rank], torch=torch)
    return found
