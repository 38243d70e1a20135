"""`refshard run`: running a script under watch."""

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TextIO

from refshard.errors import InputError, own_faults, warn
from refshard.text import quoted
from refshard_sim.oracle.report import Report
from refshard_sim.ranks.launchers import job_from_line
from refshard_sim.ranks.pool import checked_timeout
from refshard_sim.ranks.script import Job, RunningJob, SpawnsError, warm_up
from refshard_sim.ranks.script.launch import TIMEOUT_SECONDS

MAX_ELEMENTS = 2**22
_CAPTURE = "refshard_sim.capture.ops"


class Interrupted(KeyboardInterrupt):
    """A run got Ctrl-C, SIGTERM or the like. `report` has what was found until then."""

    def __init__(self, number: signal.Signals, report: Report) -> None:
        super().__init__(number.name)
        self.signal = number
        self.report = report


def run_script(
    script: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    nproc: int | None = None,
    module: bool = False,
    timeout: float = TIMEOUT_SECONDS,
    max_elements: int = MAX_ELEMENTS,
    keep_going: bool = False,
    output: TextIO | None = None,
    nnodes: int | None = None,
    device: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Report:
    """Run a torchrun script on `nproc` local ranks, split over `nnodes` hosts, and report where it first goes wrong.

    `script` may be a launch line, or its first word. The ranks are then the line's, and otherwise 4 by default.
    With `module`, `script` is a module's name, as for `python -m`. The run is called hung when no rank has run a
    tensor op for `timeout` seconds. Values are not checked in tensors of more than `max_elements`. With `keep_going`
    the script runs on past findings while it can. What it prints goes to `output`, or else to standard output and
    error. The CPU stands in for CUDA unless `device` is "cpu", or is "cuda" and GPUs can take the ranks. `env` has
    further environment variables.
    """
    checked_timeout(timeout)
    if not isinstance(max_elements, int) or max_elements < 0:
        raise InputError(f"Cannot use {quoted(max_elements)} as the most elements to check: give a count from 0 up.")
    job = job_from_line(script, args, nproc=nproc, nnodes=nnodes, module=module, device=device, env=env)
    job = replace(job, wrapper=f"{_CAPTURE}:capture_ops", options=max_elements, preload=(_CAPTURE,), stdin=True)
    try:
        return watch_job(job, timeout, keep_going, output)
    except SpawnsError:
        report = watch_job(replace(job, spawns=True), timeout, keep_going, output)
    warn(SpawnsError.NOTE)
    return report


def watch_job(job: Job, timeout: float, keep_going: bool, output: TextIO | None) -> Report:
    """Run a job whose wrapper captures ops, and judge them."""
    warm_up(job.nproc, job.env)
    # Imported only now, so that this process and the fork servers load torch at the same time.
    import torch

    from refshard_sim.watch.run.supervisor import Supervisor

    threads = torch.get_num_threads()
    try:
        # One thread, like the ranks: the same kernels then give the same bits, which is the quick way to agree.
        torch.set_num_threads(1)
        with RunningJob(job, output) as ranks, own_faults("while supervising the ranks"):
            report = Report(str(torch.__version__), job.nproc, device=ranks.device)
            Supervisor(ranks, report, timeout, keep_going).watch()
            report.replaced = sorted({name for ending in ranks.endings.values() for name in ending.replaced})
            report.lacking = sorted({name for ending in ranks.endings.values() for name in ending.lacking})
    finally:
        torch.set_num_threads(threads)
    if ranks.interrupted:
        raise Interrupted(ranks.interrupted, report)
    return report
