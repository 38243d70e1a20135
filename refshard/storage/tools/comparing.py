"""Comparing two tensors block by block, or two plain values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard.dtypes import Array, as_bytes, is_integral, same_bits
from refshard.errors import InputError
from refshard.storage.findings import brief
from refshard.storage.records.payload import Piece, box
from refshard.storage.records.unpickle import Opaque


@dataclass(frozen=True)
class DiffTolerance:
    """`a` and `b` are close if |a - b| <= atol + rtol * |b|. NaN is close to NaN, and 0.0 to -0.0."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.rtol < math.inf and 0 <= self.atol < math.inf):
            raise InputError(f"rtol={self.rtol} and atol={self.atol} must be finite and not negative. Try 1e-5.")


@dataclass
class UnequalElements:
    """The elements that differ. An error is infinite where only one side is NaN, and None for a packed dtype."""

    count: int = 0
    first_index: tuple[int, ...] = ()
    first_values: tuple[object, object] = (None, None)
    largest_error: float | None = None
    largest_error_index: tuple[int, ...] | None = None


def compare_pieces(whole: Array, pieces: Iterable[Piece], tolerance: DiffTolerance | None) -> UnequalElements:
    """Compare `whole` with blocks of another tensor. With no tolerance, equal dtypes are compared bit for bit."""
    mismatch = UnequalElements()
    for at, second in pieces:
        first = whole[box(at, second.shape)]
        if same_bits(first, second):
            continue
        differs, errors = _differences(first.reshape(-1), second.reshape(-1), tolerance)
        if not len(differs):
            continue
        index = _global_index(at, differs[0], second.shape)
        if not mismatch.count or index < mismatch.first_index:
            mismatch.first_index = index
            mismatch.first_values = first.flat[differs[0]].item(), second.flat[differs[0]].item()
        mismatch.count += len(differs)
        if errors is not None and (mismatch.largest_error is None or errors.max() > mismatch.largest_error):
            mismatch.largest_error = float(errors.max())
            mismatch.largest_error_index = _global_index(at, differs[errors.argmax()], second.shape)
    return mismatch


def _global_index(at: tuple[int, ...], position: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(offset + int(index) for offset, index in zip(at, np.unravel_index(position, shape)))


def _differences(first: Array, second: Array, tolerance: DiffTolerance | None) -> tuple[Array, Array | None]:
    """The positions at which two flat arrays differ, and the error at each."""
    if first.dtype == second.dtype:
        unit = f"u{min(first.itemsize, 8)}"
        positions = np.flatnonzero((as_bytes(first).view(unit) != as_bytes(second).view(unit)).any(axis=1))
    else:
        positions, tolerance = np.arange(len(first)), tolerance or DiffTolerance()
    if first.dtype.names:
        return positions, None
    with np.errstate(all="ignore"):
        errors, magnitudes = _errors(first[positions], second[positions])
        if tolerance is None:
            return positions, errors
        beyond = errors > tolerance.atol + tolerance.rtol * np.where(np.isfinite(magnitudes), magnitudes, 0)
    return positions[beyond], errors[beyond]


def _errors(first: Array, second: Array) -> tuple[Array, Array]:
    """|first - second| and |second|, as float64."""
    wide = np.complex128 if "c" in (first.dtype.kind, second.dtype.kind) else np.float64
    a, b = first.astype(wide), second.astype(wide)
    errors = np.abs(a - b)
    if is_integral(first.dtype) and is_integral(second.dtype):  # Float64 cannot tell large neighbours apart.
        exact = np.abs((first.astype(np.uint64) - second.astype(np.uint64)).view(np.int64))
        return np.where(errors < 2.0**62, exact, errors), np.abs(b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0.0, np.where(np.isnan(errors), np.inf, errors)), np.abs(b)


def same_value(first: object, second: object, tolerance: DiffTolerance | None = None) -> bool:
    """Whether two plain values are equal. Unlike `==`, this ends on values that are deep, cyclic or much shared."""
    pending: list[tuple[Any, Any]] = [(first, second)]
    seen: set[tuple[int, int]] = set()
    while pending:
        a, b = pending.pop()
        if (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        parts = _paired_parts(a, b, tolerance) if type(a) is type(b) else None
        if parts is None:
            return False
        pending += parts
    return True


def _paired_parts(a: Any, b: Any, tolerance: DiffTolerance | None) -> Iterable[tuple[Any, Any]] | None:
    """The parts of two values of one type that are still to be compared, or None if the values differ already."""
    if isinstance(a, Opaque):
        return [(getattr(a, name), getattr(b, name)) for name in Opaque.__slots__]
    if isinstance(a, dict) and a.keys() == b.keys():
        return [(a[key], b[key]) for key in a]
    if isinstance(a, dict):  # Opaque keys, such as an enum's members, are equal only to themselves.
        return [*zip(a, b), *zip(a.values(), b.values())] if len(a) == len(b) else None
    if isinstance(a, set | frozenset) and a != b:
        a, b = sorted(a, key=_content), sorted(b, key=_content)
    if isinstance(a, list | tuple):
        return zip(a, b) if len(a) == len(b) else None
    if isinstance(a, np.ndarray | np.generic | float | complex):
        a, b = np.asarray(a), np.asarray(b)
        alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        return () if alike and not compare_pieces(a, [((0,) * b.ndim, b)], tolerance).count else None
    return () if a == b else None


def _content(member: object) -> str:
    """An order for a set's members, in which opaque ones that are alike come at the same place."""
    return brief((member.name, member.args, member.state) if isinstance(member, Opaque) else member)
