"""The findings of a FAIL: each with its cause, the first with the place where the runs part, and what still agrees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from refshard.text import counted, format_ranks
from refshard.training.comparison import Parting, TrainingFinding
from refshard.training.deciding.doubts import BLUNT
from refshard.training.deciding.verdict import Verdict
from refshard.training.diagnosing.tensors import in_backward_order, tensor_findings
from refshard.training.matching.names import lineage
from refshard.training.measuring.activations import PointKey
from refshard.training.measuring.gaps import STATE, Gap
from refshard.training.measuring.measurements import Measurements
from refshard.training.measuring.outputs import Output
from refshard.training.records.masks import evaluating
from refshard.training.records.schema import START, Place
from refshard.training.wording import format_module, format_names, format_place, format_share


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[TrainingFinding, ...] = ()
    agrees: tuple[str, ...] = ()


def diagnose(verdict: Verdict) -> Diagnosis:
    """The findings of a verdict. There are some if, and only if, it is FAIL."""
    if not (verdict.gaps or verdict.outputs):
        reached = [fault.step - 1 for fault in verdict.faults if fault.kind in ("steps", "dropout", "gradient")]
        return Diagnosis(verdict.faults, tuple(_earlier_steps(verdict, reached[0])) if reached else ())
    measurements = verdict.measurements
    if absent := _on_no_rank(measurements):
        return Diagnosis((*absent, *tensor_findings(measurements, verdict.gaps)))
    first, *others = [*map(_output_finding, verdict.outputs), *tensor_findings(measurements, verdict.gaps)]
    gap = next((gap for gap in verdict.gaps if (gap.whole.name, gap.kind) == (first.name, first.kind)), None)
    parting = _parting(measurements, first, gap)
    # Replicas differ after any partial sum, so the sum is the better cause.
    is_vague = first.cause == "unknown" or (first.cause, parting.cause) == ("replicas-differ", "summed")
    first = replace(first, parting=parting, cause=parting.cause if is_vague else first.cause)
    return Diagnosis((first, *others), tuple(_agreeing(verdict, first.step, parting)))


def _on_no_rank(measurements: Measurements) -> list[TrainingFinding]:
    """Parameters that the ranks lack, though each of theirs has its place. That would make all else differ."""
    matching = measurements.alignment.matching
    if any(held.declared.kind == "parameter" and not held.is_idle for held in matching.unplaced):
        return []
    ranks, why = tuple(matching.candidate.ranks), "If stages or experts share the model out, their shares leave a gap."
    return [
        TrainingFinding(
            "parameter", whole.name, START, ranks, f"at the start: no rank has {whole.name}", "missing", why
        )
        for whole in matching.wholes
        if whole.kind == "parameter" and not whole.candidate and not whole.first.is_idle
    ]


def _output_finding(output: Output) -> TrainingFinding:
    found = output.agreement
    assert found is not None
    headline = f"{output.title} differs on {format_ranks(output.ranks)}"
    text = f"It is off by {format_share(found.error)}, where rounding explains {format_share(found.allowance)}."
    return TrainingFinding("output", output.key.module, 1, output.ranks, headline, found.cause, text, error=found.error)


def _parting(measurements: Measurements, first: TrainingFinding, gap: Gap | None) -> Parting:
    if gap and gap.kind in ("parameter", STATE) and measurements.runs.candidate.has_updates:
        place = _step_place(gap)
        line = f"Its gradient agrees, so the runs first part in the optimizer's step{format_place(place)} or after it."
        if not gap.whole.candidate.updates(gap.step):
            line = "No optimizer holds it, so the runs part where the script itself writes to it."
        return Parting("optimizer", gap.whole.module, place, (line,), is_explained=first.cause != "unknown")
    trace, data = measurements.trace(first.step), measurements.data(first.step)
    module = gap.whole.module if gap else first.name or ""
    found = _forward(measurements, first.step) or (trace.backward(module) if first.kind == "gradient" else None)
    if found and data.is_seen and (mispairing := data.mispairing()):
        shows = found.lines[0].replace("The runs first part", "That first shows")
        return replace(mispairing, place=found.place, lines=(*mispairing.lines, shows))
    if found and found.phase == "forward" and (mode := _other_mode(measurements, first.step, found)):
        return replace(found, lines=(*found.lines, mode), is_explained=True, cause="settings")
    if found and found.phase == "forward" and (odd := measurements.alignment.start.odd_buffers):
        line = f"The buffer {format_names([whole.name for whole in odd])} differs from the start, which may be why."
        return replace(found, lines=(*found.lines, line))
    if found and found.phase == "forward" and (name := _reordered(measurements, found)):
        line = f"On the ranks {name} starts with the reference's values in another order, as if it were transposed."
        return replace(found, lines=(*found.lines, line), cause="permutation")
    return found or _after_backward(measurements, first, gap, module)


def _other_mode(measurements: Measurements, step: int, parting: Parting) -> str | None:
    """Whether the runs part in a module that has buffers, as a batch norm does, and trains in only one of them."""
    runs, matching = measurements.runs, measurements.alignment.matching
    theirs = {module for rank in runs.reference.ranks for module in evaluating(runs.reference, rank, step)}
    ours = {
        matching.modules.translate(rank, module)
        for rank in runs.candidate.ranks
        for module in evaluating(runs.candidate, rank, step)
    }
    with_buffers = {whole.module for whole in matching.wholes if whole.kind == "buffer"}
    for module in (*lineage(parting.module or ""), *parting.after):
        if module in with_buffers and (module in ours) != (module in theirs):
            here, there = ("evaluation", "training") if module in ours else ("training", "evaluation")
            return f"On the ranks {format_module(module)} is in {here} mode, and in the reference in {there} mode."
    return None


def _reordered(measurements: Measurements, parting: Parting) -> str | None:
    """A weight of the module at which the runs part, which the ranks have whole, but not in the reference's order."""
    for whole in (whole for whole in measurements.alignment.wholes if whole.module == parting.module):
        if any(part.held.shape == whole.shape and not part.region.is_everything for part in whole.candidate):
            return whole.name
    return None


