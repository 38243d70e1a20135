"""Saying where a sharded tensor differs from what it should be, and the likely cause."""

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.rounding import unit_roundoff, widen
from refshard.text import format_ranks
from refshard_sim.oracle.assembly import Discrepancy, Sharded, first_index, show


def wrong_value(tensor: Sharded, expected: Array, wrong: Array) -> Discrepancy:
    """The discrepancy of a tensor whose value is not `expected` where `wrong` is true."""
    index = first_index(wrong)
    holders = tensor.holders(index)
    verb = "hold terms that reduce to" if len(tensor.terms) > 1 else "hold" if len(holders) > 1 else "holds"
    return Discrepancy(
        "wrong-value",
        f"{format_ranks(holders)} {verb} {show(tensor.value[index])} at global index {list(index)}, where "
        f"{show(expected[index])} is right ({wrong.sum():,} of {wrong.size:,} elements differ)."
        f"{likely_cause(tensor, expected)}",
        [rank for rank in tensor.shards if wrong[tensor.region(rank)].any()],
    )


def likely_cause(tensor: Sharded, expected: Array) -> str:
    """A sentence that names the mistake that would give these shards, or nothing if none of the usual ones would."""
    with np.errstate(all="ignore"):
        evidence = _Evidence(tensor, widen(expected))
        tests = evidence.overflowed, evidence.miscounted, evidence.unreduced, evidence.permuted, evidence.padded
        cause = next(filter(None, (test() for test in tests)), None)
    return f" Likely cause: {cause}." if cause else ""


class _Evidence:
    def __init__(self, tensor: Sharded, expected: Array) -> None:
        self._tensor = tensor
        self._expected = expected
        self._actual = widen(tensor.value)
        # A long sum that ranks split rounds otherwise than the whole one, by more than a few last places. Narrow
        # floats are summed in float32, so for them a few are enough. This names a cause, and decides no verdict.
        roundoff = unit_roundoff(tensor.form.dtype)
        self._tolerance = max(8 * roundoff, 256 * min(roundoff, unit_roundoff("float32")))

    def _close(self, first: Array, second: Array) -> bool:
        if first.shape != second.shape:
            return False
        scale = np.abs(second[np.isfinite(second)]).sum() / max(second.size, 1)
        return bool(np.allclose(first, second, rtol=self._tolerance, atol=self._tolerance * scale))

    def overflowed(self) -> str | None:
        if (np.isinf(self._actual) & np.isfinite(self._expected)).any():
            return f"an overflow of {self._tensor.form.dtype} in one rank's term, or in a sum of some of them"
        return None

    def miscounted(self) -> str | None:
        if not self._expected.any() or self._close(self._actual, self._expected):
            return None
        for count in range(2, max(self._tensor.layout.mesh.size, 2) + 1):
            if self._close(self._actual, self._expected * count):
                times = "twice" if count == 2 else f"{count} times"
                if self._tensor.layout.partials:
                    return f"a partial counted {times}, as when every rank holds the whole value of a P(sum)"
                return f"a partial counted {times}, or a mean taken over one shard in place of the whole"
            if self._close(self._actual * count, self._expected):
                return f"a sum divided by {count} once too often, as when P(avg) stands for P(sum)"
        terms = self._tensor.terms if self._tensor.layout.partials else []
        for position, term in enumerate(map(widen, terms)):
            if self._close(self._actual - term, self._expected):
                return f"a partial counted twice: the value is right without term {position}"
            if self._close(self._actual - term / 2, self._expected):
                return f"a partial counted twice: term {position} is double what it should be"
        return None

    def unreduced(self) -> str | None:
        if not self._tensor.layout.replica_dims or not self._expected.any():
            return None
        total = np.zeros_like(self._expected, np.result_type(self._expected, self._actual))
        for rank, shard in self._tensor.shards.items():
            total[self._tensor.region(rank)] += widen(shard)
        copies = [self._tensor.layout.mesh.shape[dim] for dim in self._tensor.layout.replica_dims]
        if any(self._close(total * size / np.prod(copies), self._expected) for size in {*copies, np.prod(copies)}):
            return "a partial that was never reduced: the replicas add up to the right value"
        return None

    def permuted(self) -> str | None:
        right = {rank: self._expected[self._tensor.region(rank)] for rank in self._tensor.shards}
        owners = {
            rank: next((other for other in right if self._close(widen(shard), right[other])), None)
            for rank, shard in self._tensor.shards.items()
            if not self._close(widen(shard), right[rank])
        }
        if owners and None not in owners.values():
            rank, owner = next(iter(owners.items()))
            return f"ranks permuted: rank {rank} holds the shard of rank {owner}"
        reordered = self._close(np.sort(self._actual, axis=None), np.sort(self._expected, axis=None))
        if reordered and not self._close(self._actual, self._expected):
            return "ranks permuted, or pieces joined in the wrong order: the values are right but out of place"
        return None

    def padded(self) -> str | None:
        zeros = self._actual == 0
        kept = self._actual[~zeros]
        if len(np.unique(kept)) < 2:  # Masks are all zeros and ones, however they went wrong.
            return None
        shifted = (self._actual != self._expected) & ~zeros
        if (zeros & (self._expected != 0)).any() and shifted.any() and np.isin(kept, self._expected).all():
            return "padding left in: zeros have pushed the right values out of place"
        return None
