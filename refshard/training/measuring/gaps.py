"""One tensor in both runs: how far apart they are, piece by piece, and how far rounding moves it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array, dtype_name
from refshard.numerics.noise import MARGIN, distance, magnitude
from refshard.numerics.rounding import smallest_step, unit_roundoff
from refshard.training.following import nearest_reduction
from refshard.training.matching.wholes import Parts, Whole
from refshard.training.measuring.exact import ExactMismatch, absent_gradient, lost_update, other_counts, other_settings
from refshard.training.pieces import Piece, assemble, copies, is_covered, ranks_of
from refshard.training.records.schema import START
from refshard.training.regions import covered
from refshard.training.runs import Runs

STATE = "optimizer-state"
_MOSTLY_AGREED = 0.25


class Sides(NamedTuple):
    """What the reference has, and the candidate's pieces of it. A parameter is compared by its change."""

    expected: Array
    pieces: list[Piece]
    before: Array | None = None
    factors: Mapping[int, float] = {}
    """For some ranks, a factor that all their gradients are off by, and which is to be divided out."""

    def actual(self, piece: Piece) -> Array:
        values = piece.load()
        if piece.ranks[0] in self.factors:
            values = np.asarray(values / self.factors[piece.ranks[0]])
        return values if self.before is None else np.asarray(values - piece.region.take(self.before))


class PieceGap(NamedTuple):
    """One piece's error, with its size and its noise, all as 2-norms."""

    ranks: tuple[int, ...]
    error: float
    size: float
    noise: float
    share: float
    """Its share of an error that is spread evenly: the square root of its fraction of the elements."""


class Drift(NamedTuple):
    """Replicas that are not equal bit for bit."""

    ranks: tuple[int, ...]
    distance: float
    fraction: float
    """The fraction of their elements that are unequal."""


@dataclass(frozen=True, eq=False)
class Gap:
    """The distance between the runs in one gradient, parameter, buffer or tensor of state, at one step."""

    whole: Whole
    kind: str
    step: int
    key: str = ""
    """The name of a tensor of the optimizer's state."""
    dtype: str = "float32"
    """The narrower of the two runs' dtypes."""
    size: float = 0.0
    is_finite: bool = True
    """Whether the reference's tensor is finite."""
    pieces: tuple[PieceGap, ...] = ()
    lacking: tuple[PieceGap, ...] = ()
    """The elements for which no rank has a gradient."""
    drift: Drift | None = None
    reduced_error: float | None = None
    """Where replicas differ, the error of their sum or mean."""
    mismatch: ExactMismatch | None = None
    """A difference that no rounding can make."""
    has_moved: bool = False
    """Whether the candidate's parameter changed at all, or its state is other than zero."""
    value_size: float = 0.0
    noise: float = 0.0
    """The furthest that the tensor moved in any disturbed run of the reference."""
    jitter: float = 0.0
    """How far it moved in the first disturbed run, which tips no ties."""
    overflows_under_jitter: bool = False
    """Whether a further run has a NaN or an infinity in it. The noise is then only that of the other elements."""
    least_relative_noise: float = 0.0
    slack: float = 0.0
    """An allowance that comes from the dtype or from the gradients' own rounding, and takes no margin."""

    def allowance(self, piece: PieceGap) -> float:
        noise = max(piece.noise, self.noise * piece.share, self.least_relative_noise * piece.size)
        return MARGIN * noise + self.slack * max(piece.share, piece.size / self.size if self.size else 0)

    @cached_property
    def whole_allowance(self) -> float:
        return self.allowance(PieceGap((), 0, self.size, self.noise, 1))

    @cached_property
    def wrong(self) -> list[PieceGap]:
        return [piece for piece in self.pieces + self.lacking if piece.error > self.allowance(piece)]

    @property
    def differs(self) -> bool:
        return bool(self.wrong or (self.mismatch and not self.mismatch.is_harmless))

    @cached_property
    def error(self) -> float:
        """The worst piece's error, scaled to be as many times `whole_allowance` as it is that piece's allowance."""
        ratios = [(piece.error, self.allowance(piece)) for piece in self.pieces + self.lacking]
        return max((error * (self.whole_allowance / own if own else 1) for error, own in ratios), default=0.0)

    @property
    def ranks(self) -> tuple[int, ...]:
        wrong = tuple(sorted({rank for piece in self.wrong for rank in piece.ranks}))
        return wrong or (self.mismatch.ranks if self.mismatch else ())


