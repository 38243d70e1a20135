"""Joining the job that torchrun made. Rank 0 leads; every process, rank 0 included, is a `RankAgent` for one rank.

The agents talk over a Gloo group that no case touches, so it breaks only when a process or a node is lost.
"""

import contextlib
import datetime
import os
import signal
import time
import traceback
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dill

from refshard.errors import UnavailableError
from refshard_sim.ranks.outcome import FailureKind, Outcome, RankFailure, describe_failures, name_ranks
from refshard_sim.ranks.processes import describe_exit, fork_server
from refshard_sim.ranks.progress import Progress, all_stranded, in_step
from refshard_sim.ranks.reply import Reply
from refshard_sim.ranks.shipping import unpack_value
from refshard_sim.ranks.torchrun_agent import Answer, ChildExit, RankAgent, join_through_store

CANNOT_RUN = 2
_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SILENCE = datetime.timedelta(seconds=300)
"""How long a process may say nothing before it counts as lost. A closed connection shows at once."""
_START_SECONDS = 240.0
_POLL_SECONDS = 0.1
# After a failure, how long the other ranks may stand still when their counts don't prove them stranded.
_PATIENCE_SECONDS = 5.0

_led: list["TorchrunJob"] = []


def launched_by_torchrun() -> bool:
    """Whether this process has a place in a job."""
    return all(name in os.environ for name in _JOB_VARIABLES)


def current_job() -> "TorchrunJob | None":
    """The job that this process leads, if any."""
    return _led[-1] if _led else None


class TorchrunJob:
    """This process's end of the agents' group."""

    def __init__(self) -> None:
        self.lost: str | None = None
        # Torchrun answers one lost process with SIGTERM to the others. They must live to report, and to exit alike.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_signal)
        fork_server()
        import torch.distributed as dist

        self._dist = dist
        try:
            dist.init_process_group("gloo", timeout=_SILENCE)
            self.rank: int = dist.get_rank()
            self.size: int = dist.get_world_size()
            self.nodes: list[Any] = [None] * self.size
            """For each rank, its torchrun agent."""
            dist.all_gather_object(self.nodes, os.environ.get("GROUP_RANK", "0"))
        except (RuntimeError, ValueError) as error:
            raise UnavailableError(
                f"could not join the torchrun job: {error}\n"
                "If the nodes cannot reach each other by host name, set GLOO_SOCKET_IFNAME to their network interface."
            ) from error
        self._agent = RankAgent(self.rank)

    def _note_signal(self, number: int, _: object) -> None:
        self.lost = self.lost or f"a rank was lost or the job was stopped ({signal.Signals(number).name})"

    def lead(self, command: Callable[[], int]) -> int:
        """On rank 0: run a command that uses the job, and give every rank its exit status."""
        status = CANNOT_RUN
        _led.append(self)
        try:
            status = command()
        except Exception:  # Left to Python, this would give rank 0 alone the status of a finding.
            traceback.print_exc()
        finally:
            _led.pop()
            with contextlib.suppress(UnavailableError):
                self._round(("exit", (status,)))
        return CANNOT_RUN if self.lost else status

    def follow(self) -> int:
        """On the other ranks: do as rank 0 asks, until it gives the exit status."""
        with contextlib.suppress(UnavailableError):
            while True:
                method, arguments, _ = self._round(None)
                if method == "exit":
                    return int(arguments[0])
        return CANNOT_RUN

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """On rank 0: what a method of each rank's `RankAgent` returns."""
        answers = self._round((method, arguments))[2]
        refusals = {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, UnavailableError)}
        if refusals:
            raise UnavailableError(f"{name_ranks(refusals)} of the job: {refusals[min(refusals)]}")
        return answers

    def _round(self, request: tuple[str, tuple[object, ...]] | None) -> tuple[str, tuple[Any, ...], list[Any]]:
        """One request to every agent, and their answers to rank 0."""
        requests: list[Any] = [request]
        answers: list[Any] = [None] * self.size
        self._talk(self._dist.broadcast_object_list, requests)
        method, arguments = requests[0]
        if method != "exit":
            try:
                answer = getattr(self._agent, method)(*arguments)
            except UnavailableError as error:
                answer = error
            self._talk(self._dist.gather_object, answer, None if self.rank else answers)
        return method, arguments, answers

    def _talk(self, collective: Callable[..., None], *arguments: object) -> None:
        if self.lost:
            raise UnavailableError(self.lost)
        try:
            collective(*arguments)
        except RuntimeError as error:
            self.lost = f"a rank of the job was lost ({str(error).rpartition('] ')[2].partition('. ')[0].strip()})"
            raise UnavailableError(self.lost) from error


