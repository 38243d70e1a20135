"""The ranks' random numbers, and the batches that they cut from their data, for the same places in the reference.

rank 0   torch.randn(4, 8)  ─┐
                             ├─▶  the reference's torch.randn(8, 8), or its torch.randn(4, 8) if it is being fed
rank 1   torch.randn(4, 8)  ─┘
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array, is_floating
from refshard.training.feeding import Feed, Source, count_rounds, turn_of
from refshard.training.joining import are_ragged, can_join, join, padding_in
from refshard.training.matching.held import digest
from refshard.training.matching.matcher import Matching
from refshard.training.records.schema import Given, Input, Kind, Occasion

_LOOKED_AT = 16


class Replayed(NamedTuple):
    values: Array
    given: str


class _Stream(NamedTuple):
    """What one rank took in at one site."""

    rank: int
    inputs: list[Input]
    by_step: dict[int, dict[int, Input]]
    by_total: dict[int, Input]


class Replay:
    """What the reference is to take in place of each of its own inputs."""

    def __init__(self, matching: Matching, feed: Feed | None) -> None:
        self._record, self._feed = matching.candidate, feed
        self._rounds = count_rounds(matching.reference, matching.candidate)
        self._known: dict[str, list[_Stream]] = {}

    def values_for(self, occasion: Occasion, shape: tuple[int, ...] | None, can_grow: bool) -> Replayed | None:
        """`shape` is that of the reference's own values, unless their op has failed on what was fed to it."""
        if not occasion.is_drawn and not (self._feed and self._feed.source is Source.TENSORS):
            return None
        streams = self._streams(occasion.site)
        found = self._at(streams, occasion)
        if not found or any(one.occasion.settings != occasion.settings for _, one in found):
            return None
        if occasion.is_early and not (self._recurs(streams) or self._is_batch(found[0][1].value.shape, exactly=True)):
            return None
        arrays = [self._record.load(rank, one.value) for rank, one in found]
        can_grow = can_grow and self._feed is not None
        if occasion.is_drawn and shape is not None:
            fitted = self._fitted(occasion, streams, arrays, shape)
            if fitted and not (can_grow and self._is_for_each_sample(occasion, streams, arrays, shape)):
                return fitted
        return self._grown(occasion, streams, arrays, shape) if can_grow else None

    def _fitted(
        self, occasion: Occasion, streams: list[_Stream], arrays: list[Array], shape: tuple[int, ...]
    ) -> Replayed | None:
        """In the shape that the reference has drawn itself."""
        if len(arrays) == 1 and arrays[0].shape == shape:
            return Replayed(arrays[0], Given.ALIKE if len(streams) == 1 else Given.JOINED)
        microbatches = [
            self._record.load(stream.rank, one.value)
            for stream in streams
            for _, one in sorted(stream.by_step.get(occasion.after, {}).items())
            if not occasion.index
        ]
        for parts, given in ((arrays, Given.JOINED), (microbatches, Given.GUESSED)):
            for dim in range(len(shape)) if can_join(parts) and parts and parts[0].ndim == len(shape) else ():
                copies, rest = divmod(shape[dim], sum(part.shape[dim] for part in parts) or 1)
                others = {part.shape[:dim] + part.shape[dim + 1 :] for part in parts}
                if (
                    others == {shape[:dim] + shape[dim + 1 :]}
                    and not rest
                    and (copies == 1 or len(parts) == 1 < copies)
                ):
                    values = np.concatenate(_offset(occasion, parts * copies), dim)
                    return Replayed(values, Given.GUESSED if dim else Given.REPEATED if copies > 1 else given)
        return None

    def _is_for_each_sample(
        self, occasion: Occasion, streams: list[_Stream], arrays: list[Array], shape: tuple[int, ...] | None
    ) -> bool:
        """Whether the script has made it for a batch of its own size, where it is fed a larger one."""
        is_once = occasion.is_early and not self._recurs(streams)
        is_own_size = arrays[0].shape == shape and shape[:1] in [(size,) for size in self._batch_sizes]
        return len(streams) == 1 < self._joined_batches and is_own_size and not is_once

    def _grown(
        self, occasion: Occasion, streams: list[_Stream], arrays: list[Array], shape: tuple[int, ...] | None
    ) -> Replayed | None:
        """In the shape of the batch that the reference is fed."""
        if not (can_join(arrays) and self._is_batch(arrays[0].shape)):
            return None
        if len(streams) > 1 and occasion.kind != Kind.FILLED:
            seen = (self._record.load(one.rank, other.value) for one in streams for other in one.inputs[:_LOOKED_AT])
            padding = padding_in(seen if are_ragged(arrays) else ())
            is_guessed = are_ragged(arrays) and not padding.is_known
            return Replayed(
                join(_offset(occasion, arrays), lambda: padding), Given.GUESSED if is_guessed else Given.JOINED
            )
        is_noise = occasion.kind == Kind.IMPORTED and is_floating(arrays[0].dtype) and self._changes(streams[0])
        if is_noise and shape == (len(arrays[0]) * self._joined_batches, *arrays[0].shape[1:]):
            shape = arrays[0].shape  # Numpy has drawn it for the fed batch, and the ranks have drawn it alike.
        may_repeat = is_noise or occasion.is_drawn or occasion.kind == Kind.FILLED
        if may_repeat and self._is_for_each_sample(occasion, streams[:1], arrays, shape):
            return Replayed(np.concatenate(_offset(occasion, arrays[:1] * self._joined_batches)), Given.REPEATED)
        # Every rank has the whole batch here, and takes its own part later.
        is_whole = self._joined_batches == 1 or len(arrays[0]) in self._whole_sizes
        return Replayed(arrays[0], Given.ALIKE) if is_whole and occasion.kind != Kind.FILLED else None

    def _at(self, streams: list[_Stream], occasion: Occasion) -> list[tuple[int, Input]]:
        """A reference that takes the ranks' batches in turn may fetch ahead, and so is counted through all steps."""
        is_in_turn = self._rounds > 1 and len(streams) % self._rounds == 0
        at, share = turn_of(streams, self._rounds, occasion.total if is_in_turn else occasion.index)
        tables = [stream.by_total if is_in_turn else stream.by_step.get(occasion.after, {}) for stream in share]
        return [(stream.rank, table[at]) for stream, table in zip(share, tables) if at in table]

    def _streams(self, site: str) -> list[_Stream]:
        """One for each set of ranks that took in the same."""
        if site not in self._known:
            streams: dict[object, _Stream] = {}
            for rank, inputs in self._by_site.get(site, {}).items():
                by_step: dict[int, dict[int, Input]] = defaultdict(dict)
                for one in inputs:
                    by_step[one.occasion.after][one.occasion.index] = one
                first = tuple(digest(self._record.load(rank, one.value)) for one in inputs[:_LOOKED_AT])
                streams.setdefault(first, _Stream(rank, inputs, by_step, {one.occasion.total: one for one in inputs}))
            self._known[site] = list(streams.values())[: 1 if self._feed and self._feed.is_first_only else None]
        return self._known[site]

    @cached_property
    def _by_site(self) -> dict[str, dict[int, list[Input]]]:
        found: dict[str, dict[int, list[Input]]] = defaultdict(lambda: defaultdict(list))
        for rank in self._record.ranks:
            for one in (one for part in self._record.parts_of(rank) for one in part.inputs):
                found[one.occasion.site][rank].append(one)
        return found

    def _changes(self, stream: _Stream) -> bool:
        return len({digest(self._record.load(stream.rank, one.value)) for one in stream.inputs[:2]}) > 1

    def _recurs(self, streams: list[_Stream]) -> bool:
        """What is made only before training is a dataset or a table, unless it has the size of a batch."""
        return not streams[0].inputs[-1].occasion.is_early

    @cached_property
    def _joined_batches(self) -> int:
        """How many ranks' batches go into one of the reference's."""
        if self._feed is None or self._feed.is_first_only:
            return 1
        by_module: dict[str, set[tuple[bytes, ...]]] = defaultdict(set)
        for rank, part in enumerate(self._record.step(1)):
            for call in [call for call in part.calls if call.arguments][:1]:
                by_module[call.module].add(
                    tuple(digest(self._record.load(rank, one)) for one in call.arguments.values())
                )
        return max(1, len(next(iter(by_module.values()), ())) // self._rounds)

    @cached_property
    def _shapes(self) -> set[tuple[int, ...]]:
        """Of what the ranks' models are given."""
        calls = (call for rank in self._record.ranks for part in self._record.parts_of(rank) for call in part.calls)
        return {stored.shape for call in calls for stored in call.arguments.values() if stored.shape}

    @cached_property
    def _batch_sizes(self) -> set[int]:
        return {shape[0] for shape in self._shapes}

    @cached_property
    def _whole_sizes(self) -> set[int]:
        return {size * self._joined_batches * count for size in self._batch_sizes for count in self._counts}

    @cached_property
    def _counts(self) -> set[int]:
        """A tensor may hold one microbatch, or all of a step's."""
        return {1, *(len(part.calls) or 1 for part in self._record.step(1))}

    def _is_batch(self, shape: tuple[int, ...], exactly: bool = False) -> bool:
        sizes = self._batch_sizes
        if not exactly:
            flat = {math.prod(shape[:2]) for shape in self._shapes}
            sizes = {size * count for size in sizes for count in self._counts} | flat | self._whole_sizes
        return bool(shape) and shape[0] in sizes


def _offset(occasion: Occasion, parts: Sequence[Array]) -> Sequence[Array]:
    """Each rank's permutation of its own batch, as of its own rows of the whole."""
    starts = np.cumsum([0, *map(len, parts)]) if occasion.kind == Kind.PERMUTED else None
    return parts if starts is None else [part + start for part, start in zip(parts, starts)]
