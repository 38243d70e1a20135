"""Which elements of a whole tensor a rank's tensor holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from refshard.dtypes import Array, IntArray

Axis: TypeAlias = range | IntArray


def compact(indices: Axis) -> Axis:
    """Consecutive indices as a range, which costs no memory and selects without a copy."""
    if isinstance(indices, range):
        return indices
    first = int(indices[0]) if len(indices) else 0
    return range(first, first + len(indices)) if np.all(np.diff(indices) == 1) else indices


def _pick(outer: Axis, inner: Axis) -> Axis:
    """`outer[inner]`, less what falls on the padding past its end."""
    if isinstance(inner, range):
        return outer[inner.start : inner.stop]
    return compact(np.asarray(outer, np.int64)[inner[inner < len(outer)]])


@dataclass(frozen=True, eq=False)
class Region:
    """Indices for each dim of the whole tensor or, if `is_flat`, one list of indices into its flattened form.

    The rank's tensor may be longer than the indices. The rest of it is padding.
    """

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    is_flat: bool = False

    @staticmethod
    def everything(shape: Sequence[int]) -> "Region":
        return Region(tuple(shape), tuple(map(range, shape)))

    @staticmethod
    def along(shape: Sequence[int], dim: int, indices: Axis) -> "Region":
        return Region(tuple(shape), tuple(compact(indices) if at == dim else range(n) for at, n in enumerate(shape)))

    @staticmethod
    def flat(shape: Sequence[int], indices: Axis) -> "Region":
        return Region(tuple(shape), (compact(indices),), is_flat=True)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def size(self) -> int:
        return math.prod(self.lengths)

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for regions that hold the same elements in the same order."""
        if self.is_everything:
            return ()
        return self.is_flat, *(axis if isinstance(axis, range) else axis.tobytes() for axis in self.axes)

    @cached_property
    def is_everything(self) -> bool:
        is_in_order = all(isinstance(axis, range) for axis in self.axes)
        return is_in_order and not self.is_flat and self.lengths == self.shape

    @cached_property
    def _index(self) -> Any:
        slices = [slice(axis.start, axis.stop) for axis in self.axes if isinstance(axis, range)]
        if len(self.axes) - len(slices) > 1:
            return np.ix_(*(np.asarray(axis, np.int64) for axis in self.axes))
        return *(slice(axis.start, axis.stop) if isinstance(axis, range) else axis for axis in self.axes), ...

    def take(self, whole: Array) -> Array:
        return np.asarray((whole.reshape(-1) if self.is_flat else whole)[self._index])

    def put(self, whole: Array, values: Array | bool) -> None:
        (whole.reshape(-1) if self.is_flat else whole)[self._index] = values

    def trim(self, local: Array) -> Array:
        """A view of the rank's tensor without its padding."""
        if local.shape == self.lengths:
            return local
        kept: Any = (*map(slice, self.lengths), ...)
        return np.asarray((local.reshape(-1) if self.is_flat else local)[kept])

    def narrowed(self, inner: "Region") -> "Region":
        """The region of a tensor that is the `inner` part of the one that holds this region."""
        if inner.is_everything:
            return self
        if self.is_everything and self.shape == inner.shape:
            return inner
        if not (self.is_flat or inner.is_flat):
            return Region(self.shape, tuple(map(_pick, self.axes, inner.axes)))
        return Region.flat(self.shape, _pick(self._flat_indices(), inner._flat_indices()))

    def _flat_indices(self) -> Axis:
        if self.is_flat:
            return self.axes[0]
        return compact(self.take(np.arange(math.prod(self.shape)).reshape(self.shape)).reshape(-1))


def covered(shape: Sequence[int], regions: Sequence[Region]) -> Array:
    """Whether each element is in some region."""
    if any(region.is_everything for region in regions):
        return np.broadcast_to(True, shape)
    mask = np.zeros(shape, bool)
    for region in {region.key: region for region in regions}.values():
        region.put(mask, True)
    return mask


def covers(shape: Sequence[int], regions: Sequence[Region]) -> bool:
    """Whether every element is in some region."""
    return any(region.is_everything for region in regions) or bool(covered(shape, regions).all())
