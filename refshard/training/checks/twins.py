"""Data-parallel ranks that train on the same samples in the same step. The reference, fed those, would agree."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import distance
from refshard.text import format_ranks
from refshard.training.checks.epochs import CHANCE, RankEpoch, count_samples, epochs_of
from refshard.training.checks.replicas import given, grouped, inputs_of, same_model_sets
from refshard.training.comparison import TrainingFinding
from refshard.training.matching.held import digest
from refshard.training.matching.matcher import Matching
from refshard.training.records.reader import Record
from refshard.training.records.schema import ModuleCall

_MOST_STEPS = 20
_MOST_PAIRED = 16
"""The ranks of a set that are compared two by two."""
Rows = list[list[bytes]]
"""A hash of each sample in each step."""


class Twins:
    """Finds ranks with the same samples, unless they share out each sample's work, as in context parallelism."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._record = matching, matching.candidate
        self._steps = range(1, min(self._record.steps, _MOST_STEPS) + 1)
        self._rows: dict[int, Rows] = {}

    def find(self) -> TrainingFinding | None:
        sets = [ranks for ranks in same_model_sets(self._matching) if len(ranks) > 1]
        for ranks, why in itertools.chain.from_iterable(map(self._among, sets)):
            advice = "Give the sampler each rank's own number, or seed each rank's data differently."
            headline = f"{format_ranks(ranks)} train on the same samples"
            return TrainingFinding("samples", None, 1, ranks, headline, "same-samples", f"{why}\n{advice}")
        return None

    def has_one_batch(self, rank: int) -> bool:
        """Whether no step was seen to have other data than the first."""
        steps = ({digest(self._record.load(rank, one)) for one in given(self._record, rank, at)} for at in self._steps)
        first = next(steps)
        return all(other == first for other in steps)

    def rows(self, rank: int) -> Rows:
        if rank not in self._rows:
            self._rows[rank] = [_rows_of(self._record, rank, step) for step in self._steps]
        return self._rows[rank]

    def _among(self, ranks: Sequence[int]) -> Iterator[tuple[tuple[int, ...], str]]:
        record = self._record
        sharing = grouped(ranks, lambda rank: inputs_of(record, rank) or rank)
        for group in _several(sharing):
            for twins in _several(grouped(group, lambda rank: _computed(record, rank) or rank)):
                if not self._has_own_indices(twins[:2]):
                    yield twins, "They hold the same model and compute the same activations, so only one is of use."
        if self._is_repeating_meant:
            return
        noisy = [tuple(rank for rank in group if _has_drawn(record, rank)) for group in _several(sharing)]
        loaded = grouped([group[0] for group in sharing], self._loaded)
        pairs = list(itertools.combinations([group[0] for group in sharing][:_MOST_PAIRED], 2))
        near = (pair for pair in pairs if not self._has_indices(pair) and self._is_near(*pair))
        for group in itertools.chain(_several([*noisy, *loaded]), near):
            if all(map(self._does_all_the_work, group)):
                yield group, "They hold the same model, and their samples differ only by augmentation or noise."
        for pair in pairs:
            if not self._has_own_indices(pair) and (share := _overlap(*map(self.rows, pair))):
                yield pair, f"They hold the same model, and have {share:.0%} of each step's samples in common."

    @cached_property
    def _is_repeating_meant(self) -> bool:
        """Whether one rank has a sample several times in a step too, as in repeated augmentation."""
        reference = self._matching.reference
        firsts = [epochs[0][0] for epochs in epochs_of(reference).values()]
        batches = [_rows_of(reference, 0, 1), *(list(one.indices[: max(2, one.epoch.batch_size)]) for one in firsts)]
        return any(4 * len(set(batch)) <= 3 * len(batch) for batch in batches if batch)

    @cached_property
    def _first_epochs(self) -> list[dict[int, RankEpoch]]:
        return [{stream.rank: stream for stream in epochs[0]} for epochs in epochs_of(self._record).values()]

    def _loaded(self, rank: int) -> Hashable:
        return tuple(streams[rank].key if rank in streams else rank for streams in self._first_epochs) or rank

    def _has_indices(self, pair: Sequence[int]) -> bool:
        """Whether the samplers of both are known to index one dataset."""
        found = [[streams[rank] for rank in pair if rank in streams] for streams in self._first_epochs]
        return any(len(both) == 2 and both[0].dataset == both[1].dataset for both in found)

    def _has_own_indices(self, pair: Sequence[int]) -> bool:
        """Whether the two ranks' samplers give different indices. Equal rows are then duplicates in the dataset."""
        found = [[streams[rank] for rank in pair if rank in streams] for streams in self._first_epochs]
        counts = (count_samples(both) for both in found if len({stream.key for stream in both}) == 2)
        return self._has_indices(pair) and any(handed - different < 2 for handed, different in counts)

    def _is_near(self, first: int, second: int) -> bool:
        """Whether two ranks have the same labels in every step, and inputs far closer than those of two steps."""
        record, inputs, labels = self._record, list[list[Array]](), set()
        for step in self._steps:
            calls = [(rank, _first_call(record, rank, step)) for rank in (first, second)]
            if not all(call and call.targets for _, call in calls):
                return False
            targets = [record.load(rank, call.targets[0]) for rank, call in calls if call]
            if not np.array_equal(targets[0], targets[1]):
                return False
            labels.add(digest(targets[0]))
            inputs.append([max(_columns(record, rank, call), key=np.size) for rank, call in calls if call])
            # A target that is shaped like the input may be the noise itself, drawn from one seed.
            if inputs[-1][0].shape != inputs[-1][1].shape or inputs[-1][0].shape == targets[0].shape:
                return False
        spans = [
            (distance(ours.astype(float), theirs.astype(float)), distance(ours.astype(float), later.astype(float)))
            for (ours, theirs), (_, later) in itertools.pairwise(inputs)
            if ours.shape == later.shape
        ]
        is_changed = any(close for close, _ in spans)
        return is_changed and len(labels) > 2 and all(2 * close < far for close, far in spans)

    def _does_all_the_work(self, rank: int) -> bool:
        """Whether each module puts out as much for each sample as it does on one rank."""
        reference, names = self._matching.reference, self._matching.modules
        (shapes, ours), (wanted, theirs) = _work(self._record, rank), _work(reference, 0)
        ours = {names.translate(rank, module) or "": share for module, share in ours.items()}
        return reference.world_size == 1 and shapes == wanted and bool(theirs) and ours == theirs


