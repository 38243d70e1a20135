"""Joining the job that torchrun made. Rank 0 leads; every process, rank 0 included, is a `RankAgent` for one rank.

The agents talk over a Gloo group that no case touches, so it breaks only when a process or a node is lost.
"""

import contextlib
import datetime
import os
import signal
import traceback
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

import dill

from refshard.errors import UnavailableError
from refshard.text import format_ranks
from refshard_sim.ranks.call import News, Ranks, Remains
from refshard_sim.ranks.pool import Pool
from refshard_sim.ranks.processes import describe_exit, fork_server
from refshard_sim.ranks.torchrun_agent import RankAgent, join_through_store

CANNOT_RUN = 2
_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SILENCE = datetime.timedelta(seconds=300)
"""How long a process may say nothing before it counts as lost. A closed connection shows at once."""
_POLL_SECONDS = 0.1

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
            raise UnavailableError(f"{format_ranks(refusals)} of the job: {refusals[min(refusals)]}")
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


class JobPool(Pool):
    """A pool with a child of each of the job's `members` for its ranks."""

    def __init__(self, job: TorchrunJob, members: Sequence[int], device: str, backend: str) -> None:
        super().__init__(len(members), device, backend)
        self._job, self._members = job, tuple(members)

    def _fork(self) -> tuple[Ranks, Callable[[str, str, str], None], str]:
        ranks = _JobRanks(self._job, self._members)
        return ranks, join_through_store, ranks.name


class _JobRanks:
    """`Ranks` that the job's agents keep, one each."""

    def __init__(self, job: TorchrunJob, members: tuple[int, ...]) -> None:
        self.size, self.name = len(members), f"refshard/{uuid.uuid4()}"
        self._job, self._members = job, members
        job.ask("start", self.name, members)

    def wake(self) -> bool:
        return True  # A child that was lost meanwhile shows in the next call, and ends the job.

    def send(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._job.ask("send", self.name, dill.dumps((function, arguments), recurse=True))

    def listen(self, waiting: Collection[int], seconds: float, probe: bool) -> dict[int, News]:
        news: dict[int, News] = self._ask(waiting, "listen", min(seconds, _POLL_SECONDS), probe)
        for rank, item in news.items():
            # Torch sends itself neither signal.
            if isinstance(item, Remains) and item.exit_code in (None, -signal.SIGKILL, -signal.SIGTERM):
                self._job.lost = f"rank {self._members[rank]} of the job was lost ({describe_exit(item.exit_code)})"
                raise UnavailableError(self._job.lost)
        return news

    def abandon(self, waiting: Collection[int]) -> dict[int, Remains]:
        return self._ask(waiting, "abandon")

    def _ask(self, waiting: Collection[int], method: str, *arguments: object) -> dict[int, Any]:
        answers = self._job.ask(method, *arguments)
        return {rank: answer for rank in waiting if (answer := answers[self._members[rank]]) is not None}

    def close(self) -> None:
        with contextlib.suppress(UnavailableError):  # The children of a lost job end with their agents.
            self._job.ask("stop", self.name)
