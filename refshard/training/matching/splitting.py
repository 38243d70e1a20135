"""Placing shards whose values say nothing: side by side, in the order of their ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from refshard.training.groups import Partition
from refshard.training.matching.held import Held, alike
from refshard.training.regions import Region


def split_dim(local: Sequence[int], whole: Sequence[int]) -> int | None:
    """The one dim in which the shapes differ."""
    dims = [dim for dim, (ours, theirs) in enumerate(zip(local, whole)) if ours != theirs]
    return dims[0] if len(local) == len(whole) and len(dims) == 1 else None


def split_shape(classes: Sequence[Sequence[Held]], dim: int) -> tuple[int, ...] | None:
    """The shape that one tensor of each class make together, side by side along `dim`."""
    shapes = [same[0].shape for same in classes]
    if any(dim >= len(shape) for shape in shapes) or len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
        return None
    return *shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]


def split_regions(
    helds: Sequence[Held],
    shape: tuple[int, ...],
    partitions: Sequence[Partition],
    stride: int = 1,
    sections: Sequence[int] = (),
) -> dict[Held, Region] | None:
    """Each tensor's region, if they can be shards of this shape.

    A fused tensor is `stride` equal sections, or those of the given lengths, and a shard has its share of each.
    """
    dims = {split_dim(held.shape, shape) for held in helds}
    is_flat = dims == {None} and all(len(held.shape) == 1 for held in helds) and len(shape) > 1
    dim = 0 if is_flat else dims.pop()
    if dim is None or (dims and not is_flat):
        return None
    length = math.prod(shape) if is_flat else shape[dim]
    for shards in _shard_orders(helds, partitions):
        lengths = [same[0].shape[dim] for same in shards]
        is_padded = len(set(lengths)) == 1 and lengths[0] == -(-length // len(shards))
        if (sum(lengths) == length or is_padded) and all(len({held.shape for held in same}) == 1 for same in shards):
            axes = _axes(lengths, length, sections or [length // stride] * min(stride, length))
            if axes is None:
                return None
            regions = [Region.flat(shape, axis) if is_flat else Region.along(shape, dim, axis) for axis in axes]
            return {held: region for same, region in zip(shards, regions) for held in same}
    return None


def _shard_orders(helds: Sequence[Held], partitions: Sequence[Partition]) -> Iterator[list[list[Held]]]:
    """Guesses at which tensors are copies of the first shard, of the second and so on; the likeliest first."""
    ordered = sorted(helds, key=lambda held: held.ranks)
    yield alike(ordered)
    yield [[held] for held in ordered]
    by_gradient: dict[bytes, list[Held]] = {}
    for held in ordered:
        by_gradient.setdefault(held.gradient_digest, []).append(held)
    yield list(by_gradient.values())
    # Tensor parallelism is nearly always the innermost mesh dim.
    for partition in sorted(partitions, key=lambda found: found.groups[0][-1] - found.groups[0][0]):
        positions = [partition.group_of(held.ranks[0]).index(held.ranks[0]) for held in ordered]
        yield [[held for held, at in zip(ordered, positions) if at == position] for position in sorted(set(positions))]
    for count in range(2, len(ordered)):
        if len(ordered) % count == 0:
            yield [ordered[position::count] for position in range(count)]


def _axes(lengths: Sequence[int], length: int, sections: Sequence[int]) -> list[range] | list[np.ndarray] | None:
    if len(sections) == 1:
        stops = list(itertools.accumulate(lengths))
        return [range(min(stop - own, length), min(stop, length)) for stop, own in zip(stops, lengths)]
    if sum(sections) != length or len(set(lengths)) > 1 or any(section % len(lengths) for section in sections):
        return None
    parts = np.split(np.arange(length), np.cumsum(sections)[:-1])
    return list(np.concatenate([part.reshape(len(lengths), -1) for part in parts], axis=1))
