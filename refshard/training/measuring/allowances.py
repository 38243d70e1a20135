"""Settling each tensor's noise, from its own measurement and from those of the others."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from refshard.numerics.noise import assumed_noise
from refshard.numerics.rounding import unit_roundoff
from refshard.training.comparison import relative
from refshard.training.matching.wholes import Whole
from refshard.training.measuring.gaps import STATE, Gap
from refshard.training.runs import Runs

_FEW_ELEMENTS = 32
_DRIFT_GAIN = 10


@dataclass
class _Largest:
    """A tensor's largest size and noise in the steps so far."""

    size: float = 0.0
    noise: float = 0.0

    def add(self, size: float, noise: float) -> None:
        self.size, self.noise = max(self.size, size), max(self.noise, noise)


def settle_noise(runs: Runs, gaps: Iterable[Gap]) -> list[Gap]:
    """The gaps with their allowances, in the order of their steps."""
    by_step: dict[int, list[Gap]] = defaultdict(list)
    for gap in gaps:
        by_step[gap.step].append(gap)
    settled, drift = [], 0.0
    for _, own in sorted(by_step.items()):
        own = list(_pooled(own, _DRIFT_GAIN * drift) if runs.jittered else _assumed(runs, own, _DRIFT_GAIN * drift))
        settled += own
        if not runs.is_followed:
            # Where the reference cannot follow, weights that differ by rounding make the next step's gradients differ.
            parameters = [gap for gap in own if gap.kind == "parameter" and not gap.wrong]
            size = math.hypot(*(gap.value_size for gap in parameters))
            drift += math.hypot(*(gap.error for gap in parameters)) / size if size else 0
    return list(_with_inherited_noise(runs, _widened(settled)))


def _pooled(gaps: Sequence[Gap], drift: float) -> Iterator[Gap]:
    """Give each gradient a floor for its noise: half the step's median, and at least its dtype's rounding."""
    median = statistics.median_low([gap.noise / gap.size for gap in gaps if gap.size and gap.kind == "gradient"] or [0])
    for gap in gaps:
        own = unit_roundoff(gap.whole.first.stored.dtype)
        least = max(own, median / 2) if gap.kind in ("gradient", "buffer") else 0.0
        yield replace(gap, least_relative_noise=least + drift) if own else gap


def _assumed(runs: Runs, gaps: Sequence[Gap], drift: float) -> Iterator[Gap]:
    """Noise from the dtypes alone. A bias's gradient may cancel to nothing, so it goes by its module's largest."""
    assumed, largest = assumed_noise(runs.roundoff), largest_in_module(gaps)
    for gap in gaps:
        noise = gap.noise
        if gap.kind == "gradient":
            noise = assumed * (largest[gap.whole.module] * root_count(gap) if len(gap.whole.shape) < 2 else gap.size)
        is_exact = not unit_roundoff(gap.whole.first.stored.dtype)
        yield gap if is_exact else replace(gap, noise=noise, least_relative_noise=assumed + drift)


def largest_in_module(gaps: Iterable[Gap]) -> dict[str, float]:
    """The typical element of each module's largest gradient."""
    largest: dict[str, float] = defaultdict(float)
    for gap in gaps:
        if gap.kind == "gradient":
            largest[gap.whole.module] = max(largest[gap.whole.module], gap.size / root_count(gap))
    return largest


def is_small(gap: Gap) -> bool:
    return math.prod(gap.whole.shape) < _FEW_ELEMENTS


def root_count(gap: Gap) -> float:
    return math.sqrt(max(1, math.prod(gap.whole.shape)))


def _widened(gaps: Sequence[Gap]) -> Iterator[Gap]:
    """Give a small tensor the largest noise of the steps around, since a few elements can move little by chance."""
    noises = {(gap.whole, gap.kind, gap.key, gap.step): gap.noise for gap in gaps}
    for gap in gaps:
        if is_small(gap):
            around = (noises.get((gap.whole, gap.kind, gap.key, gap.step + shift), 0) for shift in range(-2, 3))
            yield replace(gap, noise=max(around))
        else:
            yield gap


def _with_inherited_noise(runs: Runs, gaps: Iterable[Gap]) -> Iterator[Gap]:
    """Widen the allowance of optimizer state by the rounding of all the gradients that it was made from."""
    gradients: dict[Whole, _Largest] = defaultdict(_Largest)
    states: dict[tuple[Whole, str], _Largest] = defaultdict(_Largest)
    for gap in gaps:
        if gap.kind == "gradient":
            is_taken_over = runs.is_followed and not gap.drift
            rounding = unit_roundoff(gap.dtype) * gap.size if is_taken_over else gap.whole_allowance
            gradients[gap.whole].add(gap.size, rounding)
        elif gap.kind == STATE:
            largest, made_from = states[gap.whole, gap.key], gradients[gap.whole]
            largest.add(gap.size, gap.noise)
            # A share of the largest gradient, so that one which is all rounding does not blunt the later steps.
            inherited = min(relative(made_from.noise, made_from.size), 1e3)
            least = max(gap.least_relative_noise, assumed_noise(unit_roundoff(gap.dtype)))
            slack = gap.slack + (2 * inherited + least) * largest.size
            # A state adds up its steps' noise, which in a few elements can come back to nothing by chance.
            noise = largest.noise if is_small(gap) else gap.noise
            gap = replace(gap, noise=noise, least_relative_noise=least, slack=slack)
        yield gap
