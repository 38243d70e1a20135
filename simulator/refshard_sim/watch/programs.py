"""Launching one of the two programs of a comparison, and getting its record."""

import io
import signal
from dataclasses import dataclass, replace
from typing import Any, TextIO

from refshard.errors import UnavailableError
from refshard.training.records.reader import Record
from refshard_sim.capture.training.settings import Recording
from refshard_sim.ranks.script import Job, JobResult, run_job
from refshard_sim.views import Workspace

WRAPPERS = "refshard_sim.watch.recording"
_SHOWN_LINES = 12


class ProgramFailedError(UnavailableError):
    """A run ended before its record was whole or, with no `result`, before it had run any module or optimizer."""

    def __init__(self, result: JobResult | None, printed: str) -> None:
        self.result = result
        has_traceback = result and any(ending.kind == "error" for ending in result.endings)
        last_lines = [] if has_traceback else printed.splitlines()[-_SHOWN_LINES:]
        summary = result.describe_failures() if result else "It ran no module and no optimizer."
        super().__init__("\n".join([summary, *last_lines]))


class _AllRecordedError(Exception):
    """Leaves the launcher, which ends the ranks."""


@dataclass
class Launcher:
    """Makes records in a workspace, each run in a view of its own."""

    workspace: Workspace
    timeout: float
    has_met_choices: bool = False
    """Whether a jittered run met ops that choose, such as ReLU or top-k."""
    has_used_stand_in: bool = False

    def record(self, job: Job, steps: int, output: TextIO | None = None, name: str = "reference", **how: Any) -> Record:
        """`how` holds further fields of `Recording`. Without `output`, what the ranks print is kept for a failure."""
        view = self.workspace.new_view(name)
        recording = Recording(view.record_folder, steps, **how)
        job = replace(job, view=view)
        job = replace(job, wrapper=f"{WRAPPERS}:record_rank", options=recording, preload=(WRAPPERS, *job.preload))
        waiting, printed = set(range(job.nproc)), io.StringIO()

        def note_complete(rank: int, facts: tuple[bool, bool]) -> None:
            self.has_met_choices |= facts[0]
            self.has_used_stand_in |= facts[1]
            waiting.discard(rank)
            if not waiting:
                raise _AllRecordedError

        try:
            result = run_job(job, output=output or printed, timeout=self.timeout, on_message=note_complete)
        except _AllRecordedError:
            record = Record(recording.folder)
            if any(part.calls or part.updates for part in record.step(1)):
                return record
            raise ProgramFailedError(None, printed.getvalue()) from None
        if result.interrupted == signal.SIGINT:
            raise KeyboardInterrupt
        if result.interrupted:
            raise UnavailableError(f"Stopped by {result.interrupted.name}, with no verdict.")
        raise ProgramFailedError(result, printed.getvalue())
