"""Settling each tensor's noise, from its own measurement and from those of the others."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from refshard.numerics.noise import assumed_noise
from refshard.numerics.rounding import unit_roundoff
from refshard.training.comparison import relative
from refshard.training.measuring.gaps import STATE, Gap
from refshard.training.runs import Runs

_FEW_ELEMENTS = 32
_DRIFT_GAIN = 10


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
    inherited: dict[object, float] = defaultdict(float)
    reordering: dict[object, float] = defaultdict(float)
    largest: dict[object, float] = defaultdict(float)
    for gap in gaps:
        if gap.kind == "gradient":
            reordering[gap.whole] = max(reordering[gap.whole], min(gap.reordering, 1e3))
            is_taken_over = runs.is_followed and not gap.drift
            own = unit_roundoff(gap.dtype) if is_taken_over else min(relative(gap.whole_allowance, gap.size), 1e3)
            inherited[gap.whole] = max(inherited[gap.whole], own)
        elif gap.kind == STATE:
            size = largest[gap.whole, gap.key] = max(largest[gap.whole, gap.key], gap.size)
            least = max(gap.least_relative_noise, assumed_noise(unit_roundoff(gap.dtype)))
            slack = (2 * inherited[gap.whole] + least) * size + _moved_by_reordering(gap, size, reordering[gap.whole])
            gap = replace(gap, least_relative_noise=least, slack=gap.slack + slack)
        yield gap


def _moved_by_reordering(state: Gap, size: float, share: float) -> float:
    """How far a state, which may hold squares, moves if the sums that it was made from move by this share."""
    # Terms can add up to zero in our order and not in the ranks'. Their state then gives the size.
    size = size or max((piece.error for piece in state.pieces if math.isfinite(piece.error)), default=0.0)
    return share * (2 + share) * size
