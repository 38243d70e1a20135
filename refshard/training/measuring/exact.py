"""Differences that need no allowance, since no rounding can make them. They show however small the update is."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import magnitude
from refshard.text import format_ranks
from refshard.training.matching.wholes import Parts, Whole

_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
# Settings are recorded to six digits, and may have been computed in float32.
_SETTING_TOLERANCE = 1e-4
_ENOUGH_MOVED = 32


class ExactMismatch(NamedTuple):
    cause: str
    ranks: tuple[int, ...]
    text: str
    is_harmless: bool = False


def other_settings(ours: Parts, theirs: Parts, step: int) -> ExactMismatch | None:
    """A mismatch in a setting of the optimizer, such as its learning rate or weight decay."""
    expected = next((update.settings for _, update in theirs.updates(step) if update.gradients), {})
    updates = [(rank, update) for rank, update in ours.updates(step) if update.gradients]
    for key, wanted in expected.items():
        found = {rank: update.settings.get(key, wanted) for rank, update in updates}
        if other := {rank: value for rank, value in found.items() if not _is_same_setting(value, wanted)}:
            values = " or ".join(dict.fromkeys(other.values()))
            text = f"The optimizer's {key} is {values}, and the reference's is {wanted}."
            return ExactMismatch("settings", tuple(sorted(other)), text)
    return None


def _is_same_setting(first: str, second: str) -> bool:
    if first == second or _NUMBER.sub("", first) != _NUMBER.sub("", second):
        return first == second
    pairs = zip(_NUMBER.findall(first), _NUMBER.findall(second))
    return all(_is_near(float(ours), float(theirs)) for ours, theirs in pairs)


def _is_near(first: float, second: float) -> bool:
    """Whether two settings are equal. Near 1 the distance from 1 counts, as a beta of 0.9999 is far from 0.99999."""
    scale = min(max(abs(first), abs(second)), max(abs(1 - second), 0.02))
    return abs(first - second) <= _SETTING_TOLERANCE * scale


def other_counts(ours: Parts, theirs: Parts, step: int) -> ExactMismatch | None:
    """A mismatch in the optimizer's count of steps, which Adam's bias correction depends on."""
    found, expected = _counts(ours, step), _counts(theirs, step)
    other = {count: ranks for count, ranks in found.items() if expected and count not in expected}
    if not other:
        return None
    ranks = tuple(sorted(rank for ranks in other.values() for rank in ranks))
    text = f"The optimizer counts step {min(other)} there, and the reference's counts step {min(expected)}."
    return ExactMismatch("optimizer-state", ranks, text)


def _counts(parts: Parts, step: int) -> dict[int, list[int]]:
    found: dict[int, list[int]] = defaultdict(list)
    for held in (part.held for part in parts):
        for rank, update in held.updates(step).items():
            state = held.record.step(step)[rank].states.get(held.name)
            # After a step, 0 is no count: some optimizers keep one for a whole group, in any one tensor's state.
            if update.gradients and state and state.counts.get("step"):
                found[state.counts["step"]].append(rank)
    return found


def absent_gradient(whole: Whole, theirs: Parts, step: int) -> ExactMismatch | None:
    """A mismatch if the gradient is None in one run and zeros in the other. Zeros still decay the weight."""
    ours, expected = whole.candidate.updates(step), theirs.updates(step)
    has_ours, has_theirs = (any(update.gradients for _, update in updates) for updates in (ours, expected))
    if not (ours and expected) or has_ours == has_theirs:
        return None
    ranks = tuple(sorted({rank for rank, update in ours if bool(update.gradients) == has_ours}))
    here, there = ("zero", "None") if has_ours else ("None", "zero")
    text = (
        f"It is {here} on {format_ranks(ranks)}, and {there} in the reference. An optimizer passes over None, but "
        "given zeros it decays the weight, spends its momentum and counts a step."
    )
    return ExactMismatch(
        "none-or-zero", ranks, text, all(_is_plain_descent(parts, step) for parts in (whole.candidate, theirs))
    )


def _is_plain_descent(parts: Parts, step: int) -> bool:
    """Whether the optimizer keeps nothing for this tensor, and does not decay it."""
    for held in (part.held for part in parts):
        for rank, update in held.updates(step).items():
            state = held.record.step(step)[rank].states.get(held.name)
            settings = (update.settings.get(key, "0") for key in ("momentum", "weight_decay"))
            if state is not None or any(map(float, settings)):
                return False
    return True


def lost_update(changes: Iterable[tuple[tuple[int, ...], Array, Array]]) -> ExactMismatch | None:
    """A mismatch if an update is under half or over twice the reference's.

    Each item of `changes` is a piece's ranks, its change and the reference's. An update of about one rounding fits any
    allowance. Chance decides which elements it moves but not how many, so two right updates are alike in size.
    """
    ratios: dict[tuple[int, ...], float] = {}
    for ranks, actual, expected in changes:
        size = magnitude(expected)
        if size and not 0.5 <= (ratio := magnitude(actual) / size) <= 2 and _is_spread(expected, size):
            ratios[ranks] = ratio
    if not ratios:
        return None
    ranks, ratio = tuple(sorted({rank for ranks in ratios for rank in ranks})), next(iter(ratios.values()))
    if not ratio:
        return ExactMismatch("not-updated", ranks, "It stays as it was there, while the reference's moves.")
    return ExactMismatch("scaled", ranks, f"Its update is {ratio:.2g} times as large as the reference's.")


def _is_spread(change: Array, size: float) -> bool:
    """Whether enough elements have a part in it for chance to even out."""
    fourth_powers = float(np.sum(np.abs(np.nan_to_num(change / size, posinf=0, neginf=0)) ** 4, dtype=np.float64))
    return math.isfinite(size) and fourth_powers * _ENOUGH_MOVED <= 1
