"""The small functions of torch's `tensor/_ops/utils.py`, with its names, arguments and quirks."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from refshard.layout.layout import PlacementsLike, read_placements
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, StridedShard
from refshard.ops.schema import SpecLike, as_spec
from refshard.releases import DEFAULT_RELEASE, get_release


def as_list(x: object) -> list[Any]:
    """A list as it is; anything else, a tuple included, as a list of one."""
    return x if type(x) is list else [x]


def normalize_dim(dim: int, ndim: int) -> int:
    """A negative dim counted from the front. There is no range check."""
    return dim + ndim if dim < 0 else dim


def normalize_dims(dims: int | Sequence[int], ndim: int) -> Sequence[int]:
    """`normalize_dim` of each. A list stays a list, and an int becomes a tuple."""
    if isinstance(dims, int):
        return (normalize_dim(dims, ndim),)
    if isinstance(dims, list | tuple):
        normalized = [normalize_dim(dim, ndim) for dim in dims]
        return normalized if isinstance(dims, list) else tuple(normalized)
    return dims


def prod(xs: Iterable[int]) -> int:
    return math.prod(xs)


def _demands(spec: SpecLike, counts_blocks: bool = True) -> Iterator[tuple[int, int]]:
    """For each shard, its tensor dim and the number of pieces that the dim is in by then."""
    spec = as_spec(spec)
    pieces: dict[int, int] = {}
    for placement, parts in zip(spec.placements, spec.mesh.shape):
        if isinstance(placement, AnyShard):
            count = pieces[placement.dim] = pieces.get(placement.dim, 1) * parts
            if counts_blocks and isinstance(placement, StridedShard):
                count *= placement.split_factor
            if counts_blocks or count > 1:
                yield placement.dim, count


def is_tensor_shardable(shape: Sequence[int], spec: SpecLike, *, torch: str = DEFAULT_RELEASE) -> bool:
    """Whether each sharded dim is as long as its number of pieces. 5 over 4 passes, though one shard is empty."""
    demands = _demands(spec, get_release(torch).ops.shardable_counts_blocks)
    return all(dim < len(shape) and shape[dim] >= count for dim, count in demands)


def is_tensor_evenly_shardable(shape: Sequence[int], spec: SpecLike, *, torch: str = DEFAULT_RELEASE) -> bool:
    """Whether all shards have one shape. A length of 0 passes."""
    demands = _demands(spec, get_release(torch).ops.shardable_counts_blocks)
    return all(dim < len(shape) and shape[dim] % count == 0 for dim, count in demands)


def is_tensor_evenly_shardable_on_dim(shape: Sequence[int], spec: SpecLike, dim: int) -> bool:
    """Whether all shards have one length along `dim`."""
    dim = normalize_dim(dim, len(shape))
    return all(shape[dim] % count == 0 for sharded, count in _demands(spec) if sharded == dim)


def is_tensor_dim_sharded(spec: SpecLike, dim: int) -> bool:
    return any(isinstance(placement, AnyShard) and placement.dim == dim for placement in spec.placements)


def is_tensor_partial(spec: SpecLike) -> bool:
    return any(isinstance(placement, Partial) for placement in spec.placements)


def infer_broadcast_dims_map(common_shape: Sequence[int], input_shape: Sequence[int]) -> list[int]:
    """For each dim of the result, the input's dim of that length, or -1 where the input is broadcast.

    >>> infer_broadcast_dims_map((2, 3, 4), (1, 4))
    [-1, -1, 1]
    """
    missing = len(common_shape) - len(input_shape)
    return [
        dim - missing if dim >= missing and input_shape[dim - missing] == length else -1
        for dim, length in enumerate(common_shape)
    ]


def on_dim(placement: Placement, dim: int) -> Placement:
    """The same kind of shard on another tensor dim, or R for dim -1."""
    assert isinstance(placement, AnyShard)
    return REPLICATE if dim < 0 else dataclasses.replace(placement, dim=dim)


def map_placements_after_broadcast(
    placements: PlacementsLike,
    shape: Sequence[int],
    broadcast_dims_map: Sequence[int],
    partial_to_replicate: bool = False,
) -> tuple[Placement, ...]:
    """An input's placements, given the result's. It is whole along the dims where it is broadcast."""

    def mapped(placement: Placement) -> Placement:
        if isinstance(placement, AnyShard):
            return on_dim(placement, broadcast_dims_map[normalize_dim(placement.dim, len(shape))])
        return REPLICATE if partial_to_replicate else placement

    return tuple(map(mapped, read_placements(placements)[0]))


def _shifted(placements: PlacementsLike, first: int, step: int) -> list[Placement]:
    return [
        dataclasses.replace(placement, dim=placement.dim + step)
        if isinstance(placement, AnyShard) and placement.dim >= first
        else placement
        for placement in read_placements(placements)[0]
    ]


def shift_shard_dims_after_insert(placements: PlacementsLike, insert_dim: int = 0) -> list[Placement]:
    """The placements once a new tensor dim stands at `insert_dim`."""
    return _shifted(placements, insert_dim, 1)


def shift_shard_dims_after_remove(placements: PlacementsLike, remove_dim: int = 0) -> list[Placement]:
    """The placements once tensor dim `remove_dim`, which is not sharded, has gone."""
    return _shifted(placements, remove_dim + 1, -1)
