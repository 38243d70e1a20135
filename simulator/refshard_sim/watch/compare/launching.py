"""From the specification of one run to its record."""

import functools
import io
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import TextIO

from refshard.defects import Defect, get_defect
from refshard.defects.lookup import behind_error
from refshard.errors import StoppedError, UnavailableError
from refshard.releases import nearest_release
from refshard.text import counted, format_ranks
from refshard.training.comparison import Parting, TrainingFinding
from refshard.training.following import Following
from refshard.training.records.reader import Record, has_every_rank, whole_steps
from refshard.training.records.schema import START, Place, rank_folder
from refshard.training.runs import RunFailure
from refshard.training.wording import format_place
from refshard_sim import standin
from refshard_sim.capture.races.records import Exchange, Hazard
from refshard_sim.capture.training.settings import Fact, Jitter, Lacking, Leg, Met, Recording
from refshard_sim.oracle.order import Order
from refshard_sim.ranks.script import Job, JobResult, run_job
from refshard_sim.views import View, ViewSnapshot, Workspace
from refshard_sim.watch.compare.progress import ProgressLines

WRAPPERS = "refshard_sim.watch.compare.recording"
_SHOWN_LINES = 12


@dataclass(frozen=True)
class RunSpec:
    """One run: a command on some ranks, and what it is given. Each gets a view of the files to itself."""

    name: str
    job: Job
    steps: int
    following: Following | None = None
    jitter: Jitter | None = None
    keeps_dropout: bool = False
    only: frozenset[str] | None = None
    leg: Leg | None = None
    start_from: ViewSnapshot | None = None
    watches_order: bool = False


@dataclass(frozen=True)
class Run:
    """How one run ended. It has a record if every rank took a step, and a failure if it ended before it was to."""

    view: View
    record: Record | None
    failure: RunFailure | None
    facts: frozenset[Fact | Lacking | Met | str]
    """What the ranks reported. A plain string is the name of a kernel that the stand-in replaced."""
    hazards: tuple[TrainingFinding, ...] = ()
    """Its races and deadlocks, earliest first."""

    @property
    def defects(self) -> list[Defect]:
        """The silent defects of torch's that the run met."""
        return [get_defect(name) for name in sorted(fact.defect for fact in self.facts if isinstance(fact, Met))]

    def notes_on_stand_ins(self) -> list[str]:
        replaced = standin.describe_replaced(sorted(fact for fact in self.facts if isinstance(fact, str)))
        lacking = standin.describe_lacking(fact.name for fact in self.facts if isinstance(fact, Lacking))
        return [note for note in (replaced, lacking, standin.NOTICE) if note and Fact.USED_STAND_IN in self.facts]


class _AllRecordedError(Exception):
    """Leaves the launcher, which ends the ranks."""


@dataclass(frozen=True)
class RunStarter:
    """Starts the runs of one precision."""

    workspace: Workspace
    timeout: float
    progress: ProgressLines = field(default_factory=lambda: ProgressLines(None))
    is_wide: bool = False
    prefix: str = ""
    """Goes before each run's name."""
    shared: dict[str, Run] | None = None
    """Runs that depend on no candidate, kept for the next comparison. None if there is only one comparison."""
    runs: list[Run] = field(default_factory=list, init=False)

    def has_seen(self, fact: Fact) -> bool:
        return any(fact in run.facts for run in self.runs)

    def launch(self, spec: RunSpec, output: TextIO | None = None) -> Run:
        """Without `output`, what the ranks print is kept for a failure."""
        return self._launch_in(self.workspace.new_view(self.prefix + spec.name, spec.start_from), spec, output)

    def launch_once(self, spec: RunSpec) -> Run:
        """Launch a run that depends on no other, or reuse it if an earlier comparison has made it."""
        if self.shared is None:
            return self.launch(spec)
        key = repr((spec, self.is_wide))
        if key in self.shared:
            self.runs.append(self.shared[key])
        else:
            self.shared[key] = self.launch(spec)
        return self.shared[key]

    def launch_together(self, *specs: RunSpec) -> list[Run]:
        """Launch runs of one rank side by side. One that fails is retried alone, in case they shared a port or GPU."""
        if any(spec.job.nproc > 1 for spec in specs):
            return [self.launch(spec) for spec in specs]
        views = [self.workspace.new_view(self.prefix + spec.name) for spec in specs]
        with ThreadPoolExecutor(len(specs)) as threads:
            later = [threads.submit(self._launch_in, view, spec) for view, spec in zip(views[1:], specs[1:])]
            try:
                runs = [self._launch_in(views[0], specs[0]), *(future.result() for future in later)]
            except BaseException:
                for view in views[1:]:
                    view.stop("The run beside it has ended.")
                raise
        is_alike = all(run.failure for run in runs)
        return [self.launch(spec) if run.failure and not is_alike else run for spec, run in zip(specs, runs)]

    def discard_all(self) -> None:
        for run in self.runs:
            if run not in (self.shared or {}).values():
                self.workspace.discard(run.view)

    def _launch_in(self, view: View, spec: RunSpec, output: TextIO | None = None) -> Run:
        recording = Recording(
            view.record_folder,
            spec.steps,
            spec.following,
            spec.jitter,
            spec.keeps_dropout,
            traces_origins=not (spec.jitter or spec.keeps_dropout or spec.leg),
            traces_inputs=spec.leg is not None or not spec.keeps_dropout,
            is_wide=self.is_wide,
            only=spec.only,
            leg=spec.leg,
            watches_order=spec.watches_order,
        )
        preload = (WRAPPERS, *spec.job.preload)
        job = replace(
            spec.job, view=view, wrapper=f"{WRAPPERS}:record_rank", options=(recording, view), preload=preload
        )
        facts: set[Fact | Lacking | Met | str] = set()
        unfinished, order = set(range(job.nproc)), Order()
        printed, failure = io.StringIO(), None

        def note(rank: int, fact: Fact | Lacking | Met | str | Hazard | Exchange) -> None:
            if isinstance(fact, Hazard | Exchange):
                order.add(rank, fact)
                return
            facts.add(fact)
            if fact is Fact.COMPLETE:
                unfinished.discard(rank)
            if not unfinished:
                raise _AllRecordedError

        tick = functools.partial(self.progress.tick, lambda: _describe_progress(view, spec))
        try:
            result = run_job(job, output=output or printed, timeout=self.timeout, on_message=note, on_tick=tick)
            failure = None if _is_of_our_making(result) else _failure(result, printed.getvalue())
        except _AllRecordedError:
            pass
        record = Record(recording.folder) if has_every_rank(recording.folder, job.nproc) else None
        if not failure:
            _require_steps_on_every_rank(record, sorted(unfinished))
        if record and not failure and not any(part.calls or part.updates for part in record.step(1)):
            text = _with_last_lines("It ran no module and no optimizer.", printed.getvalue())
            record, failure = None, RunFailure("nothing", tuple(range(job.nproc)), text, None)
        self.runs.append(run := Run(view, record, failure, frozenset(facts), _hazards_of(order)))
        return run


