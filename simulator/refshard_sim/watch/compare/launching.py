"""From the specification of one run to its record."""

import io
import signal
from dataclasses import dataclass, replace
from typing import TextIO

from refshard.errors import UnavailableError
from refshard.text import counted
from refshard.training.following import Following
from refshard.training.groups import format_ranks
from refshard.training.records.reader import Record, has_every_rank
from refshard.training.records.schema import Place
from refshard.training.runs import Failure
from refshard_sim.capture.training.settings import Jitter, Recording
from refshard_sim.ranks.script import Job, JobResult, run_job
from refshard_sim.views import View, Workspace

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


@dataclass(frozen=True)
class Run:
    """A run has a record if every rank took a step, and a failure if it ended before that record was whole."""

    view: View
    record: Record | None
    failure: Failure | None
    has_met_choices: bool = False
    """Whether a jittered run met ops that choose, such as ReLU or top-k."""
    has_used_stand_in: bool = False


class _AllRecordedError(Exception):
    """Leaves the launcher, which ends the ranks."""


@dataclass(frozen=True)
class Launcher:
    workspace: Workspace
    timeout: float

    def launch(self, spec: RunSpec, output: TextIO | None = None) -> Run:
        """Without `output`, what the ranks print is kept for a failure."""
        view = self.workspace.new_view(spec.name)
        traces_origins = spec.jitter is None and not spec.keeps_dropout
        recording = Recording(
            view.record_folder, spec.steps, spec.following, spec.jitter, spec.keeps_dropout, traces_origins
        )
        preload = (WRAPPERS, *spec.job.preload)
        job = replace(spec.job, view=view, wrapper=f"{WRAPPERS}:record_rank", options=recording, preload=preload)
        facts: dict[int, tuple[bool, bool]] = {}
        printed, failure = io.StringIO(), None

        def note_complete(rank: int, message: tuple[bool, bool]) -> None:
            facts[rank] = message
            if len(facts) == job.nproc:
                raise _AllRecordedError

        try:
            result = run_job(job, output=output or printed, timeout=self.timeout, on_message=note_complete)
            failure = None if _is_of_our_making(result) else _failure(result, printed.getvalue())
        except _AllRecordedError:
            pass
        record = Record(recording.folder) if has_every_rank(recording.folder, job.nproc) else None
        if not failure:
            _require_steps_on_every_rank(record, [rank for rank in range(job.nproc) if rank not in facts])
        if record and not failure and not any(part.calls or part.updates for part in record.step(1)):
            text = _with_last_lines("It ran no module and no optimizer.", printed.getvalue())
            record, failure = None, Failure("nothing", tuple(range(job.nproc)), text, None)
        return Run(view, record, failure, *(any(column) for column in zip(*facts.values())))


def _is_of_our_making(result: JobResult) -> bool:
    """Whether ranks only lost peers that we had stopped, since those had taken every step that was asked for."""
    kinds = {ending.kind for ending in result.endings}
    return not result.interrupted and "stopped" in kinds and kinds <= {"stopped", "stranded"}


def _require_steps_on_every_rank(record: Record | None, unfinished: list[int]) -> None:
    """A rank with no optimizer has nothing to say where its steps end."""
    idle = unfinished if record is None else []
    if record and max(record.steps_by_rank) > 1 and record.steps:
        idle = [rank for rank, part in enumerate(record.step(1)) if not part.updates]
    if idle:
        raise UnavailableError(
            f"No optimizer steps on {format_ranks(idle)}, so its steps cannot be lined up with the other ranks'. Step "
            "one there too, even if all of its parameters are frozen."
        )


def _failure(result: JobResult, printed: str) -> Failure:
    if result.interrupted == signal.SIGINT:
        raise KeyboardInterrupt
    if result.interrupted:
        raise UnavailableError(f"Stopped by {result.interrupted.name}, with no verdict.")
    has_traceback = any(ending.kind == "error" for ending in result.endings)
    text = _with_last_lines(result.describe_failures(), "" if has_traceback else printed)
    if not result.failures or any(ending.kind == "lost" for ending in result.failures.values()):
        raise UnavailableError(f"The run on {counted(len(result.endings), 'rank')} left no whole record.\n{text}")
    ending = next(iter(result.failures.values()))
    frame = ending.site.own_frame
    kind = ending.kind if ending.kind in ("error", "exit", "crash") else "hang"
    return Failure(kind, tuple(result.failures), text, frame and Place(*frame[:2]))


def _with_last_lines(summary: str, printed: str) -> str:
    return "\n".join([summary, *printed.splitlines()[-_SHOWN_LINES:]])
