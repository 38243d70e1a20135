"""A sharded tensor, less its data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refshard.dtypes import DTYPES, IntArray, as_dtype
from refshard.errors import InputError, UnsupportedError
from refshard.layout.integers import MAX_ELEMENTS, as_ints, as_shape
from refshard.layout.specs.devices import RemoteDevice, as_remote_device
from refshard.text import quoted


@dataclass(frozen=True)
class TensorProperties:
    """What a sharded tensor or a checkpoint records about a tensor, besides its shape."""

    dtype: Any = DTYPES["float32"]
    layout: str = "strided"
    requires_grad: bool = False
    memory_format: str = "contiguous_format"
    pin_memory: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))


@dataclass(frozen=True, init=False, slots=True)
class ShardMetadata:
    """One box of a tensor, and where it lives."""

    shard_offsets: tuple[int, ...]
    shard_sizes: tuple[int, ...]
    placement: RemoteDevice | None

    def __init__(self, shard_offsets: Iterable[int], shard_sizes: Iterable[int], placement: object = None) -> None:
        offsets, sizes = as_ints(shard_offsets, "each offset of a shard"), as_ints(shard_sizes, "each size of a shard")
        if len(offsets) != len(sizes) or not all(0 <= number < MAX_ELEMENTS for number in offsets + sizes):
            raise InputError(
                f"a shard has offsets {quoted(offsets)} and sizes {quoted(sizes)}. "
                "Give one offset and one size per tensor dim, each from 0 to 2**62."
            )
        object.__setattr__(self, "shard_offsets", offsets)
        object.__setattr__(self, "shard_sizes", sizes)
        object.__setattr__(self, "placement", None if placement is None else as_remote_device(placement))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shard_sizes

    @property
    def rank(self) -> int:
        """The global rank that holds the shard."""
        rank = self.placement.rank() if self.placement else None
        if rank is None:
            raise UnsupportedError(
                f"the shard {self} names no rank, so nothing can hold it. Place it like 'rank:0/cpu'."
            )
        return rank

    @property
    def device(self) -> str:
        return self.placement.device() if self.placement else "cpu"

    def __str__(self) -> str:
        where = f" on {quoted(str(self.placement))}" if self.placement else ""
        return format_box(self.shard_offsets, self.shard_sizes) + where


@dataclass(frozen=True)
class ShardedTensorMetadata:
    """Every shard of a tensor, on every rank."""

    shards_metadata: list[ShardMetadata]
    size: tuple[int, ...]
    tensor_properties: TensorProperties = field(default_factory=TensorProperties)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", as_shape(self.size))


def format_box(offsets: Iterable[int], sizes: Iterable[int]) -> str:
    """A box as the slices that select it: `[0:2, 3:6]`."""
    return "[" + ", ".join(f"{offset}:{offset + size}" for offset, size in zip(offsets, sizes)) + "]"


def shard_boxes(shards: list[ShardMetadata]) -> tuple[IntArray, IntArray]:
    """Shards as `(n, ndim)` offsets and sizes."""
    if not shards:
        raise InputError("the list of shards is empty. Give at least one ShardMetadata.")
    for number, shard in enumerate(shards):
        if not isinstance(shard, ShardMetadata):
            raise InputError(f"shard {number} is {quoted(shard)}. Write ShardMetadata(offsets, sizes, placement).")
        if len(shard.shard_sizes) != len(shards[0].shard_sizes):
            raise InputError(
                f"shards 0 {shards[0]} and {number} {shard} differ in their number of dims. Use the tensor's."
            )
    offsets, sizes = [shard.shard_offsets for shard in shards], [shard.shard_sizes for shard in shards]
    return np.array(offsets, np.int64), np.array(sizes, np.int64)
