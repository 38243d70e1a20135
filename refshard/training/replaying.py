"""The ranks' random numbers, and the batches that they cut from their data, for the same places in the reference.

rank 0   torch.randn(4, 8)  ─┐
                             ├─▶  the reference's torch.randn(8, 8), or its torch.randn(4, 8) if it is being fed
rank 1   torch.randn(4, 8)  ─┘
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from refshard.dtypes import Array, is_floating
from refshard.training.feeding import Feed, FeedPoint, count_rounds, turn_of
from refshard.training.joining import can_join, join
from refshard.training.matching.held import digest
from refshard.training.matching.matcher import Matching
from refshard.training.records.schema import Given, Input, InputKind, Occasion
from refshard.training.rollouts import Rollouts

Shape: TypeAlias = tuple[int, ...]
_LOOKED_AT = 16


@dataclass(frozen=True)
class Batches:
    """The sizes of the ranks' batches, by which a tensor is recognised as having a row for each sample."""

    feed: Feed

    @cached_property
    def joined(self) -> int:
        """How many ranks' batches go into one of the reference's."""
        return 1 if self.feed.is_last_only else max(1, len(self._first_calls) // self.feed.rounds)

    def dim_of_one(self, shape: Shape) -> int | None:
        """The dim in which a shape has one rank's batch, if any. A recurrent layer's state always has it second."""
        dims = (self.feed.dim, 1 - self.feed.dim) if self.feed.dim or len(shape) == 3 else (0,)
        return next((dim for dim in dims if dim < len(shape) and shape[dim] in self._sizes), None)

    def dim_of_any(self, shape: Shape) -> int | None:
        """As `dim_of_one`, but also for all of a step's microbatches, all ranks' batches, or their tokens in a row."""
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
        """The shapes of the ranks' data. An argument that all ranks start with alike is a table, a mask or a state."""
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


class Replayed(NamedTuple):
    values: Array
    given: str


class _SiteInputs(NamedTuple):
    """What one rank took in at one site."""

    rank: int
    inputs: list[Input]
    by_step: dict[int, dict[int, Input]]
    by_total: dict[int, Input]


class InputReplay:
    """What the reference is to take in place of each of its own inputs."""

    def __init__(self, matching: Matching, feed: Feed | None) -> None:
        self._record, self._feed = matching.candidate, feed
        self._rounds = count_rounds(matching.reference, matching.candidate)
        # Arguments are fed after the script has made its own batch, and drawn for it.
        self._batches = Batches(feed) if feed and feed.source is not FeedPoint.ARGUMENTS else None
        self._dim = feed.dim if feed else 0
        self._known: dict[str, list[_SiteInputs]] = {}

    def tokens_for(self, occasion: Occasion, own: Array) -> Replayed | None:
        found = self._rollouts.tokens_for(occasion, own)
        return Replayed(*found) if found else self.values_for(occasion, own.shape, can_grow=False)

    @cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts(self._record, self._rounds, bool(self._feed and self._feed.is_last_only))

    def values_for(self, occasion: Occasion, shape: Shape | None, can_grow: bool) -> Replayed | None:
        """The ranks' values for one input.

        `shape` is the reference's own, or None if its op failed on the fed batch.
        """
        if not occasion.is_drawn and not (self._feed and self._feed.source is FeedPoint.TENSORS):
            return None
        streams = self._streams(occasion.site)
        found = self._at(streams, occasion)
        if not found or any(one.occasion.settings != occasion.settings for _, one in found):
            return None
        arrays, batches = [self._record.load(rank, one.value) for rank, one in found], self._batches
        is_once = occasion.is_early and not self._recurs(streams)
        if is_once and (batches is None or batches.dim_of_one(arrays[0].shape) is None):
            return None
        may_repeat = can_grow and len(streams) == 1 and not (is_once and occasion.is_drawn)
        if may_repeat and batches and (repeated := self._repeated(occasion, streams[0], arrays[0], shape, batches)):
            return repeated
        fitted = self._fitted(occasion, streams, arrays, shape) if occasion.is_drawn and shape is not None else None
        return fitted or (self._grown(occasion, streams, arrays, batches) if can_grow and batches else None)

    def _fitted(
        self, occasion: Occasion, streams: list[_SiteInputs], arrays: list[Array], shape: Shape
    ) -> Replayed | None:
        """The ranks' values, joined into the shape that the reference has drawn itself."""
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
                is_alike = len(parts) == 1 < copies <= len(self._by_site[occasion.site])
                if others == {shape[:dim] + shape[dim + 1 :]} and not rest and (copies == 1 or is_alike):
                    values = np.concatenate(_offset(occasion, parts * copies), dim)
                    return Replayed(
                        values, Given.GUESSED if dim not in (0, self._dim) else Given.REPEATED if copies > 1 else given
                    )
        return None

    def _repeated(
        self, occasion: Occasion, stream: _SiteInputs, values: Array, shape: Shape | None, batches: Batches
    ) -> Replayed | None:
        """What all ranks make alike for each of their samples, once for each batch that is fed."""
        dim = batches.dim_of_one(values.shape)
        if dim is None or not 1 < batches.joined <= len(self._by_site[occasion.site]):
            return None
        repeated = np.concatenate(_offset(occasion, [values] * batches.joined), dim)
        if occasion.kind == InputKind.IMPORTED:
            # Floats that change are numpy's noise, which may fit the fed batch already.
            fits = is_floating(values.dtype) and self._changes(stream) and shape in (values.shape, repeated.shape)
        else:
            fits = occasion.kind != InputKind.PICKED and shape == values.shape
        return Replayed(repeated, Given.REPEATED) if fits else None

    def _grown(
        self, occasion: Occasion, streams: list[_SiteInputs], arrays: list[Array], batches: Batches
    ) -> Replayed | None:
        """The ranks' values, joined into the shape of the batch that the reference is fed."""
        dim = batches.dim_of_any(arrays[0].shape)
        if dim is None or not can_join(arrays) or occasion.kind == InputKind.FILLED:
            return None
        if len(streams) == 1:  # Every rank has the whole batch here, and takes its own part later.
            return Replayed(arrays[0], Given.ALIKE) if batches.is_whole(arrays[0].shape, dim) else None
        seen = (self._record.load(one.rank, other.value) for one in streams for other in one.inputs[:_LOOKED_AT])
        values, is_guessed = join(_offset(occasion, arrays), seen, dim)
        return Replayed(values, Given.GUESSED if is_guessed else Given.JOINED)

    def _at(self, streams: list[_SiteInputs], occasion: Occasion) -> list[tuple[int, Input]]:
        """Each rank's input for this occasion.

        If the reference takes ranks in turn it may fetch ahead, so totals count.
        """
        is_in_turn = self._rounds > 1 and len(streams) % self._rounds == 0
        at, share = turn_of(streams, self._rounds, occasion.total if is_in_turn else occasion.index)
        tables = [stream.by_total if is_in_turn else stream.by_step.get(occasion.after, {}) for stream in share]
        return [(stream.rank, table[at]) for stream, table in zip(share, tables) if at in table]

    def _streams(self, site: str) -> list[_SiteInputs]:
        """One site's inputs, once for each set of ranks that took in the same."""
        if site not in self._known:
            streams: dict[object, _SiteInputs] = {}
            for rank, inputs in self._by_site.get(site, {}).items():
                by_step: dict[int, dict[int, Input]] = defaultdict(dict)
                for one in inputs:
                    by_step[one.occasion.after][one.occasion.index] = one
                first = tuple(digest(self._record.load(rank, one.value)) for one in inputs[:_LOOKED_AT])
                streams.setdefault(
                    first, _SiteInputs(rank, inputs, by_step, {one.occasion.total: one for one in inputs})
                )
            self._known[site] = list(streams.values())[-1 if self._feed and self._feed.is_last_only else 0 :]
        return self._known[site]

    @cached_property
    def _by_site(self) -> dict[str, dict[int, list[Input]]]:
        found: dict[str, dict[int, list[Input]]] = defaultdict(lambda: defaultdict(list))
        for rank in self._record.ranks:
            for one in (one for part in self._record.parts_of(rank) for one in part.inputs):
                found[one.occasion.site][rank].append(one)
        return found

    def _changes(self, stream: _SiteInputs) -> bool:
        return len({digest(self._record.load(stream.rank, one.value)) for one in stream.inputs[:2]}) > 1

    def _recurs(self, streams: list[_SiteInputs]) -> bool:
        """Whether the site is used during training too. If not, it makes a dataset or a table, or one fixed batch."""
        return not streams[0].inputs[-1].occasion.is_early


def _offset(occasion: Occasion, parts: Sequence[Array]) -> Sequence[Array]:
    """Shift each rank's permutation of its own batch onto that rank's rows of the joined batch."""
    starts = np.cumsum([0, *map(len, parts)]) if occasion.kind == InputKind.PERMUTED else None
    return parts if starts is None else [part + start for part, start in zip(parts, starts)]
