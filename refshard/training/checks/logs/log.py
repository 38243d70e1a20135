"""One rank's events, arranged for look-up, and whether two runs had seen the same data by some line."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import NamedTuple, TypeVar

from refshard.training.checks.logs.entries import CHANNEL, Events, Forward, Read, Shown
from refshard.training.records.reader import Record

Event = TypeVar("Event", Read, Forward)


class Log:
    def __init__(self, rank: int, parts: Sequence[Events]) -> None:
        self.rank = rank
        self.forwards = [forward for part in parts for forward in part.forwards]
        self.reads: dict[str, list[Read]] = defaultdict(list)
        self.shown: dict[str, dict[int, list[Shown]]] = {}
        """By form, and by step."""
        for part in parts:
            for read in part.reads:
                self.reads[read.site].append(read)
            for line in part.shown:
                self.shown.setdefault(line.form, {}).setdefault(line.step, []).append(line)

    def at(self, form: str, step: int) -> list[Shown]:
        return self.shown.get(form, {}).get(step, [])

    def previous(self, line: Shown) -> int:
        """When a line of the same form was last shown."""
        orders = (other.order for lines in self.shown[line.form].values() for other in lines)
        return max((order for order in orders if order < line.order), default=0)


def logs_of(record: Record) -> list[Log]:
    return [Log(rank, parts) for rank, parts in enumerate(record.channel(CHANNEL, Events))]


def number_of(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


class ShownNumber(NamedTuple):
    """One number of one line, in one rank's log."""

    log: Log
    line: Shown
    position: int

    @property
    def text(self) -> str:
        return self.line.numbers[self.position].text

    @property
    def value(self) -> float:
        return number_of(self.text)

    @property
    def last_digit(self) -> float:
        """What a 1 in its last place is worth."""
        try:
            return number_of(f"1e{Decimal(self.text).as_tuple().exponent}")
        except InvalidOperation:
            return math.nan

    @property
    def forwards(self) -> list[Forward]:
        """The forward passes that the line may report on: those since it was last shown, or else those of its step."""
        before = between(self.log.forwards, 0, self.line.order)
        since = between(before, self.log.previous(self.line), self.line.order)
        return since or [forward for forward in before if forward.step == self.line.step]


def between(events: list[Event], after: int, before: int) -> list[Event]:
    start, stop = (bisect.bisect_left(events, order, key=lambda event: event.order) for order in (after, before))
    return events[start:stop]


def in_step(events: list[Event], step: int) -> list[Event]:
    start, stop = (bisect.bisect_left(events, at, key=lambda event: event.step) for at in (step, step + 1))
    return events[start:stop]


def counterparts(chosen: list[Event], own: list[Event], others: list[Event]) -> list[Event]:
    """Another rank's events for some of this rank's. It may have more or fewer in a step, as with uneven shards."""
    found = []
    for step in dict.fromkeys(event.step for event in chosen):
        ours, theirs, taken = in_step(own, step), in_step(others, step), in_step(chosen, step)
        start = len(between(ours, 0, taken[0].order))
        found += theirs[start : None if taken[-1] is ours[-1] else start + len(taken)]
    return found


class Overlap(NamedTuple):
    """How the batches of two runs compare, when both have evaluated the same samples."""

    padding: float
    """The share of them that the ranks have had twice."""
    is_batched_alike: bool
    """Whether each of the reference's batches is the ranks' batches at the same point."""


def overlap_of(expected: ShownNumber, actual: ShownNumber, ranks: Sequence[Log]) -> Overlap | None:
    """None unless the evaluations behind two showings are known to be of the same samples."""
    theirs = [forward for forward in expected.forwards if forward.is_evaluation]
    by_rank = (counterparts(actual.forwards, actual.log.forwards, log.forwards) for log in ranks)
    ours = [found for forwards in by_rank if (found := [forward for forward in forwards if forward.is_evaluation])]
    if not all(forward.hashes for forwards in (theirs, *ours) for forward in forwards):
        return None
    wanted = [set(forward.hashes) for forward in theirs]
    streams = {tuple(forward.hashes for forward in forwards) for forwards in ours}
    if set().union(*wanted) != {sample for stream in streams for batch in stream for sample in batch}:
        return None
    count = sum(forward.samples for forward in theirs)
    extra = sum(len(batch) for stream in streams for batch in stream) - count
    is_alike = len(expected.forwards) == len(actual.forwards) and all(
        len(stream) <= len(wanted) and all(map(set.issuperset, wanted, stream)) for stream in streams
    )
    return Overlap(abs(extra) / max(count, 1), is_alike)
