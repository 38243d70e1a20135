"""The patterns that faults leave in a tensor and rounding does not, each tested against the values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import distance, fit
from refshard.text import format_ranks
from refshard.training.groups import Partition, format_groups
from refshard.training.measuring.gaps import Sides
from refshard.training.pieces import Piece, copies, ranks_of

_MOST_FACTORS = 4
FEW_ELEMENTS = 4
"""Below this, some factor fits any difference."""


class Explanation(NamedTuple):
    cause: str
    text: str


def is_near(factor: float, other: float, slack: float) -> bool:
    return abs(factor - other) <= abs(other) * slack


def divisors_of(
    partitions: Sequence[Partition], microbatches: int, reference_microbatches: int
) -> dict[int, list[str]]:
    """The numbers that a script has reason to divide by, each with a description of everything that it counts."""
    found: dict[int, list[str]] = {}
    for size in sorted({partition.size for partition in partitions}):
        alike = [partition for partition in partitions if partition.size == size]
        named = " and of ".join(partition.name for partition in alike if partition.name)
        found[size] = [f"the size of {named or 'the group of ' + format_ranks(alike[0].groups[0])}"]
    if microbatches > 1:
        found.setdefault(microbatches, []).append("the count of microbatches in a rank's step")
    if reference_microbatches not in (0, 1, microbatches):
        found.setdefault(reference_microbatches, []).append("the count of microbatches in the reference's step")
    return found


def name_factor(factor: float, divisors: Mapping[int, list[str]], slack: float) -> str | None:
    """`2 times`, with what 2 is; None unless the factor is one of the divisors, or one over it."""
    for size in sorted(divisors, key=lambda size: abs(abs(math.log(abs(factor) or 1)) - math.log(size))):
        what = f"{size} is {', and also '.join(divisors[size])}"
        if is_near(factor, size, slack):
            return f"{size} times the reference, and {what}: a division by it is missing, or a sum is taken twice"
        if is_near(factor, 1 / size, slack):
            return f"1/{size} of the reference, and {what}: it is divided by that once too often"
    return None


def list_factors(factors: Mapping[tuple[int, ...], float]) -> list[tuple[str, str]]:
    """The distinct factors, each with its ranks. One that is near 1 gets the digits that tell it from 1."""
    ranks_by_factor: dict[str, list[int]] = {}
    for ranks, factor in factors.items():
        digits = max(4, 2 - math.floor(math.log10(abs(factor - 1) or 1)))
        ranks_by_factor.setdefault(f"{factor:.{digits}g}", []).extend(ranks)
    return [(factor, format_ranks(ranks)) for factor, ranks in ranks_by_factor.items()][:_MOST_FACTORS]


def describe_scaling(factors: Mapping[tuple[int, ...], float]) -> Explanation:
    (first, ranks), *others = list_factors(factors)
    rest = "".join(f", {factor} times on {where}" for factor, where in others)
    return Explanation("scaled", f"It is {first} times the reference{f' on {ranks}{rest}' if others else ''}.")


@dataclass(frozen=True)
class Suspect:
    """A tensor that differs. `allowance` is the rounding of the whole of it, as a 2-norm."""

    sides: Sides
    wrong: list[Piece]
    size: float
    allowance: float
    partitions: Sequence[Partition]
    divisors: Mapping[int, list[str]]

    @cached_property
    def _wrong(self) -> set[Piece]:
        return set(self.wrong)

    @property
    def slack(self) -> float:
        return self.allowance / self.size if self.size else math.inf

    def explain(self) -> Explanation | None:
        tests: list[Callable[[], Explanation | None]] = [self._not_finite, self._zero]
        tests += [self._reduced, self.factor] if self._is_tiny else [self.factor, self._reduced]
        tests += [self._one_ranks_value, self._permuted, self._replicas]
        return next(filter(None, (test() for test in tests)), None)

    @property
    def _is_tiny(self) -> bool:
        return self.sides.expected.size < FEW_ELEMENTS

    def _expected(self, piece: Piece) -> Array:
        return piece.region.take(self.sides.expected)

    def _fits(self, actual: Array, piece: Piece, factor: float = 1.0) -> bool:
        """Whether a guess explains a piece: it must come within rounding, and remove most of the error."""
        expected = self._expected(piece)
        left = distance(actual, expected * factor)
        error = distance(self.sides.actual(piece), expected)
        return left <= self.allowance * abs(factor) and (left <= error / 2 or piece not in self._wrong)

    def _not_finite(self) -> Explanation | None:
        ranks = ranks_of(piece for piece in self.wrong if not np.isfinite(self.sides.actual(piece)).all())
        return Explanation("not-finite", f"It holds NaN or infinity on {format_ranks(ranks)}.") if ranks else None

    def _zero(self) -> Explanation | None:
        if not self.size:
            return Explanation("unexpected", "In the reference it is zero, or there is none.")
        if all(not self.sides.actual(piece).any() for piece in self.wrong):
            return Explanation("missing", f"It is zero on {format_ranks(ranks_of(self.wrong))}.")
        return None

    def factors(self) -> dict[Piece, float]:
        """For each wrong piece that is the reference's times a constant, that constant."""
        found = {piece: fit(self.sides.actual(piece), self._expected(piece)) for piece in self.wrong}
        return {piece: by for piece, by in found.items() if by and self._fits(self.sides.actual(piece), piece, by)}

    def factor(self) -> Explanation | None:
        factors = self.factors()
        if len(factors) < len(self.wrong):
            return None
        first = factors[self.wrong[0]]
        is_one = all(is_near(factor, first, self.slack) for factor in factors.values())
        if is_one and (named := name_factor(first, self.divisors, self.slack)):
            return Explanation("factor", f"It is {named}.")
        if self._is_tiny:
            return None
        return describe_scaling({piece.ranks: first if is_one else factor for piece, factor in factors.items()})

    def _reduced(self) -> Explanation | None:
        every = copies(self.sides.pieces)
        for partition in (*self.partitions, None):
            groups = [group for same in every for group in _split(same, partition)]
            if any(len(group) < 2 for group in groups):
                continue
            if all(map(self._are_equal, groups)):
                continue
            first = sum(map(self.sides.actual, groups[0]))
            factor = fit(np.asarray(first), self._expected(groups[0][0]))
            if self._is_tiny and not any(is_near(factor, whole, self.slack) for whole in (1, len(groups[0]))):
                continue
            if factor and all(self._fits(np.asarray(sum(map(self.sides.actual, g))), g[0], factor) for g in groups):
                return self._describe_reduction(groups, factor, partition)
        return None

    def _are_equal(self, pieces: Sequence[Piece]) -> bool:
        """Whether the pieces are copies.

        Those are no terms of a sum, even if they happen to add up to the reference.
        """
        first = self.sides.actual(pieces[0])
        return all(np.array_equal(self.sides.actual(piece), first) for piece in pieces[1:])

    def _describe_reduction(self, groups: list[list[Piece]], factor: float, partition: Partition | None) -> Explanation:
        ranks = format_groups(sorted({ranks_of(group) for group in groups}))
        is_whole_groups = partition is not None and {ranks_of(group) for group in groups} <= set(partition.groups)
        missing = f"an all-reduce over {partition.title if partition and is_whole_groups else 'those ranks'} is missing"
        if is_near(factor, len(groups[0]), self.slack):
            return Explanation("averaged", f"Averaged over {ranks} it equals the reference: {missing}.")
        result = "equals" if is_near(factor, 1, self.slack) else f"is {factor:.4g} times"
        return Explanation("summed", f"Summed over {ranks} it {result} the reference: {missing}.")

    def _one_ranks_value(self) -> Explanation | None:
        for source in (same[0] for same in copies(self.sides.pieces) if same[0] not in self._wrong):
            value = self._expected(source)
            if all(
                piece.region.lengths == source.region.lengths
                and distance(self.sides.actual(piece), value) <= self.allowance
                for piece in self.wrong
            ):
                text = (
                    f"It has the values of {format_ranks(source.ranks)} everywhere, where each rank has its own part."
                )
                return Explanation("one-rank", text)
        return None

    def _permuted(self) -> Explanation | None:
        firsts = [same[0] for same in copies(self.sides.pieces)]
        actual = np.sort(np.concatenate([self.sides.actual(piece).reshape(-1) for piece in firsts]))
        expected = np.sort(np.concatenate([self._expected(piece).reshape(-1) for piece in firsts]))
        error = math.hypot(*(distance(self.sides.actual(first), self._expected(first)) for first in firsts))
        # Any two large samples of one distribution are close once sorted, so the bar rises with their size.
        if (
            distance(actual, expected) <= min(self.allowance, error / math.sqrt(actual.size) / 2)
            and error > self.allowance
        ):
            return Explanation("permutation", "It has the reference's values in another order: a permutation.")
        return None

    def _replicas(self) -> Explanation | None:
        for first, *others in copies(self.sides.pieces):
            values = self.sides.actual(first)
            if apart := [piece for piece in others if distance(self.sides.actual(piece), values) > self.allowance]:
                right = ranks_of(piece for piece in (first, *others) if piece not in self._wrong)
                text = (
                    f"Its replicas drift apart: {format_ranks(first.ranks)} and {format_ranks(ranks_of(apart))} should "
                    "hold the same values, and do not."
                )
                return Explanation(
                    "replicas-differ", text + (f" It is right on {format_ranks(right)}." if right else "")
                )
        return None


def _split(same: Sequence[Piece], partition: Partition | None) -> list[list[Piece]]:
    groups: dict[object, list[Piece]] = {}
    for piece in same:
        groups.setdefault(partition and partition.group_of(piece.ranks[0])[0], []).append(piece)
    return list(groups.values())
