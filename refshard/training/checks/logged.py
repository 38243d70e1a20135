"""The warning `logged-value`: a number from a tensor that the ranks print or log otherwise than the reference."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from refshard.numerics.noise import MARGIN, assumed_noise
from refshard.text import counted, printable
from refshard.training.checks.logs.causes import Cause, is_fair, is_one_of_several, repairs
from refshard.training.checks.logs.log import Log, ShownNumber, counterparts, in_step, logs_of, overlap_of
from refshard.training.checks.logs.sources import NumberSource, Tally, chance_of, chance_of_series, sources_of
from refshard.training.comparison import Caution, CheckOutcome
from refshard.training.feeding import FeedPoint
from refshard.training.measuring.measurements import Measurements
from refshard.training.records.schema import START
from refshard.training.runs import Runs
from refshard.training.wording import format_names, format_place

_MOST_WARNINGS = 3
_MOST_NUMBERS, _MOST_SHOWINGS = 64, 8
"""How many differing numbers are traced to their tensors, and at how many of the times that each is shown."""
_FIRST_SHOWINGS = 3
_COINCIDENCE = 0.01
_CLEAR = 1e-3
"""A relative difference that rounding in float32 does not make."""
_NOT_OF_THE_MODEL = re.compile(
    r"(?<![a-z])(time|took|seconds|wall|eta|elapsed|duration|latency|throughput|speed|v?ram|mem|memory|allocated|reserved|[kmg]i?b|t?flops"
    r"|mfu|seed|local|shard|per.?(rank|gpu|device|worker|sec|second)|this.(rank|gpu))(?![a-z])|/s(ec)?\b",
    re.IGNORECASE,
)
_UNJUDGED = "Logged and not judged, since other data or rounding may explain the difference"
_UNITS = re.compile(r"[mun]?s|secs?|[kmg]i?b", re.IGNORECASE)
_RANK = re.compile(r"(rank|gpu|worker|process|cuda)$", re.IGNORECASE)


@dataclass(frozen=True)
class _Pair:
    """A number as the reference shows it, and as a rank does at the same point."""

    expected: ShownNumber
    actual: ShownNumber
    peers: Sequence[ShownNumber]
    """The same number on every rank that shows it."""
    jittered: ShownNumber | None
    noise: float
    """The relative error that the step's rounding explains."""
    reference: Sequence[Log]
    ranks: Sequence[Log]

    @cached_property
    def expected_sources(self) -> list[NumberSource]:
        return sources_of(self.expected, self.reference)

    @cached_property
    def actual_sources(self) -> list[NumberSource]:
        return sources_of(self.actual, self.ranks)

    @cached_property
    def chance(self) -> float:
        """The probability that the number fits a tensor only by coincidence.

        A multiple of it is no further evidence.
        """
        factors = (factor for factor in range(2, len(self.ranks) + 1) if len(self.ranks) % factor == 0)
        is_multiple = any(map(self.factor_cause, factors))
        return chance_of(self.expected_sources, () if is_multiple or not self.expected_sources else self.actual_sources)

    def factor_cause(self, factor: int, slack: float = 0.0) -> Cause | None:
        if self.fits(self.actual.value / factor, slack):
            return Cause.LARGE
        return Cause.SMALL if self.fits(self.actual.value * factor, slack + factor * self.digit / 2) else None

    @cached_property
    def movement(self) -> float:
        """How far jitter moves the values behind the number, relative to them. The printed digits seldom show that."""
        if self.jittered is None or not self.expected_sources:
            return 0.0
        source = min(self.expected_sources, key=lambda source: source.chance * source.tries)
        own, others = (showing.log.reads.get(source.recipe[0], []) for showing in (self.expected, self.jittered))
        moved = Tally(counterparts(source.own.reads, own, others)).total
        return abs(moved / source.own.total - 1) if source.own.total else 0.0

    @property
    def is_repeatable(self) -> bool:
        if self.jittered is None:
            return True
        slack = self.expected.last_digit + max(_CLEAR, self.noise) * abs(self.expected.value)
        return abs(self.jittered.value - self.expected.value) <= slack

    @property
    def digit(self) -> float:
        return min(self.expected.last_digit, self.actual.last_digit)

    def fits(self, value: float, slack: float = 0.0) -> bool:
        return abs(value - self.expected.value) <= self.digit + self.noise * abs(self.expected.value) + slack

    @property
    def differs(self) -> bool:
        """Whether no rank shows the reference's number. One is enough, since a reduction may go to it alone."""
        return math.isfinite(self.expected.value) and not any(self.fits(peer.value) for peer in self.peers)


