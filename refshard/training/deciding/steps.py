"""Whether both runs, and all of the candidate's ranks, took the same steps: none skipped, and none cut short."""

import math
from collections import defaultdict
from collections.abc import Sequence

from refshard.text import counted, format_ranks
from refshard.training.alignment import has_overflowed
from refshard.training.comparison import Obstacle, Parting, TrainingFinding
from refshard.training.feeding import is_at_an_epochs_end
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.measurements import Measurements
from refshard.training.measuring.samples import data_of
from refshard.training.records.reader import Record, RecordEnding
from refshard.training.records.schema import Place
from refshard.training.runs import RunFailure, Runs
from refshard.training.wording import format_place

_HOPELESS_SKIPS = 16
"""After this many skipped steps, the ranks' scale is 65,536 times smaller than the reference needs."""


def skipped_step(measurements: Measurements, step: int, differing: Sequence[Gap]) -> TrainingFinding | None:
    """A step that some ranks take, and others do not."""
    candidate = measurements.runs.candidate
    if step > candidate.steps:
        return None
    ranks_by_choice: dict[Place | None, dict[bool, set[int]]] = defaultdict(lambda: defaultdict(set))
    for rank, part in enumerate(candidate.step(step)):
        for update in part.updates.values():
            ranks_by_choice[update.place][update.is_skipped].add(rank)
    for place, ranks in ranks_by_choice.items():
        if ranks[True] and ranks[False] - ranks[True]:
            why = (
                "Its gradient scaler found an overflow that theirs did not. The ranks must share that before they step."
            )
            return _skipped(step, ranks[True], why, place)
    ahead = _ranks_ahead(measurements, step, differing) if differing else None
    if not ahead:
        return None
    why = (
        "It goes on to the next batch with no call of the optimizer's step, so the ranks no longer train one model.\n"
        "If a step is skipped for a bad loss or gradient, all ranks must decide that together."
    )
    return _skipped(step, ahead, why, next(iter(ranks_by_choice), None))


def _skipped(step: int, ranks: set[int], why: str, place: Place | None) -> TrainingFinding:
    headline = f"step {step}: the optimizer's step{format_place(place)} is skipped on {format_ranks(ranks)} only"
    return TrainingFinding(
        "steps", None, step, tuple(sorted(ranks)), headline, "skipped", why, Parting("optimizer", None, place, ())
    )


def _ranks_ahead(measurements: Measurements, step: int, differing: Sequence[Gap]) -> set[int]:
    """Ranks that make more forward passes than their peers in this step, and as many in the one beside it."""
    runs = measurements.runs
    beside = step - 1 if step > 1 else min(2, runs.candidate.steps)
    counts = [len(part.calls) for part in runs.candidate.step(step)]
    usual = [len(part.calls) for part in runs.candidate.step(beside)] if beside != step else [min(counts)] * len(counts)
    ahead = {rank for rank, count in enumerate(counts) if count > usual[rank]}
    if not ahead or not any(count == usual[rank] for rank, count in enumerate(counts)):
        return set()
    data = data_of(measurements.alignment.matching, runs.reference, step, max(usual[rank] for rank in ahead))
    has_surplus = data.is_seen and data.has_same_samples and not measurements.data(step).has_same_samples
    is_rank_wrong = any(gap.drift for gap in differing if gap.kind == "gradient") and len(set(usual)) == 1
    return ahead if has_surplus or (is_rank_wrong and beside != step) else set()


def failure_of(runs: Runs) -> TrainingFinding | None:
    """The script fails on the ranks, at a step that the reference gets past."""
    failure, reached = runs.candidate_failure, runs.candidate.steps
    if failure is None or (runs.reference_failure and runs.reference.steps <= reached + 1):
        return None
    if runs.reference.steps <= reached and runs.reference.ending is not RecordEnding.FINISHED:
        return None
    return failure_finding(failure, runs.reference.world_size, reached)


def failure_finding(failure: RunFailure, reference_nproc: int, steps_taken: int) -> TrainingFinding:
    when = f" after {counted(steps_taken, 'step')}" if steps_taken else ""
    headline = (
        f"the script fails on {format_ranks(failure.ranks)}{when}, though it runs on {counted(reference_nproc, 'rank')}"
    )
    parting = Parting("script", None, failure.place, ("`refshard run` checks each op and collective.",))
    step = steps_taken and steps_taken + 1
    finding = TrainingFinding(failure.kind, None, step, failure.ranks, headline, failure.kind, failure.text, parting)
    return finding.with_defects(failure.known, is_certain=True)