class Tensor:
    """One parameter or buffer in every run."""

    def __init__(self, runs: Runs, whole: Whole) -> None:
        self._runs, self.whole = runs, whole
        self.reference = whole.reference.in_run(runs.reference)
        self._disturbed = [(record, whole.reference.in_run(record)) for record in (*runs.jittered, *runs.tipped)]

    def sides(self, kind: str, step: int, key: str = "") -> Sides | None:
        """None if there is nothing to compare: no gradient in either run, or no values in one."""
        return self._sides(kind, step, key, self._whole(self.reference, kind, step, key))

    def _sides(self, kind: str, step: int, key: str, expected: Array | None) -> Sides | None:
        pieces = _pieces(self.whole.candidate, kind, step, key)
        if kind == "gradient" and expected is None and pieces:
            return Sides(np.zeros(self.whole.shape, np.float32), pieces)
        if expected is None or not (pieces or kind == "gradient"):
            return None
        if kind != "parameter":
            return Sides(expected, pieces)
        earlier = self.whole.candidate.values(step - 1)
        is_enough = self._runs.is_followed and is_covered(earlier)
        previous = None if is_enough else self._whole(self.reference, kind, step - 1, "")
        before = assemble(earlier, previous) if earlier else None
        start = before if self._runs.is_followed else previous
        with np.errstate(invalid="ignore"):
            return None if start is None or before is None else Sides(np.asarray(expected - start), pieces, before)

    def _whole(self, parts: Parts, kind: str, step: int, key: str) -> Array | None:
        pieces = _pieces(parts, kind, step, key)
        is_enough = pieces and (kind == "gradient" or is_covered(pieces))
        return assemble(pieces) if is_enough else None

    def gaps(self, last_step: int) -> Iterator[Gap]:
        """The tensor's gaps in all steps. Going tensor by tensor keeps only one in memory."""
        doubt: Array | None = None
        for step in range(1, last_step + 1):
            gradient, may_cancel = None, False
            if self.whole.kind == "parameter" and not self._has_overflowed(step):
                gradient, sides = self._measure("gradient", step)
            if gradient and sides:
                yield replace(gradient, mismatch=absent_gradient(self.whole, self.reference, step))
                if sides.pieces and (gradient.drift or not self._runs.is_followed):
                    own = _relative_doubt(sides)
                    doubt = own if doubt is None else np.maximum(doubt, own)
                # What is left of a Partial whose terms cancel depends on their order, and may be nothing.
                is_partial = any(piece.is_partial for piece in sides.pieces)
                may_cancel = is_partial and gradient.noise >= _MOSTLY_AGREED * gradient.size
            if self._is_stored_again(step) or step == last_step:
                yield from self._values(step, doubt, may_cancel, has_gradient=gradient is not None)
            yield from self._states(step)

    def _has_overflowed(self, step: int) -> bool:
        """Whether the reference's own gradient overflows in this step, and so says nothing of the candidate's."""
        runs = [self.reference, *(parts for record, parts in self._disturbed if step <= record.steps)]
        return any(update.has_overflowed or update.is_skipped for parts in runs for _, update in parts.updates(step))

    def _is_stored_again(self, step: int) -> bool:
        """Whether the tensor has new values in this step. A frozen one is stored once, and read once."""
        pieces = (*self.reference.values(step), *self.whole.candidate.values(step))
        return step == START + 1 or any(stored.step >= step for p in pieces for _, stored in p.terms)

    def _values(self, step: int, doubt: Array | None, may_cancel: bool, has_gradient: bool) -> Iterator[Gap]:
        gap, sides = self._measure(self.whole.kind, step)
        if gap is None or sides is None:
            return
        value_size = gap.size if sides.before is None else magnitude(sides.before)
        slack = unit_roundoff(gap.dtype) * 2 * (value_size + 4 * gap.size)
        slack += smallest_step(gap.dtype) * math.sqrt(sides.expected.size)
        if doubt is not None and sides.before is not None:
            slack += _moved_by(doubt, sides)
        mismatch = other_settings(self.whole.candidate, self.reference, step) if has_gradient else None
        if not mismatch and not may_cancel and self._is_update_steady(gap, sides, doubt):
            mismatch = lost_update((p.ranks, sides.actual(p), p.region.take(sides.expected)) for p in sides.pieces)
        yield replace(
            gap, value_size=value_size, slack=slack, mismatch=mismatch, is_finite=gap.is_finite or not has_gradient
        )

    def _is_update_steady(self, gap: Gap, sides: Sides, doubt: Array | None) -> bool:
        """Whether a parameter's update differs, and should be of one size in both runs: it is no product of noise."""
        error = max(piece.error for piece in gap.pieces)
        if sides.before is None or not error or sides.pieces[0].dtype != self.whole.first.stored.dtype:
            return False
        if self.whole.first.is_idle or self.whole.first.declared.is_optimized:
            return doubt is None or float(doubt.mean()) < _MOSTLY_AGREED
        return error > MARGIN * gap.jitter

    def _states(self, step: int) -> Iterator[Gap]:
        """The gaps in the optimizer's state, if both runs use one class.

        Two may keep different things under one key.
        """
        kinds = [
            {update.optimizer for _, update in parts.updates(step)} for parts in (self.reference, self.whole.candidate)
        ]
        if not kinds[0] or kinds[0] != kinds[1]:
            return
        if mismatch := other_counts(self.whole.candidate, self.reference, step):
            yield Gap(self.whole, STATE, step, "step", mismatch=mismatch)
        parts = self._runs.reference.step(step)
        kept = (parts[rank].states.get(part.held.name) for part in self.reference for rank in part.held.ranks)
        for key in dict.fromkeys(key for state in kept if state for key in state.tensors):
            if gap := self._measure(STATE, step, key)[0]:
                yield replace(gap, slack=smallest_step(gap.dtype) * math.sqrt(math.prod(self.whole.shape)))

    def _measure(self, kind: str, step: int, key: str = "") -> tuple[Gap | None, Sides | None]:
        theirs = self._whole(self.reference, kind, step, key)
        sides = self._sides(kind, step, key, theirs)
        if sides is None:
            return None, None
        others = (self._whole(parts, kind, step, key) for record, parts in self._disturbed if step <= record.steps)
        with np.errstate(invalid="ignore"):
            moves = [] if theirs is None else [np.asarray(other - theirs) for other in others if other is not None]
        noises = list(map(magnitude, moves))
        largest = moves[int(np.argmax(noises))] if moves else None
        dtypes = [piece.dtype for piece in sides.pieces[:1] + _pieces(self.reference, kind, step, key)[:1]]
        gap = Gap(
            self.whole,
            kind,
            step,
            key,
            max(map(dtype_name, dtypes), key=unit_roundoff),
            magnitude(sides.expected),
            bool(np.isfinite(sides.expected).all()),
            noise=max(noises, default=0.0),
            jitter=noises[0] if noises else 0.0,
            overflows_under_jitter=kind == "gradient" and not all(np.isfinite(move).all() for move in moves),
        )
        return self._with_pieces(gap, sides, largest), sides

    def _with_pieces(self, gap: Gap, sides: Sides, move: Array | None) -> Gap:
        pieces, drifts, has_moved = [], [], False
        for first, *others in copies(sides.pieces):
            region = first.region
            expected, values = region.take(sides.expected), sides.actual(first)
            size = gap.size if region.is_everything else magnitude(expected)
            noise = gap.noise if region.is_everything or move is None else magnitude(region.take(move))
            share = math.sqrt(region.size / sides.expected.size)
            pieces.append(measured := PieceGap(first.ranks, distance(values, expected), size, noise, share))
            has_moved = has_moved or bool(values.any())
            for piece in others:
                actual = sides.actual(piece)
                apart = 0.0 if np.array_equal(actual, values) else distance(actual, values)
                pieces.append(
                    measured._replace(ranks=piece.ranks, error=distance(actual, expected) if apart else measured.error)
                )
                if apart and piece.dtype == first.dtype:
                    drifts.append(Drift(first.ranks + piece.ranks, apart, float(np.mean(actual != values))))
        drift = max(drifts, key=lambda drift: drift.distance, default=None)
        drift = drift and drift._replace(ranks=tuple(sorted({rank for one in drifts for rank in one.ranks})))
        is_reducible = drift and gap.kind in ("gradient", STATE)
        reduced = distance(nearest_reduction(sides.pieces, sides.expected), sides.expected) if is_reducible else None
        lacking = self._lacking(sides) if gap.kind == "gradient" else ()
        return replace(
            gap, pieces=tuple(pieces), lacking=lacking, drift=drift, reduced_error=reduced, has_moved=has_moved
        )

    def _lacking(self, sides: Sides) -> tuple[PieceGap, ...]:
        if is_covered(sides.pieces):
            return ()
        lacking = ~covered(self.whole.shape, [piece.region for piece in sides.pieces])
        size, holders = magnitude(sides.expected[lacking]), ranks_of(self.whole.candidate.values(START))
        ranks = tuple(sorted(set(holders) - set(ranks_of(sides.pieces)))) or holders
        return (PieceGap(ranks, size, size, 0, math.sqrt(lacking.mean())),)


def _pieces(parts: Parts, kind: str, step: int, key: str) -> list[Piece]:
    return parts.gradients(step) if kind == "gradient" else parts.states(step, key) if key else parts.values(step)


def _relative_doubt(sides: Sides) -> Array:
    """For each element, how much of the gradient differs between the runs, from 0 to 1."""
    other = nearest_reduction(sides.pieces, sides.expected)
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(other - sides.expected) / (np.abs(other) + np.abs(sides.expected))))


def _moved_by(doubt: Array, sides: Sides) -> float:
    """How far gradients that agree can still move an update. Adam takes a full step on an element that is all noise."""
    changes = [sides.expected, *(sides.actual(piece) for piece in sides.pieces[:1])]
    largest = max(float(np.abs(change[np.isfinite(change)]).max(initial=0)) for change in changes)
    return largest * magnitude(np.minimum(2, 8 * doubt))
