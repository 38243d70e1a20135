"""Torch's `ShardedTensor`, with every rank's shards in one process."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from refshard.arrays.dist_array import DistArray
from refshard.arrays.shards import copied
from refshard.dtypes import Array, DType
from refshard.errors import InputError
from refshard.execution.transport import IN_PROCESS, Transport, pad
from refshard.layout.integers import as_int, as_shape
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.overlap import box_slices
from refshard.layout.specs.checks import check_tiling
from refshard.layout.specs.conversion import layout_of_shards, shards_of_layout
from refshard.layout.specs.devices import GroupLike, as_group
from refshard.layout.specs.metadata import ShardedTensorMetadata, ShardMetadata, TensorProperties
from refshard.redistribute.topology import Topology
from refshard.sharded.placed import Traits, array_traits, labelled
from refshard.text import counted, format_shape, quoted

if TYPE_CHECKING:
    from refshard.sharded.sharding_specs import ShardingSpec


@dataclass(frozen=True, eq=False)
class LocalShard:
    """Torch's `sharded_tensor.Shard`: a box and its data."""

    tensor: Any
    metadata: ShardMetadata

    def __post_init__(self) -> None:
        if np.shape(self.tensor) != self.metadata.shard_sizes:
            raise InputError(
                f"the shard {self.metadata} was given data of shape {format_shape(np.shape(self.tensor))}. "
                f"Give it shape {format_shape(self.metadata.shard_sizes)}."
            )

    @classmethod
    def from_tensor_and_offsets(cls, tensor: Array, shard_offsets: Iterable[int], rank: int) -> "LocalShard":
        placement = f"rank:{rank}/{array_traits(tensor).device}"
        return cls(tensor, ShardMetadata(shard_offsets, np.shape(tensor), placement))


LocalShardsLike: TypeAlias = Sequence[Sequence[LocalShard]] | Mapping[int, Sequence[LocalShard]]


def properties_of(array: Array) -> TensorProperties:
    """Torch's `TensorProperties.create_from_tensor`."""
    traits = array_traits(array)
    return TensorProperties(array.dtype, requires_grad=traits.requires_grad, pin_memory=traits.pin_memory)


def box_view(array: Array, offsets: Sequence[int], sizes: Sequence[int]) -> Array:
    """A view of one box, which stays an array even with no dims."""
    return array[box_slices(offsets, sizes)] if array.ndim else array


def region(array: Array, shard: ShardMetadata) -> Array:
    """A view of one shard's box in the whole array."""
    return box_view(array, shard.shard_offsets, shard.shard_sizes)


