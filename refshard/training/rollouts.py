"""The tokens that the ranks sampled, for the same rollout of the reference. Each rank stops once its own rows have.

position   0 1 2 3 4
rank 0     a b c          ─┐    a b c . .      `.` is the reference's own draw, for rows that have ended
rank 1     d e f g h      ─┴─▶  d e f g h
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from refshard.dtypes import Array
from refshard.training.feeding import turn_of
from refshard.training.matching.held import digest
from refshard.training.records.reader import Record
from refshard.training.records.schema import Given, Input, InputKind, Occasion

Rollout: TypeAlias = dict[int, Input]
"""One rank's draws, by position."""
_LOOKED_AT = 64


class DrawnRows(NamedTuple):
    """The rows of one of the reference's draws that a rank has drawn."""

    rank: int
    rows: slice
    draw: Input


class Rollouts:
    """The ranks' rollouts. `rounds` is how many calls the reference makes for each one of a rank's."""

    def __init__(self, candidate: Record, rounds: int, is_last_only: bool) -> None:
        self._record, self._rounds = candidate, rounds
        self._rollouts: dict[object, Rollout] = defaultdict(dict)
        by_tokens: dict[object, int] = {}
        for rank in candidate.ranks:
            inputs = (one for part in candidate.parts_of(rank) for one in part.inputs)
            draws = [one for one in inputs if one.occasion.kind == InputKind.SAMPLED]
            for draw in draws:
                self._rollouts[_key(rank, draw.occasion, draw.occasion.rollout)][draw.occasion.position] = draw
            seen = (stored for draw in draws[:_LOOKED_AT] for stored in (draw.value, draw.chances) if stored)
            if draws:
                by_tokens.setdefault(tuple(digest(candidate.load(rank, stored)) for stored in seen), rank)
        self._ranks = list(by_tokens.values())[-1 if is_last_only else 0 :]
        """One rank of each set that sampled the same tokens."""

    def tokens_for(self, occasion: Occasion, own: Array) -> tuple[Array, str] | None:
        shares, tokens = self.shares(occasion, own.shape), own.copy()
        for share in shares:
            tokens[share.rows] = self._record.load(share.rank, share.draw.value)
        return (tokens, Given.JOINED if len(self._ranks) > 1 else Given.ALIKE) if shares else None

    def shares(self, occasion: Occasion, shape: tuple[int, ...]) -> list[DrawnRows]:
        """Which rank drew which rows. The reference may sample for all at once or in turn, and may drop ended rows."""
        for rollout, ranks in ((occasion.rollout, self._ranks), turn_of(self._ranks, self._rounds, occasion.rollout)):
            found = {rank: self._rollouts.get(_key(rank, occasion, rollout), {}) for rank in ranks}
            for keeps_ended_rows in (True, False):
                shares = list(_laid_out(found, occasion.position, keeps_ended_rows))
                if shares and shape and shares[-1].rows.stop == shape[0]:
                    drawn = [share for share in shares if share.draw.occasion.position == occasion.position]
                    return [share for share in drawn if share.draw.value.shape[1:] == shape[1:]]
        return []

    def rollout_of(self, share: DrawnRows) -> Rollout:
        return self._rollouts[_key(share.rank, share.draw.occasion, share.draw.occasion.rollout)]


def _key(rank: int, occasion: Occasion, rollout: int) -> object:
    return rank, occasion.site, occasion.after, rollout


def _laid_out(rollouts: dict[int, Rollout], position: int, keeps_ended_rows: bool) -> Iterator[DrawnRows]:
    start = 0
    for rank, rollout in rollouts.items():
        if draw := rollout.get(position, rollout.get(0) if keeps_ended_rows else None):
            yield DrawnRows(rank, slice(start, start := start + draw.value.shape[0]), draw)
