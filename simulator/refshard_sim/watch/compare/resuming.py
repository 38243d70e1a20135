"""`compare --resume` in one precision.

always                          the script without a break, its files kept once it has saved
                                the script again among those files
other samples or draws          the first run again, to see whether the script repeats itself at all
"""

from dataclasses import replace
from pathlib import Path
from typing import TextIO

from refshard.errors import RefshardError, own_faults
from refshard.text import counted
from refshard.training.comparison import Comparison, Parting, TrainingFinding
from refshard.training.matching.held import digest
from refshard.training.records.masks import has_dropout
from refshard.training.records.reader import Record, RecordEnding
from refshard.training.resuming.files import SavedFiles
from refshard.training.resuming.judging import find_seam, has_started_over, judge_resumed
from refshard.training.runs import DEFAULT_STEPS, RunFailure
from refshard_sim.capture.training.settings import Leg
from refshard_sim.ranks.launchers import on_ranks
from refshard_sim.ranks.script import Job
from refshard_sim.ranks.sites import short_path
from refshard_sim.views.entering import changes_of
from refshard_sim.watch.compare.launching import Run, RunSpec, RunStarter
from refshard_sim.watch.compare.one_precision import PrecisionResult, default_steps, with_hazards
from refshard_sim.watch.compare.planner import ReferenceFailsError
from refshard_sim.watch.compare.request import Request

_STEPS_ON_OTHER_RANKS = 4
"""Few, because other ranks sum in another order and the two runs' weights soon drift apart."""


def resume_once(launcher: RunStarter, request: Request, output: TextIO | None = None) -> PrecisionResult:
    job, again = request.candidate, _resumed_job(request)
    is_resharded = again.nproc != job.nproc
    steps = request.steps or (_STEPS_ON_OTHER_RANKS if is_resharded else DEFAULT_STEPS)
    spec = RunSpec("uninterrupted", job, steps, keeps_dropout=not is_resharded, leg=Leg.UNINTERRUPTED)
    first = launcher.launch(replace(spec, watches_order=True), output)
    if first.hazards:
        blank = Comparison(job.nproc, job.nproc, first.record.headers[0].torch if first.record else "")
        return PrecisionResult(with_hazards(blank, first), None, steps, request.hints)
    if first.record is None or first.failure:
        assert first.failure is not None
        raise ReferenceFailsError(
            "The script fails without a break, so there is nothing to resume.", first.failure.text
        )
    blank = Comparison(again.nproc, job.nproc, first.record.headers[0].torch)
    after = next((step for step in range(first.record.steps - 1, 0, -1) if first.view.snapshot(str(step))), None)
    if after is None:
        return PrecisionResult(replace(blank, inconclusive=_saves_nothing(first.record)), None, steps, request.hints)
    snapshot = first.view.snapshot(str(after))
    steps = request.steps or min(steps, default_steps(first.record)[0])
    resuming = replace(spec, name="resumed", job=again, steps=steps, leg=Leg.RESUMED, start_from=snapshot)
    resumed = launcher.launch(replace(resuming, watches_order=True), output)
    if resumed.hazards:
        return PrecisionResult(with_hazards(replace(blank, resumed_after=after), resumed), None, steps, request.hints)
    changes = changes_of(launcher.workspace.new_view(f"{launcher.prefix}checkpoint", snapshot))
    paths = {short_path(change.path): Path(change.source) for change in changes if change.kind == "written"}
    files = SavedFiles({name: path for name, path in paths.items() if _is_saved_file(path)})
    with own_faults("while comparing the runs", passing=RefshardError):
        comparison = _judged(request, first.record, resumed, replace(blank, resumed_after=after), files)
    if comparison.findings and not resumed.failure and not _is_lost_for_certain(comparison.findings[0]):
        comparison = _unless_unrepeatable(comparison, first.record, launcher.launch(replace(spec, name="repeated")))
    notes = [f"The script was interrupted in step {after + 1}, and had written {files.listing()}."]
    if is_resharded and has_dropout(first.record, 1):
        notes.append("Dropout was off, since other ranks draw other masks. Without --resume-nproc it is checked too.")
    comparison = replace(comparison, notes=[*notes, *comparison.notes, *first.notes_on_stand_ins()])
    return PrecisionResult(comparison, resumed.failure, steps, request.hints)


