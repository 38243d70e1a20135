"""The inputs that a sharding rule is tried on, smallest first."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from refshard.arrays.dist_array import DistArray
from refshard.dtypes import Array, DType
from refshard.errors import InputError
from refshard.layout.layout import Layout
from refshard.layout.meaning import shard_of
from refshard.layout.notation import parse_shape
from refshard.layout.placements import AnyShard, Placement
from refshard.text import quoted

_T = TypeVar("_T")
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Pattern: TypeAlias = tuple[str | int, ...]
"""A shape in which a name stands for any length, the same wherever it appears."""
ShapeLike: TypeAlias = str | Sequence[str | int]

_SHARDED_LENGTHS = (0, 1, 2, 3, 4, 5, 6, 7, 12)
_OTHER_LENGTHS = (1, 2, 3)
_MOST_SHAPES = 120
_MOST_TRIED = 4000
_MOST_ELEMENTS = 20_000
MAX_ELEMENTS = 10_000_000


def read_pattern(shape: ShapeLike) -> Pattern:
    """`"mk"`, `("m", 4)` or `"3x4"`."""
    if isinstance(shape, str):
        return tuple(shape) if shape.isalpha() else parse_shape(shape)
    if not isinstance(shape, Sequence) or not all(isinstance(length, str | int) for length in shape):
        raise InputError(f"{quoted(shape)} is not a shape. Give one per input, like ['mk', 'kn'] or [('n', 4)].")
    return tuple(shape)


def sharded_dims(placements: Sequence[Placement], ndim: int) -> set[int]:
    return {placement.dim % max(ndim, 1) for placement in placements if isinstance(placement, AnyShard)}


def guess_patterns(inputs: Sequence[Sequence[Placement]], ndims: Sequence[int]) -> list[Pattern]:
    """With no hint, the dims that a rule shards have one length, and every other dim has its own."""
    return [
        tuple("n" if dim in sharded_dims(placements, ndim) else f"{index}.{dim}" for dim in range(ndim))
        for index, (placements, ndim) in enumerate(zip(inputs, ndims))
    ]


def fill_patterns(
    patterns: Sequence[Pattern], sharded: set[str | int], accepts: Callable[[Shapes], bool]
) -> list[Shapes]:
    """Shapes that fit the patterns and that the function takes: the smallest ones, and a spread of the rest."""
    names = list(dict.fromkeys(length for pattern in patterns for length in pattern if isinstance(length, str)))
    found: set[Shapes] = set()
    for lengths in _assignments([name in sharded for name in names]):
        given = dict(zip(names, lengths))
        found.add(
            tuple(
                tuple(given[length] if isinstance(length, str) else length for length in pattern)
                for pattern in patterns
            )
        )
    by_size = sorted(found, key=lambda shapes: (not all(map(all, shapes)), sum(map(math.prod, shapes)), shapes))
    # Free lengths stop at a modest size, but the smallest shapes that the caller's patterns allow are always tried.
    limit = max(_MOST_ELEMENTS, sum(map(math.prod, by_size[0])))
    if limit > MAX_ELEMENTS:
        raise InputError(f"shapes {quoted(by_size[0])} pass the limit of {MAX_ELEMENTS:,} elements. Use smaller ones.")
    modest = [shapes for shapes in by_size if sum(map(math.prod, shapes)) <= limit]
    return thinned(list(filter(accepts, modest)), _MOST_SHAPES)


def thinned(items: list[_T], limit: int) -> list[_T]:
    """At most `limit` items, in order: the first ones, and a spread of the rest."""
    half = limit // 2
    rest = random.Random(0).sample(range(half, len(items)), min(limit - half, len(items[half:])))
    return items[:half] + [items[index] for index in sorted(rest)]


def _assignments(is_sharded: list[bool]) -> Iterator[tuple[int, ...]]:
    """A dim that is not sharded may have to equal one that is, so it also tries that length."""
    chance = random.Random(0)
    for length in _SHARDED_LENGTHS:
        others = sorted({*_OTHER_LENGTHS, max(length, 1)})
        choices = [sorted({length, 2, 3}) if is_cut else others for is_cut in is_sharded]
        per_length = _MOST_TRIED // len(_SHARDED_LENGTHS)
        if math.prod(map(len, choices)) <= per_length:
            yield from itertools.product(*choices)
        else:
            yield (length,) * len(choices)
            yield from (tuple(map(chance.choice, choices)) for _ in range(per_length))


def draw_values(shape: tuple[int, ...], dtype: DType, generator: "np.random.Generator", signed: bool) -> Array:
    """Floats are eighths, so sums are exact and truncation shows. Integers that are not `signed` can serve as ids."""
    if dtype.kind in "biu":
        high = 2 if dtype.kind == "b" or not signed else 5
        return np.asarray(generator.integers(-4 if signed and dtype.kind == "i" else 0, high, shape)).astype(dtype)
    values = generator.integers(1, 25, shape) / 8 * (generator.choice((-1, 1), shape) if signed else 1)
    return np.asarray(values + 1j * generator.integers(-8, 9, shape) / 8 if dtype.kind == "c" else values).astype(dtype)


def draw_array(layout: Layout, dtype: DType, generator: "np.random.Generator", signed: bool) -> DistArray:
    """Random shards. The terms of a Partial all differ, as they do in a real job."""
    terms: dict[tuple[int, ...], Array] = {}
    shards = {}
    for rank, coordinate in zip(layout.mesh.members, np.ndindex(layout.mesh.shape)):
        term = tuple(coordinate[mesh_dim] for mesh_dim in layout.partials)
        if term not in terms:
            terms[term] = draw_values(layout.shape, dtype, generator, signed)
        shards[rank] = shard_of(terms[term], layout, rank)
    return DistArray(layout, shards)


def has_empty_shard(layout: Layout) -> bool:
    return not layout.local_numels[layout.mesh.members].all()


def smallness(layouts: Sequence[Layout]) -> tuple[bool, int, int, int]:
    """Cases with no empty shard come first: they show that a rule is wrong, and not only that it has a gap."""
    return (
        any(map(has_empty_shard, layouts)),
        sum(layout.numel for layout in layouts),
        layouts[0].mesh.size * layouts[0].mesh.ndim,
        sum(layout.ndim for layout in layouts),
    )
