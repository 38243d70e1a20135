"""The scores by which the ranks routed each token, so that a near tie falls in the reference as it did there.

One token that goes to another expert moves that expert's gradient far more than rounding does. The ranks' scores serve
only for the choice, and only where they are the reference's own but for rounding.
"""

import itertools

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import MARGIN, assumed_noise
from refshard.training.matching.matcher import Matching
from refshard.training.runs import roundoff_of

FEATURES = 32
"""How many of a router's inputs are kept for each token, to tell tokens apart where scores alone would not."""
_MOST_PAIRS = 2**26
"""The most pairs of tokens to match. Among more, the few that go to another expert are lost in the rounding."""


class TokenRoutes:
    def __init__(self, matching: Matching) -> None:
        self._record = matching.candidate
        self._tolerance = MARGIN * assumed_noise(max(map(roundoff_of, (matching.reference, matching.candidate))))
        self._known: dict[tuple[int, int], list[Array]] = {}

    def scores_for(self, step: int, own: Array) -> Array:
        """The ranks' scores for the tokens in `own`, whose rows are features then scores.

        Unknown tokens keep theirs.
        """
        calls = self._calls(step, own.shape[1])
        if not 0 < sum(map(len, calls)) * len(own) <= _MOST_PAIRS:
            return own[:, FEATURES:]
        known = np.concatenate(calls, dtype=np.float64)
        ours, theirs = _finite(known), _finite(own)
        nearest = (np.square(ours).sum(axis=1) - 2 * theirs @ ours.T).argmin(axis=1)
        # Two uses of one token can be as near as rounding, so rows that keep the order of a rank's call go by that.
        for start, stop in itertools.pairwise(np.cumsum([0, *map(len, calls)])):
            if len(voters := np.flatnonzero((start <= nearest) & (nearest < stop))):
                offsets, votes = np.unique(nearest[voters] - voters, return_counts=True)
                offset = offsets[votes.argmax()]
                rows = np.arange(max(start - offset, 0), min(stop - offset, len(own)))
                is_whole = len(rows) == min(stop - start, len(own))
                if is_whole and self._are_same(known[rows + offset], own[rows]).all():
                    nearest[rows] = rows + offset
        return np.where(self._are_same(known[nearest], own)[:, None], known[nearest], own)[:, FEATURES:]

    def _are_same(self, known: Array, own: Array) -> Array:
        is_same = (np.isfinite(known) == np.isfinite(own)).all(axis=1)
        halves = (np.split(rows, [FEATURES], axis=1) for rows in (_finite(known) - _finite(own), _finite(own)))
        for apart, size in zip(*halves):
            is_same &= np.linalg.norm(apart, axis=1) <= self._tolerance * np.linalg.norm(size, axis=1)
        return np.asarray(is_same)

    def _calls(self, step: int, width: int) -> list[Array]:
        if (step, width) not in self._known:
            parts = enumerate(self._record.step(step) if step <= self._record.steps else ())
            found = [self._record.load(rank, one) for rank, part in parts for one in part.choices]
            self._known = {key: rows for key, rows in self._known.items() if key[0] == step}
            self._known[step, width] = [one for one in found if one.shape[1] == width]
        return self._known[step, width]


def _finite(rows: Array) -> Array:
    return np.nan_to_num(rows, posinf=0, neginf=0).astype(np.float64)
