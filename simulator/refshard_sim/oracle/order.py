"""Joining the ranks' races, and following NCCL's sends and receives to see whether they can all run.

Each communicator runs its exchanges in order, and an exchange ends once its partners have begun. So a cycle of
communicators, each of whose first exchange needs a later one of the next, never moves:

    rank 0:  recv  send      rank 0's recv needs rank 1's send, which is behind
    rank 1:  recv  send      rank 1's recv, which needs rank 0's send

This imports no torch.
"""

import dataclasses
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from refshard.text import format_shape
from refshard_sim.capture.races.records import Exchange, Hazard, Transfer
from refshard_sim.oracle.report import Finding

BUFFERED_BYTES = 2**10
"""A send of up to this size is taken to end without its receive, as NCCL buffers small messages."""


@dataclass(eq=False)
class _Turn:
    """An exchange in its communicator's queue, or the making of a pair's communicator in its host's."""

    rank: int
    exchange: Exchange
    queue: tuple[object, ...]
    is_connecting: bool = False
    unmet: int = 0
    """How many of the partners that it needs have yet to be issued."""
    partners: list["_Turn"] = dataclasses.field(default_factory=list)
    has_begun: bool = False

    def __str__(self) -> str:
        transfers = " and ".join(
            f"{'send to' if one.is_send else 'receive from'} rank {one.peer}" for one in self.exchange.transfers
        )
        return f"rank {self.rank}'s {transfers} at {self.exchange.site}"


class Order:
    def __init__(self) -> None:
        self.findings: dict[object, Finding] = {}
        self.noticed_at = 0
        """The highest serial of a race, which the other ranks may be about to report too."""
        self._queues: defaultdict[tuple[object, ...], deque[_Turn]] = defaultdict(deque)
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._halves: dict[tuple[object, ...], tuple[_Turn, Transfer, bool]] = {}

    def add(self, rank: int, record: Hazard | Exchange) -> None:
        if isinstance(record, Exchange):
            self._enqueue(rank, record)
            return
        key = record.kind, record.site.own_frame, record.other.own_frame
        found = Finding(
            record.kind, record.message, record.site, (rank,), record.serial, record.name,
            detail=record.detail, other=record.other,
        )  # fmt: skip
        if earlier := self.findings.get(key):
            lowest = earlier if earlier.ranks[0] <= rank else found  # Whichever came first, the wording is the same.
            found = dataclasses.replace(lowest, ranks=tuple(sorted({*earlier.ranks, rank})))
        else:
            self.noticed_at = max(self.noticed_at, record.serial)
        self.findings[key] = found

    def _enqueue(self, rank: int, exchange: Exchange) -> None:
        first, group = exchange.transfers[0], exchange.group
        queue = rank, group, first.peer if exchange.is_paired else None
        if exchange.is_paired and first.peer != rank and queue not in self._queues:
            connecting = self._append(_Turn(rank, exchange, (rank,), is_connecting=True))
            self._meet((group, frozenset((rank, first.peer))), connecting, first, is_needed=True)
        turn = self._append(_Turn(rank, exchange, queue))
        for transfer in exchange.transfers:
            ends = (rank, transfer.peer) if transfer.is_send else (transfer.peer, rank)
            self._counts[group, ends, transfer.is_send] += 1
            is_needed = not (transfer.is_send and transfer.size <= BUFFERED_BYTES)
            self._meet((group, ends, self._counts[group, ends, transfer.is_send]), turn, transfer, is_needed)
        self._advance()
        if "deadlock" not in self.findings and (cycle := self._cycle()):
            self.findings["deadlock"] = _deadlock(cycle)

    def _append(self, turn: _Turn) -> _Turn:
        self._queues[turn.queue].append(turn)
        return turn

    def _meet(self, message: tuple[object, ...], turn: _Turn, transfer: Transfer, is_needed: bool) -> None:
        if message not in self._halves:
            self._halves[message] = turn, transfer, is_needed
            turn.unmet += is_needed
            return
        other, others_transfer, is_needed_by_other = self._halves.pop(message)
        if is_needed:
            turn.partners.append(other)
        if is_needed_by_other:
            other.partners.append(turn)
            other.unmet -= 1
        if (
            not turn.is_connecting
            and transfer.shape == others_transfer.shape
            and transfer.order != others_transfer.order
        ):
            sides = sorted([(turn, transfer), (other, others_transfer)], key=lambda side: not side[1].is_send)
            found = _transposed(*sides[0], *sides[1])
            self.findings.setdefault((found.kind, found.site.own_frame), found)

    def _advance(self) -> None:
        has_moved = True
        while has_moved:
            has_moved = False
            for queue in filter(None, self._queues.values()):
                head = queue[0]
                if not head.has_begun:
                    head.has_begun = has_moved = True
                if not head.unmet and all(partner.has_begun for partner in head.partners):
                    queue.popleft().partners.clear()
                    has_moved = True

    def _cycle(self) -> list[_Turn]:
        """The first turns of queues that wait for each other."""
        heads = [queue[0] for queue in self._queues.values() if queue]
        blockers = {head: [self._queues[one.queue][0] for one in head.partners if not one.has_begun] for head in heads}
        while free := [head for head, others in blockers.items() if not any(one in blockers for one in others)]:
            for head in free:
                del blockers[head]
        path = sorted(blockers, key=lambda head: head.rank)[:1]
        while path and (following := next(one for one in blockers[path[-1]] if one in blockers)) not in path:
            path.append(following)
        return path and path[path.index(following) :]


def _deadlock(cycle: list[_Turn]) -> Finding:
    cycle = sorted(cycle, key=lambda turn: turn.rank)
    rule = (
        "the first ungrouped send or receive between two ranks waits until both have reached it"
        if cycle[0].is_connecting
        else "a communicator runs its sends and receives in order"
    )
    message = (
        f"on NCCL {rule}, so these wait for each other for good: {'; '.join(map(str, cycle))}. Put each rank's sends "
        "and receives in one batch_isend_irecv, or have one rank of each pair send first and the other receive first."
    )
    first = cycle[0].exchange
    ranks = tuple(sorted({turn.rank for turn in cycle}))
    return Finding("deadlock", message, first.site, ranks, first.serial, first.name, other=cycle[-1].exchange.site)


def _transposed(sender: _Turn, sent: Transfer, receiver: _Turn, received: Transfer) -> Finding:
    message = (
        f"rank {sender.rank} sends a tensor {format_shape(sent.shape)} whose dims lie in memory in the order "
        f"{list(sent.order)}, and rank {receiver.rank} receives it at {receiver.exchange.site} into one with the order "
        f"{list(received.order)}. NCCL copies the memory as it lies, so the elements land in the wrong places. Make "
        "both contiguous."
    )
    exchange, ranks = sender.exchange, tuple(sorted({sender.rank, receiver.rank}))
    return Finding(
        "not-contiguous", message, exchange.site, ranks, exchange.serial, "send", other=receiver.exchange.site
    )
