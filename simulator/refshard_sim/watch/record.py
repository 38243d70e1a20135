"""`torchrun ... -m refshard record`: one process of a real job, with a recorder around its script."""

import contextlib
import hashlib
import os
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from refshard.errors import FullDiskError, InputError, as_own_fault, is_full_disk
from refshard.text import quoted
from refshard.training.records.schema import rank_folder
from refshard.training.runs import check_steps
from refshard_sim.bridge.training import default_store
from refshard_sim.capture.training.recorder import TrainingRecorder
from refshard_sim.capture.training.settings import Jitter, Recording
from refshard_sim.ranks.script import Job
from refshard_sim.ranks.script.rank_main import run_as_main
from refshard_sim.views.standalone import continue_in_view

_PATIENCE_SECONDS = 600.0
_COUNTER = "refshard/recorded"


class _Torchrun:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_first = os.environ.get("RANK", "0") == "0"

    @property
    def has_real_gpu(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def note_progress(self) -> None:
        """Torchrun has its own time limits."""

    def complete(self, has_met_choices: bool) -> None:
        if self._is_first:
            print(f"refshard: recorded in {self._folder}", file=sys.stderr)

    def stop(self) -> NoReturn:
        """Leave together, so that no rank loses a peer in the middle of a collective."""
        if self.has_real_gpu:
            torch.cuda.synchronize()
        store, deadline = default_store(), time.monotonic() + _PATIENCE_SECONDS
        # The store itself goes away if the rank that holds it leaves first, by which time all have arrived.
        with contextlib.suppress(torch.distributed.DistError):
            arrived = store.add(_COUNTER, 1) if store else 0
            while store and arrived < torch.distributed.get_world_size() and time.monotonic() < deadline:
                time.sleep(0.05)
                arrived = store.add(_COUNTER, 0)
        _leave(0)

    def fail(self, error: BaseException) -> NoReturn:
        if is_full_disk(error):
            reason: BaseException = FullDiskError(self._folder)
        else:
            reason = error if isinstance(error, OSError) else as_own_fault(error, "while recording")
        print(f"refshard: {reason}", file=sys.stderr)
        _leave(2)


def _leave(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _name_of_job(folder: Path) -> str:
    """The same on all ranks of this job, and on no other job's."""
    facts = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")]
    return hashlib.sha256(ascii([os.geteuid(), os.path.realpath(folder), *facts]).encode()).hexdigest()[:16]


def _jittered_recorder(recording: Recording, host: _Torchrun, job: Job, rank: int) -> TrainingRecorder:
    """A recorder that disturbs rounding. The script then runs in a view, so that it saves no disturbed weights."""
    real = rank_folder(recording.folder, rank).resolve()
    real.mkdir(parents=True)
    view = continue_in_view(_name_of_job(recording.folder), real, [job.script, *job.args])
    # A recorder makes its own folder, and the real one had to exist before the view did.
    recorder = TrainingRecorder(replace(recording, folder=view.record_folder, jitter=Jitter()), host)
    made = rank_folder(view.record_folder, rank)
    made.rmdir()
    made.symlink_to(real)
    return recorder


def record_script(script: str, args: Sequence[str], folder: Path, steps: int, module: bool, jitter: bool) -> None:
    """Run the script in this process, which ends at the optimizer step after the last that is recorded."""
    check_steps(steps)
    job = Job(script, tuple(args), module=module)
    recording = Recording(folder.absolute(), steps, may_be_killed=True)
    rank = int(os.environ.get("RANK", 0))
    if rank_folder(folder, rank).exists():
        raise InputError(f"{quoted(str(folder))} holds a record already. Give another folder, or remove that one.")
    host = _Torchrun(folder)
    recorder = _jittered_recorder(recording, host, job, rank) if jitter else TrainingRecorder(recording, host)
    recorder.install()
    sys.argv = [script, *args]
    try:
        run_as_main(job)
    except SystemExit as stop:
        if not stop.code:
            recorder.finish()
        raise
    except Exception:
        traceback.print_exc()
        raise SystemExit(2) from None
    recorder.finish()
