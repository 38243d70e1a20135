"""Collectives, defined once on top of a transport's one job: delivering messages between ranks."""

import abc
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from refshard.dtypes import Array, DType
from refshard.layout.reductions import reduce_terms
from refshard.layout.splits import chunk_length, piece_length

Buffers: TypeAlias = dict[int, Array]
"""An array for each rank that lives in this process."""
Pair: TypeAlias = tuple[int, int]
"""A sender and a receiver."""


def narrow(array: Array, dim: int, start: int, stop: int) -> Array:
    """A view of `start:stop` along `dim`, clamped to the array."""
    return array[(slice(None),) * dim + (slice(start, stop),)]


def piece(array: Array, dim: int, parts: int, index: int) -> Array:
    """A view of one of the pieces that a `Shard` cuts."""
    chunk = -(-array.shape[dim] // parts)
    return array[(slice(None),) * dim + (slice(index * chunk, (index + 1) * chunk),)]


def pad(array: Array, dim: int, length: int) -> Array:
    """`array` with zeros added to reach `length` along `dim`."""
    if array.shape[dim] == length:
        return array
    padded = np.zeros((*array.shape[:dim], length, *array.shape[dim + 1 :]), array.dtype)
    narrow(padded, dim, 0, array.shape[dim])[...] = array
    return padded


class Transport(abc.ABC):
    """Moves buffers between ranks. A `group` lists ranks in coordinate order, and their buffers have one shape."""

    @abc.abstractmethod
    def holds(self, rank: int) -> bool:
        """Whether `rank` lives in this process."""

    @abc.abstractmethod
    def deliver(
        self, outbox: Mapping[Pair, Array], expected: Mapping[Pair, tuple[int, ...]], dtype: DType
    ) -> dict[Pair, Array]:
        """Send the messages of the ranks that live here, and return those, of the shapes given, that they receive."""

    def _swap(
        self, group: Sequence[int], parts: dict[int, list[Array]], shapes: dict[int, list[tuple[int, ...]]]
    ) -> dict[int, list[Array]]:
        """Each rank sends its i-th part to the group's i-th rank, and gets one from each, its own included."""
        own = {(rank, rank): parts[rank][group.index(rank)] for rank in parts}
        outbox = {(rank, peer): part for rank in parts for peer, part in zip(group, parts[rank]) if peer != rank}
        expected = {(peer, rank): shape for rank in parts for peer, shape in zip(group, shapes[rank]) if peer != rank}
        inbox = own | self.deliver(outbox, expected, next(iter(own.values())).dtype)
        return {rank: [inbox[peer, rank] for peer in group] for rank in parts}

    def _scatter_pieces(self, group: Sequence[int], buffers: Buffers, dim: int) -> dict[int, list[Array]]:
        size = len(group)
        parts = {rank: [piece(buffer, dim, size, index) for index in range(size)] for rank, buffer in buffers.items()}
        return self._swap(group, parts, {rank: [parts[rank][group.index(rank)].shape] * size for rank in parts})

    def all_gather(self, group: Sequence[int], buffers: Buffers, dim: int) -> Buffers:
        """S(dim) to R: `[a] [b] [c]` becomes `[a b c] [a b c] [a b c]`."""
        parts = {rank: [buffer] * len(group) for rank, buffer in buffers.items()}
        received = self._swap(group, parts, {rank: [buffer.shape] * len(group) for rank, buffer in buffers.items()})
        return {rank: np.concatenate(pieces, dim) for rank, pieces in received.items()}

    def all_to_all(self, group: Sequence[int], buffers: Buffers, gather_dim: int, scatter_dim: int) -> Buffers:
        """One shard dim to another: `[a0 a1 a2] [b0 b1 b2] [c0 c1 c2]` becomes `[a0 b0 c0] [a1 b1 c1] [a2 b2 c2]`."""
        received = self._scatter_pieces(group, buffers, scatter_dim)
        return {rank: np.concatenate(pieces, gather_dim) for rank, pieces in received.items()}

    def reduce_scatter(self, group: Sequence[int], buffers: Buffers, dim: int, op: str, divisor: int = 1) -> Buffers:
        """P(op) to S(dim): `[a0 a1 a2] [b0 b1 b2] [c0 c1 c2]` becomes `[a0+b0+c0] [a1+b1+c1] [a2+b2+c2]`."""
        received = self._scatter_pieces(group, buffers, dim)
        return {rank: reduce_terms(terms, op, divisor) for rank, terms in received.items()}

    def all_reduce(self, group: Sequence[int], buffers: Buffers, op: str, divisor: int = 1) -> Buffers:
        """P(op) to R: `[a] [b] [c]` becomes `[a+b+c] [a+b+c] [a+b+c]`."""
        sample, size = next(iter(buffers.values())), len(group)
        reduced = self.reduce_scatter(
            group, {rank: buffer.reshape(-1) for rank, buffer in buffers.items()}, 0, op, divisor
        )
        shapes: list[tuple[int, ...]] = [(piece_length(sample.size, size, index),) for index in range(size)]
        received = self._swap(
            group, {rank: [part] * size for rank, part in reduced.items()}, dict.fromkeys(reduced, shapes)
        )
        return {rank: np.concatenate(pieces).reshape(sample.shape) for rank, pieces in received.items()}


class InProcess(Transport):
    """Every rank lives here. A collective's result is computed once, and its ranks share it read-only."""

    def holds(self, rank: int) -> bool:
        return True

    def deliver(
        self, outbox: Mapping[Pair, Array], expected: Mapping[Pair, tuple[int, ...]], dtype: DType
    ) -> dict[Pair, Array]:
        return {pair: outbox[pair] for pair in expected}

    def all_gather(self, group: Sequence[int], buffers: Buffers, dim: int) -> Buffers:
        return dict.fromkeys(group, np.concatenate([buffers[rank] for rank in group], dim))

    def all_to_all(self, group: Sequence[int], buffers: Buffers, gather_dim: int, scatter_dim: int) -> Buffers:
        return _dealt(np.concatenate([buffers[rank] for rank in group], gather_dim), group, scatter_dim)

    def reduce_scatter(self, group: Sequence[int], buffers: Buffers, dim: int, op: str, divisor: int = 1) -> Buffers:
        return _dealt(reduce_terms([buffers[rank] for rank in group], op, divisor), group, dim)

    def all_reduce(self, group: Sequence[int], buffers: Buffers, op: str, divisor: int = 1) -> Buffers:
        return dict.fromkeys(group, reduce_terms([buffers[rank] for rank in group], op, divisor))


def _dealt(array: Array, group: Sequence[int], dim: int) -> Buffers:
    chunk = chunk_length(array.shape[dim], len(group))
    return {rank: narrow(array, dim, index * chunk, (index + 1) * chunk) for index, rank in enumerate(group)}


IN_PROCESS = InProcess()