def _resumed_job(request: Request) -> Job:
    assert request.resume is not None
    job = request.candidate
    job = job if request.resume.nproc in (None, job.nproc) else on_ranks(job, request.resume.nproc)
    return replace(job, args=(*job.args, *request.resume.args))


def _is_saved_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and "__pycache__" not in path.parts


def _saves_nothing(record: Record) -> str:
    steps = counted(record.steps if record.has_updates else 0, "step")
    when = f"before the last of its {steps}" if record.ending is RecordEnding.FINISHED else f"in its first {steps}"
    return (
        f"the script saves nothing {when}, with torch.save, safetensors or torch.distributed.checkpoint. Have it save "
        "sooner, a few steps before its end."
    )


def _judged(request: Request, first: Record, run: Run, blank: Comparison, files: SavedFiles) -> Comparison:
    assert request.resume is not None and blank.resumed_after is not None
    if run.record is None or not run.record.has_updates:
        return _without_steps(blank, run.failure)
    seam = find_seam(first, run.record, blank.resumed_after, files, request.hints)
    if not request.resume.args and has_started_over(seam):
        message = (
            "launched again among its files, the script starts from the beginning. Give the arguments that make it "
            "resume, as in --resume-args=--resume. If it should need none, it does not find its checkpoint."
        )
        return replace(blank, inconclusive=message)
    with_steps = judge_resumed(seam, run.record)
    if run.failure and not with_steps.findings:
        return replace(with_steps, findings=[_failure_finding(seam.after, run.failure)], inconclusive=None)
    return with_steps


def _without_steps(blank: Comparison, failure: RunFailure | None) -> Comparison:
    """The report on a resumed run that took no step. A wrong flag or path in --resume-args gives no verdict."""
    assert blank.resumed_after is not None
    if failure is None or failure.kind == "nothing":
        headline = f"resumed after step {blank.resumed_after}: the script ends without another step"
        why = "The first run went on from there, so the count of steps or of epochs was not restored."
        ranks = tuple(range(blank.nproc))
        return replace(
            blank, findings=[TrainingFinding("steps", None, blank.resumed_after, ranks, headline, "settings", why)]
        )
    if failure.kind == "exit" or "FileNotFoundError" in failure.text:
        message = f"launched again, the script stops before its first step. Are --resume-args right?\n{failure.text}"
        return replace(blank, inconclusive=message)
    return replace(blank, findings=[_failure_finding(blank.resumed_after, failure)])


def _failure_finding(after: int, failure: RunFailure) -> TrainingFinding:
    headline = f"resumed after step {after}: the script fails, though it runs without a break"
    parting = Parting("script", None, failure.place, ())
    return TrainingFinding(failure.kind, None, after, failure.ranks, headline, failure.kind, failure.text, parting)


def _is_lost_for_certain(finding: TrainingFinding) -> bool:
    """Whether the finding stands even if the script is not repeatable, as it rests on no step after the load."""
    return finding.parting is None and finding.cause not in ("data", "random")


def _unless_unrepeatable(comparison: Comparison, first: Record, repeated: Run) -> Comparison:
    step = min(comparison.findings[0].step, first.steps)
    if repeated.record and repeated.record.steps >= step and _weights(repeated.record, step) == _weights(first, step):
        return comparison
    message = (
        f"the script does not repeat itself: two runs without a break differ by step {step}, so a resumed one must "
        "too. Seed what it draws, such as `np.random.default_rng()`, with a fixed number."
    )
    return replace(comparison, findings=[], inconclusive=message)


def _weights(record: Record, step: int) -> list[bytes]:
    return [digest(record.load(0, stored)) for stored in record.step(step)[0].values.values()]
