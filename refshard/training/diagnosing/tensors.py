"""Findings for the gradients, parameters, buffers and state that differ at one step, first cause first."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import distance, fit, magnitude
from refshard.text import format_ranks
from refshard.training.comparison import TrainingFinding, relative
from refshard.training.diagnosing.accumulation import explain_accumulation, sampled
from refshard.training.matching.names import lineage, parent
from refshard.training.measuring.exact import other_settings
from refshard.training.measuring.gaps import STATE, Gap, Sides, Tensor
from refshard.training.measuring.measurements import Measurements
from refshard.training.measuring.patterns import Explanation, Suspect, describe_scaling, is_near, name_factor
from refshard.training.pieces import copies, ranks_of
from refshard.training.runs import Runs
from refshard.training.wording import format_share

_SUBJECTS = {
    "gradient": "the gradient of {}",
    "parameter": "the parameter {}",
    "buffer": "the buffer {}",
    STATE: "the optimizer's state for {}",
}


def tensor_findings(measurements: Measurements, gaps: Sequence[Gap]) -> list[TrainingFinding]:
    """One finding for each tensor among a step's differing `gaps`, about what differs first in it."""
    gradients = in_backward_order(measurements.runs, [gap for gap in gaps if gap.kind == "gradient"])
    common = _common_factors(measurements, gradients)
    explained = [(gap, _explain_gradient(measurements, gap, common)) for gap in gradients]
    explained = [(gap, _with_settings(measurements, gap, explanation)) for gap, explanation in explained]
    explained.sort(key=lambda pair: pair[1].cause == "scaled")
    states = {gap.whole: gap for gap in reversed(gaps) if gap.kind == STATE}
    reported = {gap.whole for gap in gradients}
    for kind in ("parameter", STATE, "buffer"):
        for gap in gaps:
            if gap.kind == kind and gap.whole not in reported:
                reported.add(gap.whole)
                explained.append((gap, _explain_result(measurements, gap, states.get(gap.whole))))
    return [_finding(gap, explanation) for gap, explanation in explained]


def _finding(gap: Gap, explanation: Explanation) -> TrainingFinding:
    headline = f"step {gap.step}: {_SUBJECTS[gap.kind].format(gap.whole.name)} differs on {format_ranks(gap.ranks)}"
    if gap.kind == "parameter":
        headline += " in its update" if explanation.cause == "settings" else " after its update"
    error = relative(gap.error, gap.size)
    return TrainingFinding(gap.kind, gap.whole.name, gap.step, gap.ranks, headline, *explanation, error=error)


def in_backward_order(runs: Runs, gaps: Sequence[Gap]) -> list[Gap]:
    """The gaps, last layer first, since a wrong gradient makes those of earlier layers wrong.

    A tied weight goes by its first use, as a fault anywhere after that reaches it.
    """
    if not gaps:
        return []
    called = [module for part in runs.reference.step(gaps[0].step) for call in part.calls for module in call.modules]
    order = {module: at for at, module in enumerate(dict.fromkeys(called))}

    def first_use(gap: Gap) -> int:
        """A weight that its module's owner uses, without calling that module, goes by the owner."""
        owners = (
            next((above for above in lineage(parent(name)) if above in order), "") for name in gap.whole.first.names
        )
        return min(order.get(owner, -1) for owner in owners)

    return sorted(gaps, key=first_use, reverse=True)


def _common_factors(measurements: Measurements, gaps: Sequence[Gap]) -> dict[int, float]:
    """For each rank, the factor that most of its gradients are off by. Clipping spreads any one error in this way."""
    found: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for suspect in filter(None, map(measurements.suspect, gaps)):
        for piece, factor in suspect.factors().items():
            if not name_factor(factor, suspect.divisors, suspect.slack):
                for rank in piece.ranks:
                    found[rank].append((factor, suspect.slack))
    common = {}
    count = sum(gap.kind == "gradient" for gap in measurements.by_step[gaps[0].step]) if gaps else 0
    for rank, factors in found.items():
        median = statistics.median_low(factor for factor, _ in factors)
        held = min(count, len(measurements.runs.candidate.step(gaps[0].step)[rank].updates))
        if sum(is_near(factor, median, slack) for factor, slack in factors) >= max(2, held / 3):
            common[rank] = median
    return common


