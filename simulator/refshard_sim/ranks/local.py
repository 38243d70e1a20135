"""A pool's processes on this host."""

import contextlib
import pickle
import signal
import time
from collections.abc import Callable, Collection

from multiprocess.connection import wait

from refshard_sim.ranks.call import Answer, News, Remains
from refshard_sim.ranks.processes import ForkServer, RankProcess, dump_stacks, signal_all
from refshard_sim.ranks.progress import Progress
from refshard_sim.ranks.reply import Reply
from refshard_sim.ranks.shipping import pack_call

# A rank that holds the GIL for longer answers a later probe.
_ANSWER_SECONDS = 1.0


class LocalRanks:
    """`Ranks` that are children of one fork server."""

    def __init__(self, server: ForkServer, size: int, target: str, *arguments: object) -> None:
        self.size, self._server = size, server
        self.processes: list[RankProcess] = server.start_ranks(size, target, *arguments)
        self.store_file = server.scratch_path()
        """The file through which the ranks meet. It is removed when they end."""
        self._unanswered: set[int] = set()
        self._is_paused = False

    def _is_intact(self) -> bool:
        """Whether all ranks are alive. An idle one sends nothing, so a readable connection means that it was killed."""
        return self._server.running and not wait([process.connection for process in self.processes], 0)

    def pause(self) -> None:
        """Stop idle ranks until they are woken."""
        if not self._is_paused and self._is_intact():
            self._is_paused = True
            signal_all(self.processes, signal.SIGSTOP)

    def wake(self) -> bool:
        is_intact = self._is_intact()
        if self._is_paused and is_intact:
            signal_all(self.processes, signal.SIGCONT)
        self._is_paused = False
        return is_intact

    def send(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        packed = pack_call(function, arguments)
        for process in self.processes:
            with contextlib.suppress(ConnectionError):  # A dead rank shows when its reply is read.
                process.connection.send_bytes(packed)

    def listen(self, waiting: Collection[int], seconds: float, probe: bool) -> dict[int, News]:
        ranks = {self.processes[rank].connection: rank for rank in waiting}
        news: dict[int, News] = {}
        ready = wait(list(ranks), seconds)
        if probe and not ready:
            news.update(self._probe(waiting))
            ready = wait(list(ranks), 0)
        news.update((ranks[connection], self._receive(ranks[connection])) for connection in ready)
        return news

    def _receive(self, rank: int) -> Answer | Remains:
        process = self.processes[rank]
        try:
            reply: Reply = pickle.loads(process.connection.recv_bytes())
            if rank in self._unanswered:  # The next call must not take this answer for its own.
                self._unanswered.remove(rank)
                process.side.recv_bytes()
        except (EOFError, OSError):
            (code,) = self._server.kill([process])
            return Remains(code, process.dumped_stack(), process.take_output())
        self._server.expect_imports(reply.imported)
        if reply.failure and (reply.failure.kind == "stranded" or reply.has_hung_up):
            self._server.kill([process])  # This passes the news on to the ranks that wait for it.
        return Answer(reply, process.take_output())

    def _probe(self, waiting: Collection[int]) -> dict[int, Progress]:
        """The progress of each rank, less those that have died or don't answer in time."""
        for rank in set(waiting) - self._unanswered:
            with contextlib.suppress(ConnectionError):
                self.processes[rank].side.send_bytes(b"?")
                self._unanswered.add(rank)
        answers, deadline = {}, time.monotonic() + _ANSWER_SECONDS
        for rank in waiting:
            side = self.processes[rank].side
            with contextlib.suppress(EOFError, OSError):
                if side.poll(max(deadline - time.monotonic(), 0)):
                    answers[rank] = pickle.loads(side.recv_bytes())
                    self._unanswered.remove(rank)
        return answers

    def abandon(self, waiting: Collection[int]) -> dict[int, Remains]:
        processes = {rank: self.processes[rank] for rank in waiting}
        dump_stacks(list(processes.values()))
        return {rank: Remains(None, left.dumped_stack(), left.take_output()) for rank, left in processes.items()}

    def close(self) -> None:
        self._server.discard(self.processes)
        if self._server.running:
            self.store_file.unlink(missing_ok=True)
