"""Rounding in a whole training step, which is measured: no bound holds through so many ops.

The reference runs twice, once with the result of every op that sums moved by about one rounding. How far a tensor
moves between the two is its noise, and another run may differ from the reference by `MARGIN` times that.
"""

import math

import numpy as np

from refshard.dtypes import Array

MARGIN = 5.0
_SAFE_SQUARES = (1e-25, 1e30)
_BLOCK = 2**20


def working(array: Array) -> Array:
    """The array in a type that holds its values, and in which a difference is exact enough."""
    if array.dtype.kind == "c" or array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float64 if array.dtype.kind in "iu" else np.float32)


def inner(first: Array, second: Array) -> float:
    """The real inner product, taken in double precision where single precision would overflow or vanish."""
    if first.size <= _BLOCK and _SAFE_SQUARES[0] < abs(total := float(np.vdot(first, second).real)) < _SAFE_SQUARES[1]:
        return total
    first, second, total = first.reshape(-1), second.reshape(-1), 0.0
    with np.errstate(all="ignore"):
        for at in range(0, first.size, _BLOCK):
            ours, theirs = first[at : at + _BLOCK], second[at : at + _BLOCK]
            part = float(np.vdot(ours, theirs).real)
            if not _SAFE_SQUARES[0] < abs(part) < _SAFE_SQUARES[1] and (part or ours.any()):
                part = float(np.vdot(ours.astype(np.result_type(ours, np.float64)), theirs).real)
            total += part
    return total


def magnitude(array: Array) -> float:
    """The 2-norm of the finite elements."""
    squares = inner(array, array)
    if not math.isfinite(squares):
        finite = array[np.isfinite(array)]
        squares = inner(finite, finite)
    return math.sqrt(squares)


def distance(first: Array, second: Array) -> float:
    """The 2-norm of the difference. An infinity or a NaN is at no distance from its like, and far from all else."""
    with np.errstate(all="ignore"):
        gap = np.asarray(first - second)
    squares = inner(gap, gap)
    if not math.isfinite(squares):
        gap = np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, gap)
        squares = inner(gap, gap)
    return math.inf if math.isnan(squares) else math.sqrt(squares)


def fit(actual: Array, expected: Array) -> float:
    """The factor by which `expected` comes nearest to `actual`."""
    squares = inner(expected, expected)
    return inner(actual, expected) / squares if squares else 0.0


def jitter_amplitude(roundoff: float) -> float:
    """The most by which the second run moves a result, relative to its size.

    Narrow floats are summed in float32 and rounded once. Wider ones are summed in their own type, and lose more.
    """
    return roundoff * (2 if roundoff > 2**-20 else 16)


def assumed_noise(roundoff: float) -> float:
    """The relative noise that stands in for a measured one, where the reference cannot be run again."""
    return roundoff * (4 if roundoff > 2**-20 else 200)
