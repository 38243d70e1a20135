"""Whether what passes between modules agrees, where nothing says how ranks have shared it out.

Plain activations may be cut by batch, sequence, head or feature, in any order. Their values are therefore compared
sorted, or as even blocks, once replicas are set aside and, if need be, once groups of ranks are summed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import MARGIN, assumed_noise, distance, magnitude
from refshard.numerics.rounding import unit_roundoff
from refshard.training.comparison import relative
from refshard.training.groups import Partition
from refshard.training.matching.held import digest
from refshard.training.matching.names import ModuleNames, parent
from refshard.training.pieces import assemble, declared_pieces, declared_shape
from refshard.training.records.reader import Record
from refshard.training.records.schema import Activation, Stored
from refshard.training.runs import Runs

ByRank: TypeAlias = dict[tuple[int, ...], list[Array]]
"""A tensor at each call, for each rank, or for each mesh if it is a DTensor."""
_CHANCE = 0.25
_MOST_BLOCKS = 256


class PointKey(NamedTuple):
    module: str
    point: str
    path: str


@dataclass
class Point:
    """One module's input or output, at every call and on every rank of one run."""

    record: Record
    calls: dict[int, list[Activation]] = field(default_factory=lambda: defaultdict(list))

    @property
    def first(self) -> Activation:
        return next(iter(self.calls.values()))[0]

    def load(self, backward: bool) -> ByRank:
        grouped: dict[tuple[tuple[int, ...], int], list[tuple[int, Stored]]] = defaultdict(list)
        for rank, activations in self.calls.items():
            tensors = [activation.gradient if backward else activation.value for activation in activations]
            for at, stored in enumerate(filter(None, tensors)):
                grouped[(stored.sharding and stored.sharding.ranks) or (rank,), at].append((rank, stored))
        found: ByRank = defaultdict(list)
        for (ranks, _), members in grouped.items():
            is_complete = len(members) == len(ranks) and len({declared_shape(stored) for _, stored in members}) == 1
            if is_complete and (pieces := declared_pieces(self.record, members)):
                found[ranks].append(assemble(pieces))
        return found


def points_of(
    record: Record, step: int, order: Sequence[str], names: ModuleNames | None = None
) -> dict[PointKey, Point]:
    """In the order in which they first occur. With `names`, under the reference's names for their modules.

    `order` has the modules as the reference runs them. A module that pipeline stages share takes its input where its
    first layer is, and gives its output where its last is.
    """
    ends: dict[str, dict[str, str]] = {"input": {}, "output": {}}
    for module in order:
        above = module
        while above:
            above = parent(above)
            ends["input"].setdefault(above, module)
            ends["output"][above] = module
    parts = record.step(step) if step <= record.steps else []
    ran = [
        {own: names.translate(rank, own) if names else own for call in part.calls for own in call.modules}
        for rank, part in enumerate(parts)
    ]
    ran_here = [set(own.values()) for own in ran]
    ran_anywhere = set().union(*ran_here)
    points: dict[PointKey, Point] = {}
    for rank, part in enumerate(parts):
        for activation in part.activations:
            name = ran[rank].get(activation.module)
            end = ends.get(activation.point, {}).get(name or "")
            if name is not None and (end is None or end in ran_here[rank] or end not in ran_anywhere):
                points.setdefault(PointKey(name, activation.point, activation.path), Point(record)).calls[rank].append(
                    activation
                )
    return points


class Agreement(NamedTuple):
    """How a point compares. Gradients may agree up to a `factor`, since ranks scale their losses in many ways."""

    error: float
    allowance: float
    summed_over: Partition | None = None
    factor: float = 1.0
    cause: str = "unknown"
    detail: str = ""
    is_telling: bool = True
    """False if the reference's values are all zero, or are not finite."""

    @property
    def holds(self) -> bool:
        return self.error <= self.allowance


def distinct(by_rank: ByRank) -> list[Array]:
    return list({(array.shape, digest(array)): array for arrays in by_rank.values() for array in arrays}.values())


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.reshape(-1) for array in arrays])


def agreement(
    runs: Runs, expected: Point, actual: Point, jittered: Sequence[Point], backward: bool
) -> Agreement | None:
    """Compare one point in both runs. None if that cannot be done, as when one run pads its tensors."""
    reference, candidate = expected.load(backward), actual.load(backward)
    theirs = distinct(reference)
    if not theirs or not candidate:
        return None
    allowance = MARGIN * _noise(runs, expected, reference, [run.load(backward) for run in jittered])
    tried = [_compare(theirs, distinct(candidate), allowance, backward)]
    if tried[0] is None or not tried[0].holds:
        for partition, summed in _sums(candidate, runs.partitions):
            found = _compare(theirs, distinct(summed), allowance, backward)
            if found and found.holds:
                return found._replace(summed_over=partition)
            if found and found.cause == "offset" and tried[0] and tried[0].cause == "unknown":
                detail = f"is right once summed, but for its bias: an all-reduce over {partition.title} is missing"
                tried[0] = tried[0]._replace(cause="summed", detail=detail)
    is_telling = all(np.isfinite(array).any() and not np.isnan(array).any() for array in theirs)
    return tried[0] and tried[0]._replace(is_telling=is_telling and any(array.any() for array in theirs))


