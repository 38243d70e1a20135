"""Finding the records of different ranks that belong to the same operation."""

from collections import Counter, deque
from collections.abc import Callable
from typing import TypeAlias

from refshard_sim.watch.records import Operation

Parts: TypeAlias = dict[int, Operation]
"""One operation's records, by rank."""

_BYTES_PER_RECORD = 4096


class Pairing:
    """Pairs records that have the same name and call stack on every rank of their mesh.

    Counting would not do: `if rank == 0: print(x.item())` is legitimate, and would put every later op out of step.
    Once an operation has paired, records that came before it on the same ranks never will.
    """

    def __init__(self, paired: Callable[[Parts], None], unpaired: Callable[[int, Operation], None]) -> None:
        self._paired = paired
        self._unpaired = unpaired
        self._queues: dict[tuple[tuple[int, ...], int], deque[tuple[Operation, int]]] = {}
        self._waiting: dict[tuple[object, ...], Counter[int]] = {}
        self.backlog: Counter[int] = Counter()
        """Roughly how many bytes of each rank's records are waiting."""

    def add(self, rank: int, record: Operation) -> None:
        """Take a rank's next record."""
        key = _key(record)
        weight = _BYTES_PER_RECORD + record.size
        self._queues.setdefault((record.members, rank), deque()).append((record, weight))
        self.backlog[rank] += weight
        waiting = self._waiting.setdefault(key, Counter())
        waiting[rank] += 1
        if len(waiting) == len(record.members):
            self._paired({member: self._advance(member, record.members, key) for member in record.members})

    def give_up(self, rank: int, keep: int = 0) -> None:
        """Stop waiting for partners of a rank's oldest records, until its backlog is at most `keep` bytes."""
        for (_, owner), queue in self._queues.items():
            while owner == rank and queue and self.backlog[rank] > keep:
                self._unpaired(rank, self._pop(rank, queue))

    def _advance(self, rank: int, members: tuple[int, ...], key: tuple[object, ...]) -> Operation:
        queue = self._queues[members, rank]
        while _key(record := self._pop(rank, queue)) != key:
            self._unpaired(rank, record)
        return record

    def _pop(self, rank: int, queue: deque[tuple[Operation, int]]) -> Operation:
        record, weight = queue.popleft()
        self.backlog[rank] -= weight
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
