"""Pinned memory that is refilled through a numpy array. No op shows such a write, but the bytes do."""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from refshard_sim.capture.races.memory import Memory, Use
from refshard_sim.standin.lanes import HOST_LANE

MOST_COPIES = 16
"""The most copies that are followed at one time. The oldest go first."""


class Copy(NamedTuple):
    source: Any
    memory: Memory
    use: Use
    address: int
    size: int
    digest: int


class Refills:
    """The copies to a GPU that may still be reading memory which numpy has too."""

    def __init__(self, report: Callable[[Copy], None]) -> None:
        self._report = report
        self._copies: deque[Copy] = deque(maxlen=MOST_COPIES)

    def follow(self, source: Any, memory: Memory, use: Use) -> None:
        self.check()
        span = source.data_ptr(), source.nbytes  # Memory that numpy has cannot be resized, so it stays there.
        self._copies.append(Copy(source, memory, use, *span, _digest(*span)))
        HOST_LANE.before_wait = self.check

    def forget(self, memory: Memory) -> None:
        """Stop following memory that an op writes to. That write is checked like any other."""
        self._copies = deque((copy for copy in list(self._copies) if copy.memory is not memory), MOST_COPIES)

    def check(self) -> None:
        copies, self._copies = self._copies, deque(maxlen=MOST_COPIES)
        for copy in copies:
            if HOST_LANE.follows(copy.use.lane, copy.use.tick):
                continue
            if _digest(copy.address, copy.size) == copy.digest:
                self._copies.append(copy)
            else:
                self._report(copy)


def _digest(address: int, size: int) -> int:
    return hash(ctypes.string_at(address, size))
