"""The scores by which the ranks routed each token, so that a near tie falls in the reference as it did there.

One token that goes to another expert moves that expert's gradient far more than rounding does. The ranks' scores serve
only for the choice, and only where they are the reference's own but for rounding.
"""

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import MARGIN, assumed_noise
from refshard.training.matching.matcher import Matching
from refshard.training.runs import roundoff_of

FEATURES = 32
"""Of a router's input. They tell tokens apart where a few scores would not."""
_MOST_PAIRS = 2**26
"""Among more tokens than this allows, a few that go elsewhere are lost in the rounding."""


class Routes:
    def __init__(self, matching: Matching) -> None:
        self._record = matching.candidate
        self._tolerance = MARGIN * assumed_noise(max(map(roundoff_of, (matching.reference, matching.candidate))))
        self._known: dict[tuple[int, int], Array] = {}

    def scores_for(self, step: int, own: Array) -> Array:
        """`own` has a row of features and scores for each token. One that no rank has met keeps its scores."""
        known = self._rows(step, own.shape[1])
        if not 0 < len(known) * len(own) <= _MOST_PAIRS:
            return own[:, FEATURES:]
        ours, theirs = (np.nan_to_num(rows, posinf=0, neginf=0).astype(np.float64) for rows in (known, own))
        nearest = (np.square(ours).sum(axis=1) - 2 * theirs @ ours.T).argmin(axis=1)
        is_same = (np.isfinite(known[nearest]) == np.isfinite(own)).all(axis=1)
        for apart, size in zip(*(np.split(rows, [FEATURES], axis=1) for rows in (ours[nearest] - theirs, theirs))):
            is_same &= np.linalg.norm(apart, axis=1) <= self._tolerance * np.linalg.norm(size, axis=1)
        return np.where(is_same[:, None], known[nearest], own)[:, FEATURES:]

    def _rows(self, step: int, width: int) -> Array:
        if (step, width) not in self._known:
            parts = enumerate(self._record.step(step) if step <= self._record.steps else ())
            found = [self._record.load(rank, one) for rank, part in parts for one in part.choices]
            self._known = {key: rows for key, rows in self._known.items() if key[0] == step}
            self._known[step, width] = np.concatenate(
                [np.zeros((0, width)), *(one for one in found if one.shape[1] == width)]
            )
        return self._known[step, width]
