"""The data that the candidate's ranks saw, put together for the reference."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias, TypeVar

import numpy as np

from refshard.dtypes import Array
from refshard.training.joining import can_join, join
from refshard.training.matching.held import digest
from refshard.training.records.reader import Record
from refshard.training.records.schema import Batch

Stream: TypeAlias = tuple[int, list[Batch]]
"""A rank, and what it saw, in order."""
T = TypeVar("T")
_BATCHES_LOOKED_AT = 32


class FeedPoint(Enum):
    """Where the reference is given the ranks' data. The earlier that is, the more of its consumers it reaches."""

    LOADER = "its DataLoader's batches"
    TENSORS = "the batches that it draws or cuts from its data"
    ARGUMENTS = "its top module's arguments"


def target_key(index: int) -> str:
    return f"(target {index})"


@dataclass(frozen=True)
class Feed:
    """A way to feed the reference: its n-th batch or call is the ranks' batches at that point of the step, joined."""

    record: Record
    source: FeedPoint
    rounds: int
    """How many calls the reference makes for each one of a rank's. Each takes that share of the ranks' data."""
    dim: int = 0
    """The dim that counts the samples: 1 where time comes first."""
    is_collated: bool = False
    """Whether the reference's loader is to make its batch of the ranks' samples, where it can."""
    is_last_only: bool = False
    """Whether to give only the last rank's data, which shows what joining the batches does to a sample."""
    growth: int = 1
    """How many times larger a fed batch is than the script believes. It stays 1 until that is seen to matter."""
    counts: frozenset[str] = frozenset()
    """The sites at which the script divides by the batch size that it believes."""
    rate_factor: float = 1.0
    """Multiplies the learning rate, if the script scales that with the whole batch."""
    _known: dict[object, list[Stream]] = field(default_factory=dict, compare=False, repr=False, init=False)

    def batch(self, loader: int, index: int) -> "Fed | None":
        return self._joined(self._batch_streams(loader), index)

    def parts(self, loader: int, index: int) -> list[Batch]:
        """The ranks' batches that make up the reference's batch at `index`."""
        return [batch for _, batch in self._chosen(self._batch_streams(loader), index)]

    def call(self, module: str, step: int, index: int) -> "Fed | None":
        if step > self.record.steps:
            return None
        return self._joined(self._streams(lambda rank: _calls(self.record, rank, module, step)), index)

    def ends_epoch(self, loader: int, given: int) -> bool:
        """Whether the ranks' loader ran out where the reference's has given this many batches."""
        streams = self._batch_streams(loader)
        ends = self.record.headers[streams[0][0]].epoch_ends if streams else ()
        return loader < len(ends) and given in (end * rounds_for(streams, self.rounds) for end in ends[loader])

    def loader_length(self, dataset: int, own: int) -> int:
        """The length of the reference's loader, cut to that of the ranks'."""
        lengths = self.record.headers[0].loader_lengths
        return min(own, lengths[dataset] * self.rounds) if dataset < len(lengths) else own

    def _batch_streams(self, loader: int) -> list[Stream]:
        if loader not in self._known:
            self._known[loader] = self._streams(lambda rank: _batches(self.record, rank, loader))
        return self._known[loader]

    def _streams(self, seen_by: Callable[[int], list[Batch]]) -> list[Stream]:
        """One stream for each set of ranks that saw the same batches."""
        streams: dict[object, Stream] = {}
        for rank in self.record.ranks:
            if seen := seen_by(rank):
                first = (digest(self.record.load(rank, stored)) for one in seen[:2] for stored in one.tensors.values())
                streams.setdefault((*first, *(one.contents for one in seen[:2])), (rank, seen))
        return list(streams.values())[-1 if self.is_last_only else 0 :]

    def _chosen(self, streams: Sequence[Stream], index: int) -> list[tuple[int, Batch]]:
        at, share = turn_of(streams, self.rounds, index)
        return [(rank, seen[at]) for rank, seen in share if at < len(seen)]

    def _joined(self, streams: Sequence[Stream], index: int) -> "Fed | None":
        chosen = [(rank, batch.tensors) for rank, batch in self._chosen(streams, index)]
        if not chosen:
            return None
        keys = [key for key in chosen[0][1] if all(key in tensors for _, tensors in chosen)]
        loaded = {key: [self.record.load(rank, tensors[key]) for rank, tensors in chosen] for key in keys}
        shapes = [arrays[0].shape for arrays in loaded.values() if _vary(arrays)]
        samples = min((shape[self.dim] for shape in shapes if self.dim < len(shape)), default=0)
        fed = Fed({})
        for key, arrays in loaded.items():
            shape = arrays[0].shape
            dim = 1 if self.dim and shape[1:2] and (shape[1] == samples or shape[0] != samples) else 0
            # What all ranks have alike, and not once for each sample, is a mask or a table of theirs.
            if not _vary(arrays) and shape[dim : dim + 1] != (samples,) and not key.startswith("(target"):
                fed.arrays[key] = arrays[0]
            elif can_join(arrays):
                fed.arrays[key], is_guessed = join(arrays, self._all_seen(streams, key), dim)
                fed.is_guessed |= is_guessed
            else:
                fed.is_guessed = True
        return fed

    def _all_seen(self, streams: Sequence[Stream], key: str) -> Iterator[Array]:
        found = ((rank, one.tensors.get(key)) for rank, seen in streams for one in seen[:_BATCHES_LOOKED_AT])
        return (self.record.load(rank, stored) for rank, stored in found if stored)


