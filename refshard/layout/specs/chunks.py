"""Cutting one dim into equal chunks, as `ChunkShardingSpec` does, and recognising the result."""

from collections.abc import Sequence

from refshard.errors import InputError
from refshard.layout.integers import as_int
from refshard.layout.specs.metadata import ShardMetadata
from refshard.layout.splits import chunk_length


def get_split_size(dim_size: int, chunks: int) -> int:
    """The length of a full chunk."""
    if as_int(chunks, "the number of chunks") < 1 or as_int(dim_size, "a dim's size") < 0:
        raise InputError(f"a dim of {dim_size} cannot be cut into {chunks} chunks. Use 1 chunk or more, of 0 or more.")
    return int(chunk_length(dim_size, chunks))


def get_chunked_dim_size(dim_size: int, split_size: int, idx: int) -> int:
    """The length of chunk `idx`."""
    return max(0, min(split_size, dim_size - split_size * idx))


def chunk_shards(shape: tuple[int, ...], dim: int, placements: Sequence[object]) -> list[ShardMetadata]:
    """One shard per placement. Chunk `i` starts at `i` full chunks, even when that is past the end."""
    split = get_split_size(shape[dim], len(placements))
    shards = []
    for number, placement in enumerate(placements):
        offsets, sizes = [0] * len(shape), list(shape)
        offsets[dim], sizes[dim] = number * split, get_chunked_dim_size(shape[dim], split, number)
        shards.append(ShardMetadata(offsets, sizes, placement))
    return shards


def chunked_dim(shards: Sequence[ShardMetadata]) -> int | None:
    """The dim along which `shards`, in any order, are exactly the chunks of some tensor."""
    dims = {dim for shard in shards for dim, offset in enumerate(shard.shard_offsets) if offset}
    if len(dims) != 1:
        return None
    (dim,) = dims
    found = sorted((shard.shard_offsets, shard.shard_sizes) for shard in shards)
    shape = list(found[0][1])
    shape[dim] = sum(shard.shard_sizes[dim] for shard in shards)
    chunks = chunk_shards(tuple(shape), dim, [None] * len(shards))
    return dim if found == [(chunk.shard_offsets, chunk.shard_sizes) for chunk in chunks] else None
