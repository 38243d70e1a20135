"""What a tensor's replicas show over its steps: a gradient that the optimizer reduces itself, or weights that drift.

gradients as the optimizer gets them    weights after its step
equal                                   must be equal, bit for bit
apart by rounding                       may drift, with a warning
right only once reduced                 must move, and come out equal and right
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum

from refshard.text import format_ranks
from refshard.training.measuring.exact import ExactMismatch
from refshard.training.measuring.gaps import STATE, Gap
from refshard.training.runs import Runs
from refshard.training.wording import format_share

_TELLING_STEPS = 3


class LateReduction(Enum):
    """Who reduces a gradient that reaches the optimizer still to be summed or averaged over its replicas."""

    INSIDE = "the optimizer reduces it"
    UNSEEN = "nothing has shown whether the optimizer reduces it"


def reduction_of(gaps: Sequence[Gap]) -> LateReduction | None:
    """Who reduces one tensor's gradient, from its gaps in order. None if it arrives reduced, or is never reduced."""
    unreduced = {gap.step for gap in gaps if gap.kind == "gradient" and _is_right_once_reduced(gap)}
    if not unreduced:
        return None
    results = [gap for gap in gaps if gap.kind != "gradient" and gap.step in unreduced]
    # Adam's first steps go by signs alone, which the ranks' own gradients may well share.
    since = (gap for gap in gaps if gap.kind == "parameter" and gap.step >= min(unreduced))
    moving = [gap for gap in since if gap.drift or gap.wrong or gap.has_moved]
    if any(gap.drift for gap in moving[:_TELLING_STEPS]) or any(gap.wrong for gap in moving[:1]):
        return None
    if any(gap.size for gap in moving):
        return LateReduction.INSIDE
    if any(gap.kind == STATE and gap.has_moved and len(gap.pieces) > 1 and not gap.drift for gap in results):
        return LateReduction.INSIDE
    is_state_apart = any(gap.kind == STATE and gap.drift for gap in results)
    updates = [update for step in unreduced for _, update in gaps[0].whole.candidate.updates(step)]
    return LateReduction.UNSEEN if any(update.may_reduce for update in updates) and not is_state_apart else None


def _is_right_once_reduced(gap: Gap) -> bool:
    return bool(gap.wrong) and gap.reduced_error is not None and gap.reduced_error <= gap.whole_allowance


def with_replicas_judged(runs: Runs, gaps: Sequence[Gap], reduction: LateReduction | None) -> Iterator[Gap]:
    """One tensor's gaps, with gradients reduced where the optimizer does that, and with drift as a mismatch."""
    if any(gap.kind == "buffer" and gap.drift and not gap.whole.first.declared.persistent for gap in gaps):
        # A count or a cache of each rank's own. It is not saved, and what it does to training shows elsewhere.
        own = ExactMismatch("per-rank", (), "", is_harmless=True)
        yield from (replace(gap, pieces=(), mismatch=own) for gap in gaps)
        return
    parted = {gap.step for gap in gaps if gap.kind == "parameter" and gap.drift}
    may_drift = False
    for gap in gaps:
        if reduction and gap.kind != "parameter" and gap.step not in parted and _is_right_once_reduced(gap):
            error = gap.reduced_error or 0.0
            gap = replace(gap, pieces=tuple(piece._replace(error=error * piece.share) for piece in gap.pieces))
        elif gap.kind == "gradient" and gap.drift and not gap.wrong:
            may_drift |= _is_rounding(runs, gap, gap.drift.distance)
        elif gap.kind == "parameter" and gap.drift and not gap.mismatch:
            text = (
                f"Its replicas drift apart: {format_share(gap.drift.fraction)} of their elements are unequal on "
                f"{format_ranks(gap.drift.ranks)}, which should hold the same values."
            )
            gap = replace(gap, mismatch=ExactMismatch("replicas-differ", gap.drift.ranks, text, may_drift))
        yield gap


def _is_rounding(runs: Runs, gradient: Gap, apart: float) -> bool:
    """Whether replicas differ only by rounding. In a narrow type that is a last digit, as its allowance is wide."""
    is_all_rounding = gradient.whole_allowance >= gradient.size
    return not runs.is_narrow or is_all_rounding or apart <= 2 * runs.roundoff * gradient.size
