"""The ways in which one tensor can start wrongly: by how it got its values, and by those values."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array, as_dtype
from refshard.numerics.noise import assumed_noise, distance, fit, magnitude, working
from refshard.numerics.rounding import unit_roundoff
from refshard.text import format_indices, format_ranks
from refshard.training.comparison import relative
from refshard.training.matching.wholes import Basis, Parts, Whole
from refshard.training.pieces import Piece, copies, ranks_of
from refshard.training.records.reader import Record
from refshard.training.records.schema import START, StartOrigin
from refshard.training.regions import covered
from refshard.training.wording import format_place

FEW_ELEMENTS = 8
_SIGMAS = 6
_BY_CHANCE = 1e-7
"""The norms of two draws of n elements are r times apart about once in r**n."""
_LIKE_SPREAD = 1.25


class StartFault(NamedTuple):
    ranks: tuple[int, ...]
    cause: str
    text: str


class UnusedDraws:
    """The draws that a run made and did not keep."""

    def __init__(self, record: Record) -> None:
        draws = [(rank, draw) for rank, part in enumerate(record.start) for draw in part.unused_draws]
        self.sites = {draw.site for _, draw in draws}
        self.ranks_by_values = {draw.values: rank for rank, draw in reversed(draws)}


@dataclass(frozen=True)
class TensorStart:
    """One tensor's start in both runs."""

    whole: Whole
    nproc: int
    unused_in_reference: UnusedDraws
    unused_on_ranks: UnusedDraws

    @cached_property
    def pieces(self) -> list[Piece]:
        return self.whole.candidate.values(START)

    @cached_property
    def expected(self) -> Array:
        return self.whole.start()

    @cached_property
    def differing(self) -> list[Piece]:
        if all(part.basis is Basis.VALUES and len(part.held.ranks) == 1 for part in self.whole.candidate):
            return []
        dtype = self.whole.first.stored.dtype
        return [p for p in self.pieces if not _is_same(p.load(), p.region.take(self.expected), p.dtype, dtype)]

    @cached_property
    def theirs(self) -> StartOrigin | None:
        origins = list(_origins(self.whole.reference).values())
        return max(origins, key=lambda origin: origin.kinds != ("received",), default=None)

    @cached_property
    def ours(self) -> dict[int, StartOrigin]:
        """The origins on the ranks whose values differ, other than ranks that only received theirs."""
        origins = _origins(self.whole.candidate)
        ranks = (rank for rank in ranks_of(self.differing) if rank in origins)
        return {rank: origins[rank] for rank in ranks if origins[rank].kinds != ("received",)}

    @property
    def is_drawn(self) -> bool:
        origins = [self.theirs, *self.ours.values()]
        is_known = _origins(self.whole.candidate).keys() >= set(ranks_of(self.differing))
        return is_known and all(
            origin and "drawn" in origin.kinds and "loaded" not in origin.kinds for origin in origins
        )

    def faults(self) -> Iterator[StartFault]:
        """The tensor's faults, the most telling first."""
        if self.differing and self.theirs:
            yield from self._other_origins(self.theirs)
        yield from self._unequal_replicas()
        is_found = all(part.basis is Basis.VALUES for part in self.whole.candidate)
        if is_found and not (held := covered(self.whole.shape, [piece.region for piece in self.pieces])).all():
            if len(self.pieces) > 1 and len(copies(self.pieces)) == 1:
                text = (
                    f"Its shards are clones: every rank has the same part of it, and none holds {_describe_gap(held)}."
                )
                yield StartFault(ranks_of(self.pieces), "clones", text)
            text = f"No rank holds {_describe_gap(held)}: a shard is cut at the wrong place."
            yield StartFault(ranks_of(self.pieces), "missing", text)
        if self.differing:
            yield from filter(None, [self._never_set(), self._clones(), self._not_random(), self._other_spread()])

    def _unequal_replicas(self) -> Iterator[StartFault]:
        for first, *others in copies(self.pieces):
            values = first.load() if others else np.empty(0)
            if apart := [piece for piece in others if not _is_replica(piece, first, values)]:
                text = (
                    f"Its replicas start out different: {format_ranks(first.ranks)} and "
                    f"{format_ranks(ranks_of(apart))} should hold the same values, and do not.\nSeed them alike "
                    "before the model is built, or broadcast it."
                )
                yield StartFault(ranks_of([first, *apart]), "replicas-differ", text)

    def _other_origins(self, theirs: StartOrigin) -> Iterator[StartFault]:
        """Ranks that got the tensor in another way than the reference did."""
        for test in (self._is_unset, self._was_not_loaded, self._was_not_replaced, self._was_not_drawn):
            found = {rank: said for rank, origin in self.ours.items() if (said := test(origin, theirs))}
            if found:
                ranks = (rank for rank in ranks_of(self.differing) if rank in found or rank not in self.ours)
                yield StartFault(tuple(ranks), *next(iter(found.values())))
        holders = [self.unused_on_ranks.ranks_by_values.get(draw.values) for draw in theirs.draws]
        is_frozen = self.whole.kind == "parameter" and not self.whole.first.declared.is_optimized
        if is_frozen and holders and None not in holders and all(p.region.is_everything for p in self.differing):
            text = (
                f"It is not trained, and rank {holders[0]} had the reference's values{format_place(theirs.drawn_at)} "
                "until others took their place. Is it broadcast from the wrong rank?"
            )
            yield StartFault(ranks_of(self.differing), "not-loaded", text)

    def _is_unset(self, ours: StartOrigin, theirs: StartOrigin) -> tuple[str, str] | None:
        if ours.kinds != ("unset",):
            return None
        return "missing", "Its memory was never written there. After `to_empty`, initialise or load every tensor."

    def _was_not_loaded(self, ours: StartOrigin, theirs: StartOrigin) -> tuple[str, str] | None:
        is_loaded_there = "loaded" in ours.kinds or (ours.restored_at is not None and "loaded" not in theirs.kinds)
        if is_loaded_there or not ("loaded" in theirs.kinds or theirs.restored_at):
            return None
        return "not-loaded", (
            f"The reference loads it{format_place(theirs.restored_at)}, and there it is still {_describe(ours)}.\n"
            "Look for keys that a wrapper has prefixed, which `strict=False` passes over, and for a load that only "
            "some ranks do."
        )

    def _was_not_replaced(self, ours: StartOrigin, theirs: StartOrigin) -> tuple[str, str] | None:
        """The ranks keep a draw that the reference made too, and then replaced."""
        unused = self.unused_in_reference
        is_dropped = any(draw.site in unused.sites or draw.values in unused.ranks_by_values for draw in ours.draws)
        if not is_dropped or not {draw.site for draw in ours.draws}.isdisjoint(draw.site for draw in theirs.draws):
            return None
        return "not-loaded", (
            f"There it is still {_describe(ours)}. The reference replaces those values with others, "
            f"{_describe(theirs)}."
        )

    def _was_not_drawn(self, ours: StartOrigin, theirs: StartOrigin) -> tuple[str, str] | None:
        if ("loaded" in ours.kinds) <= ("loaded" in theirs.kinds) and ("drawn" in ours.kinds or not theirs.draws):
            return None
        cause = "missing" if ours.kinds == ("computed",) else "other-start"
        return cause, f"There it is {_describe(ours)}, and in the reference it is {_describe(theirs)}."

    def _never_set(self) -> StartFault | None:
        ranks, constant = ranks_of(self.differing), self.whole.first.constant
        if any(not np.isfinite(piece.load()).all() for piece in self.differing) and np.isfinite(self.expected).all():
            return StartFault(ranks, "not-finite", "It holds NaN or infinity. Was it initialised after `to_empty`?")
        if constant is not None and self.expected.size > 1:
            return StartFault(ranks, "other-start", f"In the reference it is {constant.real:g} throughout.")
        if any(piece.region.size >= FEW_ELEMENTS and np.ptp(piece.load()) == 0 for piece in self.differing):
            return StartFault(ranks, "missing", "It has one value throughout there, and not in the reference.")
        return None

    def _not_random(self) -> StartFault | None:
        """A fault if the values differ, and no draw of the ranks' own can explain that."""
        theirs, ranks = self.theirs, ranks_of(self.differing)
        if theirs and "drawn" not in theirs.kinds:
            how = f"In the reference it is {_describe(theirs)}, so no draw explains that."
        elif theirs and any(set(origin.draws) == set(theirs.draws) for origin in self.ours.values()):
            if self._is_fused_draw_reordered():
                return None
            how = f"Both runs make it from the same draw{format_place(theirs.drawn_at)}, in different ways."
        else:
            return None
        piece = self.differing[0]
        actual, expected = piece.load(), piece.region.take(self.expected)
        factor = fit(actual, expected)
        if actual.size > 1 and _is_same(actual, expected * factor, piece.dtype, self.whole.first.stored.dtype):
            return StartFault(ranks, "scaled", f"It is {factor:.4g} times the reference's. {how}")
        return StartFault(ranks, "other-start", how)

    def _is_fused_draw_reordered(self) -> bool:
        """Whether a fused weight has the reference's draw, dealt out in plain blocks. That is as good a start."""
        if not all(part.held.is_fused for part in self.whole.candidate):
            return False
        actual, expected = map(np.sort, self._samples(self.pieces))
        return _is_same(actual, expected, self.pieces[0].dtype, self.whole.first.stored.dtype)

    def _clones(self) -> StartFault | None:
        """Shards that are different parts of the tensor, and have the same values."""
        groups: dict[bytes, list[Piece]] = defaultdict(list)
        for first, *_ in copies(self.pieces):
            if first.region.size >= FEW_ELEMENTS // 2 and not first.region.is_everything:
                groups[first.load().reshape(-1)[: FEW_ELEMENTS // 2].tobytes()].append(first)
        for first, *others in groups.values():
            values, wanted = first.load(), first.region.take(self.expected)
            twins = [piece for piece in others if _is_clone(piece.load(), values)]
            if twins := [piece for piece in twins if not _is_clone(piece.region.take(self.expected), wanted)]:
                text = (
                    f"Its shards on {format_ranks(ranks_of([first, *twins]))} are clones: they are different parts of "
                    "it, and start with the same values.\nSeed each shard's draw differently, or draw the whole and "
                    "cut it."
                )
                return StartFault(ranks_of([first, *twins]), "clones", text)
        return None

    def _other_spread(self) -> StartFault | None:
        """A fault if the draw is too wide, narrow or shifted. A shard's own fan-in allows a factor of √ranks."""
        most = max(_LIKE_SPREAD, math.sqrt(self.nproc))
        one_by_one = [[piece] for piece in self.differing] if len(self.differing) > 1 else []
        for pieces in (self.differing, *one_by_one):
            if (ratio := self.spread(pieces, most)) != 1:
                text = f"It is drawn {ratio:.3g} times as wide as in the reference."
                return StartFault(ranks_of(pieces), "spread", text)
        actual, expected = self._samples(self.differing)
        shift, width = abs(actual.mean() - expected.mean()), max(actual.std(), expected.std())
        if actual.size >= FEW_ELEMENTS and shift > width * (0.5 + 2 * _SIGMAS / math.sqrt(actual.size)):
            text = f"It is drawn around {actual.mean():.3g}, and in the reference around {expected.mean():.3g}."
            return StartFault(ranks_of(self.differing), "spread", text)
        return None

    def spread(self, pieces: Sequence[Piece], most: float = 1.05) -> float:
        """The pieces' standard deviation over the reference's, or 1 if chance could bring it within `most`."""
        actual, expected = self._samples(pieces)
        if actual.size < FEW_ELEMENTS:
            ratio = relative(magnitude(actual), magnitude(expected)) or 1.0
            is_beyond_chance = abs(math.log(ratio)) > math.log(most) - math.log(_BY_CHANCE) / actual.size
            return ratio if is_beyond_chance else 1.0
        if not (actual.std() and expected.std()):
            return 1.0
        ratio = float(actual.std() / expected.std())
        return ratio if abs(math.log(ratio)) > math.log(most) + _SIGMAS / math.sqrt(actual.size) else 1.0

    def _samples(self, pieces: Sequence[Piece]) -> tuple[Array, Array]:
        firsts = [same[0] for same in copies(pieces)]
        pairs = [(piece.load().reshape(-1), piece.region.take(self.expected).reshape(-1)) for piece in firsts]
        actual, expected = (np.concatenate(side).real.astype(np.float64) for side in zip(*pairs))
        return actual, expected


def _origins(parts: Parts) -> dict[int, StartOrigin]:
    found = (
        (rank, part.held.record.start[rank].origins.get(part.held.name)) for part in parts for rank in part.held.ranks
    )
    return {rank: origin for rank, origin in found if origin}


def _describe(origin: StartOrigin) -> str:
    if "loaded" in origin.kinds:
        return f"loaded{format_place(origin.restored_at)}"
    if "drawn" in origin.kinds:
        return f"drawn at random{format_place(origin.drawn_at)}"
    return "never set" if origin.kinds == ("unset",) else "computed from constants"


def _is_same(actual: Array, expected: Array, *dtypes: str) -> bool:
    """Whether they are equal but for a cast, or for the last digit of a few elements computed in another order."""
    dtype = max(dtypes, key=unit_roundoff)
    roundoff = unit_roundoff(dtype)
    if len(set(dtypes)) > 1 and roundoff and expected.dtype.kind != "c":
        actual, expected = (working(values.astype(as_dtype(dtype))) for values in (actual, expected))
    return distance(actual, expected) <= min(assumed_noise(roundoff), max(roundoff / 4, 2e-5)) * magnitude(expected)


def _is_replica(piece: Piece, first: Piece, values: Array) -> bool:
    if piece.dtype == first.dtype:
        return np.array_equal(piece.load(), values, equal_nan=True)
    return _is_same(piece.load(), values, piece.dtype, first.dtype)


def _is_clone(first: Array, second: Array) -> bool:
    """Whether two shards come from one seed: the shorter is then the longer's beginning, but for its last numbers."""
    length = min(first.size, second.size)
    ours, theirs = first.reshape(-1)[:length], second.reshape(-1)[:length]
    return bool(np.count_nonzero((ours == theirs) & (ours != ours[0])) >= (length - 1) / 2)


def _describe_gap(held: Array) -> str:
    for dim in range(held.ndim):
        lacking = np.flatnonzero(~np.moveaxis(held, dim, 0).reshape(held.shape[dim], -1).any(axis=1))
        if len(lacking):
            return f"its indices {format_indices(lacking.tolist())} in dim {dim}"
    return f"{np.count_nonzero(~held):,} of its elements"