class ShardedArray:
    """Boxes that tile a tensor, each held by one rank. A rank may hold several, or none.

    Make one with a spec's `shard`, `init_from_local_shards` or `from_dist_array`.
    """

    def __init__(
        self,
        metadata: ShardedTensorMetadata,
        tensors: Sequence[Array],
        process_group: GroupLike = None,
        spec: "ShardingSpec | None" = None,
    ) -> None:
        if not isinstance(metadata, ShardedTensorMetadata):
            raise InputError(f"{quoted(metadata)} is not a ShardedTensorMetadata. From a spec, use spec.shard(array).")
        check_tiling(metadata.shards_metadata, metadata.size)
        self.process_group = group_of(metadata.shards_metadata, process_group)
        self._metadata, self._spec = metadata, spec
        self.shards = [LocalShard(*pair) for pair in zip(tensors, metadata.shards_metadata, strict=True)]
        """Every rank's shards, in the order of the metadata."""
        self.starts = frozenset(shard.shard_offsets for shard in metadata.shards_metadata if not shard.is_empty)
        """The offsets of the shards that hold anything."""
        self._held: dict[int, list[LocalShard]] = defaultdict(list)
        for shard in self.shards:
            self._held[shard.metadata.rank].append(shard)

    @classmethod
    def init_from_local_shards(
        cls, local_shards: LocalShardsLike, *global_size: Any, process_group: GroupLike = None
    ) -> "ShardedArray":
        """From each rank's list of shards, indexed by global rank. The data is copied."""
        by_rank = dict(local_shards) if isinstance(local_shards, Mapping) else dict(enumerate(local_shards))
        shards = [shard for rank in sorted(by_rank) for shard in _checked_list(by_rank[rank], rank)]
        if not shards:
            raise InputError("no rank has a shard. Give at least one LocalShard(tensor, metadata).")
        tensors = [_held_copy(shard) for shard in shards]
        properties = properties_of(tensors[0])
        for shard, tensor in zip(shards, tensors):
            if properties_of(tensor) != properties:
                raise InputError(
                    f"the shard {shard.metadata} has {properties_of(tensor)}, but {shards[0].metadata} has "
                    f"{properties}. Give all shards the same."
                )
        size = as_shape(global_size[0] if len(global_size) == 1 else global_size)
        metadata = ShardedTensorMetadata([shard.metadata for shard in shards], size, properties)
        return cls(metadata, tensors, as_group(process_group, max(by_rank) + 1))

    @classmethod
    def from_dist_array(cls, array: DistArray) -> "ShardedArray":
        """The same shards as boxes. A strided shard becomes several; replicas and Partials are refused."""
        shards, local_offsets = shards_of_layout(array.layout, array.topology.device_type)
        tensors = [
            labelled(box_view(array.local(shard.rank), at, shard.shard_sizes).copy(), Traits(shard.device))
            for shard, at in zip(shards, local_offsets)
        ]
        metadata = ShardedTensorMetadata(shards, array.shape, TensorProperties(array.dtype))
        return cls(metadata, tensors, sorted(array.mesh.members))

    def to_dist_array(self, mesh: Mesh | None = None) -> DistArray:
        """The same shards as a `DistArray`, with no data moved. The mesh is inferred unless given."""
        layout: Layout = layout_of_shards(self._metadata, self.process_group, mesh)
        held = {shard.metadata.rank: np.array(shard.tensor) for shard in self.shards if not shard.metadata.is_empty}
        shards = {
            rank: held[rank] if rank in held else np.empty(layout.local_shape(rank), self.dtype)
            for rank in layout.mesh.members
        }
        on_cuda = self.shards[0].metadata.device.startswith("cuda")
        return DistArray(layout, shards, Topology("cuda" if on_cuda else "cpu"))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._metadata.size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._metadata.tensor_properties.dtype
        return dtype

    def metadata(self) -> ShardedTensorMetadata:
        return self._metadata

    def sharding_spec(self) -> "ShardingSpec":
        """The spec that made this array, or else the one that torch infers from its shards."""
        # As in torch, a spec makes arrays and an array names its spec, so one of the two imports must wait.
        from refshard.sharded.sharding_specs import infer_sharding_spec_from_shards_metadata

        return self._spec or infer_sharding_spec_from_shards_metadata(self._metadata.shards_metadata)

    def local_shards(self, rank: int) -> list[LocalShard]:
        """The shards of one global rank."""
        return list(self._held.get(as_int(rank, "a rank"), ()))

    def local_tensor(self, rank: int) -> Any:
        """The data of a rank that holds exactly one shard."""
        shards = self.local_shards(rank)
        if len(shards) != 1:
            raise InputError(f"rank {rank} holds {counted(len(shards), 'shard')}, not one. Use local_shards({rank}).")
        return shards[0].tensor

    def full(self) -> Array:
        """The global array that the shards stand for. No collective is involved."""
        whole = np.empty(self.shape, self.dtype)
        for shard in self.shards:
            region(whole, shard.metadata)[...] = shard.tensor
        return whole

    def gather(self, dst: int = 0, out: Array | None = None, *, transport: Transport = IN_PROCESS) -> Array:
        """The whole array as it reaches global rank `dst`, written into `out` if that is given."""
        if as_int(dst, "dst") not in self.process_group:
            raise InputError(
                f"dst is rank {dst}, which is not in process group {quoted(self.process_group)}. Use a member."
            )
        if out is not None and not (isinstance(out, np.ndarray) and out.shape == self.shape and out.flags.writeable):
            raise InputError(f"out must be a writable array of shape {format_shape(self.shape)}, not {quoted(out)}.")
        packed = self._packed()
        outbox = {(rank, dst): buffer for rank, buffer in packed.items() if rank != dst}
        inbox = transport.deliver(outbox, {pair: buffer.shape for pair, buffer in outbox.items()}, self.dtype)
        whole = self._unpacked([packed[rank] if rank == dst else inbox[rank, dst] for rank in self.process_group])
        if out is None:
            return whole
        out[...] = whole
        return out

    def all_gather(self, *, transport: Transport = IN_PROCESS) -> Array:
        """The whole array as it reaches every rank of the group."""
        gathered = transport.all_gather(self.process_group, self._packed(), 0)[self.process_group[0]]
        return self._unpacked(np.split(gathered, len(self.process_group)))

    def _packed(self) -> dict[int, Array]:
        """Each rank's shards end to end, padded to the longest such buffer."""
        nothing = np.empty(0, self.dtype)
        flat = {
            rank: np.concatenate([nothing, *(np.asarray(shard.tensor).ravel() for shard in self.local_shards(rank))])
            for rank in self.process_group
        }
        longest = max(map(len, flat.values()))
        return {rank: pad(buffer, 0, longest) for rank, buffer in flat.items()}

    def _unpacked(self, buffers: Sequence[Array]) -> Array:
        whole = np.empty(self.shape, self.dtype)
        for rank, buffer in zip(self.process_group, buffers):
            for shard in self.local_shards(rank):
                sizes = shard.metadata.shard_sizes
                region(whole, shard.metadata)[...] = buffer[: math.prod(sizes)].reshape(sizes)
                buffer = buffer[math.prod(sizes) :]
        return whole

    def with_tensors(self, tensors: Sequence[Array]) -> "ShardedArray":
        """The same boxes on the same ranks, holding other data, on whichever devices that data is."""
        shards = [
            LocalShard.from_tensor_and_offsets(tensor, old.shard_offsets, old.rank).metadata
            for tensor, old in zip(tensors, self._metadata.shards_metadata)
        ]
        spec = self._spec if shards == self._metadata.shards_metadata else None
        metadata = ShardedTensorMetadata(shards, self.shape, properties_of(tensors[0]))
        return ShardedArray(metadata, tensors, self.process_group, spec)

    def __repr__(self) -> str:
        ranks = counted(len(self.process_group), "rank")
        return (
            f"<ShardedArray {format_shape(self.shape)} {self.dtype}, {counted(len(self.shards), 'shard')} on {ranks}>"
        )


def group_of(shards: Sequence[ShardMetadata], process_group: GroupLike) -> tuple[int, ...]:
    """The group's ranks, once every shard is seen to be on one of them."""
    group = as_group(process_group, max(shard.rank for shard in shards) + 1)
    members = set(group)
    for shard in shards:
        if shard.rank not in members:
            raise InputError(f"the shard {shard} is outside process group {quoted(group)}. Place it on a member.")
    return group


def _checked_list(shards: object, rank: int) -> list[LocalShard]:
    if not isinstance(shards, list | tuple) or not all(isinstance(shard, LocalShard) for shard in shards):
        raise InputError(f"rank {rank}'s shards are {quoted(shards)}. Give each rank a list of LocalShard, or [].")
    for shard in shards:
        if shard.metadata.rank != rank:
            raise InputError(f"the shard {shard.metadata} is in rank {rank}'s list. Put it in its own rank's.")
    return list(shards)


def _held_copy(shard: LocalShard) -> Array:
    data = copied(shard.tensor, f"the shard {shard.metadata}")
    return labelled(data, array_traits(shard.tensor).on(shard.metadata.device))
