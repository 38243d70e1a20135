"""Whether two runs saw the same samples, and paired them with the same labels, positions and masks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array
from refshard.training.comparison import Parting
from refshard.training.matching.held import digest
from refshard.training.matching.matcher import Matching
from refshard.training.matching.names import ModuleNames, parent
from refshard.training.pieces import declared_pieces
from refshard.training.records.reader import Record
from refshard.training.records.schema import ModuleCall, Stored
from refshard.training.wording import format_module

TARGET = "the loss's target"


class SeenCall(NamedTuple):
    """The data of one top-level call. The samples are its first tensor."""

    module: str
    tensors: dict[str, Array]
    turn: int
    """Which of its rank's calls it is."""

    @property
    def samples(self) -> Array:
        return next(iter(self.tensors.values()))


@dataclass(frozen=True)
class StepData:
    """What each run gave the model in one step, with copies on other ranks left out."""

    reference: list[SeenCall]
    candidate: list[SeenCall]

    @property
    def is_seen(self) -> bool:
        return bool(self.reference and self.candidate)

    @cached_property
    def has_same_samples(self) -> bool:
        ours, theirs = _unique(self.candidate), _unique(self.reference)
        if {array.shape[1:] for array in ours} == {array.shape[1:] for array in theirs} and _rows(ours) == _rows(
            theirs
        ):
            return True
        shapes = {array.shape[1:] for array in (*ours, *theirs)}
        if len(shapes) == 1 and shapes != {()}:
            # Rows of one length are padded alike. Counting values would take all one-hot rows for the same.
            return _varied_rows(ours) == _varied_rows(theirs) != set()
        values, wanted = _counts(ours), _counts(theirs)
        # Ranks may pad otherwise than the reference, so one value may occur any number of times.
        extra, lacking = values - wanted, wanted - values
        if len(extra.keys() | lacking.keys()) <= 1:
            return True
        is_cut = {array.shape[1:] for array in ours}.isdisjoint(other.shape[1:] for other in theirs)
        is_every_row = sum(len(array) for array in ours if array.ndim) > sum(
            len(array) for array in theirs if array.ndim
        )
        return is_cut and is_every_row and not extra and values.total() >= lacking.total()

    @cached_property
    def is_in_the_ranks_order(self) -> bool:
        """Whether the reference has rank 0's first microbatch, then rank 1's, and so on."""
        ours, theirs = (
            [digest(row) for samples in _unique(sorted(calls, key=lambda call: call.turn)) for row in samples]
            for calls in (self.candidate, self.reference)
        )
        return ours == theirs != []

    def differs_by_fewer_than(self, count: int) -> bool:
        """Whether one run has all of the other's samples, and fewer than this many more."""
        ours, theirs = rows_of(self.candidate), rows_of(self.reference)
        return (ours <= theirs or theirs <= ours) and abs(len(ours) - len(theirs)) < count

    def describe_samples(self) -> str:
        ours, theirs = rows_of(self.candidate), rows_of(self.reference)
        return f"the ranks saw {len(ours):,} and the reference {len(theirs):,}, with {len(ours & theirs):,} in common"

    def mispairing(self) -> Parting | None:
        """The first tensor that goes with other samples than it does in the reference."""
        for key in list(self.reference[0].tensors)[1:]:
            ours, theirs = _pairs(self.candidate, key), _pairs(self.reference, key)
            for how in ours.keys() & theirs.keys():
                known = {sample for sample, _ in theirs[how]}
                if any(sample in known for sample, _ in ours[how] - theirs[how]):
                    what = key if key == TARGET else f"the argument {key} of {format_module(self.reference[0].module)}"
                    line = f"The runs first part in the data: the same samples are paired with other values of {what}."
                    return Parting("data", self.reference[0].module, None, (line,), is_explained=True, cause="data")
        lost = _counts(_unique(self.reference)) - _counts(_unique(self.candidate))
        if len(lost) > 1:
            line = (
                f"The runs first part in the data: {lost.total():,} of the samples' elements reach no rank, as when "
                "labels are shifted after the sequence is split."
            )
            return Parting("data", self.reference[0].module, None, (line,), is_explained=True, cause="data")
        return None


