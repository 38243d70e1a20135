"""Data for cases, and holding shards to the meaning."""

import math
from collections.abc import Sequence

import numpy as np

from refshard.defects import Failure
from refshard.dtypes import Array, DType, as_dtype, is_floating, is_integral
from refshard.layout import Layout
from refshard.layout.meaning import shard_of, value_of
from refshard.layout.placements import LINEAR_OPS
from refshard_sim.conformance.check import Check, Side


def distinct_values(shape: tuple[int, ...], dtype: object) -> Array:
    """Values that show where each element went: 1, 2, 3 and so on, as far as the dtype can tell them apart.

    From 8 elements up, the last ones are those that a careless copy would change: NaN, -0.0, the largest integer.
    """
    dtype, count = as_dtype(dtype), math.prod(shape)
    ordinals = np.arange(count)
    if dtype.kind == "b":
        return np.asarray(np.random.default_rng(count).random(shape) < 0.7)
    if dtype.itemsize == 1:
        return (ordinals % 113 + 1).astype(np.uint8).view(dtype).reshape(shape)
    values = (ordinals % 251 + 1 if dtype.itemsize == 2 else ordinals + 1).astype(dtype)
    if dtype.kind == "c":
        values *= 1 + 2j
    elif count >= 8:
        values[-2:] = (-0.0, np.nan) if is_floating(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.reshape(shape)


def _exact_terms(layout: Layout, dtype: DType, multiple_of: int) -> Array:
    """`(terms, *shape)`: small enough that reducing them in any order, in the dtype itself, loses nothing."""
    count = math.prod(layout.mesh.shape[dim] for dim in layout.partials)
    op, size = next(iter(layout.partials.values()), "sum"), (count, *layout.shape)
    rng = np.random.default_rng(size)
    if dtype.kind == "b":
        return rng.random(size) < (0.8 if op in ("min", "product", "band") else 0.2)
    if op == "product":
        terms = rng.choice([1, -1] if dtype.kind != "u" else [1], size)
        terms[:6] *= rng.choice([1, 2], terms[:6].shape)
    elif op in LINEAR_OPS:
        bound = min(max(120 // (count * multiple_of), 1), 50)
        terms = rng.integers(0 if dtype.kind == "u" else -bound, bound + 1, size) * multiple_of
        if dtype.itemsize == 1:
            terms[max(120 // multiple_of, 1) :] = 0
    else:
        terms = rng.integers(1, 100, size)
    with np.errstate(all="ignore"):
        return (terms * (1 + 1j) if dtype.kind == "c" else terms).astype(dtype)


def is_exactly_reducible(layouts: Sequence[Layout], dtype: str) -> bool:
    """Whether there are inputs for which these layouts' Partials reduce exactly. Sums of 8-bit floats round."""
    ops = {op for layout in layouts for op in layout.partials.values()}
    return not dtype.startswith("float8") or not ops & {"sum", "avg", "product"}


def source_shards(src: Layout, dst: Layout, dtype: object) -> dict[int, Array]:
    """Shards in `src`, chosen so that every sum and division on the way to `dst` is exact."""
    if not src.partials and not dst.partials:
        array = distinct_values(src.shape, dtype)
        return {rank: shard_of(array, src, rank) for rank in src.mesh.members}
    divides = "avg" in src.partials.values() or "sum" in dst.partials.values()
    terms = _exact_terms(src, as_dtype(dtype), src.mesh.size if divides else 1)
    if divides and terms.dtype.kind == "c" and not src.partials:
        # A complex division multiplies by the reciprocal, which is exact only if the quotient is a power of two.
        doublings = (np.abs(terms.real) // src.mesh.size % 8).astype(int)
        terms = (np.sign(terms.real) * 2**doublings * src.mesh.size * (1 + 1j)).astype(terms.dtype)
    term_of = src.mesh.by_rank(src.mesh.axis(*src.partials))
    return {rank: shard_of(terms[term_of[rank], ...], src, rank) for rank in src.mesh.members}


def term_dtype(layout: Layout, dtype: DType, check: Check) -> DType:
    """The dtype of terms that are made by dividing a value among the ranks. Dense torch says what it is."""
    if "sum" not in layout.partials.values() or not is_integral(dtype):
        return dtype
    names = check.on_ranks("bridge.dtensors:quotient_dtype", dtype.name)
    return as_dtype(names[0]) if names else dtype


def same_values(expected: Array, actual: Array) -> bool:
    """Equality for reduced values, where the order of reduction decides the sign of a zero. NaN equals NaN."""
    same_type = expected.dtype == actual.dtype or not expected.size
    if not same_type or expected.shape != actual.shape:
        return False
    return bool(((expected == actual) | ((expected != expected) & (actual != actual))).all())


def hold_to_meaning(
    check: Check, side: Side, shards: Sequence[Array], layout: Layout, value: Array, *, reduced: bool
) -> bool:
    """Whether `shards` stand for `value` under `layout`: bit for bit, unless arithmetic `reduced` them."""
    what = f"{side}'s shards for {layout}"
    expected = [shard_of(value, layout, rank) for rank in range(len(shards))]
    if not layout.partials:
        options = {"same": same_values} if reduced else {}
        return check.compare(side, Failure.WRONG_DATA, what, expected, shards, **options)
    # Any terms are right that have the right shapes, agree with their replicas and reduce to the value.
    wanted, found = ([array.shape for array in arrays] for arrays in (expected, shards))
    if not check.compare(side, Failure.WRONG_DATA, f"the shapes of {what}", wanted, found):
        return False
    first_copy = {rank: group[0] for group in layout.mesh.groups(layout.replica_dims) for rank in group}
    copies = [shards[first_copy.get(rank, rank)] for rank in range(len(shards))]
    total = value_of(shards, layout)
    reduced_shards = [shard_of(total, layout, rank) for rank in range(len(shards))]
    return check.compare(
        side, Failure.WRONG_DATA, f"replicas of {what}", copies, shards, same_values
    ) and check.compare(side, Failure.WRONG_DATA, f"the reduction of {what}", expected, reduced_shards, same_values)