def _explain_gradient(measurements: Measurements, gap: Gap, common_factors: Mapping[int, float]) -> Explanation:
    if gap.mismatch and not gap.wrong:
        return Explanation(gap.mismatch.cause, gap.mismatch.text)
    suspect = measurements.suspect(gap)
    if suspect is None:
        is_held = bool(gap.whole.candidate.updates(gap.step))
        text = "The optimizer receives none there." if is_held else "No optimizer holds this parameter there."
        return Explanation("missing", text)
    if common_factors:
        sides = suspect.sides._replace(factors=common_factors)
        errors = ((piece, distance(sides.actual(piece), piece.region.take(sides.expected))) for piece in sides.pieces)
        if not (wrong := [piece for piece, error in errors if error > suspect.allowance]):
            return describe_scaling({piece.ranks: common_factors.get(piece.ranks[0], 1) for piece in suspect.wrong})
        suspect = replace(suspect, sides=sides, wrong=wrong)
    found = suspect.explain() if common_factors else measurements.pattern(gap)
    if found is None or found.cause == "replicas-differ":
        runs = measurements.runs
        found = _by_own_terms(runs, gap, suspect) or explain_accumulation(runs, gap, suspect) or found
    return _untied(gap) or found or Explanation("unknown", f"It is off by {_off_by(gap)}.")


def _with_settings(measurements: Measurements, gap: Gap, found: Explanation) -> Explanation:
    """Add a line if a setting differs too. A script may sum its gradients on purpose, and divide its rate."""
    is_scaled = found.cause in ("factor", "scaled")
    theirs = gap.whole.reference.in_run(measurements.runs.reference)
    other = other_settings(gap.whole.candidate, theirs, gap.step) if is_scaled else None
    if other is None:
        return found
    return found._replace(text=f"{found.text}\n{other.text} If that is meant to make up for it, change both.")


def _untied(gap: Gap) -> Explanation | None:
    """The explanation if two names are one tensor in the reference, and two tensors on a rank."""
    names: dict[int, list[str]] = defaultdict(list)
    for held in (part.held for part in gap.whole.candidate if part.held.name in gap.whole.first.names):
        names[held.ranks[0]].append(held.name)
    twice = next((own for own in names.values() if len(own) > 1), None)
    if twice is None:
        return None
    text = f"In the reference {twice[0]} and {twice[1]} are one tensor, and there they are two. Tie them again."
    return Explanation("untied", text)


def _off_by(gap: Gap) -> str:
    error, allowance = (format_share(relative(amount, gap.size)) for amount in (gap.error, gap.whole_allowance))
    return f"{error}, where rounding explains {allowance}"


def _by_own_terms(runs: Runs, gap: Gap, suspect: Suspect) -> Explanation | None:
    """Hold what the optimizer received against what autograd gave each rank, whatever factor has come between."""
    same = next(group for group in copies(suspect.sides.pieces) if suspect.wrong[0] in group)
    names = {rank: part.held.name for part in gap.whole.candidate for rank in part.held.ranks}
    parts = runs.candidate.step(gap.step)
    stored = [parts[piece.ranks[0]].own_gradients.get(names[piece.ranks[0]]) for piece in same]
    expected = sampled(same[0].region.take(suspect.sides.expected))
    if len(same) < 2 or expected.size < 4 or any(own is None or own.shape != expected.shape for own in stored):
        return None
    terms = {piece: runs.candidate.load(piece.ranks[0], own) for piece, own in zip(same, stored) if own}

    def is_along(values: Array, term: Array) -> bool:
        return bool(values.any()) and distance(values, term * fit(values, term)) <= suspect.slack * magnitude(values)

    received = {piece: sampled(piece.load()) for piece in same}
    sources = [piece for piece, term in terms.items() if all(is_along(values, term) for values in received.values())]
    if 0 < len(sources) < len(same):
        source = format_ranks(ranks_of(sources))
        return Explanation("one-rank", f"Every rank has what {source} computed alone, in place of the sum of all.")
    is_own = not sources and all(is_along(received[piece], term) for piece, term in terms.items())
    if is_own and is_along(expected, np.asarray(sum(terms.values()))):
        ranks = format_ranks(ranks_of(same))
        return Explanation(
            "unreduced", f"Each rank has only its own term of it: an all-reduce over {ranks} is missing."
        )
    return None


