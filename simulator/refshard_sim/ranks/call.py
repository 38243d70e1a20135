"""Seeing one call through on every rank, whatever becomes of each."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from refshard.text import format_ranks
from refshard_sim.ranks.outcome import FailureKind, Outcome, RankFailure
from refshard_sim.ranks.processes import describe_exit
from refshard_sim.ranks.progress import Progress, all_stranded
from refshard_sim.ranks.reply import Reply
from refshard_sim.ranks.shipping import unpack_value

_PROBE_SECONDS = 0.02
# After a failure, how long the other ranks may stand still when their counts don't prove them stranded.
_PATIENCE_SECONDS = 5.0


class Answer(NamedTuple):
    """A rank's reply to a call, and what it printed."""

    reply: Reply
    output: str


class Remains(NamedTuple):
    """What is left of a rank that gave no reply."""

    exit_code: int | None
    stack: str
    output: str


News: TypeAlias = Answer | Remains | Progress


class Ranks(Protocol):
    """The processes of one pool: on this host, or spread over a torchrun job."""

    @property
    def size(self) -> int: ...

    def wake(self) -> bool:
        """Make the ranks ready for a call. Returns False if any has been lost since the last."""

    def send(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        """Start a call on every rank."""

    def listen(self, waiting: Collection[int], seconds: float, probe: bool) -> Mapping[int, News]:
        """How the call has ended on these ranks, within `seconds`. With `probe`, also how far the others have got."""

    def abandon(self, waiting: Collection[int]) -> Mapping[int, Remains]:
        """Give up on these ranks, and return their stacks and what they printed."""

    def close(self) -> None:
        """End the processes."""


class PoolCall:
    """Sends a call, and waits until each rank has a reply or a failure."""

    def __init__(
        self, ranks: Ranks, function: Callable[..., object], arguments: tuple[object, ...], timeout: float
    ) -> None:
        self.replies: dict[int, Reply] = {}
        self.failures: dict[int, RankFailure] = {}
        self._ranks = ranks
        self._output = [""] * ranks.size
        self._waiting = set(range(ranks.size))
        self._probed: dict[int, Progress] = {}
        self._last_change = time.monotonic()
        ranks.send(function, arguments)
        self._wait(timeout)

    def outcome(self) -> Outcome:
        packed = [self.replies[rank].value if rank in self.replies else None for rank in range(self._ranks.size)]
        values = [None if value is None else unpack_value(value) for value in packed]
        return Outcome(values, [self.failures[rank] for rank in sorted(self.failures)], self._output)

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._waiting:
            left, has_failed = max(deadline - time.monotonic(), 0), bool(self.failures)
            news = self._ranks.listen(self._waiting, min(left, _PROBE_SECONDS if has_failed else 3600), has_failed)
            ended = {rank: item for rank, item in news.items() if not isinstance(item, Progress)}
            for rank, ending in ended.items():
                self._end(rank, ending)
            if ended:
                continue
            if not left:
                self._abandon("hang", f"still running after {timeout:g} s")
            elif has_failed and self._are_stranded(news):
                causes = [rank for rank, failure in self.failures.items() if failure.kind != "stranded"]
                self._abandon("stranded", f"left waiting when {format_ranks(causes or self.failures)} failed")

    def _end(self, rank: int, ending: Answer | Remains) -> None:
        self._waiting.remove(rank)
        self._output[rank], self._last_change = ending.output, time.monotonic()
        if isinstance(ending, Remains):
            self.failures[rank] = RankFailure(rank, "crash", "", describe_exit(ending.exit_code), ending.stack)
            return
        self.replies[rank] = ending.reply
        if ending.reply.failure:
            self.failures[rank] = ending.reply.failure

    def _are_stranded(self, news: Mapping[int, News]) -> bool:
        """Whether the waiting ranks stand where they did at the last probe, and wait for ranks that have ended."""
        earlier, self._probed = self._probed, {rank: item for rank, item in news.items() if isinstance(item, Progress)}
        if self._probed != earlier or len(self._probed) < len(self._waiting):
            self._last_change = time.monotonic()
            return False
        proven = all_stranded(self._probed, (reply.progress for reply in self.replies.values()))
        return proven or time.monotonic() - self._last_change > _PATIENCE_SECONDS

    def _abandon(self, kind: FailureKind, message: str) -> None:
        for rank, remains in self._ranks.abandon(self._waiting).items():
            self._output[rank] = remains.output
            self.failures[rank] = RankFailure(rank, kind, "", message, remains.stack)
        self._waiting.clear()