def check_logged(measurements: Measurements) -> CheckOutcome:
    by_line: dict[object, list[tuple[_Pair, str]]] = defaultdict(list)
    unjudged: dict[str, None] = {}
    suspects = [pairs for pairs in _paired(measurements) if _is_suspect(pairs)]
    # Counters and clocks, which are many, come last.
    for pairs in sorted(suspects, key=lambda pairs: pairs[0].digit >= 1)[:_MOST_NUMBERS]:
        pair, cause = _diagnose(measurements, pairs) or (None, "")
        if pair and cause:
            by_line[pair.actual.line.places].append((pair, cause))
        elif pair:
            unjudged[_title(pair.actual) + _where(pair.actual)] = None
    lines = list(by_line.values())
    warnings = [Caution("logged-value", _message(told)) for told in lines[:_MOST_WARNINGS]]
    if left := lines[_MOST_WARNINGS:]:
        first = _where(left[0][0][0].actual)
        more = f" Numbers differ on {counted(len(left), 'more line')} too{first}."
        warnings[-1] = warnings[-1]._replace(message=warnings[-1].message + more)
    notes = (f"{_UNJUDGED}: {format_names(list(unjudged))}.",) if unjudged else ()
    return CheckOutcome(warnings=tuple(warnings), notes=notes)


def _paired(measurements: Measurements) -> Iterator[list[_Pair]]:
    """For each number of each kind of line, its pairs of showings, in steps where both runs show it equally often."""
    runs, alignment = measurements.runs, measurements.alignment
    reference, ranks = logs_of(runs.reference), logs_of(runs.candidate)
    jittered = logs_of(runs.jittered[0]) if runs.jittered and runs.is_followed else []
    steps = range(START + bool(alignment.start.drawn), alignment.last_step + 1)
    noises = {step: _noise(measurements, step) for step in steps}
    first_to_show = {form: log for log in reversed(reference) for form in log.shown}
    for form, log in first_to_show.items():
        by_position: dict[int, list[_Pair]] = defaultdict(list)
        for step, lines in log.shown[form].items():
            peers = [peer for peer in ranks if len(peer.at(form, step)) == len(lines)]
            # The jittered run ends with its last step, and may not come to what the script shows afterwards.
            again = [other for other in jittered[log.rank : log.rank + 1] if other.at(form, step)]
            if step not in noises or not peers or any(len(other.at(form, step)) != len(lines) for other in again):
                continue
            for at in range(len(lines)):
                shown = [(other, other.at(form, step)[at]) for other in (log, *peers, *again)]
                for position in range(min(len(line.numbers) for _, line in shown)):
                    expected, *actual = (ShownNumber(other, line, position) for other, line in shown)
                    moved = actual.pop() if again else None
                    by_position[position].append(
                        _Pair(expected, actual[0], actual, moved, noises[step], reference, ranks)
                    )
        yield from by_position.values()


def _noise(measurements: Measurements, step: int) -> float:
    """The relative error allowed in a step: at least a typical gradient's, which covers any drift of the weights."""
    gaps = measurements.by_step.get(step, ())
    allowances = [gap.whole_allowance / gap.size for gap in gaps if gap.kind == "gradient" and gap.size]
    return max(assumed_noise(measurements.runs.roundoff), statistics.median_low(allowances or [0]))