@dataclass
class Fed:
    arrays: dict[str, Array]
    is_guessed: bool = False
    """Whether a padding had to be made up, or a value that is one for each rank could not be joined."""


def rounds_for(streams: Sequence[object], rounds: int) -> int:
    return rounds if len(streams) % rounds == 0 else 1


def turn_of(streams: Sequence[T], rounds: int, index: int) -> tuple[int, Sequence[T]]:
    """The streams that the reference's n-th batch is made of, and which of their batches."""
    rounds = rounds_for(streams, rounds)
    (at, turn), share = divmod(index, rounds), len(streams) // rounds
    return at, streams[turn * share : (turn + 1) * share]


def _vary(arrays: Sequence[Array]) -> bool:
    return not all(np.array_equal(array, arrays[0]) for array in arrays[1:])


def _batches(record: Record, rank: int, loader: int) -> list[Batch]:
    return [batch for part in record.parts_of(rank) for batch in part.batches if batch.loader == loader]


def _calls(record: Record, rank: int, module: str, step: int) -> list[Batch]:
    calls = [call for call in record.step(step)[rank].calls if call.module == module]
    seen = [call.arguments | {target_key(at): stored for at, stored in enumerate(call.targets)} for call in calls]
    return [Batch(0, tensors) for tensors in seen if tensors]


def count_rounds(reference: Record, candidate: Record) -> int:
    """How many calls the reference makes in its first step for each one of a rank's."""
    ours, theirs = map(_calls_with_data, (candidate, reference))
    return theirs // ours if ours and theirs > ours and theirs % ours == 0 else 1


def feeds(reference: Record, candidate: Record) -> Iterator[Feed]:
    """The ways in which the reference can be fed, judging by its own first step. The first is the surest."""
    if not (reference.steps and candidate.steps):
        return
    rounds, parts = count_rounds(reference, candidate), candidate.step(1)
    batches = [batch for part in parts for batch in part.batches if reference.step(1)[0].batches]
    if any(batch.indices for batch in batches):
        yield Feed(candidate, FeedPoint.LOADER, rounds, is_collated=True)
    sources = {
        FeedPoint.LOADER: any(batch.tensors for batch in batches),
        FeedPoint.TENSORS: any(part.inputs for part in parts),
        FeedPoint.ARGUMENTS: _calls_with_data(candidate) and _calls_with_data(reference),
    }
    has_second_dim = any(len(one.shape) > 1 for part in parts for call in part.calls for one in call.arguments.values())
    for dim, source in itertools.product((0, 1) if has_second_dim and rounds == 1 else (0,), sources):
        if sources[source]:
            yield Feed(candidate, source, rounds, dim)


def _calls_with_data(record: Record) -> int:
    return max(sum(bool(call.arguments) for call in part.calls) for part in record.step(1))


def is_at_an_epochs_end(record: Record, step: int) -> bool:
    """Whether one of rank 0's loaders runs out with this step. Some scripts fetch a batch ahead."""
    given = Counter(batch.loader for earlier in range(1, step + 1) for batch in record.step(earlier)[0].batches)
    ends = record.headers[0].epoch_ends
    return any(given[loader] - end in (0, 1) for loader, own in enumerate(ends) for end in own if end)
