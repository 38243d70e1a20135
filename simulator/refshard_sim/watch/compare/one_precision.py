"""The comparison of a script in one precision, from its first runs to the report."""

from dataclasses import replace
from typing import NamedTuple, TextIO

from refshard.errors import RefshardError, UnavailableError, own_faults
from refshard.text import counted, format_bytes
from refshard.training.comparison import Comparison
from refshard.training.deciding.steps import failure_finding
from refshard.training.deciding.verdict import Verdict
from refshard.training.matching.hints import Hints
from refshard.training.pipeline import report
from refshard.training.records.reader import Record
from refshard.training.runs import DEFAULT_STEPS, RunFailure
from refshard_sim.ranks.script import Job
from refshard_sim.watch.compare.feeding import notes_on_feeding, with_feeding
from refshard_sim.watch.compare.launching import Run, RunSpec, RunStarter
from refshard_sim.watch.compare.planner import Planner, ReferenceFailsError, wants_feeding
from refshard_sim.watch.compare.request import Request
from refshard_sim.watch.compare.wrong_ops import with_wrong_op

_RECORD_BYTES = 2**30
"""What the default number of steps may take of the disk, for each run of the reference."""
_FEWEST_STEPS = 3


class PrecisionResult(NamedTuple):
    """The comparison in one precision, with the steps and hints that the other precision can reuse."""

    comparison: Comparison
    failure: RunFailure | None
    """If the script's own failure is the finding, or stands in a verdict's way."""
    steps: int
    hints: Hints


def compare_once(launcher: RunStarter, request: Request, output: TextIO | None = None) -> PrecisionResult:
    reference, first_step = _first_step(launcher, request)
    steps, notes = (request.steps, []) if request.steps else default_steps(first_step)
    run = launcher.launch(RunSpec("candidate", request.candidate, steps, watches_order=True), output)
    blank = Comparison(request.candidate.nproc, reference.nproc, first_step.headers[0].torch)
    if run.hazards:
        return PrecisionResult(with_hazards(blank, run), None, steps, request.hints)
    if run.record is None or not run.record.steps:
        assert run.failure is not None
        if run.failure.kind == "nothing":
            raise UnavailableError(
                f"The run on {counted(request.candidate.nproc, 'rank')} left no record.\n{run.failure.text}"
            )
        finding = failure_finding(run.failure, reference.nproc, 0)
        return PrecisionResult(replace(blank, findings=[finding]), run.failure, steps, request.hints)
    with own_faults("while comparing the runs", passing=RefshardError):
        is_large = default_steps(first_step)[0] < DEFAULT_STEPS
        planner = Planner(launcher, replace(request, reference=reference), steps, first_step, run, is_large)
        verdict, plan = planner.unfed()
        if wants_feeding(verdict):
            verdict, plan = with_feeding(planner, verdict, plan, request.same_data)
        notes += [*planner.notes_on(verdict, plan), *notes_on_feeding(plan, request.same_data)]
        comparison = report(verdict, [*notes, *run.notes_on_stand_ins()])
    first = [with_wrong_op(finding, request.candidate, run.record, launcher) for finding in comparison.findings[:1]]
    first = [finding.with_defects(run.defects, is_certain=False) for finding in first]
    comparison = replace(comparison, findings=[*first, *comparison.findings[1:]])
    return PrecisionResult(comparison, _failure_behind(verdict), steps, plan.hints)


def with_hazards(blank: Comparison, run: Run) -> Comparison:
    """The numbers of a run with a race are a matter of timing, so nothing else is said of it."""
    return replace(blank, findings=list(run.hazards), notes=run.notes_on_stand_ins())


def _failure_behind(verdict: Verdict) -> RunFailure | None:
    runs = verdict.measurements.runs
    failure = runs.candidate_failure or runs.reference_failure
    is_finding = failure and any(fault.kind == failure.kind for fault in verdict.faults)
    return failure if is_finding or verdict.obstacle else None


def _first_step(launcher: RunStarter, request: Request) -> tuple[Job, Record]:
    """Record the reference's first step. If it refuses a host with one GPU, retry with the candidate's GPU count."""
    reference, gpus = request.reference, request.candidate.nproc // request.candidate.nnodes
    has_fewer_gpus = reference.device is None and gpus > reference.nproc
    failures = []
    for job in [reference, replace(reference, gpus=gpus)] if has_fewer_gpus else [reference]:
        run = launcher.launch_once(RunSpec("reference-first-step", job, 1))
        if run.record and run.record.steps:
            return job, run.record
        failures += [run.failure] if run.failure else []
    failure = next((failure for failure in failures if failure.kind != "nothing"), failures[0])
    raise ReferenceFailsError(
        f"The reference fails on {counted(reference.nproc, 'rank')}, so there is nothing to compare with. If the "
        "script's arguments or variables ask for more ranks, change them with --reference-set or --reference-env, or "
        "replace them with --reference-args.",
        failure.text,
    )


def default_steps(first_step: Record) -> tuple[int, list[str]]:
    """As many as fit on a laptop's disk, with a note if that is fewer than usual."""
    size = first_step.bytes_per_step()
    steps = max(_FEWEST_STEPS, min(DEFAULT_STEPS, _RECORD_BYTES // max(size, 1)))
    note = (
        f"Each step of this model takes {format_bytes(size)} to record, so {steps} were asked for, and not "
        f"{DEFAULT_STEPS}. --steps asks for more."
    )
    return steps, [note] if steps < DEFAULT_STEPS else []