def _is_suspect(pairs: Sequence[_Pair]) -> bool:
    """Whether it differs repeatably, and is no time or size in memory. Those pass through tensors to be reduced."""
    number = pairs[0].expected.line.numbers[pairs[0].expected.position]
    if _NOT_OF_THE_MODEL.search(number.label) or _UNITS.fullmatch(number.unit):
        return False
    return any(pair.differs for pair in pairs) and 4 * sum(not pair.is_repeatable for pair in pairs) <= len(pairs)


def _diagnose(measurements: Measurements, pairs: Sequence[_Pair]) -> tuple[_Pair, str] | None:
    """A showing that differs and its cause, if the number comes from tensors. With no cause, it cannot be judged."""
    distinct = {(pair.expected.text, pair.actual.text): pair for pair in reversed(pairs) if pair.differs}
    differing = [pair for pair in reversed(distinct.values()) if pair.is_repeatable]
    tried = differing[:: max(1, math.ceil(len(differing) / _MOST_SHOWINGS))]
    if not (traced := _of_tensors(tried)):
        return None
    movement = statistics.median_high(pair.movement for pair in traced)
    if movement > max(_CLEAR, traced[0].noise):
        return None
    is_per_rank = _is_per_rank(pairs)
    found = [list(_causes(measurements, pair, movement)) for pair in traced]
    votes = Counter(cause for causes in found for cause in dict.fromkeys(causes))
    for cause, factor in sorted(votes, key=lambda vote: list(Cause).index(vote[0])):
        if cause is Cause.UNKNOWN or 2 * votes[cause, factor] > sum(map(bool, found)):
            pair = next(pair for pair, causes in zip(traced, found) if (cause, factor) in causes)
            is_shared = all(peer.text == pair.actual.text for peer in pair.peers)
            if is_per_rank and not (is_shared and cause in (Cause.LARGE, Cause.UNEQUAL)):
                return None
            return pair, cause.value.format(rank=pair.actual.log.rank, factor=factor)
    return None if is_per_rank else (traced[0], "")


def _of_tensors(pairs: Sequence[_Pair]) -> Sequence[_Pair]:
    """The showings that were traced to tensors, or none if chance could explain those."""
    if not any(pair.expected_sources for pair in pairs[:_FIRST_SHOWINGS]):
        return ()
    distinct = {pair.expected.text: pair.expected_sources for pair in pairs}
    if chance_of_series(list(distinct.values())) < _COINCIDENCE:
        return pairs
    traced = [pair for pair in pairs if pair.chance < 1]
    if math.prod(pair.chance for pair in traced) * math.comb(len(pairs), len(traced)) > _COINCIDENCE:
        return ()
    return [pair for pair in traced if pair.chance < _COINCIDENCE] or traced


def _is_per_rank(pairs: Sequence[_Pair]) -> bool:
    """Whether each rank says which it is, or writes to a file of its own, and none is known to show another's value."""
    first = pairs[0]
    if len(first.peers) > 1 and all(peer.text == pair.actual.text for pair in pairs for peer in pair.peers):
        return False
    if len({peer.line.destination for peer in first.peers}) > 1:
        return True
    for numbers in zip(*(peer.line.numbers for peer in first.peers)):
        is_rank = all(number.text.lstrip("0") == str(peer.log.rank or "") for number, peer in zip(numbers, first.peers))
        if is_rank and (len(numbers) > 1 or _RANK.search(numbers[0].label)):
            return True
        if len({number.text for number in numbers}) > 1 and _RANK.search(numbers[0].label):
            return True
    return False