def _several(groups: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    return [group for group in groups if len(group) > 1]


def _has_drawn(record: Record, rank: int) -> bool:
    part = record.step(1)[rank]
    return bool(part.drawn_to or part.random_modules)


def _computed(record: Record, rank: int) -> tuple[bytes, ...]:
    """A hash of each activation and unreduced gradient of the first steps; nothing, if some were left out."""
    parts = [record.step(step)[rank] for step in range(1, min(record.steps, 2) + 1)]
    pairs = ((activation.value, activation.gradient) for part in parts for activation in part.activations)
    tensors = [*dict.fromkeys(stored for pair in pairs for stored in pair if stored)]
    tensors += [stored for part in parts for stored in part.own_gradients.values()]
    return () if any(part.is_trimmed for part in parts) else tuple(digest(record.load(rank, one)) for one in tensors)


def _work(record: Record, rank: int) -> tuple[set[tuple[int, ...]], dict[str, Fraction]]:
    """The shapes of a sample, and the elements that each module puts out in step 1 for each that was fetched."""
    part = record.step(1)[rank]
    batches = [batch.tensors for batch in part.batches] or [call.arguments for call in part.calls]
    shapes = [max((one.shape for one in batch.values()), key=math.prod, default=()) for batch in batches]
    count, sizes = sum(shape[0] for shape in shapes if shape), Counter[str]()
    for activation in part.activations:
        if count and activation.point == "output" and activation.value.shape:
            sizes[activation.module] += math.prod(activation.value.shape)
    return {shape[1:] for shape in shapes}, {module: Fraction(size, count) for module, size in sizes.items()}


def _first_call(record: Record, rank: int, step: int) -> ModuleCall | None:
    calls = record.step(step)[rank].calls
    return next((call for call in calls if any(one.shape for one in call.arguments.values())), None)


def _columns(record: Record, rank: int, call: ModuleCall) -> list[Array]:
    """The arguments that have something for each sample."""
    count = max((one.shape for one in call.arguments.values() if one.shape), key=math.prod)[:1]
    return [record.load(rank, one) for one in call.arguments.values() if one.shape[:1] == count]


def _rows_of(record: Record, rank: int, step: int) -> list[bytes]:
    call = _first_call(record, rank, step)
    return [b"".join(map(digest, row)) for row in zip(*_columns(record, rank, call))] if call else []


def _overlap(ours: Rows, theirs: Rows) -> float:
    """The share of samples that both have in a step, if it is half or more and far above chance.

    Rows in the same place are left out: they may be a generator's output or a prompt, joined to each rank's samples.
    """
    shared = sum(
        len(set(own) & set(other) - {a for a, b in zip(own, other) if a == b}) for own, other in zip(ours, theirs)
    )
    total = max(sum(map(len, ours)), sum(map(len, theirs)))
    if not shared or 2 * shared < total:
        return 0
    rows = Counter(row for step in (*ours, *theirs) for row in step)
    pairs = sum(len(own) * len(other) for own, other in zip(ours, theirs))
    equal_elsewhere = sum(math.comb(count, 2) for count in rows.values()) - shared + 1
    expected = pairs * equal_elsewhere / max(1, math.comb(rows.total(), 2) - pairs)
    # Chernoff's bound on a Poisson count.
    is_sure = shared > expected and shared - expected - shared * math.log(shared / expected) < math.log(CHANCE)
    return shared / total if is_sure else 0
