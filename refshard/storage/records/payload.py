"""A tensor's bytes inside one record, streamed block by block whatever its strides."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from refshard.dtypes import Array
from refshard.storage.records.archive import Member
from refshard.storage.records.element_types import ELEMENT_TYPES
from refshard.storage.sources.source import BLOCK_BYTES, Window

Shape: TypeAlias = tuple[int, ...]
Piece: TypeAlias = tuple[Shape, Array]
"""A block's offsets, and its elements. The array is overwritten by the next block."""


def blocks(shape: Shape, itemsize: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and sizes of boxes of at most BLOCK_BYTES, each contiguous, that cover `shape` in row-major order."""
    if math.prod(shape) * itemsize <= BLOCK_BYTES:
        yield (0,) * len(shape), shape
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) * itemsize <= BLOCK_BYTES)
    inner = shape[dim + 1 :]
    step = BLOCK_BYTES // (math.prod(inner) * itemsize)
    for outer in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (*outer, start, *(0,) * len(inner)), (*(1,) * dim, min(step, shape[dim] - start), *inner)


def box(offsets: Shape, sizes: Shape) -> tuple[Any, ...]:
    """The index of a box. The Ellipsis keeps a 0-d result an array."""
    return (*(slice(offset, offset + size) for offset, size in zip(offsets, sizes)), ...)


def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(length or 1 for length in shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class StorageView:
    """How a tensor lies in its storage, in elements. Torch saves a conjugate or negated view as a flag."""

    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0
    storage: str = ""
    conjugated: bool = False
    negated: bool = False

    @functools.cached_property
    def dense_order(self) -> Shape | None:
        """The dims from outermost to innermost, if the tensor fills the start of its storage without holes."""
        order = tuple(sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim]))
        expected = row_major_strides(tuple(self.shape[dim] for dim in order))
        dense = all(self.shape[dim] == 1 or self.strides[dim] == stride for dim, stride in zip(order, expected))
        return order if dense and not self.offset else None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_TYPES[self.dtype].itemsize

    @functools.cached_property
    def stretch(self) -> range:
        """The bytes of its storage from its first element to its last. An expanded tensor has fewer than `nbytes`."""
        if 0 in self.shape:
            return range(0)
        itemsize = ELEMENT_TYPES[self.dtype].itemsize
        last = self.offset + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides))
        return range(self.offset * itemsize, (last + 1) * itemsize)

    def over(self, storage: bytes | memoryview) -> Array:
        """The tensor, given the bytes of its whole storage."""
        dtype = ELEMENT_TYPES[self.dtype]
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return self.resolved(np.ndarray(self.shape, dtype, storage, self.offset * dtype.itemsize, strides))

    def resolved(self, stored: Array) -> Array:
        if self.conjugated:
            stored = np.asarray(np.conjugate(stored))
        return np.asarray(np.negative(stored)) if self.negated else stored


@dataclass(frozen=True)
class Payload:
    """One open tensor: its view of `storage`. `member` has the CRC to hold those bytes to, if there is one.

    `was_checked` says that a CRC over more than these bytes has been found right already.
    """

    view: StorageView
    storage: Window
    member: Member | None = None
    was_checked: bool = False

    @property
    def crc(self) -> int | None:
        return self.member.crc if self.member else None

    def check(self) -> bool:
        """Check the CRC, and return whether there is one."""
        if self.member:
            self.member.check(self.storage)
        return self.crc is not None or self.was_checked

    def read(self) -> Array:
        whole = np.empty(self.view.shape, ELEMENT_TYPES[self.view.dtype])
        for at, block in self.pieces():
            whole[box(at, block.shape)] = block
        return whole

    def pieces(self, wanted: Callable[[Shape, Shape], object] | None = None) -> Iterator[Piece]:
        """The tensor's blocks, or those `wanted`. A wrong CRC raises at the end: use nothing before then."""
        view, order = self.view, self.view.dense_order
        dtype = ELEMENT_TYPES[view.dtype]
        if order is None or self.storage.length != view.nbytes:
            whole = view.over(self._whole_storage())
            yield from ((at, whole[box(at, sizes)]) for at, sizes in blocks(view.shape, dtype.itemsize))
            return
        back = [order.index(dim) for dim in range(len(order))]
        buffer, start, crc = np.empty(min(view.nbytes, BLOCK_BYTES), np.uint8), 0, 0
        for stored_at, stored_sizes in blocks(tuple(view.shape[dim] for dim in order), dtype.itemsize):
            block = buffer[: math.prod(stored_sizes) * dtype.itemsize]
            at = tuple(stored_at[dim] for dim in back)
            is_wanted = wanted is None or wanted(at, tuple(stored_sizes[dim] for dim in back))
            if is_wanted or self.member:
                self.storage.read_into(start, block.data)
            start += len(block)
            crc = zlib.crc32(block.data, crc) if self.member else 0
            if is_wanted:
                yield at, view.resolved(block.view(dtype).reshape(stored_sizes).transpose(back))
        if self.member:
            self.member.check_crc(crc)

    def _whole_storage(self) -> memoryview:
        data = np.empty(self.storage.length, np.uint8).data
        self.storage.read_into(0, data)
        if self.member:
            self.member.check_crc(zlib.crc32(data))
        return data
