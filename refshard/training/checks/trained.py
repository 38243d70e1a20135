"""The weights that the runs had after a step, and how a saved tensor differs from them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array, as_dtype, is_floating
from refshard.numerics.noise import distance, fit, magnitude, working
from refshard.numerics.rounding import beyond, smallest_step, unit_roundoff
from refshard.text import format_ranks
from refshard.training.alignment import Alignment
from refshard.training.comparison import relative
from refshard.training.matching.wholes import Whole
from refshard.training.pieces import Piece, assemble, copies, ranks_of
from refshard.training.records.schema import START
from refshard.training.regions import Region, covered
from refshard.training.wording import format_share

_SAMPLES = 16
_FEW = 0.1
"""Of the elements that a step moves in one run, this share may stay where it was in the other."""


class Saved(NamedTuple):
    """Saved values, as the elements of a whole tensor that they are taken for."""

    whole: Whole
    region: Region
    values: Array
    dtype: str
    """The narrower of the file's and the model's."""

    def is_far_from(self, expected: Array, slack: float = 0.0) -> Array:
        if np.array_equal(self.values, expected):
            return np.zeros(expected.shape, bool)
        tolerance = 2 * unit_roundoff(self.dtype) * np.abs(expected) + smallest_step(self.dtype) + slack
        return beyond(self.values, expected, tolerance)


class SavedDifference(NamedTuple):
    cause: str
    explanation: str
    ranks: tuple[int, ...] = ()
    """Those whose parts are affected, if the ranks share the tensor or its update."""
    as_of: int | None = None
    """The step whose values a stale part has."""


def taken_for(whole: Whole, region: Region, array: Array) -> Saved:
    dtypes = array.dtype.name, whole.first.stored.dtype, whole.candidate[0].held.stored.dtype
    return Saved(whole, region, working(region.trim(array)), max(dtypes, key=unit_roundoff))


def _sample(array: Array) -> Array:
    return array.reshape(-1)[:: max(1, array.size // _SAMPLES) | 1].copy()


@dataclass(frozen=True)
class Trained:
    """The weights after one step. The steps agree, so a file may rightly hold either run's values."""

    alignment: Alignment
    step: int

    def pieces(self, whole: Whole) -> list[Piece]:
        return whole.candidate.values(self.step)

    def of_reference(self, whole: Whole) -> Array | None:
        return _assembled(whole, whole.reference.in_run(self.alignment.runs.reference).values(self.step))

    def of_ranks(self, whole: Whole) -> Array | None:
        """The ranks' values, put together. None if the script ended before the last update reached the model."""
        return _assembled(whole, self.pieces(whole))

    def versions(self, whole: Whole) -> Iterator[Array]:
        return (values for read in (self.of_reference, self.of_ranks) if (values := read(whole)) is not None)

    def are_late(self, whole: Whole) -> bool:
        """Whether a rank's model got these weights only after the step."""
        parts = self.alignment.runs.candidate.step(self.step)
        return any(part.held.name in parts[rank].late for part in whole.candidate for rank in part.held.ranks)

    def at(self, step: int) -> "Trained":
        return Trained(self.alignment, step)

    def find(self, array: Array, in_parts: bool = False) -> Iterator[Saved]:
        """The tensors, or else the ranks' parts of them, that have just these values but for a cast."""
        index = self._parts if in_parts else self._wholes
        for whole, region, dtype in index.like(array):
            rounded = array.astype(dtype, copy=False)
            if any(np.array_equal(region.take(one).astype(dtype, copy=False), rounded) for one in self.versions(whole)):
                yield taken_for(whole, region, array)

    @cached_property
    def _of_floats(self) -> list[Whole]:
        dtypes = ((whole, as_dtype(whole.first.stored.dtype)) for whole in self.alignment.wholes)
        return [whole for whole, dtype in dtypes if is_floating(dtype) and 0 not in whole.shape]

    @cached_property
    def _wholes(self) -> "_Index":
        wholes = self._of_floats
        return _Index((one, Region.everything(one.shape), values) for one in wholes for values in self.versions(one))

    @cached_property
    def _parts(self) -> "_Index":
        pieces = ((whole, same[0]) for whole in self._of_floats for same in copies(self.pieces(whole)))
        return _Index((whole, piece.region, piece.load()) for whole, piece in pieces)

    def wrong_elements(self, saved: Saved) -> Array:
        """Those of the saved values that neither the reference nor any replica has."""
        whole, region = saved.whole, saved.region
        wrong = np.ones(region.lengths, bool)
        for values in self._every_version(whole):
            wrong &= saved.is_far_from(region.take(values))
            if not wrong.any():
                return wrong
        return wrong if self.of_ranks(whole) is not None else wrong & self._wrong_by_reference(saved)

    def _every_version(self, whole: Whole) -> Iterator[Array]:
        yield from self.versions(whole)
        replicas = copies(self.pieces(whole))
        for at in range(1, max(map(len, replicas), default=0)):
            if (values := _assembled(whole, [same[at % len(same)] for same in replicas])) is not None:
                yield values

    def _wrong_by_reference(self, saved: Saved) -> Array:
        """The wrong elements, by the reference's values and loosely, when the ranks' last update was never recorded."""
        whole, previous = saved.whole, self.at(max(START, self.step - 1))
        found = self.of_reference(whole), previous.of_reference(whole), previous.of_ranks(whole)
        if found[0] is None or found[1] is None or found[2] is None:
            return np.zeros(saved.region.lengths, bool)
        now, before, own_before = (saved.region.take(values) for values in found if values is not None)
        start = own_before if self.alignment.runs.is_followed else before
        has_moved = saved._replace(values=(now + start) / 2).is_far_from(start)
        is_stale = has_moved & (saved.values.astype(saved.dtype) == own_before.astype(saved.dtype))
        if is_stale.sum() > _FEW * has_moved.sum():
            return np.asarray(is_stale)
        reach = np.abs(now - start).max(initial=0) + np.abs(before - own_before).max(initial=0)
        return saved.is_far_from(now, 4 * float(reach))

    def difference(self, saved: Saved, wrong: Array) -> SavedDifference:
        mask = np.zeros(saved.whole.shape, bool)
        saved.region.put(mask, wrong)
        ranks = self.owners(saved.whole, mask)
        subject = f"The part of {format_ranks(ranks)}" if ranks else "It" if mask.all() else "A part of it"
        for step in range(self.step - 1, START - 1, -1):
            earlier = self.at(step).of_ranks(saved.whole)
            if earlier is not None and not saved.is_far_from(saved.region.take(earlier))[wrong].any():
                when = "before training" if step == START else f"after step {step}"
                return SavedDifference("stale", f"{subject} is as it was {when}.", ranks, step)
        if not saved.values[wrong].any():
            return SavedDifference("missing", f"{subject} is zeros.", ranks)
        expected = self.of_ranks(saved.whole)
        expected = next(self.versions(saved.whole)) if expected is None else expected
        own = saved.region.take(expected)
        if not saved._replace(values=np.sort(saved.values, None)).is_far_from(np.sort(own, None)).any():
            return SavedDifference(
                "misplaced", "It has the right values in another order, as after a wrong gather.", ranks
            )
        if other := next(self.find(saved.values.astype(saved.dtype)), None):
            return SavedDifference("misplaced", f"It has the values of {other.whole.name}.", ranks)
        if unit_roundoff(saved.dtype) < unit_roundoff("float16") and np.isin(saved.values[wrong], expected).all():
            return SavedDifference("misplaced", f"{subject} has the values of another part.", ranks)
        factor = fit(saved.values, own)
        if distance(saved.values, factor * own) < 16 * unit_roundoff(saved.dtype) * magnitude(saved.values):
            return SavedDifference("scaled", f"It is {factor:.4g} times the trained weights.", ranks)
        share = format_share(min(relative(distance(saved.values, own), magnitude(own)), 1e6))
        return SavedDifference("unknown", f"{subject} differs, so that it is off by {share}.", ranks)

    def owners(self, whole: Whole, mask: Array) -> tuple[int, ...]:
        """The ranks that hold these elements or, where all hold all, that update them. None, if that is every rank."""
        for pieces in (self.pieces(whole), whole.candidate.gradients(self.step)):
            ranks = ranks_of(piece for piece in pieces if piece.region.take(mask).any())
            if 0 < len(ranks) < self.alignment.runs.candidate.world_size:
                return ranks
        return ()


