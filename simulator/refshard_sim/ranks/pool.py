"""A pool of warm ranks."""

import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from multiprocess.connection import wait

from refshard.errors import InputError, UnavailableError
from refshard.text import quoted, suggestion
from refshard_sim.ranks.call import PoolCall
from refshard_sim.ranks.outcome import Outcome, describe_failures
from refshard_sim.ranks.processes import ForkServer, RankProcess, check_world_size, fork_server, signal_all
from refshard_sim.ranks.progress import in_step
from refshard_sim.ranks.shipping import pack_call, unpack_value

_DEVICES = ("cpu", "cuda", "stand-in")
_START_SECONDS = 300.0
_IDLE_SECONDS = 0.5
# Giving up on a roll call too soon costs only a fork.
_ROLL_CALL_SECONDS = 2.0


class Pool:
    """`world_size` local processes in one process group, started on first use and kept between calls.

        with Pool(4) as pool:
            ranks = pool.run(torch.distributed.get_rank).unwrap()

    A call that leaves the ranks out of step costs a fresh fork, so state kept on a rank must be only a cache.
    With `device="cuda"`, rank r uses GPU r modulo the number of GPUs. With "stand-in", CPUs stand in for them.
    """

    def __init__(self, world_size: int, device: str = "cpu", backend: str = "gloo", timeout: float = 60.0) -> None:
        check_world_size(world_size)
        if device not in _DEVICES:
            raise InputError(f"Unknown device {quoted(device)}. {suggestion(str(device), _DEVICES)}")
        self.world_size = world_size
        self.device = device
        self.backend = backend
        self.timeout = checked_timeout(timeout)
        self._lock = threading.RLock()
        self._server: ForkServer | None = None
        self._processes: list[RankProcess] = []
        self._store_file: Path | None = None
        self._last_used = 0.0
        self._is_paused = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, fn: Callable[..., object], *args: object, timeout: float | None = None) -> Outcome:
        """Call `fn(*args)` on every rank. The time limit, in seconds, does not count starting the ranks."""
        limit = self.timeout if timeout is None else checked_timeout(timeout)
        packed = pack_call(fn, args)
        with self._lock:
            try:
                self._wake()
                self._start_if_needed()
                call = self._call(packed, limit)
                output = [process.take_output() for process in self._processes]
                if not self._fit_for_more(call):
                    self.close()
            except BaseException:
                self.close()
                raise
            self._last_used = time.monotonic()
        values = [None] * self.world_size
        for rank, reply in call.replies.items():
            if reply.value is not None:
                values[rank] = unpack_value(reply.value)
        return Outcome(values, [call.failures[rank] for rank in sorted(call.failures)], output)

    def restart(self) -> None:
        """Drop the ranks and all their state. The next call forks fresh ones."""
        self.close()

    def close(self) -> None:
        """End the ranks."""
        with self._lock:
            server, processes = self._server, self._processes
            self._server, self._processes = None, []
            if server is not None:
                server.discard(processes)
                if self._store_file and server.running:
                    self._store_file.unlink(missing_ok=True)

    def _is_intact(self) -> bool:
        return self._server is not None and self._server.running and not _any_has_died(self._processes)

    def _pause_when_idle(self, processes: list[RankProcess]) -> None:
        """Each Gloo group polls a hundred times a second on each rank, so a few idle pools could fill a core."""
        while self._processes is processes:
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                is_idle = not self._is_paused and time.monotonic() - self._last_used > _IDLE_SECONDS
                if is_idle and self._processes is processes and self._is_intact():
                    self._is_paused = True
                    signal_all(processes, signal.SIGSTOP)

    def _wake(self) -> None:
        if self._is_paused and self._is_intact():
            signal_all(self._processes, signal.SIGCONT)
        self._is_paused = False

    def _start_if_needed(self) -> None:
        if self._is_intact():
            return
        self.close()
        self._server = fork_server()
        self._processes = self._server.start_ranks(self.world_size, "refshard_sim.ranks.worker:serve")
        self._store_file = self._server.scratch_path()
        call = self._call(pack_call(_join_group, (str(self._store_file), self.device, self.backend)), _START_SECONDS)
        if call.failures:
            failures = list(call.failures.values())
            refusal = next((failure.message for failure in failures if failure.error_type == "UnavailableError"), None)
            raise UnavailableError(refusal or f"The ranks could not start.\n{describe_failures(failures)}")
        for process in self._processes:
            process.take_output()
        if self.backend == "gloo" or self.device == "stand-in":  # NCCL's watchdog would take a pause for a hang.
            threading.Thread(target=self._pause_when_idle, args=(self._processes,), daemon=True).start()

    def _call(self, packed: bytes, timeout: float) -> PoolCall:
        assert self._server is not None
        call = PoolCall(self._server, self._processes, packed, timeout)
        for reply in call.replies.values():
            self._server.expect_imports(reply.imported)
        return call

    def _fit_for_more(self, call: PoolCall) -> bool:
        replies = call.replies.values()
        if any(failure.kind != "error" for failure in call.failures.values()):
            return False
        if not all(reply.reusable for reply in replies) or len({reply.progress.groups_begun for reply in replies}) > 1:
            return False
        even = in_step(reply.progress for reply in replies)
        used = {group for reply in replies for group, count in reply.progress.issued.items() if count}
        if not used or (even and not call.failures):
            return True
        if call.failures and not even:
            return False
        # Sends and receives make counts uneven harmlessly, and an error may have come from inside a collective.
        return not self._call(pack_call(_roll_call, (sorted(used),)), _ROLL_CALL_SECONDS).failures


def _any_has_died(processes: list[RankProcess]) -> bool:
    """Whether an idle rank has been killed from outside: it has nothing to say, so only its end can be read."""
    return bool(wait([process.connection for process in processes], 0))


def checked_timeout(timeout: float) -> float:
    """A time limit, in seconds."""
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"Cannot use the time limit {quoted(timeout)}: it is a number of seconds above 0. Try 60.")
    return timeout


# These two run on the ranks. They import there, to keep torch out of the parent.
def _join_group(store_file: str, device: str, backend: str) -> None:
    from refshard_sim.ranks.worker import join_group

    join_group(store_file, device, backend)


def _roll_call(names: list[str]) -> None:
    from refshard_sim.ranks.worker import roll_call

    roll_call(names)


_shared: dict[tuple[int, int, str], Pool] = {}


def shared_pool(world_size: int, device: str = "cpu") -> Pool:
    """This process's warm pool of that size and device. Its ranks end when the process does."""
    return _shared.setdefault((os.getpid(), world_size, device), Pool(world_size, device))
