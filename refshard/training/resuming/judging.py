"""The verdict on a resumed run. What must be equal is checked first, and the steps then go through the pipeline."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from refshard.training.comparison import Comparison, TrainingFinding
from refshard.training.deciding.verdict import Verdict
from refshard.training.matching.hints import Hints
from refshard.training.matching.matcher import match
from refshard.training.matching.wholes import Whole
from refshard.training.pipeline import judge, report
from refshard.training.records.reader import Record
from refshard.training.records.schema import START
from refshard.training.resuming import course
from refshard.training.resuming.files import SavedFiles
from refshard.training.resuming.seam import Seam, unlike
from refshard.training.resuming.window import StepWindow
from refshard.training.runs import Runs
from refshard.training.start.check import Start

_ORDER = ("weights", "optimizer-state", "settings", "data", "random")


def find_seam(first: Record, resumed: Record, interrupted: int, files: SavedFiles, hints: Hints) -> Seam:
    """Where the resumed run joins the first. It may go on from an earlier step than the last, if all its state does."""

    def seam_after(step: int) -> Seam:
        steps = min(first.steps - step, resumed.steps)
        return Seam(first, step, match(StepWindow(first, step, steps), StepWindow(resumed, START, steps), hints), files)

    seams = [seam_after(interrupted)]
    trained = [whole for whole in seams[0].lost if whole.first.declared.is_optimized]
    for step in range(interrupted - 1, START, -1) if trained else ():
        if _starts_as_after(trained, first, step):
            seams.append(seam_after(step))
            return min(seams, key=lambda seam: len(list(_exact_faults(seam, 1))))
    return seams[0]


def has_started_over(seam: Seam) -> bool:
    """Whether nothing shows that the script has loaded anything."""
    trained = [whole for whole in seam.matching.wholes if whole.first.declared.is_optimized]
    has_state = any(state.counts.get("step") for part in seam.resumed.start for state in part.states.values())
    if has_state or not any(whole in seam.lost for whole in trained):
        return False
    source = course.source_of_samples(replace(seam, after=START), 1)
    return source == 1 or (source is None and _starts_as_after(trained, seam.first, START))


def _starts_as_after(wholes: list[Whole], first: Record, step: int) -> bool:
    return not any(
        unlike(whole.candidate.values(START), whole.reference.in_run(first).values(step)) for whole in wholes
    )


def judge_resumed(seam: Seam, resumed: Record) -> Comparison:
    """`resumed` is its whole record, of which the seam has the steps that the first run has too."""
    verdict = _judge_steps(seam)
    comparison = report(verdict)
    is_stopped = verdict.is_fail or verdict.obstacle is not None
    last = max(1, verdict.step) if is_stopped else seam.resumed.steps
    step, faults = next(((at, own) for at in range(1, last + 1) if (own := list(_exact_faults(seam, at)))), (last, []))
    parts = any(gap.kind == "gradient" and gap.differs for gap in verdict.measurements.by_step.get(step, ()))
    is_explained = any(fault.cause in ("weights", "data", "random") for fault in faults)
    inconclusive = comparison.inconclusive
    if not is_explained and (course.has_other_samples(seam, step) or (parts and course.draws_otherwise(seam, step))):
        if course.has_same_ranks(seam):
            faults.append(course.lost_randomness(seam, step))
        comparison, inconclusive = replace(comparison, findings=[]), _why_other_ranks_part(seam, step)
    elif not faults and parts and seam.lost:
        faults = [seam.on_weights(seam.lost)]
    faults = faults or [_renumbered(seam, verdict, finding) for finding in comparison.findings]
    if not (faults or inconclusive):
        faults = list(course.other_end(seam, resumed))
    return replace(
        comparison,
        findings=sorted(faults, key=lambda fault: _ORDER.index(fault.cause) if fault.cause in _ORDER else len(_ORDER)),
        inconclusive=None if faults else inconclusive,
        warnings=[] if faults else [one for one in comparison.warnings if one.kind != "buffer-differs"],
        uncompared={} if faults else comparison.uncompared,
        uncompared_buffers={} if faults else comparison.uncompared_buffers,
        agrees=[],
        measurements=[replace(one, step=seam.after + one.step) for one in comparison.measurements],
        resumed_after=seam.after,
    )


def _judge_steps(seam: Seam) -> Verdict:
    """Judge the steps after the seam, leaving out buffers that are not saved, or that each rank has for itself."""
    matching = seam.matching
    buffers = [whole for whole in matching.wholes if whole.kind == "buffer"]
    counts = Counter(whole.first.name for whole in buffers)
    odd = tuple(whole for whole in buffers if whole in seam.lost or counts[whole.first.name] > 1)
    runs = Runs(matching.reference, seam.resumed, len(seam.resumed.taken_steps) or None, is_resumed=True)
    return judge(runs, Start(matching, (), (), (), odd, ()))


def _exact_faults(seam: Seam, step: int) -> Iterator[TrainingFinding]:
    if step == 1:
        yield from seam.lost_weights()
        yield from seam.lost_state()
    yield from course.lost_settings(seam, step)
    if course.has_other_samples(seam, step):
        yield from course.lost_data(seam, step)


def _why_other_ranks_part(seam: Seam, step: int) -> str:
    if course.has_other_samples(seam, step):
        what, way_on = "has other samples", "Keep the whole batch of a step as it was, with --resume-args"
    else:
        what, way_on = "draws other random numbers", "Draw them for the whole batch, and then cut them"
    agree = f" The steps before it agree, which --steps {step - 1} shows." if step > 1 else ""
    return (
        f"the weights, the optimizer's state and its settings were restored, but step {seam.after + step} {what}, as "
        f"it may on another number of ranks. {way_on}.{agree}"
    )


def _renumbered(seam: Seam, verdict: Verdict, finding: TrainingFinding) -> TrainingFinding:
    """A finding that no known loss explains, in the first run's steps. A wrong update is blamed on the state."""
    step, gaps = seam.after + finding.step, (gap for gap in verdict.gaps if gap.whole.name == finding.name)
    is_update = finding.kind != "gradient" and any(gap.whole.candidate.updates(gap.step) for gap in gaps)
    headline = f"resumed after step {seam.after}: at step {step}, {finding.headline.partition(': ')[2]}"
    why = (
        "The weights, the samples and the optimizer's settings are the first run's, which is the reference here.\n"
        "Look for other state that is not restored, such as a counter or a running average."
    )
    cause = "optimizer-state" if is_update else "settings" if finding.cause != "replicas-differ" else finding.cause
    return replace(finding, step=step, headline=headline, cause=cause, explanation=f"{finding.explanation}\n{why}")