def _assembled(whole: Whole, pieces: list[Piece]) -> Array | None:
    is_enough = pieces and covered(whole.shape, [piece.region for piece in pieces]).all()
    return assemble(pieces) if is_enough else None


class _Index:
    """Tensors by a few of their values, so that a model of many tensors is not searched once for each."""

    def __init__(self, tensors: Iterable[tuple[Whole, Region, Array]]) -> None:
        self._samples = [(whole, region, _sample(values)) for whole, region, values in tensors]
        self._dtypes = {whole.first.stored.dtype for whole, _, _ in self._samples}
        self._tables: dict[str, dict[object, dict[object, tuple[Whole, Region]]]] = {}

    def like(self, array: Array) -> Iterator[tuple[Whole, Region, str]]:
        """Tensors that may equal the array, each with the dtype to compare in. Master weights are saved wider."""
        own = array.dtype.name
        for dtype in (own, *(name for name in self._dtypes if unit_roundoff(name) > unit_roundoff(own))):
            for whole, region in self._table(dtype).get(_key(array.shape, _sample(array), dtype), {}).values():
                if dtype in (own, whole.first.stored.dtype):
                    yield whole, region, dtype

    def _table(self, dtype: str) -> dict[object, dict[object, tuple[Whole, Region]]]:
        if dtype not in self._tables:
            table = self._tables[dtype] = defaultdict(dict)
            for whole, region, sample in self._samples:
                table[_key(region.lengths, sample, dtype)][whole, region.key] = whole, region
        return self._tables[dtype]


def _key(shape: tuple[int, ...], sample: Array, dtype: str) -> object:
    return shape, sample.astype(as_dtype(dtype)).tobytes()