def unsummed_branch(
    runs: Runs, expected: Sequence[Point], actual: Sequence[Point], allowance: float
) -> Partition | None:
    """The groups over which a residual branch is right once summed. Each run gives a module's input and output."""
    branches = []
    for points in (expected, actual):
        inputs, outputs = (point.load(backward=False) for point in points)
        if _shapes(inputs) != _shapes(outputs):
            return None
        branches.append({ranks: list(map(np.subtract, arrays, inputs[ranks])) for ranks, arrays in outputs.items()})
    theirs = distinct(branches[0])
    # The branch is rounded as the whole output is.
    allowance *= relative(magnitude(_flat(distinct(expected[1].load(backward=False)))), magnitude(_flat(theirs)))
    for partition, summed in _sums(branches[1], runs.partitions) if allowance < _CHANCE else ():
        if (found := _compare(theirs, distinct(summed), allowance, may_scale=False)) and found.holds:
            return partition
    return None


def _shapes(by_rank: ByRank) -> dict[tuple[int, ...], list[tuple[int, ...]]]:
    return {ranks: [array.shape for array in arrays] for ranks, arrays in by_rank.items()}


def goes_with_its_values(expected: Point, actual: Point, allowance: float) -> bool:
    """Whether each gradient came back to the call whose values it belongs to. Their products show that."""
    products = []
    for point in (expected, actual):
        values, gradients = point.load(backward=False), point.load(backward=True)
        if _shapes(values) != _shapes(gradients):
            return True
        products.append(
            distinct({ranks: list(map(np.multiply, arrays, gradients[ranks])) for ranks, arrays in values.items()})
        )
    found = _compare(products[0], products[1], allowance, may_scale=True)
    return found is None or found.holds


def _noise(runs: Runs, point: Point, reference: ByRank, jittered: Sequence[ByRank]) -> float:
    values = _flat([array for arrays in reference.values() for array in arrays])
    others = [_flat([array for arrays in run.values() for array in arrays]) for run in jittered if run]
    measured = [relative(distance(other, values), magnitude(values)) for other in others if other.shape == values.shape]
    own = unit_roundoff(point.first.value.dtype)
    return max(*measured, own) if measured else assumed_noise(runs.roundoff) * bool(own)


def _sums(candidate: ByRank, partitions: Sequence[Partition]) -> Iterator[tuple[Partition, ByRank]]:
    for partition in partitions:
        groups = [[candidate[rank,] for rank in group if (rank,) in candidate] for group in partition.groups]
        groups = [group for group in groups if group]
        shapes = [{tuple(array.shape for array in arrays) for arrays in group} for group in groups]
        if (
            groups
            and all(len(group) == partition.size for group in groups)
            and all(len(shape) == 1 for shape in shapes)
        ):
            yield (
                partition,
                {(at,): [np.asarray(sum(terms)) for terms in zip(*group)] for at, group in enumerate(groups)},
            )


def _compare(theirs: list[Array], ours: list[Array], allowance: float, may_scale: bool) -> Agreement | None:
    expected, actual = _flat(theirs), _flat(ours)
    if actual.size % expected.size:
        return None
    repeats = actual.size // expected.size
    size = magnitude(expected) * math.sqrt(repeats)
    factor = relative(magnitude(actual), size)
    factor = factor if 0 < factor < math.inf else 1.0
    ascending, wanted = np.sort(actual), np.repeat(np.sort(expected), repeats)
    is_same_shape = len(theirs) == 1 and all(array.shape == theirs[0].shape for array in ours)

    def error_after(scale: float) -> float | None:
        """The error once `scale` is divided out. None if sorting hides it: two large samples are close once sorted."""
        unordered = relative(distance(ascending / scale, wanted), size)
        is_telling = unordered * math.sqrt(expected.size) < _CHANCE
        if not is_same_shape and (is_telling or unordered > allowance):
            return unordered
        in_order = relative(_distance_as_blocks([array / scale for array in ours], theirs), size)
        return in_order if is_same_shape or in_order <= allowance else None

    scale = factor if may_scale else 1.0
    if (error := error_after(scale)) is None:
        return None
    found = Agreement(error, allowance, None, scale)
    if found.holds:
        return found
    if (left := error_after(factor)) is not None and left <= min(allowance, error / 2):
        return found._replace(cause="factor", detail=f"is {factor:.4g} times the reference's")
    if is_same_shape and _is_offset(ours[0] / scale - theirs[0], allowance * size):
        detail = "has the same offset in every row, as when a bias is added on every rank"
        return found._replace(cause="offset", detail=detail)
    unordered = relative(distance(ascending / scale, wanted), size)
    if unordered <= min(allowance, _CHANCE * error / math.sqrt(expected.size)):
        return found._replace(cause="permutation", detail="has the reference's values in another order")
    return found


def _distance_as_blocks(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The distance if each of our tensors is the nearest block of one of theirs, cut evenly along any dims."""
    nearest = []
    for own in ours:
        blocks = (block for whole in theirs for block in _blocks(whole, own.shape))
        nearest.append(
            min((distance(own, block) for block in itertools.islice(blocks, _MOST_BLOCKS)), default=math.inf)
        )
    return math.hypot(*nearest)


def _blocks(whole: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    if whole.ndim == len(shape) and all(own and full % own == 0 for own, full in zip(shape, whole.shape)):
        cuts = [[slice(at, at + own) for at in range(0, full, own)] for own, full in zip(shape, whole.shape)]
        yield from (np.asarray(whole[index]) for index in itertools.product(*cuts))


def _is_offset(gap: Array, allowance: float) -> bool:
    rows = gap.reshape(-1, gap.shape[-1] if gap.ndim else 1)
    return len(rows) > 1 and magnitude(rows - rows.mean(axis=0)) <= min(allowance, magnitude(rows) / 4)