def _hazards_of(order: Order) -> tuple[TrainingFinding, ...]:
    findings = []
    for found in sorted(order.findings.values(), key=lambda found: found.order):
        place = Place(found.file, found.line) if found.file and found.line else None
        headline = f"{found.kind} on {format_ranks(found.ranks)}{format_place(place)}"
        parting = Parting("script", None, place, tuple(found.detail.splitlines()))
        findings.append(
            TrainingFinding(found.kind, None, START, found.ranks, headline, found.kind, found.message, parting)
        )
    return tuple(findings)


def _describe_progress(view: View, spec: RunSpec) -> str:
    taken = whole_steps(rank_folder(view.record_folder, 0))
    if spec.leg is Leg.UNINTERRUPTED:
        return f"running {view.name} on {counted(spec.job.nproc, 'rank')}, step {taken + 1}"
    return (
        f"running {view.name} on {counted(spec.job.nproc, 'rank')}, step {min(taken + 1, spec.steps)} of {spec.steps}"
    )


def _is_of_our_making(result: JobResult) -> bool:
    """Whether ranks only lost peers that we had stopped, since those had taken every step that was asked for."""
    kinds = {ending.kind for ending in result.endings}
    return not result.interrupted and "stopped" in kinds and kinds <= {"stopped", "stranded"}


def _require_steps_on_every_rank(record: Record | None, unfinished: list[int]) -> None:
    """Refuse a run in which some rank never steps an optimizer, since nothing then marks where its steps end."""
    idle = unfinished if record is None else []
    if record and max(record.steps_by_rank) > 1 and record.steps:
        idle = [rank for rank, part in enumerate(record.step(1)) if not part.updates]
    if idle:
        raise UnavailableError(
            f"No optimizer steps on {format_ranks(idle)}, so its steps cannot be lined up with the other ranks'. Step "
            "one there too, even if all of its parameters are frozen."
        )


def _failure(result: JobResult, printed: str) -> RunFailure:
    if result.interrupted == signal.SIGINT:
        raise KeyboardInterrupt
    if result.interrupted:
        raise StoppedError(f"Stopped by {result.interrupted.name}, with no verdict.")
    has_traceback = any(ending.kind == "error" for ending in result.endings)
    text = _with_last_lines(result.describe_failures(), "" if has_traceback else printed)
    if not result.failures or any(ending.kind == "lost" for ending in result.failures.values()):
        raise UnavailableError(f"The run on {counted(len(result.endings), 'rank')} left no whole record.\n{text}")
    ending = next(iter(result.failures.values()))
    frame = ending.site.own_frame
    kind = ending.kind if ending.kind in ("error", "exit", "crash") else "hang"
    known = behind_error(ending.traceback, nearest_release(version("torch")))
    return RunFailure(kind, tuple(result.failures), text, frame and Place(*frame[:2]), known)


def _with_last_lines(summary: str, printed: str) -> str:
    return "\n".join([summary, *printed.splitlines()[-_SHOWN_LINES:]])
