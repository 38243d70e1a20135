"""Finding the records of different ranks that belong to the same operation."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from refshard_sim.capture.records import Operation

Parts: TypeAlias = dict[int, Operation]
"""One operation's records, by rank."""

_BYTES_PER_RECORD = 4096
_MOST_WAITING = 2**14


@dataclass
class _Waiting:
    record: Operation
    weight: int
    arrival: int


class Pairing:
    """Pairs records that have the same name and call stack on every rank of their mesh.

    Counting would not do: `if rank == 0: print(x.item())` is legitimate, and would put every later op out of step.
    Once an operation has paired, records that came before it on the same ranks never will.
    """

    def __init__(self, paired: Callable[[Parts], None], unpaired: Callable[[int, Operation], None]) -> None:
        self._paired = paired
        self._unpaired = unpaired
        self._queues: dict[tuple[tuple[int, ...], int], deque[_Waiting]] = {}
        self._waiting: dict[tuple[object, ...], Counter[int]] = {}
        self._arrivals = itertools.count()
        self.backlog: Counter[int] = Counter()
        """Roughly how many bytes of each rank's records are waiting."""

    def add(self, rank: int, record: Operation) -> None:
        """Take a rank's next record."""
        key = _key(record)
        weight = _BYTES_PER_RECORD + record.size
        queue = self._queues.setdefault((record.members, rank), deque())
        if len(queue) >= _MOST_WAITING:
            self._unpaired(rank, self._pop(rank, queue))
        queue.append(_Waiting(record, weight, next(self._arrivals)))
        self.backlog[rank] += weight
        waiting = self._waiting.setdefault(key, Counter())
        waiting[rank] += 1
        if len(waiting) == len(record.members):
            self._paired({member: self._advance(member, record.members, key) for member in record.members})

    def lighten(self, ranks: Collection[int]) -> None:
        """Empty the backlog of the one of `ranks` that has waited longest. Its records pair, but without values."""
        loaded = [(rank, waiting) for (_, rank), queue in self._queues.items() for waiting in queue if waiting.weight]
        stalest, _ = min((pair for pair in loaded if pair[0] in ranks), key=lambda pair: pair[1].arrival)
        for rank, waiting in loaded:
            if rank == stalest:
                waiting.record, waiting.weight = waiting.record.without_values("one rank ran too far ahead"), 0
        self.backlog[stalest] = 0

    def finish(self, unpaired: Callable[[int, Operation], None]) -> None:
        """No more records will come, so those that are waiting go to `unpaired`."""
        for (_, rank), queue in self._queues.items():
            while queue:
                unpaired(rank, self._pop(rank, queue))

    def _advance(self, rank: int, members: tuple[int, ...], key: tuple[object, ...]) -> Operation:
        queue = self._queues[members, rank]
        while _key(record := self._pop(rank, queue)) != key:
            self._unpaired(rank, record)
        return record

    def _pop(self, rank: int, queue: deque[_Waiting]) -> Operation:
        oldest = queue.popleft()
        record = oldest.record
        self.backlog[rank] -= oldest.weight
        key = _key(record)
        waiting = self._waiting[key]
        waiting[rank] -= 1
        if not waiting[rank]:
            del waiting[rank]
        if not waiting:
            del self._waiting[key]
        return record


def _key(record: Operation) -> tuple[object, ...]:
    return record.members, record.name, record.site.frames
