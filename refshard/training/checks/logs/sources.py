"""Which numbers that left tensors a shown number was made of.

A script gets plain Python numbers, so nothing follows them to the screen. The way is found afterwards, by trying
the usual arithmetic: a site's latest value, or its sum over some steps, over or times a count. A time, a size in
memory or a setting fits none of that but by chance, and that chance is estimated.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from refshard.training.checks.logs.entries import Read
from refshard.training.checks.logs.log import Log, ShownNumber, between, counterparts, in_step, number_of

_ROUNDING = 2e-6
"""Of a sum that the script may have taken in float32."""
_VARIANTS = 4
"""Roughly how many ways of scaling are tried for each recipe."""
_MOST_SITES = 48
_MOST_WINDOWS = 32


@dataclass(frozen=True)
class Tally:
    """Some values of one site."""

    reads: list[Read]

    @cached_property
    def total(self) -> float:
        return sum(number_of(read.value) for read in self.reads)

    @cached_property
    def weighted(self) -> float:
        return sum(number_of(read.value) * read.samples for read in self.reads)

    @cached_property
    def samples(self) -> int:
        return max(1, sum(read.samples for read in self.reads))

    @property
    def means(self) -> tuple[float, float, float]:
        """Over the batches; over the samples, if each value is a mean; and over the samples, if each is a sum."""
        return self.total / len(self.reads), self.weighted / self.samples, self.total / self.samples


def pooled(tallies: Sequence[Tally]) -> Tally:
    return Tally([read for tally in tallies for read in tally.reads])


class NumberSource(NamedTuple):
    """One way to arrive at a shown number."""

    recipe: tuple[str, str]
    """The site, and which of its values."""
    tries: int
    """How many recipes are as simple as this one."""
    chance: float
    """The probability that an unrelated number would fit this recipe as well."""
    value: float
    own: Tally
    by_rank: Sequence[Tally]
    is_own: bool
    """Whether it takes only the values of the rank that shows it."""
    divisor: float


def sources_of(showing: ShownNumber, ranks: Sequence[Log]) -> list[NumberSource]:
    log, line = showing.log, showing.line
    if not (showing.value and math.isfinite(showing.value) and showing.last_digit):
        return []
    sites = [reads for every in log.reads.values() if (reads := between(every, 0, line.order))]
    sites = sorted(sites, key=lambda reads: reads[-1].order)[-_MOST_SITES:]
    counts, previous = _counts(showing, sites, len(ranks)), log.previous(line)
    found = []
    for reads in sites:
        site = reads[0].site
        for window, tries, chosen in _windows(reads, previous):
            others = (counterparts(chosen, log.reads[site], other.reads.get(site, [])) for other in ranks)
            own, by_rank = Tally(chosen), [Tally(theirs) for theirs in others if theirs]
            for amount, divisors, is_own in _amounts(own, by_rank):
                recipe = site, window
                for chance, value, divisor in _fits(showing, amount, counts | divisors):
                    found.append(NumberSource(recipe, tries * len(sites), chance, value, own, by_rank, is_own, divisor))
    return found


def _windows(reads: list[Read], previous: int) -> Iterator[tuple[str, int, list[Read]]]:
    """The stretches of a site's values that may have been added up: a name, how far-fetched it is, and the values."""
    last = reads[-1]
    usual = {"since": between(reads, previous, last.order + 1), "step": in_step(reads, last.step), "all": reads}
    yield "last", 1, [last]
    yield from ((name, 2, chosen) for name, chosen in usual.items() if chosen)
    for back, read in enumerate(reads[-2:-_MOST_WINDOWS:-1], 2):
        yield f"back {back}", back * (1 if back <= 4 else 4), [read]
    starts = [at for at in range(1, len(reads) - 1) if reads[at].step != reads[at - 1].step][-_MOST_WINDOWS:]
    yield from ((f"from {reads[at].step}", 4 * len(starts), reads[at:]) for at in starts)


def _counts(showing: ShownNumber, sites: list[list[Read]], world_size: int) -> set[float]:
    """What the script may have divided by: counts of batches and samples, and whole numbers read from tensors."""
    forwards = showing.forwards
    evaluation = [forward for forward in in_step(forwards, showing.line.step) if forward.is_evaluation]
    training = [forward for forward in forwards if not forward.is_evaluation]
    counts: set[float] = {1}
    for chosen in (evaluation, training):
        counts |= {len(chosen), sum(forward.samples for forward in chosen)}
    counts.add(len({forward.step for forward in training}))
    counts |= {count * world_size for count in counts}
    for reads in sites:
        totals = (Tally(chosen).total for chosen in (reads[-1:], in_step(reads, showing.line.step)))
        counts.update(total for total in map(float, totals) if total.is_integer())
    return counts - {0}


def _amounts(own: Tally, by_rank: Sequence[Tally]) -> Iterator[tuple[float, set[float], bool]]:
    """What may have been divided, with the counts that go with it, and whether it is one rank's."""
    for tally in [own, pooled(by_rank)] if len(by_rank) > 1 else [own]:
        yield tally.total, {len(tally.reads), tally.samples}, tally is own
        if len(tally.reads) > 1:
            yield tally.weighted, {tally.samples}, tally is own
    if len({(len(tally.reads), tally.samples) for tally in by_rank}) > 1:
        yield from ((sum(means) / len(means), set(), False) for means in zip(*(tally.means for tally in by_rank)))


def _fits(showing: ShownNumber, amount: float, counts: set[float]) -> Iterator[tuple[float, float, float]]:
    """The chance, the exact value and the divisor, for each way in which an amount gives the shown number."""
    shown, digit = showing.value, showing.last_digit
    width = digit / 2 + _ROUNDING * abs(shown)
    chance = 2 * width / abs(shown)
    if abs(amount - shown) <= width:
        yield chance, amount, 1
    elif digit < 1:
        if shown > 0 and abs(amount) < 700 and abs(math.exp(amount) - shown) <= width:
            yield 4 * chance, math.exp(amount), 1
        for scaled in (amount, 100 * amount):
            if not 1e-12 < (ratio := scaled / shown) < 1e12:
                continue
            for count in {*counts, round(ratio) or 1}:
                if abs(scaled / count - shown) <= width:
                    yield chance * (len(counts) + (0 if count in counts else count)), scaled / count, count
            if (factor := round(1 / ratio)) > 1 and abs(scaled * factor - shown) <= width:
                yield chance * (len(counts) + factor), scaled * factor, 1


def chance_of(expected: Sequence[NumberSource], actual: Sequence[NumberSource]) -> float:
    """The probability that both runs' numbers fit tensors by coincidence. One recipe for both counts as one try."""
    best: dict[tuple[str, str], float] = {}
    for source in actual:
        best[source.recipe] = min(source.chance, best.get(source.recipe, 1))
    apart = min([1, *(source.chance * source.tries * _VARIANTS for source in actual)])
    chances = (source.chance * source.tries * min(apart, best.get(source.recipe, 1)) for source in expected)
    return min(1, _VARIANTS * min(chances, default=1))


def chance_of_series(series: Sequence[Sequence[NumberSource]]) -> float:
    """As `chance_of`, for one run's showings, if one recipe gives them all. Each may have too few digits by itself."""
    best = [{source.recipe: source for source in sorted(sources, key=lambda one: -one.chance)} for sources in series]
    shared = (recipe for recipe in best[0] if all(recipe in found for found in best))
    chances = (best[-1][recipe].tries * math.prod(found[recipe].chance for found in best) for recipe in shared)
    return min(1, _VARIANTS * min(chances, default=1))
