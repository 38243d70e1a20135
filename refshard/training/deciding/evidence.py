"""Whether agreement shows anything. Zeros, NaNs, empty tensors and absent gradients are equal in any two runs."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from refshard.numerics.noise import MARGIN
from refshard.text import counted
from refshard.training.alignment import has_overflowed
from refshard.training.comparison import Caution, Obstacle
from refshard.training.deciding.doubts import BLUNT, MOST_ROUNDINGS, SHARP, other_samples, own_randomness, sharper
from refshard.training.deciding.steps import is_length_explained
from refshard.training.matching.wholes import Whole
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.measurements import Measurements, has_loose_tensors
from refshard.training.measuring.replicas import LateReduction
from refshard.training.records.reader import RecordEnding
from refshard.training.wording import format_names, format_share

_EMPTY = "it is empty between steps, and its values are kept elsewhere"
_UNMOVED = "its gradient reaches the optimizer unreduced, and it never moves, which would show a reduction there"
_UNTRACED = "its gradient reaches the optimizer in a tensor that could not be traced to it"
_NOT_FOUND = "no part of it could be found on the ranks"
_RESHAPED = "it changed its shape, or could not be copied, after the start"
_WAYS_ON = {
    _EMPTY: "Keep the parameters whole for this check, as ZeRO's stages 1 and 2 do.",
    _UNMOVED: "Give it a learning rate above 0 within the steps that are compared.",
    _UNTRACED: "Give the optimizer the model's parameters, or copies that start with their values.",
    _NOT_FOUND: "Let the script take an optimizer step, so that its gradients are compared.",
    _RESHAPED: "Pass a --steps that ends before it changes.",
}


@dataclass(frozen=True)
class Evidence:
    """What was compared, and what stands between that and a PASS if nothing differs."""

    compared: tuple[str, ...]
    uncompared: Mapping[str, str]
    uncompared_buffers: Mapping[str, str]
    measurements: Measurements

    @cached_property
    def warnings(self) -> tuple[Caution, ...]:
        found = _without_gradient, _harmless, _odd_steps
        buffers = _odd_buffers(self.measurements, self.uncompared_buffers)
        return *(warning for find in found for warning in find(self.measurements)), *buffers

    @cached_property
    def obstacle(self) -> Obstacle | None:
        return next(filter(None, _obstacles(self)), None)


def evidence_of(measurements: Measurements) -> Evidence:
    alignment = measurements.alignment
    uncompared, buffers = dict(alignment.parameters_left_out), dict(alignment.buffers_left_out)
    for whole in measurements.untraced:
        uncompared[whole.name] = _UNTRACED
    for output in measurements.outputs:
        if output.agreement is None:
            uncompared[output.title] = _NOT_FOUND
    compared, has_loose = [], has_loose_tensors(alignment)
    for whole, gaps in measurements.by_tensor.items():
        missed = buffers if whole.kind == "buffer" else uncompared
        if alignment.last_step and (reason := _why_not_compared(measurements, whole, gaps, has_loose)):
            missed.setdefault(whole.name, reason)
        elif whole.name not in missed:
            compared.append(whole.name)
    return Evidence(tuple(compared), uncompared, buffers, measurements)


def _why_not_compared(measurements: Measurements, whole: Whole, gaps: Sequence[Gap], has_loose: bool) -> str | None:
    runs, last = measurements.runs, measurements.alignment.last_step
    if 0 in whole.shape:
        is_placeholder = whole.kind == "parameter" and (has_loose or not whole.first.is_idle)
        return _EMPTY if is_placeholder else None
    if any(gap.mismatch and gap.mismatch.cause == "per-rank" for gap in gaps):
        return "each rank has its own"
    if measurements.reductions.get(whole) is LateReduction.UNSEEN:
        return _UNMOVED
    if any(gap.kind == whole.kind and gap.step == last for gap in gaps):
        return None
    # Its last update would have arrived in a forward pass that the script never makes.
    helds = [
        (record, part.held)
        for record, parts in ((runs.reference, whole.reference), (runs.candidate, whole.candidate))
        for part in parts
    ]
    is_late = any(held.name in record.step(last)[rank].late for record, held in helds for rank in held.ranks)
    if is_late and any(gap.kind == whole.kind for gap in gaps):
        return None
    return _RESHAPED


def _without_gradient(measurements: Measurements) -> Iterator[Caution]:
    names = [whole.name for whole, gaps in measurements.by_tensor.items() if _awaits_a_gradient(whole, gaps)]
    if names and measurements.runs.candidate.has_updates:
        steps = counted(len(measurements.alignment.taken_steps), "step")
        has_ended = measurements.runs.candidate.ending is RecordEnding.FINISHED
        way_on = "" if has_ended else " If that comes later, raise --steps."
        message = (
            f"In {steps}, no optimizer of either run gets a gradient for {format_names(names)}, so that was not "
            "checked."
        )
        yield Caution("no-gradient", message + way_on, names[0])


def _awaits_a_gradient(whole: Whole, gaps: Sequence[Gap]) -> bool:
    """Whether a parameter should have had a gradient and had none. Frozen or wholly unused ones need none."""
    sizes = [gap.size for gap in gaps if gap.kind == "gradient"]
    declared = whole.first.declared
    is_reached = declared.is_watched and not whole.first.is_idle
    is_meant = bool(sizes) or (declared.needs_gradient and (declared.is_optimized or is_reached))
    return is_meant and 0 not in whole.shape and not any(sizes)


def _harmless(measurements: Measurements) -> Iterator[Caution]:
    found: dict[str, dict[str, None]] = {"replicas-differ": {}, "none-or-zero": {}, "per-rank": {}}
    for whole, gaps in measurements.by_tensor.items():
        for gap in gaps:
            if gap.mismatch and gap.mismatch.is_harmless:
                found[gap.mismatch.cause][whole.name] = None
    if names := list(found["replicas-differ"]):
        message = (
            f"The replicas of {format_names(names)} drift apart, since each rank rounds their gradient in its own way. "
            "Nothing pulls them together again."
        )
        yield Caution("replicas-drift", message, names[0])
    if names := list(found["per-rank"]):
        message = f"Each rank has its own values of {format_names(names)}, which is not saved, so it was not compared."
        yield Caution("buffer-differs", message, names[0])
    if names := list(found["none-or-zero"]):
        message = (
            f"The gradient of {format_names(names)} is None in one run and zero in the other. Plain SGD treats them "
            "alike, but weight decay or momentum would not."
        )
        yield Caution("none-or-zero", message, names[0])


def _odd_buffers(measurements: Measurements, left_out: Mapping[str, str]) -> Iterator[Caution]:
    alignment = measurements.alignment
    odd = set(alignment.start.odd_buffers)
    wholes = (whole for whole in alignment.matching.wholes if whole.name in left_out)
    if names := [whole.name for whole in wholes if whole in odd or whole.first.declared.persistent]:
        message = f"The ranks do not have {format_names(names)} as the reference has it, so it was not compared."
        yield Caution("buffer-differs", message, names[0])


def _odd_steps(measurements: Measurements) -> Iterator[Caution]:
    runs, last = measurements.runs, measurements.alignment.last_step
    skipped = set(range(1, last + 1)).difference(measurements.alignment.taken_steps)
    alone = [step for step in sorted(skipped) if not has_overflowed(runs.reference, step)]
    # A rank's gradients are larger than the reference's by up to the number of ranks, and each skip halves the scale.
    if len(alone) > 2 + math.log2(runs.candidate.world_size):
        message = (
            f"The ranks overflow, and so skip their update, in {counted(len(alone), 'step')} where the reference does "
            "not."
        )
        yield Caution("skipped-steps", message)
    # With a batch for each rank, an epoch rightly has that many times fewer steps.
    factor = measurements.growth.factor
    is_in_proportion = factor > 1 and abs(runs.reference.steps / factor - runs.candidate.steps) <= 1
    if is_length_explained(runs) and not is_in_proportion:
        why = "they take more data in each" if runs.feed else "one of them drops a last batch"
        counts = f"The ranks take {counted(runs.candidate.steps, 'step')} and the reference {runs.reference.steps}"
        yield Caution("fewer-steps", f"{counts}, as {why}.")


def _obstacles(evidence: Evidence) -> Iterator[Obstacle | None]:
    measurements = evidence.measurements
    yield _not_finite(measurements)
    yield own_randomness(measurements)
    allowances = typical_allowances(measurements)
    outputs = [output.agreement for output in measurements.outputs if output.agreement]
    for step in measurements.by_step if measurements.by_tensor or outputs else ():
        # Where rounding is coarse, the gradients of other samples can come within it.
        if allowances.get(step, max((found.allowance for found in outputs), default=1)) >= SHARP:
            yield other_samples(measurements, step)
    if evidence.uncompared:
        name, why = next(iter(evidence.uncompared.items()))
        way_on = _WAYS_ON.get(why, "If the ranks have it under another name or layout, say so with --hints FILE.")
        if name in measurements.alignment.unreadable:
            way_on = "Keep it a plain tensor or a DTensor for this check."
        yield Obstacle("evidence", f"{counted(len(evidence.uncompared), 'tensor')} could not be compared. {way_on}")
    yield _per_rank_buffers(measurements)
    if measurements.runs.candidate.has_updates:
        yield _no_training(measurements) or _blurred(measurements)
    elif not any(found.is_telling for found in outputs):
        what = "every output is zero or NaN" if outputs else "no module put out a tensor"
        yield Obstacle("evidence", f"no optimizer took a step and {what}, so nothing was compared.")
    elif min(found.allowance for found in outputs) > BLUNT:
        yield Obstacle("evidence", "rounding is as large as the reference's own results. Run the script in float32.")


def _not_finite(measurements: Measurements) -> Obstacle | None:
    gaps = (gap for gaps in measurements.by_step.values() for gap in gaps if gap.kind != "buffer")
    gap = next((gap for gap in gaps if not gap.is_finite), None)
    if gap is None:
        return None
    taken = measurements.runs.candidate.taken_through(gap.step - 1)
    way_on = f", or pass --steps {taken} to judge the steps before" if taken else ""
    message = (
        f"at step {gap.step} the reference's own {gap.kind} of {gap.whole.name} holds NaN or infinity, so agreeing "
        f"with it shows nothing. Mend that on one rank{way_on}."
    )
    return Obstacle("not-finite", message)


def _per_rank_buffers(measurements: Measurements) -> Obstacle | None:
    odd = measurements.alignment.start.odd_buffers
    names = [whole.name for whole in odd if whole.first.declared.persistent]
    # After a resume each is known to start as some rank had it, which is all that one saved copy can give.
    if not names or measurements.runs.is_resumed:
        return None
    message = (
        f"the buffer {format_names(names)} starts otherwise on the ranks, and is saved with the model. Make it equal "
        "or, if each rank is meant to have its own, register it with persistent=False."
    )
    return Obstacle("evidence", message, names[0])


def _no_training(measurements: Measurements) -> Obstacle | None:
    alignment = measurements.alignment
    gaps = [gap for gaps in measurements.by_step.values() for gap in gaps]
    has_ended = measurements.runs.candidate.ending is RecordEnding.FINISHED
    way_on = "Let the script train for longer" if has_ended else "Raise --steps"
    if not alignment.taken_steps:
        return Obstacle(
            "evidence", "the gradient scaler skips every step. Mend the overflow, or lower its `init_scale`."
        )
    steps = counted(len(alignment.taken_steps), "step")
    if not any(gap.size for gap in gaps if gap.kind == "gradient"):
        message = f"every gradient is zero or absent in both runs, through {steps}, so their agreeing shows nothing."
        return Obstacle("evidence", f"{message} Give the script a loss that depends on its weights.")
    if not any(gap.size for gap in gaps if gap.kind == "parameter"):
        message = f"no weight moves in {steps}, so a fault in their update could not have shown."
        return Obstacle("evidence", f"{message} {way_on}, or raise its learning rate.")
    return None


def typical_allowances(measurements: Measurements, is_untipped: bool = False) -> dict[int, float]:
    """For each step that has gradients, the median one's allowance, relative to its size."""
    found = {}
    for step, gaps in measurements.by_step.items():
        gradients = [gap for gap in gaps if gap.kind == "gradient" and gap.size]
        if gradients:
            allowances = ((MARGIN * gap.jitter if is_untipped else gap.whole_allowance) / gap.size for gap in gradients)
            found[step] = statistics.median_low(allowances)
    return found


def _blurred(measurements: Measurements) -> Obstacle | None:
    """An obstacle if most steps are far noisier than the dtype explains. Of two records, only step 1 counts."""
    runs = measurements.runs
    allowances = list(typical_allowances(measurements, is_untipped=bool(runs.tipped)).values())
    typical = statistics.median_low(allowances) if runs.is_followed else allowances[0]
    if typical <= min(BLUNT, max(MOST_ROUNDINGS * runs.roundoff, SHARP)):
        return None
    way_on = (
        sharper(runs) if runs.is_followed or runs.is_narrow else "Seed all that the script draws, and record again."
    )
    message = f"an error of {format_share(typical)} in a typical gradient would pass for noise. {way_on}"
    return Obstacle("evidence", message)
