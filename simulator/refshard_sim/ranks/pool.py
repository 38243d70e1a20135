"""A pool of warm ranks."""

import os
import threading
import time
from collections.abc import Callable
from typing import Self

from refshard.errors import InputError, UnavailableError
from refshard.text import quoted, suggestion
from refshard_sim.ranks.call import PoolCall, Ranks
from refshard_sim.ranks.local import LocalRanks
from refshard_sim.ranks.outcome import Outcome, describe_failures
from refshard_sim.ranks.processes import check_world_size, fork_server
from refshard_sim.ranks.progress import in_step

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
        self._ranks: Ranks | None = None
        self._last_used = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, fn: Callable[..., object], *args: object, timeout: float | None = None) -> Outcome:
        """Call `fn(*args)` on every rank. The time limit, in seconds, does not count starting the ranks."""
        limit = self.timeout if timeout is None else checked_timeout(timeout)
        with self._lock:
            try:
                ranks = self._ranks if self._ranks and self._ranks.wake() else self._start()
                call = PoolCall(ranks, fn, args, limit)
                if not _are_fit_for_more(ranks, call):
                    self.close()
            except BaseException:
                self.close()
                raise
            self._last_used = time.monotonic()
        return call.outcome()

    def restart(self) -> None:
        """Drop the ranks and all their state. The next call forks fresh ones."""
        self.close()

    def close(self) -> None:
        """End the ranks."""
        with self._lock:
            ranks, self._ranks = self._ranks, None
            if ranks:
                ranks.close()

    def _start(self) -> Ranks:
        self.close()
        ranks, join, place = self._fork()
        self._ranks = ranks
        if failures := PoolCall(ranks, join, (place, self.device, self.backend), _START_SECONDS).failures.values():
            refusal = next((failure.message for failure in failures if failure.error_type == "UnavailableError"), None)
            raise UnavailableError(refusal or f"The ranks could not start.\n{describe_failures(failures)}")
        # NCCL's watchdog would take a pause for a hang.
        if isinstance(ranks, LocalRanks) and (self.backend == "gloo" or self.device == "stand-in"):
            threading.Thread(target=self._pause_when_idle, args=(ranks,), daemon=True).start()
        return ranks

    def _fork(self) -> tuple[Ranks, Callable[[str, str, str], None], str]:
        """Fresh processes, the function by which they join a group, and where they meet."""
        ranks = LocalRanks(fork_server(), self.world_size, "refshard_sim.ranks.worker:serve")
        return ranks, _join_group, str(ranks.store_file)

    def _pause_when_idle(self, ranks: LocalRanks) -> None:
        """Pause the ranks while they are idle.

        Each Gloo group polls 100 times a second, so idle pools could fill a core.
        """
        while self._ranks is ranks:
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                if self._ranks is ranks and time.monotonic() - self._last_used > _IDLE_SECONDS:
                    ranks.pause()


def _are_fit_for_more(ranks: Ranks, call: PoolCall) -> bool:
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
    return not PoolCall(ranks, _roll_call, (sorted(used),), _ROLL_CALL_SECONDS).failures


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
