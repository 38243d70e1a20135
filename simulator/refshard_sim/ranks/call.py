"""Seeing one call through on every rank, whatever becomes of each."""

import contextlib
import pickle
import time
from collections.abc import Sequence

from multiprocess.connection import wait

from refshard_sim.ranks.outcome import FailureKind, RankFailure, name_ranks
from refshard_sim.ranks.processes import ForkServer, RankProcess, describe_exit, dump_stacks
from refshard_sim.ranks.progress import Progress, all_stranded
from refshard_sim.ranks.reply import Reply

_PROBE_SECONDS = 0.02
# After a failure, how long the other ranks may stand still when their counts don't prove them stranded.
_PATIENCE_SECONDS = 5.0


class PoolCall:
    """Sends a call, and waits until each rank has a reply or a failure."""

    def __init__(self, server: ForkServer, processes: Sequence[RankProcess], packed: bytes, timeout: float) -> None:
        self.replies: dict[int, Reply] = {}
        self.failures: dict[int, RankFailure] = {}
        self._server = server
        self._processes = processes
        self._pending = {process.connection: rank for rank, process in enumerate(processes)}
        self._probed: dict[int, Progress] = {}
        self._last_change = time.monotonic()
        for process in processes:
            with contextlib.suppress(ConnectionError):  # A dead rank shows when its reply is read.
                process.connection.send_bytes(packed)
        self._wait(timeout)

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._pending:
            left = max(deadline - time.monotonic(), 0)
            ready = wait(list(self._pending), min(left, _PROBE_SECONDS if self.failures else 3600))
            for connection in ready:
                self._receive(self._pending.pop(connection))
            if ready:
                continue
            if not left:
                self._abandon("hang", f"still running after {timeout:g} s")
            elif self.failures and self._others_are_stranded(deadline):
                causes = [rank for rank, failure in self.failures.items() if failure.kind != "stranded"]
                self._abandon("stranded", f"left waiting when {name_ranks(causes or self.failures)} failed")

    def _receive(self, rank: int) -> None:
        process = self._processes[rank]
        self._last_change = time.monotonic()
        try:
            reply = self.replies[rank] = pickle.loads(process.connection.recv_bytes())
        except (EOFError, OSError):
            (code,) = self._server.kill([process])
            self.failures[rank] = RankFailure(rank, "crash", "", describe_exit(code), process.dumped_stack())
            return
        if reply.failure:
            self.failures[rank] = reply.failure
            if reply.failure.kind == "stranded" or reply.has_hung_up:
                self._server.kill([process])  # This passes the news on to the ranks that wait for it.

    def _others_are_stranded(self, deadline: float) -> bool:
        earlier, self._probed = self._probed, self._probe(deadline)
        if self._probed != earlier or len(self._probed) < len(self._pending):
            self._last_change = time.monotonic()
            return False
        if wait(list(self._pending), 0):
            return False
        proven = all_stranded(self._probed, (reply.progress for reply in self.replies.values()))
        return proven or time.monotonic() - self._last_change > _PATIENCE_SECONDS

    def _probe(self, deadline: float) -> dict[int, Progress]:
        """The progress of each unfinished rank, less those that have died or don't answer in time."""
        sides = {rank: self._processes[rank].side for rank in self._pending.values()}
        for side in sides.values():
            with contextlib.suppress(ConnectionError):
                side.send_bytes(b"?")
        answers = {}
        for rank, side in sides.items():
            with contextlib.suppress(EOFError, OSError):
                if side.poll(min(max(deadline - time.monotonic(), 0), 3600)):
                    answers[rank] = pickle.loads(side.recv_bytes())
        return answers

    def _abandon(self, kind: FailureKind, message: str) -> None:
        ranks = list(self._pending.values())
        self._pending.clear()
        dump_stacks([self._processes[rank] for rank in ranks])
        for rank in ranks:
            self.failures[rank] = RankFailure(rank, kind, "", message, self._processes[rank].dumped_stack())
