"""Putting ranks' snapshots together into the tensor that they stand for, or saying why they stand for none."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from refshard.dtypes import DTYPES, Array, DType, accumulator
from refshard.errors import RefshardError
from refshard.layout.shard_order import encode_order
from refshard.numerics.operand import Operand
from refshard.numerics.rounding import unequal
from refshard.text import format_ranks, format_shape
from refshard_sim.bridge.snapshots import Form, Snapshot, layout_for


class Discrepancy(RefshardError):
    """Shards contradict one another, their layout, or the value that they should stand for."""

    def __init__(self, kind: str, message: str, ranks: list[int]) -> None:
        super().__init__(message)
        self.kind = kind
        self.ranks = tuple(sorted(ranks))

    def restated(self, before: str = "", after: str = "") -> "Discrepancy":
        """The same discrepancy, with text around its message."""
        return Discrepancy(self.kind, f"{before}{self}{after}", list(self.ranks))


@dataclass(frozen=True)
class _Part:
    shape: tuple[int, ...]
    region: tuple[Any, ...]
    term: tuple[int, ...]
    """Which term of a Partial it belongs to."""
    original: int
    """The first rank that holds the same part."""


@lru_cache(maxsize=1024)
def _parts(form: Form) -> dict[int, _Part]:
    layout = layout_for(form)
    originals: dict[tuple[int, ...], int] = {}
    parts = {}
    for rank, coordinate in zip(layout.mesh.members, np.ndindex(layout.mesh.shape)):
        runs = layout.runs(rank)
        if all(len(run) == 1 for run in runs):
            region: tuple[Any, ...] = (*(slice(run.start, run.stop) for (run,) in runs), ...)
        else:
            region = np.ix_(*layout.indices(rank))
        holding = tuple(at for dim, at in enumerate(coordinate) if dim not in layout.replica_dims)
        term = tuple(coordinate[dim] for dim in layout.partials)
        parts[rank] = _Part(layout.local_shape(rank), region, term, originals.setdefault(holding, rank))
    return parts


class Sharded:
    """One tensor, as the ranks of `anchor`'s mesh saw it. Raises `Discrepancy` if metadata or shapes don't fit."""

    def __init__(self, snapshots: Mapping[int, Snapshot], anchor: int) -> None:
        self.form = snapshots[anchor].form
        self.layout = layout_for(self.form)
        self._parts = _parts(self.form)
        self._snapshots = {rank: snapshots[rank] for rank in self._parts}
        self.gap = next((snapshot.gap for snapshot in self._snapshots.values() if snapshot.gap), None)
        self._check_metadata()
        self._check_shapes()

    def _check_metadata(self) -> None:
        if all(snapshot.form == self.form for snapshot in self._snapshots.values()):
            return
        views = group_ranks({rank: snapshot.form.describe(True) for rank, snapshot in self._snapshots.items()})
        if len(views) == 1:  # They differ only in what does not bear on the meaning.
            return
        message = "ranks disagree on what the tensor is: " + "; ".join(
            f"{view} on {format_ranks(ranks)}" for view, ranks in views.items()
        )
        if len({snapshot.form.shape for snapshot in self._snapshots.values()}) > 1:
            message += ". Likely cause: from_local takes shards to be even, unless it is given shape= and stride="
        raise Discrepancy("metadata-differs", f"{message}.", minority(views))

    def _check_shapes(self) -> None:
        held = {rank: snapshot.shape for rank, snapshot in self._snapshots.items()}
        misfits = [rank for rank, part in self._parts.items() if held[rank] != part.shape]
        if misfits:
            rank = misfits[0]
            others = f" ({format_ranks(misfits[1:])} too)" if misfits[1:] else ""
            raise Discrepancy(
                "wrong-shape",
                f"rank {rank} holds a shard of shape {format_shape(held[rank])} where {self.form} gives it "
                f"{format_shape(self._parts[rank].shape)}{others}.{self._cause_of_misfit(held, misfits)}",
                misfits,
            )
        for rank, snapshot in self._snapshots.items():
            if snapshot.dtype != self.form.dtype:
                message = f"rank {rank} holds a {snapshot.dtype} shard of a {self.form.dtype} tensor."
                raise Discrepancy("metadata-differs", message, [rank])

    def _cause_of_misfit(self, held: dict[int, tuple[int, ...]], misfits: list[int]) -> str:
        other_reading = encode_order(self.layout)
        if all(shape == other_reading.local_shape(rank) for rank, shape in held.items()):
            return f" The shards fit only torch's other reading of these placements, {other_reading} left to right."
        if sorted(held.values()) == sorted(part.shape for part in self._parts.values()):
            return " Likely cause: ranks permuted, or uneven pieces dealt in another order. The short ones come last."
        if not self.gap and all(is_padded(self.shards[rank], self._parts[rank].shape) for rank in misfits):
            return " Likely cause: padding left in."
        return ""

    @cached_property
    def shards(self) -> dict[int, Array]:
        """Each rank's local values."""
        return {
            rank: np.frombuffer(snapshot.data, DTYPES[snapshot.dtype]).reshape(snapshot.shape)
            for rank, snapshot in self._snapshots.items()
        }

    def check_replicas(self) -> None:
        """Raise `Discrepancy` if ranks that should hold the same values do not."""
        odd = [
            rank
            for rank, part in self._parts.items()
            if self._snapshots[rank].data != self._snapshots[part.original].data
            and unequal(self.shards[rank], self.shards[part.original]).any()
        ]
        if not odd:
            return
        original = self._parts[odd[0]].original
        differing = unequal(self.shards[odd[0]], self.shards[original])
        local = first_index(differing)
        index = [int(indices[at]) for indices, at in zip(self.layout.indices(original), local)]
        copies = {rank: self.shards[rank][local] for rank, part in self._parts.items() if part.original == original}
        views = group_ranks({rank: show(value) for rank, value in copies.items()})
        raise Discrepancy(
            "replicas-differ",
            f"replicas differ at global index {index}: "
            + "; ".join(f"{value} on {format_ranks(ranks)}" for value, ranks in views.items())
            + f" ({differing.sum():,} of the shard's {differing.size:,} elements differ).",
            minority(views),
        )

    def region(self, rank: int) -> tuple[Any, ...]:
        """The index that takes `rank`'s part from the whole."""
        return self._parts[rank].region

    def holders(self, index: tuple[int, ...]) -> list[int]:
        """The ranks that hold an element, or a term of it."""
        return [rank for rank in self._parts if all(at in own for at, own in zip(index, self.layout.indices(rank)))]

    @cached_property
    def terms(self) -> list[Array]:
        """The whole of each term of a Partial, or the one whole tensor. Of replicas, the first is taken."""
        terms: dict[tuple[int, ...], Array] = {}
        for rank, part in self._parts.items():
            if part.original != rank:
                continue
            if part.shape == self.form.shape and isinstance(part.region[-1], type(...)):
                terms[part.term] = self.shards[rank]
                continue
            if part.term not in terms:
                terms[part.term] = np.empty(self.form.shape, DTYPES[self.form.dtype])
            if self.shards[rank].size:
                terms[part.term][part.region] = self.shards[rank]
        return list(terms.values())

    @cached_property
    def operand(self) -> Operand:
        """The tensor as the rounding policy sees it."""
        if self.gap:
            return Operand([np.zeros(self.form.shape, DTYPES[self.form.dtype])], has_values=False)
        reduction = self.layout.pending_reduction() if len(self.terms) > 1 else ("sum", 1)
        return Operand(self.terms, *reduction, self.form.norm, self.layout.mesh.size)

    @property
    def is_rounded(self) -> bool:
        return bool(self.layout.partials) and self.operand.is_rounded

    @property
    def value(self) -> Array:
        return self.operand.value

    @property
    def spread(self) -> Array:
        return self.operand.spread


