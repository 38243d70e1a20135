"""Telling, from the operations that each rank has issued, who is waiting in vain and whether groups are in step.

A collective ends only when every member has issued it. So a rank that has issued more on a group than a member that
will issue no more is stranded, however slow the machine. No guess about timing is needed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_LOST_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Connection refused")


@dataclass(frozen=True)
class Progress:
    """How far one rank has got in the present call."""

    issued: dict[str, int]
    """Operations issued, for each group that the rank belongs to."""
    groups_begun: int
    position: int = 0
    """A hash of where its main thread stands."""

    def is_ahead_of(self, other: "Progress") -> bool:
        """Whether this rank has begun something that needs `other`, and that `other` has not begun."""
        return self.groups_begun > other.groups_begun or any(
            count > other.issued.get(group, count) for group, count in self.issued.items()
        )


def in_step(ranks: Iterable[Progress]) -> bool:
    """Whether all members of each group have issued the same number of operations."""
    counts: dict[str | None, int] = {}
    return all(
        counts.setdefault(group, count) == count
        for rank in ranks
        for group, count in [(None, rank.groups_begun), *rank.issued.items()]
    )


def all_stranded(waiting: Mapping[int, Progress], finished: Iterable[Progress]) -> bool:
    """Whether every waiting rank is ahead of a finished one, or of another that is."""
    unexplained, stopped = dict(waiting), list(finished)
    while stopped and unexplained:
        blocker = stopped.pop()
        for rank in [rank for rank, progress in unexplained.items() if progress.is_ahead_of(blocker)]:
            stopped.append(unexplained.pop(rank))
    return not unexplained


def is_lost_connection(message: str) -> bool:
    """Whether an error is Gloo's word that a peer has gone."""
    return "gloo" in message.lower() and any(phrase in message for phrase in _LOST_CONNECTION)