def _causes(measurements: Measurements, pair: _Pair, movement: float) -> Iterator[tuple[Cause, int]]:
    """The causes that fit one showing. One whose repair gives the reference's number needs no proof of equal data."""
    runs, expected, actual = measurements.runs, pair.expected.value, pair.actual.value
    slack = 2 * MARGIN * movement * abs(expected)
    if pair.fits(actual, slack):
        return
    sources = list(filter(is_fair, pair.actual_sources))
    for source in sources:
        yield from ((cause, 0) for cause, value in repairs(source) if pair.fits(value, slack))
    overlap = overlap_of(pair.expected, pair.actual, pair.ranks)
    if overlap is None or not _is_sound_reference(measurements, pair, movement):
        return
    # A sample that a sampler repeats may be an unusual one.
    slack += 4 * overlap.padding * abs(expected)
    if pair.fits(actual, slack + 4 * overlap.padding):
        return
    yield from ((cause, factor) for factor in sorted(_sizes(runs)) if (cause := pair.factor_cause(factor, slack)))
    # In narrow floats, near ties alone move a count of right answers.
    if runs.is_narrow or runs.reference.world_size > 1 or pair.fits(actual, _CLEAR * abs(expected)):
        return
    own = [source for source in sources if _is_sure(source) and is_one_of_several(source)]
    if own and (overlap.is_batched_alike or any(len(source.own.reads) > 1 for source in own)):
        yield Cause.OWN, 0
    is_of_the_model = movement > 0 or any(forward.is_evaluation for forward in pair.expected.forwards[-1:])
    if overlap.is_batched_alike and is_of_the_model:
        yield Cause.UNKNOWN, 0


def _is_sound_reference(measurements: Measurements, pair: _Pair, movement: float) -> bool:
    """Whether the reference's number is what the ranks' should be, as far as its training batches go."""
    runs, forwards = measurements.runs, pair.expected.forwards
    steps = {forward.step for forward in forwards if not forward.is_evaluation} - {START}
    if any(data.is_seen and not data.has_same_samples for data in map(measurements.data, steps)):
        return False
    if pair.expected.value in Counter(forward.is_evaluation for forward in forwards).values():
        return False  # A count of batches, which the ranks have more of.
    if runs.feed is None:
        return True
    if any(part.is_feed_guessed for step in steps for part in runs.reference.step(step)):
        return False
    if runs.feed.source is FeedPoint.ARGUMENTS and not movement:
        return False  # The script holds a batch of its own, and only the model has had the ranks'.
    # A fed reference has larger batches than its arguments say, so a count that it takes from those is wrong.
    evaluation = [forward.samples for forward in in_step(forwards, pair.expected.line.step) if forward.is_evaluation]
    ratios = {
        max(count / source.divisor, source.divisor / count)
        for source in pair.expected_sources
        for count in (len(source.own.reads), source.own.samples, sum(evaluation))
        if count > 1 and source.divisor > 1 and is_fair(source)
    }
    return 1 in ratios or _sizes(runs).isdisjoint(ratios)


def _is_sure(source: NumberSource) -> bool:
    return source.chance * source.tries < _COINCIDENCE


def _sizes(runs: Runs) -> set[int]:
    """The numbers of ranks that a reduction may be over."""
    return {size for partition in runs.partitions for size in (partition.size, len(partition.groups)) if size > 1}


def _where(showing: ShownNumber) -> str:
    places = ", called from ".join(format_place(place)[2:-1] for place in showing.line.places)
    return f" ({places})" if places else ""


def _title(showing: ShownNumber) -> str:
    label = showing.line.numbers[showing.position].label
    return f'"{printable(label)}"' if label else f"number {showing.position + 1}"


def _message(told: Sequence[tuple[_Pair, str]]) -> str:
    (pair, cause), *others = told
    actual = pair.actual
    also = dict.fromkeys(title for other, _ in others if (title := _title(other.actual)) != _title(actual))
    return (
        f"At step {actual.line.step} rank {actual.log.rank} logs {_title(actual)}{_where(actual)} as "
        f"{printable(actual.text)}, and the reference as {printable(pair.expected.text)}. {cause}"
        + (f" Also differing there: {format_names(list(also))}." if also else "")
    )