def replicated_form(form: Form, ranks: tuple[int, ...]) -> Form:
    """A plain tensor's form, as if each of `ranks` held a replica."""
    return form._replace(mesh_shape=(len(ranks),), ranks=ranks, placements="R")


def first_index(mask: Array) -> tuple[int, ...]:
    """The first place where `mask` is true."""
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def show(value: Any) -> str:
    """An element, with the digits that its dtype needs to tell it from its neighbours."""
    dtype: DType = np.asarray(value).dtype
    return str(np.asarray(value).astype(accumulator(dtype))[()])


def group_ranks(by_rank: Mapping[int, str]) -> dict[str, list[int]]:
    """The ranks that give each description."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(by_rank):
        groups.setdefault(by_rank[rank], []).append(rank)
    return groups


def minority(groups: Mapping[str, list[int]]) -> list[int]:
    """The ranks outside the largest group. Of equal groups, the first counts as largest."""
    largest = max(groups.values(), key=len)
    return sorted(rank for ranks in groups.values() if ranks is not largest for rank in ranks)


def is_padded(shard: Array, wanted: tuple[int, ...]) -> bool:
    """Whether a shard is larger than wanted only by trailing zeros."""
    if shard.ndim != len(wanted) or any(held < length for held, length in zip(shard.shape, wanted)):
        return False
    return bool(np.count_nonzero(shard) == np.count_nonzero(shard[tuple(map(slice, wanted))]))
