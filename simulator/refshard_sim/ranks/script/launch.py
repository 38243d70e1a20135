"""Running a job to its end."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TextIO

from refshard.text import format_ranks
from refshard_sim.ranks.pool import checked_timeout
from refshard_sim.ranks.processes import format_stack
from refshard_sim.ranks.script.ending import Ending, EndingKind
from refshard_sim.ranks.script.job import Device, Job
from refshard_sim.ranks.script.running import RunningJob
from refshard_sim.ranks.sites import Site

TIMEOUT_SECONDS = 120.0
_TICK_SECONDS = 0.1
# How long the other ranks get after one has ended, before it takes its sockets away or its failure ends the job.
_SETTLE_SECONDS = 3.0

_VERBS = {"error": "raised", "exit": "exited with", "crash": "crashed:", "hang": "hung:"}


@dataclass(frozen=True)
class JobResult:
    """How each rank ended and what its wrapper sent, by rank."""

    endings: list[Ending]
    messages: list[list[Any]]
    device: Device
    interrupted: signal.Signals | None

    @property
    def ok(self) -> bool:
        """Whether every rank finished, or was stopped by its wrapper."""
        return all(ending.ok for ending in self.endings)

    @property
    def failures(self) -> dict[int, Ending]:
        """The endings that explain a failed job: ranks that were only stranded count if there is no other cause."""
        failed = {rank: ending for rank, ending in enumerate(self.endings) if not ending.ok}
        return {rank: ending for rank, ending in failed.items() if ending.kind != "stranded"} or failed

    def describe_failures(self) -> str:
        """Each distinct failure once, with its ranks, the script's line and the traceback."""
        alike: dict[tuple[object, ...], list[int]] = {}
        for rank, ending in self.failures.items():
            alike.setdefault((ending.kind, ending.site), []).append(rank)
        return "\n\n".join(_describe(self.endings[ranks[0]], ranks) for ranks in alike.values())


def _describe(ending: Ending, ranks: list[int]) -> str:
    place = f"{ending.site}: " if ending.site.frames else ""
    verb = _VERBS.get(ending.kind, f"{ending.kind}:")
    return f"{place}{format_ranks(ranks)} {verb} {ending.message}\n{ending.traceback}".rstrip()


def run_job(
    job: Job,
    *,
    output: TextIO | None = None,
    timeout: float = TIMEOUT_SECONDS,
    on_message: Callable[[int, Any], None] | None = None,
    on_tick: Callable[[], None] = lambda: None,
) -> JobResult:
    """Run a job until every rank has ended, one has failed, or none has sent anything for `timeout` seconds.

    The ranks print to `output`, or else to standard output and error. Their wrappers' messages go to
    `on_message(rank, message)` as they come, or else into the result. `on_tick` is called several times a second.
    """
    checked_timeout(timeout)
    messages: list[list[Any]] = [[] for _ in range(job.nproc)]
    with RunningJob(job, output) as ranks:
        take = on_message or (lambda rank, message: messages[rank].append(message))
        unfinished = _follow(ranks, timeout, take, on_tick)
    endings = ranks.endings | unfinished
    return JobResult([endings[rank] for rank in range(job.nproc)], messages, ranks.device, ranks.interrupted)


def _follow(
    ranks: RunningJob, timeout: float, take: Callable[[int, Any], None], on_tick: Callable[[], None]
) -> dict[int, Ending]:
    """Listen to the ranks until the job is over. Returns endings for those that did not reach their own."""
    last_heard = last_ending = time.monotonic()
    released: set[int] = set()
    while ranks.running:
        for rank, message in ranks.poll(_TICK_SECONDS):
            if isinstance(message, Ending):
                last_ending = time.monotonic()
            elif message is not None:
                take(rank, message)
            last_heard = time.monotonic()
        on_tick()
        if ranks.interrupted:
            return _cut_short(ranks, "interrupted", ranks.interrupted.name)
        if ranks.endings and time.monotonic() - last_ending > _SETTLE_SECONDS:
            if failed := [rank for rank, ending in ranks.endings.items() if not ending.ok]:
                return _cut_short(ranks, "stranded", f"left running when {format_ranks(failed)} failed")
            ranks.release(ranks.endings.keys() - released)
            released.update(ranks.endings)
        if time.monotonic() - last_heard > timeout:
            return _cut_short(ranks, "hang", f"no rank made progress for {timeout:g} s")
    return {}


def _cut_short(ranks: RunningJob, kind: EndingKind, message: str) -> dict[int, Ending]:
    stacks = ranks.stacks(insist=kind == "hang")
    return {rank: Ending(kind, message, Site.of(stack), format_stack(stack)) for rank, stack in stacks.items()}