def _explain_result(measurements: Measurements, gap: Gap, state: Gap | None) -> Explanation:
    """Why a parameter, its state or a buffer differs after a step whose gradient agrees."""
    suspect = measurements.suspect(gap)
    if gap.mismatch and gap.mismatch.cause == "settings":
        return Explanation(gap.mismatch.cause, gap.mismatch.text)
    if gap.kind == "parameter" and _stands_still(measurements.runs, gap):
        return Explanation("not-updated", _why_not_updated(gap))
    if state is not None:
        return _explain_state(measurements, state)
    if suspect and (scaled := _scaled_values(gap, suspect)):
        return scaled
    found = measurements.pattern(gap) if suspect else None
    if found:
        return found._replace(text=found.text.replace("It ", "Its update ", 1)) if gap.kind == "parameter" else found
    if gap.mismatch and (not gap.wrong or gap.mismatch.cause == "replicas-differ"):
        return Explanation(gap.mismatch.cause, gap.mismatch.text)
    text = f"{'Its update' if gap.kind == 'parameter' else 'It'} is off by {_off_by(gap)}."
    if gap.kind == "parameter" and suspect and not any(piece.region.is_everything for piece in suspect.wrong):
        text += (
            "\nEach rank holds only a shard. An update that needs the whole tensor, such as its norm, must gather it."
        )
    return Explanation("unknown", text)


def _scaled_values(gap: Gap, suspect: Suspect) -> Explanation | None:
    """A parameter that is itself a multiple of the reference's, as after an all-reduce that is not divided."""
    before = suspect.sides.before
    if before is None or gap.error < gap.value_size / 4:
        return None
    values = np.asarray(suspect.sides.expected + before)
    return replace(suspect, sides=Sides(values, suspect.sides.pieces), size=magnitude(values)).factor()


def _stands_still(runs: Runs, gap: Gap) -> bool:
    """Whether the update is the reference's, but for elements that have not moved."""
    sides = Tensor(runs, gap.whole).sides(gap.kind, gap.step)
    assert sides is not None
    changes = ((sides.actual(piece), piece.region.take(sides.expected)) for piece in sides.pieces)
    left = max(distance(np.where(ours == 0, theirs, ours), theirs) for ours, theirs in changes)
    return left <= min(gap.whole_allowance, max(piece.error for piece in gap.pieces) / 4) and bool(gap.error)


def _why_not_updated(gap: Gap) -> str:
    text = "Elements that the reference updates stay as they were there"
    if not gap.drift:
        return f"{text}. Whatever writes its new values does not reach it."
    return (
        f"{text}, so its replicas drift apart. If ranks share out the optimizer's work, a broadcast or an all-gather "
        "after the step is missing."
    )


def _explain_state(measurements: Measurements, gap: Gap) -> Explanation:
    if gap.mismatch:
        return Explanation(STATE, gap.mismatch.text)
    found = measurements.pattern(gap)
    how = found.text if found and found.text else f"It is off by {_off_by(gap)}."
    return Explanation(
        STATE, f"The optimizer's {gap.key} for it differs, though its gradients and settings agree. {how}"
    )