def ending_fault(measurements: Measurements) -> TrainingFinding | None:
    """One script ends after other steps on the ranks than as the reference, or on some ranks than on others."""
    runs, last = measurements.runs, measurements.alignment.last_step
    candidate, reference = runs.candidate, runs.reference
    if stuck := _never_finite(measurements):
        return stuck
    if not (last and candidate.has_updates and reference.has_updates) or _has_all_steps(measurements):
        return None
    ended = [rank for rank, header in enumerate(candidate.headers) if header.final_step == last]
    if max(candidate.steps_by_rank) > last and any(candidate.step(last)[rank].updates for rank in ended):
        headline = f"the script takes only {counted(last, 'step')} on {format_ranks(ended)}, and more on the others"
        return TrainingFinding("steps", None, last + 1, tuple(ended), headline, "stopped-early")
    if not runs.is_one_program or reference.steps == candidate.steps or is_length_explained(runs):
        return None
    if runs.feed and reference.ending is RecordEnding.FINISHED:
        return None
    if ended and reference.steps > last:
        headline = f"the ranks stop after {counted(last, 'step')}, and the reference takes {_count(reference)}"
        why = (
            "They have seen the same samples up to there. Is the number of steps, or of batches, divided by the "
            "ranks twice?"
        )
        return TrainingFinding("steps", None, last + 1, tuple(ended), headline, "stopped-early", why)
    if reference.ending is RecordEnding.FINISHED and reference.steps == last:
        headline = f"the reference stops after {counted(last, 'step')}, and the ranks take {_count(candidate)}"
        return TrainingFinding("steps", None, last + 1, tuple(candidate.ranks), headline, "stopped-late")
    return None


def _never_finite(measurements: Measurements) -> TrainingFinding | None:
    """The ranks' gradient scaler skips on and on, long after the reference's has found a scale that fits."""
    runs, alignment = measurements.runs, measurements.alignment
    first = max(alignment.taken_steps, default=0) + 1
    last_steps = range(first, alignment.last_step + 1)[-_HOPELESS_SKIPS:]
    if len(last_steps) < _HOPELESS_SKIPS or any(has_overflowed(runs.reference, step) for step in last_steps):
        return None
    headline = f"from step {first} on, the gradients on the ranks hold NaN or infinity at every scale"
    why = "The gradient scaler skips each of those steps, and the reference's gradients are finite."
    return TrainingFinding("gradient", None, first, tuple(runs.candidate.ranks), headline, "not-finite", why)


def ending_obstacle(measurements: Measurements) -> Obstacle | None:
    """Steps that were asked for, or that one run took, and that were not compared."""
    runs, alignment = measurements.runs, measurements.alignment
    reference, candidate, taken = runs.reference, runs.candidate, len(alignment.taken_steps)
    way_on = f" To judge only the {counted(taken, 'step')} before that, pass --steps {taken}." if taken else ""
    if reference.has_updates != candidate.has_updates and alignment.last_step:
        with_steps = "the reference" if reference.has_updates else "the run on the ranks"
        return Obstacle("steps", f"only {with_steps} took an optimizer step. Give both runs enough data for one.")
    if _has_all_steps(measurements):
        return None
    if runs.reference_failure:
        message = f"the reference fails after {counted(taken, 'step')}.{way_on}\n{runs.reference_failure.text}"
        return Obstacle("steps", message)
    for role, record in (("ranks", candidate), ("reference", reference)):
        if not record.steps or (
            record.ending is RecordEnding.CUT_SHORT and record.has_updates and not runs.is_followed
        ):
            when = f"after {counted(record.steps, 'step')}" if record.steps else "before its first step was whole"
            return Obstacle("steps", f"the job that recorded the {role} crashed or was killed {when}.{way_on}")
    is_cut = alignment.last_step < min(reference.steps, candidate.steps)
    if is_cut and alignment.last_step + 1 in set(reference.taken_steps) ^ set(candidate.taken_steps):
        message = f"at step {alignment.last_step + 1} a gradient scaler skips the update in only one run."
        return Obstacle("steps", f"{message} Record both with a lower `init_scale`.{way_on}")
    if is_cut:
        return Obstacle(
            "steps", f"with its rounding disturbed, the reference ends after {counted(taken, 'step')}.{way_on}"
        )
    shorter = min(reference, candidate, key=lambda record: record.steps)
    if reference.steps == candidate.steps or shorter.ending is RecordEnding.COMPLETE or is_length_explained(runs):
        return None
    return Obstacle("steps", f"the reference takes {_count(reference)}, and the ranks {_count(candidate)}.{way_on}")


def is_length_explained(runs: Runs) -> bool:
    """Whether two runs that both came to their end may differ in length by as much as they do."""
    shorter, longer = sorted((runs.candidate, runs.reference), key=lambda record: record.steps)
    if shorter.steps == longer.steps or not shorter.ending is longer.ending is RecordEnding.FINISHED:
        return False
    if runs.feed and shorter is runs.candidate and longer.steps <= most_steps_as_fed(shorter):
        return True
    # `drop_last` drops a last batch in one run and not in the other. It is short, or was filled by padding.
    first, last = (_batch_size(longer, step) for step in (1, longer.steps))
    is_remainder = last < first or (longer is runs.candidate and is_at_an_epochs_end(shorter, shorter.steps))
    return longer.steps == shorter.steps + 1 and is_remainder and is_at_an_epochs_end(longer, longer.steps)


def _batch_size(record: Record, step: int) -> int:
    """The elements that rank 0's modules are given."""
    return sum(math.prod(stored.shape) for call in record.step(step)[0].calls for stored in call.arguments.values())


def most_steps_as_fed(candidate: Record) -> int:
    """The ranks take more data in a step than the reference would, and so may be through it sooner."""
    return (candidate.steps + 1) * candidate.world_size


def _has_all_steps(measurements: Measurements) -> bool:
    asked = measurements.runs.steps
    return asked is not None and len(measurements.alignment.taken_steps) >= asked


def _count(record: Record) -> str:
    return counted(record.steps, "step") + (" or more" if record.ending is RecordEnding.COMPLETE else "")
