"""The data that the candidate's ranks saw, put together for the reference."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

import numpy as np

from refshard.dtypes import Array
from refshard.errors import UnavailableError
from refshard.text import format_shape
from refshard.training.matching.held import digest
from refshard.training.records.reader import Record
from refshard.training.records.schema import Call, Stored

Tensors: TypeAlias = dict[str, Stored]
Stream: TypeAlias = tuple[int, list[Tensors]]
"""A rank, and what it saw, in order."""
IGNORED_LABEL = -100


class Source(Enum):
    LOADER = "its DataLoader's batches"
    ARGUMENTS = "its top module's arguments"


def target_key(index: int) -> str:
    return f"(target {index})"


@dataclass(frozen=True)
class Feed:
    """The reference's n-th batch or call is made of the ranks' batches at the same point of the same step."""

    record: Record
    source: Source
    rounds: int
    """How many calls the reference makes for each one of a rank's. Each takes that share of the ranks' data."""
    _known: dict[object, list[Stream]] = field(default_factory=dict, compare=False, repr=False)

    def batch(self, loader: int, index: int) -> dict[str, Array] | None:
        return self._joined(self._batch_streams(loader), index)

    def call(self, module: str, step: int, index: int) -> dict[str, Array] | None:
        if step > self.record.steps:
            return None
        return self._joined(self._streams(lambda rank: _calls(self.record, rank, module, step)), index)

    def ends_epoch(self, loader: int, given: int) -> bool:
        """Whether the ranks' loader ran out where the reference's has given this many batches."""
        streams = self._batch_streams(loader)
        ends = self.record.headers[streams[0][0]].epoch_ends if streams else ()
        return loader < len(ends) and given in (end * self._rounds(streams) for end in ends[loader])

    def loader_length(self, dataset: int, own: int) -> int:
        """The reference's loader is no longer than the ranks'."""
        lengths = self.record.headers[0].loader_lengths
        return min(own, lengths[dataset] * self.rounds) if dataset < len(lengths) else own

    def _batch_streams(self, loader: int) -> list[Stream]:
        if loader not in self._known:
            self._known[loader] = self._streams(lambda rank: _batches(self.record, rank, loader))
        return self._known[loader]

    def _rounds(self, streams: Sequence[Stream]) -> int:
        return self.rounds if len(streams) % self.rounds == 0 else 1

    def _streams(self, seen_by: Callable[[int], list[Tensors]]) -> list[Stream]:
        """One for each set of ranks that saw the same."""
        streams: dict[object, Stream] = {}
        for rank in self.record.ranks:
            if seen := seen_by(rank):
                first = tuple(digest(self.record.load(rank, each)) for each in seen[0].values())
                streams.setdefault(first, (rank, seen))
        return list(streams.values())

    def _joined(self, streams: Sequence[Stream], index: int) -> dict[str, Array] | None:
        rounds = self._rounds(streams)
        at, turn = divmod(index, rounds)
        share = len(streams) // rounds
        chosen = [(rank, seen[at]) for rank, seen in streams[turn * share : (turn + 1) * share] if at < len(seen)]
        if not chosen:
            return None
        keys = [key for key in chosen[0][1] if all(key in tensors for _, tensors in chosen)]
        loaded = {key: [self.record.load(rank, tensors[key]) for rank, tensors in chosen] for key in keys}
        count = next((len(arrays[0]) for arrays in loaded.values() if arrays[0].ndim), 1)
        return {key: _join(key, arrays, count) for key, arrays in loaded.items()}


def _batches(record: Record, rank: int, loader: int) -> list[Tensors]:
    steps = (record.step(step)[rank] for step in range(1, record.steps + 1))
    return [batch.tensors for step in steps for batch in step.batches if batch.loader == loader]


def _calls(record: Record, rank: int, module: str, step: int) -> list[Tensors]:
    calls = [call for call in record.step(step)[rank].calls if call.module == module]
    seen = [call.arguments | {target_key(at): each for at, each in enumerate(call.targets)} for call in calls]
    return list(filter(None, seen))


def _join(key: str, arrays: Sequence[Array], samples: int) -> Array:
    """Along the first dim. What all ranks have alike, and not once for each sample, is a mask or a table of theirs."""
    first = arrays[0]
    is_alike = all(np.array_equal(each, first) for each in arrays)
    if is_alike and (not first.ndim or (len(first) != samples and not key.startswith("(target"))):
        return first
    if any(each.ndim != first.ndim or not each.ndim for each in arrays):
        raise UnavailableError(
            f"--same-data cannot join the ranks' values of {key}, of shape {format_shape(first.shape)}. Let the "
            "reference accumulate one microbatch for each rank, through --reference-args."
        )
    longest = np.max([each.shape for each in arrays], axis=0)
    fill = IGNORED_LABEL if first.dtype.kind == "i" and ("label" in key or "target" in key) else 0
    padding = [[(0, 0), *((0, most - own) for own, most in zip(each.shape[1:], longest[1:]))] for each in arrays]
    return np.concatenate([np.pad(each, pad, constant_values=fill) for each, pad in zip(arrays, padding)])


def feeds(reference: Record, candidate: Record) -> Iterator[Feed]:
    """The ways in which the reference can be fed, judging by its own first step. The first is the surer."""
    if not (reference.steps and candidate.steps):
        return
    ours, theirs = (max(len(_with_data(part.calls)) for part in record.step(1)) for record in (candidate, reference))
    rounds = theirs // ours if ours and theirs > ours and theirs % ours == 0 else 1
    if all(any(part.batches for part in record.step(1)) for record in (reference, candidate)):
        yield Feed(candidate, Source.LOADER, rounds)
    if ours and theirs:
        yield Feed(candidate, Source.ARGUMENTS, rounds)


def _with_data(calls: Sequence[Call]) -> list[Call]:
    return [call for call in calls if call.arguments]


def is_at_an_epochs_end(record: Record, step: int) -> bool:
    """Whether one of rank 0's loaders runs out with this step. Some scripts fetch a batch ahead."""
    given = Counter(batch.loader for earlier in range(1, step + 1) for batch in record.step(earlier)[0].batches)
    ends = record.headers[0].epoch_ends
    return any(given[loader] - end in (0, 1) for loader, own in enumerate(ends) for end in own if end)
