"""Matching collectives across ranks before they run.

The first rank to reach a collective may issue it at once, and simply waits in it. Each later rank may do so only if its
call fits the earlier ones. So a mismatch never reaches the wire, and no rank waits for another where it otherwise
would not: asynchronous collectives keep their freedom of order.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from refshard.text import format_ranks
from refshard_sim.bridge.collective_calls import CollectiveCall
from refshard_sim.capture.records import Collective
from refshard_sim.oracle.assembly import group_ranks, minority
from refshard_sim.oracle.report import Finding, Report
from refshard_sim.ranks.sites import Site

_CATEGORY = "collective"
_MISMATCH = "collective-mismatch"
_SET_ORDER = " Likely cause: a loop over a set of strings, whose order differs from rank to rank. Sort it."


@dataclass
class _Pending:
    """The n-th collective of one group, or the n-th message between two ranks."""

    channel: tuple[object, ...]
    members: tuple[int, ...]
    arrivals: dict[int, Collective] = field(default_factory=dict)
    misfit: str | None = None

    @property
    def absent(self) -> list[int]:
        return [rank for rank in self.members if rank not in self.arrivals]

    def describe(self) -> dict[str, list[int]]:
        return group_ranks({rank: _describe(arrival) for rank, arrival in self.arrivals.items()})

    def __str__(self) -> str:
        return "; ".join(f"{format_ranks(ranks)}: {call}" for call, ranks in self.describe().items())

    def earliest(self) -> Collective:
        """The call that comes first in the script: the one that the other ranks skipped. A barrier seldom is."""
        return min(
            self.arrivals.values(),
            key=lambda arrival: (arrival.call.kind == "barrier", [frame[1] for frame in reversed(arrival.site.frames)]),
        )


class OpenCollectives:
    """The collectives that some ranks have reached and others have not."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._reached: Counter[tuple[object, ...]] = Counter()
        self._open: dict[tuple[object, ...], _Pending] = {}
        self._wildcards: set[tuple[str, int]] = set()
        # For a channel, a rank and a site of that rank: the call elsewhere that it was first paired with.
        self._skews: dict[tuple[object, ...], Collective] = {}
        # For a channel and a site at which ranks' keys differ: the first such collective, and each rank's keys since.
        self._keys_taken: dict[tuple[object, ...], tuple[_Pending, dict[int, Counter[str]]]] = {}
        self.reordered: list[Finding] = []
        self.held: set[int] = set()
        """The ranks that are in a mismatched collective, or were kept from issuing one."""

    def admit(self, rank: int, record: Collective) -> bool:
        """Whether a rank may issue its call."""
        call = record.call
        if self._is_for_any_source(call):
            self._note_unmatched(record)
            return True
        self._reached[call.channel, rank] += 1
        key = call.channel, self._reached[call.channel, rank]
        pending = self._open.setdefault(key, _Pending(call.channel, call.members))
        for other, earlier in pending.arrivals.items():
            pending.misfit = pending.misfit or _misfit(other, earlier.call, rank, call)
            if call.splits is None:  # Without splits, fitting one earlier call is fitting them all.
                break
        pending.arrivals[rank] = record
        if pending.misfit:
            self.held.update(pending.arrivals)
        elif not pending.absent:
            self._close(self._open.pop(key))
        return not pending.misfit

    def _is_for_any_source(self, call: CollectiveCall) -> bool:
        if call.kind not in ("send", "recv"):
            return False
        mailbox = call.group, call.members[-1]
        if len(call.members) == 1 and mailbox not in self._wildcards:
            self._wildcards.add(mailbox)
            for key, pending in list(self._open.items()):
                other = pending.earliest().call
                if other.kind in ("send", "recv") and (other.group, other.members[-1]) == mailbox:
                    del self._open[key]
                    self._note_unmatched(pending.earliest())
        return mailbox in self._wildcards

    def _note_unmatched(self, record: Collective) -> None:
        if record.call.kind == "send":
            self._report.note_unchecked(_CATEGORY, "a receive from any source", record.site)

    def _close(self, pending: _Pending) -> None:
        self._report.checked[_CATEGORY] += 1
        if len({arrival.site.frames for arrival in pending.arrivals.values()}) == 1:
            self._follow_keys(pending)
            return
        for rank, own in pending.arrivals.items():
            other = next(arrival for arrival in pending.arrivals.values() if arrival.site.frames != own.site.frames)
            self._skews.setdefault((pending.channel, rank, own.site.frames), other)

    def _follow_keys(self, pending: _Pending) -> None:
        """Look for ranks that take the same keys in other orders, so that matching calls pair the wrong tensors."""
        keys = {rank: arrival.subscripts for rank, arrival in pending.arrivals.items()}
        place = pending.channel, pending.arrivals[pending.members[0]].site.frames
        if place not in self._keys_taken and len(set(keys.values())) == 1:
            return
        first, taken = self._keys_taken.setdefault(place, (pending, {rank: Counter() for rank in keys}))
        for rank, key in keys.items():
            taken[rank][key] += 1
        if all(other == taken[pending.members[0]] for other in taken.values()):
            del self._keys_taken[place]
            if all(finding.site.own_frame != first.earliest().site.own_frame for finding in self.reordered):
                message = f"the ranks take the same keys in different orders, and so pair different tensors. {first}."
                self.reordered.append(self._finding(_MISMATCH, first, message + _SET_ORDER, minority(first.describe())))

    def awaited_by(self, rank: int) -> set[int]:
        """The ranks that have yet to reach a collective that `rank` has reached."""
        return {other for pending in self._open.values() if rank in pending.arrivals for other in pending.absent}

    def findings(self, finished: Collection[int]) -> Iterator[Finding]:
        """Mismatches, and collectives that a rank which has finished the script never reached."""
        for pending in self._open.values():
            gone = [rank for rank in pending.absent if rank in finished]
            if pending.misfit:
                odd = minority(group_ranks({rank: str(arrival.call) for rank, arrival in pending.arrivals.items()}))
                message = f"the ranks' calls differ in {pending.misfit}. {pending}."
                message += _SET_ORDER if len({arrival.subscripts for arrival in pending.arrivals.values()}) > 1 else ""
                yield self._finding(_MISMATCH, pending, message, odd or list(pending.arrivals))
            elif gone:
                message = f"{format_ranks(gone)} finished the script without a matching call. {pending}."
                yield self._finding("missing-collective", pending, message, gone)

    def stalemate(self, kind: str, opening: str, detail: str) -> Finding | None:
        """A finding that lists who waits for whom, if anyone does."""
        if not self._open:
            return None
        waits = [
            f"{format_ranks(ranks)} in {call}, for {format_ranks(pending.absent)}"
            for pending in self._open.values()
            for call, ranks in pending.describe().items()
        ]
        first = min(self._open.values(), key=lambda pending: pending.earliest().serial)
        return self._finding(kind, first, f"{opening} Waiting: {'; '.join(waits)}.", first.absent, detail)

    def _finding(self, kind: str, pending: _Pending, message: str, ranks: list[int], detail: str = "") -> Finding:
        blamed = self._first_skipped(pending)
        if blamed.site != pending.earliest().site:
            message = f"some ranks skipped this {blamed.call.kind} and paired a later call with it. Then {message}"
        return Finding(kind, message, blamed.site, tuple(ranks), blamed.serial, blamed.call.kind, detail=detail)

    def _first_skipped(self, pending: _Pending) -> Collective:
        """The collective that a rank first skipped. It paired its next one with that, and ran short only later."""
        blamed = pending.earliest()
        seen: set[Site] = set()
        for rank in pending.members:
            if rank in pending.arrivals and pending.arrivals[rank].site == pending.earliest().site:
                continue
            while blamed.site not in seen and (earlier := self._skews.get((pending.channel, rank, blamed.site.frames))):
                seen.add(blamed.site)
                blamed = earlier
        return blamed


def _describe(record: Collective) -> str:
    return f"{record.call} at {record.site}" + (f" with {record.subscripts}" if record.subscripts else "")


def _misfit(first_rank: int, first: CollectiveCall, second_rank: int, second: CollectiveCall) -> str | None:
    if first.kind != second.kind and {first.kind, second.kind} != {"send", "recv"}:
        return "kind"
    if len(first.dtypes) != len(second.dtypes):
        return "number of tensors"
    for what in ("dtypes", "shapes", "reduce_op", "root"):
        if getattr(first, what) != getattr(second, what):
            return what.removesuffix("s").replace("_", " ")
    if first.splits and second.splits:
        here, there = first.members.index(first_rank), first.members.index(second_rank)
        (sent, wanted), (sent_back, wanted_back) = first.splits, second.splits
        if sent[there : there + 1] != wanted_back[here : here + 1] or (
            sent_back[here : here + 1] != wanted[there : there + 1]
        ):
            return f"how much ranks {first_rank} and {second_rank} exchange"
    return None
