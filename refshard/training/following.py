"""The candidate's values, for a run of the reference that follows it.

The reference takes the candidate's weights before each step, and the candidate's gradients once it has recorded its
own. Each comparison then starts from equal inputs, and one step's rounding cannot grow into the next step's finding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import distance, working
from refshard.training.feeding import Feed
from refshard.training.matching.matcher import Matching
from refshard.training.matching.wholes import Part, Whole
from refshard.training.pieces import Piece, assemble, copies, declared_region, is_covered, layout_of
from refshard.training.records.schema import START, Stored
from refshard.training.regions import Region


def nearest_reduction(pieces: Sequence[Piece], expected: Array) -> Array:
    """The gradient that the candidate's optimizer uses. Some optimizers average or sum the ranks' copies themselves."""
    whole = np.empty_like(expected, order="C") if is_covered(pieces) else expected.copy()
    for first, *others in reversed(copies(pieces)):
        values = total = first.load()
        is_alike = True
        for piece in others:
            term = piece.load()
            total, is_alike = total + term, is_alike and np.array_equal(term, values)
        options = [values] if is_alike else [values, *(total / count for count in _divisors(1 + len(others)))]
        wanted = first.region.take(expected)
        first.region.put(whole, values if is_alike else min(options, key=lambda option: distance(option, wanted)))
    return whole


def _divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]


def _as_if_reordered(gradient: Array, pieces: Sequence[Piece]) -> Array:
    """The gradient, moved about as far as adding a Partial's terms in another order can move it.

    The reference gets our sum, but the ranks' optimizer makes its own. A disturbed run that steps on this one shows
    what that does to the update and the state, whatever the optimizer.
    """
    for piece, *_ in copies([piece for piece in pieces if piece.is_partial]):
        total, rounding = piece.region.take(gradient), piece.rounding_of_sum()
        # Every element grows, so that its square surely moves. Where the terms cancel, the sign may change too.
        grown = total + np.where(total == 0, 1, np.sign(total)) * rounding
        piece.region.put(gradient, np.where(np.abs(total) < 2 * rounding, -grown, grown))
    return gradient


@dataclass(frozen=True)
class Following:
    """What a run of the reference takes over from the candidate."""

    matching: Matching
    left_alone: frozenset[str] = frozenset()
    """Tensors that start otherwise, though no draw explains that. Taking them over would hide it."""
    feed: Feed | None = None


class Leader:
    """What one rank of the reference is to take over. Each answer has the shape of the rank's own tensor."""

    def __init__(self, following: Following, rank: int, is_disturbed: bool) -> None:
        self._candidate, self._rank, self._is_disturbed = following.matching.candidate, rank, is_disturbed
        self._late: dict[int, list[set[str]]] = {}
        self._parts: dict[str, tuple[Whole, Part]] = {
            part.held.name: (whole, part)
            for whole in following.matching.wholes
            for part in whole.reference
            if rank in part.held.ranks and whole.candidate and whole.name not in following.left_alone
        }

    def is_late(self, name: str, step: int) -> bool:
        """Whether any rank got this parameter's new value only during the next forward pass."""
        if name not in self._parts or not START < step <= self._candidate.steps:
            return False
        if step not in self._late:
            self._late[step] = [set(part.late) for part in self._candidate.step(step)]
        helds = (part.held for part in self._parts[name][0].candidate)
        return any(held.name in self._late[step][rank] for held in helds for rank in held.ranks)

    def is_skipped(self, names: Sequence[str], step: int) -> bool | None:
        """Whether a gradient scaler skipped the update of these parameters. None if the candidate made none."""
        wholes = (self._parts[name][0] for name in names if name in self._parts and step <= self._candidate.steps)
        updates = next(filter(None, (whole.candidate.updates(step) for whole in wholes)), None)
        return None if updates is None else any(update.is_skipped for _, update in updates)

    def value(self, name: str, step: int, stored: Stored, own: Array) -> Array | None:
        """The candidate's value of a tensor after a step, or None if the rank is to keep its own."""
        if name not in self._parts or step > self._candidate.steps:
            return None
        whole, part = self._parts[name]
        pieces = whole.candidate.values(step)
        is_unchanged = all(theirs.step < step for piece in pieces for _, theirs in piece.terms)
        if not pieces or (step != START and is_unchanged and (whole.kind == "buffer" or stored.step < step)):
            return None
        if not whole.first.declared.persistent and not _are_replicas_equal(pieces):
            return None
        region = part.region.narrowed(declared_region(self._rank, stored))
        return _cut(assemble(pieces, None if pieces[0].region.is_everything else _spread(own, region)), own, region)

    def gradient(self, name: str, step: int, stored: Stored, own: Array) -> Array | None:
        if name not in self._parts or step > self._candidate.steps:
            return None
        whole, part = self._parts[name]
        pieces = whole.candidate.gradients(step)
        if not pieces:
            return None
        region = part.region.narrowed(declared_region(self._rank, stored))
        gradient = nearest_reduction(pieces, _spread(own, region))
        values = _cut(_as_if_reordered(gradient, pieces) if self._is_disturbed else gradient, own, region)
        if stored.sharding and stored.sharding.placements:
            layout = layout_of(stored.sharding)
            coordinate = layout.mesh.coordinate(self._rank) or ()
            if any(op == "sum" and coordinate[dim] for dim, op in layout.partials.items()):
                return np.zeros_like(values)
        return values


def _are_replicas_equal(pieces: Sequence[Piece]) -> bool:
    return all(np.array_equal(other.load(), first.load()) for first, *others in copies(pieces) for other in others)


def _spread(own: Array, region: Region) -> Array:
    if region.is_everything:
        return working(region.trim(own))
    whole = np.zeros(region.shape, working(own[:0] if own.ndim else own).dtype)
    region.put(whole, region.trim(own))
    return whole


def _cut(whole: Array, own: Array, region: Region) -> Array:
    if region.is_everything and own.shape == whole.shape:
        return whole
    local = working(own).copy()
    region.trim(local)[...] = region.take(whole)
    return local