def _forward(measurements: Measurements, step: int) -> Parting | None:
    """Where the forward passes part. Nowhere, if the last layer's gradient agrees, which depends on all of them."""
    gradients = [gap for gap in measurements.by_step[step] if gap.kind == "gradient"]
    last = in_backward_order(measurements.runs, gradients)
    in_last_layer = [gap for gap in last if gap.whole.module == last[0].whole.module]
    is_telling = any(gap.whole_allowance < gap.size * BLUNT / 10 for gap in in_last_layer)
    is_right = is_telling and not any(gap.differs for gap in in_last_layer)
    return None if is_right else measurements.trace(step).forward


def _after_backward(measurements: Measurements, first: TrainingFinding, gap: Gap | None, module: str) -> Parting:
    """Where to look when no recorded activation, or gradient of one, differs."""
    trace, key = measurements.trace(first.step), PointKey(module, "output", "")
    place = trace.place(key) if key in trace.reference else None
    if gap and gap.kind == "buffer":
        line = (
            f"No activation differs, so look at what updates it: in {format_module(module)}{format_place(place)}, or "
            "later in the step."
        )
        return Parting("forward", module, place, (line,))
    if gap is None or gap.kind != "gradient":
        return Parting(
            "forward", module, place, (f"The runs first part in {format_module(module)}{format_place(place)}.",)
        )
    step = _step_place(gap)
    if first.cause == "scaled" and _is_every_gradient_wrong(measurements.by_step[gap.step]) and trace.is_backward_right:
        lines = (
            "Every gradient has the right direction, so a factor is wrong in the loss, or between backward() "
            f"and the optimizer's step{format_place(step)}.",
            "If they are clipped, their norm is wrong: it may count replicas twice, or leave out some shards.",
        )
        return Parting("backward", None, step, lines, is_explained=True)
    lines = (
        f"The runs first part in the backward pass of {format_module(module)}{format_place(place)},",
        f"or in what is done to its gradient before the optimizer's step{format_place(step)}.",
    )
    return Parting("backward", module, place or step, lines, is_explained=first.cause != "unknown")


def _is_every_gradient_wrong(gaps: Sequence[Gap]) -> bool:
    return all(gap.differs for gap in gaps if gap.kind == "gradient" and gap.whole_allowance < BLUNT * gap.size)


def _step_place(gap: Gap) -> Place | None:
    return next((update.place for _, update in gap.whole.candidate.updates(gap.step)), None)


def _earlier_steps(verdict: Verdict, last: int) -> list[str]:
    if verdict.marginal:
        last = min(last, verdict.marginal.step - 1)
    if last < 0:
        return []
    return ["the starting parameters", *([f"all of {'step 1' if last == 1 else f'steps 1 to {last}'}"] if last else [])]


def _agreeing(verdict: Verdict, step: int, parting: Parting) -> list[str]:
    measurements = verdict.measurements
    agrees, trace = _earlier_steps(verdict, step - 1), measurements.trace(step)
    if measurements.data(step).is_seen and parting.phase != "data":
        agrees.append("the samples")
    if trace.forward_points and _forward(measurements, step) is None:
        agrees.append("the forward pass")
    gradients = [gap for gap in measurements.by_step[step] if gap.kind == "gradient"]
    right = [gap for gap in gradients if not gap.differs and gap.whole_allowance < gap.size]
    if gradients and not any(gap.differs for gap in gradients):
        agrees.append("every gradient")
    elif right:
        agrees.append(f"{counted(len(right), 'gradient')} of {len(gradients):,}")
    return agrees