def data_of(matching: Matching, reference: Record, step: int, most_calls: int | None = None) -> StepData:
    """The calls that count are those which ran the reference's first layer, since later stages take activations.

    With `most_calls`, only so many of each rank's count.
    """
    owners = {parent(name) for whole in matching.wholes if whole.kind == "parameter" for name in whole.first.names}
    ran = [module for part in reference.step(step) for call in part.calls for module in call.modules]
    entry = next((module for module in ran if module in owners), None)
    theirs = _seen(reference, step, entry, None)
    ours = _seen(matching.candidate, step, entry, matching.modules, most_calls)
    ours = ours or _seen(matching.candidate, step, None, None, most_calls)
    key = _key_of_samples(theirs[0], ours, matching.candidate) if theirs else ""
    theirs, ours = (
        [
            call._replace(tensors={key: call.tensors[key]} | call.tensors) if key in call.tensors else call
            for call in calls
        ]
        for calls in (theirs, ours)
    )
    return StepData(theirs, ours)


def _key_of_samples(call: SeenCall, ours: Sequence[SeenCall], candidate: Record) -> str:
    """The argument that tells samples apart best. A table or a mask stays as it is, and classes repeat."""
    keys = [key for key in call.tensors if key != TARGET]
    if len(keys) == 1:
        return keys[0]
    calls = [one for step in range(1, min(2, candidate.steps) + 1) for one in candidate.step(step)[0].calls[:1]]

    def merit(key: str) -> tuple[bool, bool, bool, int]:
        over_steps = {digest(candidate.load(0, one.arguments[key])) for one in calls if key in one.arguments}
        over_ranks = {digest(one.tensors[key]) for one in ours if key in one.tensors}
        values = call.tensors[key]
        is_new = len(over_steps) > 1
        return is_new, (is_new or len(calls) < 2) and len(over_ranks) > 1, values.ndim > 1, len(_rows([values]))

    return max(keys, key=merit)


def _seen(
    record: Record, step: int, entry: str | None, names: ModuleNames | None, most_calls: int | None = None
) -> list[SeenCall]:
    found: dict[object, SeenCall] = {}
    for rank, part in enumerate(record.step(step)):
        for turn, call in enumerate(part.calls[:most_calls]):
            ran = (names.translate(rank, module) if names else module for module in call.modules)
            if call.arguments and (entry is None or entry in ran):
                tensors = _load(record, rank, call)
                key = tuple((name, tensor.shape, digest(tensor)) for name, tensor in tensors.items())
                found |= {key: SeenCall(call.module, tensors, turn)} if tensors else {}
    return list(found.values())


def _load(record: Record, rank: int, call: ModuleCall) -> dict[str, Array]:
    """A call's arguments that have at least one dim, and its first target. A DTensor gives the rank's own shard."""
    stored: dict[str, Stored] = {key: argument for key, argument in call.arguments.items() if argument.shape}
    stored |= {TARGET: call.targets[0]} if stored and call.targets else {}
    pieces = {key: declared_pieces(record, [(rank, tensor)]) for key, tensor in stored.items()}
    return {key: piece[0].load().astype(np.complex128).real for key, piece in pieces.items() if piece}


def rows_of(calls: Sequence[SeenCall]) -> set[bytes]:
    """A hash of each sample."""
    return _rows(_unique(calls))


def _unique(calls: Sequence[SeenCall]) -> list[Array]:
    return list({(call.samples.shape, digest(call.samples)): call.samples for call in calls}.values())


def _rows(arrays: Sequence[Array]) -> set[bytes]:
    return {digest(row) for array in arrays for row in array}


def _varied_rows(arrays: Sequence[Array]) -> set[bytes]:
    return {digest(row) for array in arrays for row in array if np.ptp(row)}


def _counts(arrays: Sequence[Array]) -> Counter[float]:
    values, counts = np.unique(
        np.nan_to_num(np.concatenate([array.reshape(-1) for array in arrays])), return_counts=True
    )
    return Counter(dict(zip(values.tolist(), counts.tolist())))


def _pairs(calls: Sequence[SeenCall], key: str) -> dict[object, set[tuple[object, object]]]:
    """Which values go with which samples: by row, and by position in the sequence where they have one each."""
    pairs: dict[object, set[tuple[object, object]]] = {}
    for call in (call for call in calls if key in call.tensors):
        samples, other = call.samples, call.tensors[key]
        if other.size % len(samples) == 0 and (other.shape[:1] == samples.shape[:1] or key == TARGET):
            rows = other.reshape(len(samples), -1)
            how: object = "rows", samples.shape[1:], rows.shape[1:]
            pairs.setdefault(how, set()).update(zip(map(digest, samples), map(digest, rows)))
        if samples.ndim > 1 and other.ndim and other.size in (samples.shape[1], len(samples) * samples.shape[1]):
            by_position = np.broadcast_to(other.reshape(-1, samples.shape[1]), samples.shape[:2]).reshape(-1)
            positions = samples.reshape(len(by_position), -1)
            pairs.setdefault(positions.shape[1], set()).update(zip(map(bytes, positions), by_position.tolist()))
    return pairs