class JobPool:
    """Like a `Pool`, with a child of each of `members` for its ranks. Those that fall out of step are replaced."""

    def __init__(self, job: TorchrunJob, members: Sequence[int], device: str, backend: str) -> None:
        self._job, self._world, self._device, self._backend = job, tuple(members), device, backend
        self._name: str | None = None

    def run(self, fn: Callable[..., object], *args: object, timeout: float) -> Outcome:
        """Call `fn(*args)` on every rank. The time limit, in seconds, does not count starting the ranks."""
        call = _JobCall(self._job, self._name or self._start(), self._world, (fn, args), timeout)
        if not call.left_ranks_fit:
            self.close()
        return call.outcome()

    def _start(self) -> str:
        name = self._name = f"refshard/{uuid.uuid4()}"
        self._job.ask("start", name, self._world)
        join = join_through_store, (name, self._device, self._backend)
        if failures := _JobCall(self._job, name, self._world, join, _START_SECONDS).failures:
            self.close()
            raise UnavailableError(f"The ranks could not start.\n{describe_failures(failures.values())}")
        return name

    def close(self) -> None:
        """End the ranks. Those of a lost job end with their agents."""
        name, self._name = self._name, None
        with contextlib.suppress(UnavailableError):
            self._job.ask("stop", name)


class _JobCall:
    """Sends a call, and polls the agents until each rank has a reply or a failure."""

    def __init__(self, job: TorchrunJob, pool: str, world: tuple[int, ...], call: object, timeout: float) -> None:
        self.failures: dict[int, RankFailure] = {}
        self._job, self._world = job, world
        self._replies: dict[int, Reply] = {}
        self._output = [""] * len(world)
        self._waiting: dict[int, Progress | None] = dict.fromkeys(range(len(world)))
        self._last_change = time.monotonic()
        deadline = self._last_change + timeout
        self._hear(job.ask("send", pool, dill.dumps(call, recurse=True), _POLL_SECONDS))
        while self._waiting:
            if time.monotonic() > deadline:
                self._abandon("hang", f"still running after {timeout:g} s")
            elif not self._hear(job.ask("poll", _POLL_SECONDS, bool(self.failures))) and self._others_are_stranded():
                causes = [rank for rank, failure in self.failures.items() if failure.kind != "stranded"]
                self._abandon("stranded", f"left waiting when {name_ranks(causes or self.failures)} failed")

    def _hear(self, answers: list[Any]) -> bool:
        """Take in each waiting rank's news. Returns whether there was any."""
        earlier = dict(self._waiting)
        for rank in earlier:
            news = answers[self._world[rank]]
            if isinstance(news, Answer | ChildExit):
                del self._waiting[rank]
                self._end(rank, news)
            else:
                self._waiting[rank] = news
        if self._waiting != earlier:
            self._last_change = time.monotonic()
        return self._waiting != earlier

    def _end(self, rank: int, news: Answer | ChildExit) -> None:
        self._output[rank] = news.output
        if isinstance(news, Answer):
            self._replies[rank] = news.reply
            if news.reply.failure:
                self.failures[rank] = news.reply.failure
        elif news.exit_code in (None, -signal.SIGKILL, -signal.SIGTERM):  # Torch sends itself neither signal.
            self._job.lost = f"rank {self._world[rank]} of the job was lost ({describe_exit(news.exit_code)})"
            raise UnavailableError(self._job.lost)
        else:
            self.failures[rank] = RankFailure(rank, "crash", "", describe_exit(news.exit_code), news.stack)

    def _others_are_stranded(self) -> bool:
        probed = {rank: progress for rank, progress in self._waiting.items() if progress}
        if len(probed) < len(self._waiting):
            return False
        proven = all_stranded(probed, (reply.progress for reply in self._replies.values()))
        return proven or time.monotonic() - self._last_change > _PATIENCE_SECONDS

    def _abandon(self, kind: FailureKind, message: str) -> None:
        answers = self._job.ask("abandon")
        for rank in self._waiting:
            _, stack, self._output[rank] = answers[self._world[rank]]
            self.failures[rank] = RankFailure(rank, kind, "", message, stack)
        self._waiting.clear()

    @property
    def left_ranks_fit(self) -> bool:
        """Whether the ranks can take another call: all ended in step, and no error can have come from a collective."""
        replies = self._replies.values()
        if len(replies) < len(self._world) or not all(reply.reusable for reply in replies):
            return False
        used_a_group = any(count for reply in replies for count in reply.progress.issued.values())
        return in_step(reply.progress for reply in replies) and not (self.failures and used_a_group)

    def outcome(self) -> Outcome:
        packed = [self._replies[rank].value if rank in self._replies else None for rank in range(len(self._world))]
        values = [None if value is None else unpack_value(value) for value in packed]
        return Outcome(values, [self.failures[rank] for rank in sorted(self.failures)], self._output)
