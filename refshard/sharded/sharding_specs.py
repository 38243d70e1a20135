"""The specs that cut a tensor into a `ShardedArray`."""

import abc
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from refshard.arrays.shards import copied
from refshard.dtypes import Array
from refshard.errors import InputError, UnsupportedError
from refshard.execution.transport import IN_PROCESS, Transport, pad
from refshard.layout.integers import as_int, as_shape
from refshard.layout.specs.checks import check_tensor, validate_non_overlapping_shards_metadata
from refshard.layout.specs.chunks import chunk_shards, chunked_dim, get_chunked_dim_size, get_split_size
from refshard.layout.specs.devices import GroupLike, RemoteDevice, as_remote_device
from refshard.layout.specs.metadata import ShardedTensorMetadata, ShardMetadata, TensorProperties, shard_boxes
from refshard.releases import DEFAULT_RELEASE
from refshard.sharded.placed import Traits, array_traits, labelled
from refshard.sharded.sharded_array import ShardedArray, group_of, properties_of, region
from refshard.text import counted, format_shape, quoted


class ShardingSpec(abc.ABC):
    """A rule for cutting tensors into boxes. A subclass needs only `build_metadata`."""

    @abc.abstractmethod
    def build_metadata(
        self, tensor_sizes: Iterable[int], tensor_properties: TensorProperties | None = None
    ) -> ShardedTensorMetadata:
        """The shards of a tensor of this shape."""

    def shard(
        self,
        tensor: ArrayLike,
        src_rank: int = 0,
        process_group: GroupLike = None,
        *,
        transport: Transport = IN_PROCESS,
    ) -> ShardedArray:
        """Scatter the tensor of `src_rank`, which counts within the group, as in torch.

        `[a b c d e] [] []` becomes `[a b] [c d] [e]`. Each rank's message is padded to the longest.
        """
        traits = array_traits(tensor) if isinstance(tensor, np.ndarray) else Traits()
        whole = labelled(copied(tensor, "the tensor"), traits)
        metadata = self.build_metadata(whole.shape, properties_of(whole))
        group = group_of(metadata.shards_metadata, process_group)
        if not 0 <= as_int(src_rank, "src_rank") < len(group):
            raise InputError(
                f"src_rank is {src_rank}, but the process group has {counted(len(group), 'rank')}. It counts within "
                f"the group: use 0 to {len(group) - 1}, or give a larger process_group."
            )
        pieces = _scatter(np.asarray(whole), metadata.shards_metadata, group, group[src_rank], transport)
        tensors = [
            labelled(piece, Traits(shard.device, requires_grad=traits.requires_grad))
            for piece, shard in zip(pieces, metadata.shards_metadata)
        ]
        return ShardedArray(metadata, tensors, group, self)


def _scatter(
    whole: Array, shards: list[ShardMetadata], group: tuple[int, ...], source: int, transport: Transport
) -> list[Array]:
    parts: dict[int, list[Array]] = {rank: [np.empty(0, whole.dtype)] for rank in group}
    for shard in shards:
        parts[shard.rank].append(region(whole, shard).ravel())
    packed = {rank: np.concatenate(part) for rank, part in parts.items()}
    longest = max(map(len, packed.values()))
    outbox = {(source, rank): pad(buffer, 0, longest) for rank, buffer in packed.items() if rank != source}
    inbox = transport.deliver(outbox, dict.fromkeys(outbox, (longest,)), whole.dtype)
    unread = {rank: packed[rank] if rank == source else inbox[source, rank] for rank in group}
    pieces = []
    for shard in shards:
        piece, unread[shard.rank] = np.split(unread[shard.rank], [int(np.prod(shard.shard_sizes))])
        pieces.append(piece.reshape(shard.shard_sizes))
    return pieces


@dataclass(init=False)
class ChunkShardingSpec(ShardingSpec):
    """Equal chunks of one dim, the i-th on the i-th placement.

    >>> spec = ChunkShardingSpec(0, ["rank:1/cpu", "rank:0/cpu"])
    >>> spec.shard(np.arange(5)).local_tensor(0).tolist()
    [3, 4]
    """

    dim: int
    placements: list[RemoteDevice]

    def __init__(self, dim: int, placements: Iterable[object]) -> None:
        if isinstance(dim, str):
            raise UnsupportedError(f"dim {quoted(dim)} is a name, which torch does not shard by. Give the dim's index.")
        self.dim = as_int(dim, "the sharding dim")
        is_list = isinstance(placements, Iterable) and not isinstance(placements, str)
        self.placements = list(map(as_remote_device, placements)) if is_list else []
        if not self.placements:
            raise InputError(f"placements is {quoted(placements)}. Give a list like ['rank:0/cpu', 'rank:1/cpu'].")

    def build_metadata(
        self, tensor_sizes: Iterable[int], tensor_properties: TensorProperties | None = None
    ) -> ShardedTensorMetadata:
        shape = as_shape(tensor_sizes)
        if not -len(shape) <= self.dim < len(shape):
            repair = f"Use a dim from {-len(shape)} to {len(shape) - 1}." if shape else "A 0-d tensor has none to cut."
            raise InputError(f"dim {self.dim} is out of range for shape {format_shape(shape)}. {repair}")
        shards = chunk_shards(shape, self.dim, self.placements)
        return ShardedTensorMetadata(shards, shape, tensor_properties or TensorProperties())


@dataclass(init=False)
class EnumerableShardingSpec(ShardingSpec):
    """Boxes listed one by one. Torch has no `shard` for it; ours scatters like any other spec."""

    shards: list[ShardMetadata]

    def __init__(self, shards: Iterable[ShardMetadata], *, torch: str = DEFAULT_RELEASE) -> None:
        self.shards = list(shards)
        shard_boxes(self.shards)
        validate_non_overlapping_shards_metadata(self.shards, torch=torch)

    def build_metadata(
        self, tensor_sizes: Iterable[int], tensor_properties: TensorProperties | None = None
    ) -> ShardedTensorMetadata:
        shape = as_shape(tensor_sizes)
        check_tensor(self.shards, shape)
        return ShardedTensorMetadata(list(self.shards), shape, tensor_properties or TensorProperties())


def infer_sharding_spec_from_shards_metadata(
    shards_metadata: Iterable[ShardMetadata], *, torch: str = DEFAULT_RELEASE
) -> ShardingSpec:
    """A chunk spec if it would give exactly these shards, or else an enumerable one. A lone shard is enumerable."""
    shards = list(shards_metadata)
    shard_boxes(shards)
    dim = chunked_dim(shards)
    if dim is None or not all(shard.placement for shard in shards):
        return EnumerableShardingSpec(shards, torch=torch)
    return ChunkShardingSpec(dim, [shard.placement for shard in sorted(shards, key=lambda shard: shard.shard_offsets)])


def get_chunk_sharding_params(
    sharding_dim_size: int, world_size: int, spec: ChunkShardingSpec, rank: int
) -> tuple[int, int]:
    """The start and length of a rank's first chunk. Unlike the metadata's, an empty chunk's start is the dim's end."""
    ranks = [placement.rank() for placement in spec.placements]
    if rank not in ranks:
        raise InputError(
            f"rank {quoted(rank)} has no chunk: the spec places them on {quoted(ranks)}. Name one of those."
        )
    split, turn = get_split_size(sharding_dim_size, world_size), ranks.index(rank)
    return min(turn * split, sharding_dim_size), get_chunked_dim_size(sharding_dim_size, split, turn)
