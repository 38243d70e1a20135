"""Which of the ranks' tensors hold a batch, and along which dim, judging by what their models are given."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from refshard.training.feeding import Feed
from refshard.training.matching.held import digest

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Batches:
    feed: Feed

    @cached_property
    def joined(self) -> int:
        """How many ranks' batches go into one of the reference's."""
        return 1 if self.feed.is_last_only else max(1, len(self._first_calls) // self.feed.rounds)

    def dim_of_one(self, shape: Shape) -> int | None:
        """If the tensor has one rank's batch. A recurrent layer's state has it second, whatever its input has."""
        dims = (self.feed.dim, 1 - self.feed.dim) if self.feed.dim or len(shape) == 3 else (0,)
        return next((dim for dim in dims if dim < len(shape) and shape[dim] in self._sizes), None)

    def dim_of_any(self, shape: Shape) -> int | None:
        """It may also have all of a step's microbatches, the batches of all ranks, or their tokens in a row."""
        dim, sizes = self.feed.dim, {size * count for size in self._sizes for count in self._microbatches}
        tokens = set() if dim else {math.prod(shape[:2]) for shape in self._shapes}
        is_batch = dim < len(shape) and (shape[dim] in sizes | tokens or self.is_whole(shape, dim))
        return dim if is_batch else self.dim_of_one(shape)

    def is_whole(self, shape: Shape, dim: int) -> bool:
        """Whether it has the batches of all ranks."""
        return any(shape[dim] == size * self.joined * count for size in self._sizes for count in self._microbatches)

    @cached_property
    def _first_calls(self) -> set[tuple[tuple[str, bytes], ...]]:
        """A hash of each argument, for the ranks of the first pipeline stage."""
        record, by_module = self.feed.record, defaultdict(set)
        for rank, part in enumerate(record.step(1)):
            for call in [call for call in part.calls if call.arguments][:1]:
                arguments = call.arguments.items()
                by_module[call.module].add(tuple((key, digest(record.load(rank, one))) for key, one in arguments))
        return next(iter(by_module.values()), set())

    @cached_property
    def _shapes(self) -> set[Shape]:
        """An argument that all ranks start with alike is a table, a mask or a state."""
        record, calls = self.feed.record, list(map(set, self._first_calls))
        alike = {key for key, _ in set.intersection(*calls)} if len(calls) > 1 else set()
        seen = (call.arguments for rank in record.ranks for part in record.parts_of(rank) for call in part.calls)
        return {stored.shape for arguments in seen for key, stored in arguments.items() if key not in alike}

    @cached_property
    def _sizes(self) -> set[int]:
        return {shape[self.feed.dim] for shape in self._shapes if self.feed.dim < len(shape)}

    @cached_property
    def _microbatches(self) -> set[int]:
        return {1, *(len(part.calls) or 1 for part in self.feed.record.step(1))}
