"""The one way from records to a report. Each stage is immutable, and is a function of those before it.

Runs ─▶ Alignment ─▶ Measurements ─▶ Verdict ─▶ Diagnosis ─▶ Comparison
"""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from refshard.errors import InputError, RefshardError, own_faults
from refshard.text import counted
from refshard.training.alignment import align
from refshard.training.comparison import Comparison, Measurement, relative
from refshard.training.deciding.evidence import typical_allowances
from refshard.training.deciding.verdict import Verdict, decide, describe_marginal
from refshard.training.diagnosing.diagnosis import diagnose
from refshard.training.matching.hints import HintsLike, read_hints
from refshard.training.matching.matcher import match
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.measurements import Measurements, measure
from refshard.training.measuring.replicas import LateReduction
from refshard.training.records.reader import Record
from refshard.training.records.schema import Given
from refshard.training.runs import Runs, check_steps
from refshard.training.start.check import Start, check_start
from refshard.training.wording import format_names, format_share


def compare_records(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    noise: Sequence[str | os.PathLike[str]] = (),
    hints: HintsLike = None,
    steps: int | None = None,
    strict: bool = False,
) -> Comparison:
    """Judge the record in the folder `candidate` against that in `reference`. This needs no torch.

    If `candidate` has the fewer ranks, it is taken for the reference. `noise` holds records of the reference that were
    made with `--jitter`. Without one, rounding is assumed from the dtypes. `steps` judges only so many, and `strict`
    makes findings of warnings.
    """
    check_steps(steps)
    theirs, ours = Record(reference), Record(candidate)
    if ours.world_size < theirs.world_size and not noise:
        theirs, ours = ours, theirs
    jittered = tuple(map(Record, noise))
    if any(record.world_size != theirs.world_size for record in jittered):
        raise InputError("A record of the noise must be of the same program as the reference, on as many ranks.")
    with own_faults("while judging two records", passing=RefshardError), _collector_paused():
        start = check_start(match(theirs, ours, read_hints(hints)))
        comparison = report(judge(Runs(theirs, ours, steps, jittered=jittered), start))
    return comparison.strictly() if strict else comparison


def judge(runs: Runs, start: Start) -> Verdict:
    with _collector_paused():
        return decide(measure(align(runs, start)))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the cycle collector, which would walk the judge's millions of small objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def judge_repeated(verdict: Verdict, repeated: Record) -> Verdict:
    """Decide again with a repeat of the reference. No gap depends on that, so none is measured anew."""
    alignment = verdict.measurements.alignment
    alignment = replace(alignment, runs=replace(alignment.runs, repeated=repeated))
    return decide(replace(verdict.measurements, alignment=alignment))


def report(verdict: Verdict, notes: Sequence[str] = ()) -> Comparison:
    """The report on a verdict. `notes` say what the caller did to make the runs comparable."""
    measurements, evidence, diagnosis = verdict.measurements, verdict.evidence, diagnose(verdict)
    runs, obstacle = measurements.runs, verdict.obstacle
    uncompared = dict(evidence.uncompared) if verdict.step else {}
    if obstacle and obstacle.kind == "layout" and obstacle.name:
        uncompared[obstacle.name] = "which part each rank holds is a guess"
    taken = runs.candidate.taken_through(verdict.step)
    return Comparison(
        runs.candidate.world_size,
        runs.reference.world_size,
        runs.candidate.headers[0].torch,
        steps=taken if runs.candidate.has_updates else 0,
        findings=list(diagnosis.findings),
        warnings=list(verdict.warnings),
        compared=[name for name in evidence.compared if name not in uncompared],
        uncompared=uncompared,
        uncompared_buffers=dict(evidence.uncompared_buffers) if verdict.step else {},
        inconclusive=obstacle.message if obstacle else None,
        agrees=list(diagnosis.agrees),
        notes=[*_notes(verdict), *notes],
        measurements=list(_measurements(verdict)),
        is_noise_measured=bool(runs.jittered),
    )


def _measurements(verdict: Verdict) -> Iterator[Measurement]:
    for gaps in verdict.measurements.by_tensor.values():
        # The reference took the candidate's gradient, so an update says nothing where that was wrong.
        misled = {gap.step for gap in gaps if gap.kind == "gradient" and gap.differs}
        worst: dict[tuple[int, str], Measurement] = {}
        for gap in gaps:
            if (
                gap.step <= verdict.step
                and gap.pieces + gap.lacking
                and (gap.kind == "gradient" or gap.step not in misled)
            ):
                found = _measurement(gap)
                worst[gap.step, gap.kind] = max(worst.get((gap.step, gap.kind), found), found, key=_excess)
        yield from worst.values()
    for output in verdict.measurements.outputs:
        if output.agreement:
            yield Measurement("output", output.name, 1, output.agreement.error, output.agreement.allowance)


def _measurement(gap: Gap) -> Measurement:
    size = gap.size or gap.whole_allowance or 1.0
    return Measurement(gap.kind, gap.whole.name, gap.step, relative(gap.error, size), gap.whole_allowance / size)


def _excess(measurement: Measurement) -> float:
    return relative(measurement.error, measurement.allowance)


def _notes(verdict: Verdict) -> Iterator[str]:
    measurements = verdict.measurements
    alignment, runs = measurements.alignment, measurements.runs
    if not verdict.step:
        return
    if verdict.marginal:
        yield f"The fault may act earlier: {describe_marginal(verdict.marginal)}"
    if alignment.start.drawn:
        names = format_names([whole.name for whole in alignment.start.drawn])
        yield f"The ranks draw other values of {names}, so the reference was given theirs."
    inputs = (one for step in range(1, verdict.step + 1) for one in runs.reference.step(step)[0].inputs)
    if any(one.occasion.is_drawn and one.given not in (Given.OWN, Given.ALIKE) for one in inputs):
        yield "The reference was given the random numbers that the ranks drew as they trained."
    if reduced := [whole.name for whole, found in measurements.reductions.items() if found is LateReduction.INSIDE]:
        yield (
            f"The optimizer receives the gradients of {format_names(reduced)} unreduced. Reduced, they are the "
            "reference's, and every replica makes the right update."
        )
    if skipped := verdict.step - runs.candidate.taken_through(verdict.step):
        yield f"A gradient scaler skipped {counted(skipped, 'step')} in both runs, which were not counted."
    if any(part.is_trimmed for part in runs.candidate.step(verdict.step)) and verdict.gaps:
        yield "Activations were left out for their size, so the place where the runs part is less exact."
    for output in measurements.outputs:
        if output.agreement and output.agreement.summed_over:
            yield f"{output.title.capitalize()} agrees once summed over {output.agreement.summed_over.title}."
    yield from (note for outcome in verdict.checked for note in outcome.notes)
    if not (runs.is_followed or verdict.is_fail or verdict.obstacle):
        yield from _notes_on_two_records(measurements)


def _notes_on_two_records(measurements: Measurements) -> Iterator[str]:
    reference, candidate = measurements.runs.reference, measurements.runs.candidate
    if reference.steps != candidate.steps:
        yield f"The reference's record has {counted(reference.steps, 'step')}, and the ranks' {candidate.steps}."
    allowances = typical_allowances(measurements)
    if allowances and allowances[last := max(allowances)] > 10 * allowances[min(allowances)]:
        share = format_share(allowances[last])
        yield f"The weights of two records drift apart, so by step {last} only an error of {share} would show."
