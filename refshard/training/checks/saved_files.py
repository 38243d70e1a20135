"""What one line saves in one step: the weights that the reference's files have, and whether the ranks' have them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, takewhile
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import working
from refshard.text import format_ranks, format_shape
from refshard.training.checks.trained import Saved, SavedDifference, Trained, taken_for
from refshard.training.matching.locating import locate
from refshard.training.matching.wholes import Whole
from refshard.training.pieces import declared_region, declared_shape, fits_declaration
from refshard.training.records.saves import SavedTensor, Written
from refshard.training.regions import Region, covered

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}


def bare(key: str) -> str:
    """A key without the levels that wrappers add."""
    return ".".join(level for level in key.split(".") if level not in _WRAPPERS)


def likeness(key: str, whole: Whole) -> int:
    """How many levels a key ends with that one of the tensor's names ends with too."""
    pairs = (zip(bare(key).split(".")[::-1], name.split(".")[::-1]) for name in whole.first.names)
    return max(len(list(takewhile(lambda pair: pair[0] == pair[1], levels))) for levels in pairs)


def ending(key: str) -> str:
    return ".".join(bare(key).split(".")[-2:])


def is_named_for(key: str, whole: Whole) -> bool:
    return likeness(key, whole) >= min(2, whole.first.name.count(".") + 1)


def meant_by(trained: Trained, files: Sequence[Written]) -> dict[str, list[Whole]]:
    """The keys under which the reference's files have trained weights. Nothing is asked of the rest."""
    meant: dict[str, list[Whole]] = defaultdict(list)
    of_buckets, flat = set[str](), set[str]()
    for rank, save in files:
        for tensor in save.tensors:
            array = trained.alignment.runs.reference.load(rank, tensor.stored)
            found = [saved.whole for saved in trained.find(array)]
            if found and array.min() == array.max():
                found = [whole for whole in found if is_named_for(tensor.key, whole)]
            if found:
                best = max(found, key=lambda whole: (likeness(tensor.key, whole), not whole.first.declared.is_spare))
                meant[bare(tensor.key)].append(best)
                if array.ndim == 1 and _list_of(tensor.key):
                    flat.add(bare(tensor.key))
            elif array.ndim == 1 and array.size and array.min() != array.max():
                of_buckets.add(_list_of(tensor.key))
    # In a list of flat buckets, one may hold a single tensor by chance. Other ranks fill theirs otherwise.
    return {key: wholes for key, wholes in meant.items() if key not in flat or _list_of(key) not in of_buckets}


def _list_of(key: str) -> str:
    """The key of the list that it is an item of, with its dot, or nothing."""
    above, _, last = bare(key).rpartition(".")
    return f"{above}." if last.isdigit() else ""


class SavedFault(NamedTuple):
    file: Written
    whole: Whole
    difference: SavedDifference


@dataclass
class Reading:
    """What one of the ranks' files has."""

    regions: dict[Whole, list[Region]] = field(default_factory=lambda: defaultdict(list))
    faults: list[SavedFault] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why the file may hold more of the model than was recognised."""


@dataclass(frozen=True)
class Files:
    trained: Trained
    meant: dict[str, list[Whole]]
    reference: Sequence[Written]
    candidate: Sequence[Written]
    beside: Sequence[Written] = ()
    """Other files of the step. They may have the rest of the model, and are not blamed if they have something else."""

    @cached_property
    def readings(self) -> list[tuple[Written, Reading]]:
        return [(file, self._read(file)) for file in (*self._lasting, *self.beside)]

    @property
    def doubts(self) -> list[str]:
        """Why the files may hold more of the model than was recognised."""
        others = self.readings[len(self._lasting) :]
        differing = [f"{file.save.name} has other values of the same tensors" for file, own in others if own.faults]
        return [doubt for _, reading in self.readings for doubt in reading.doubts] + differing

    @property
    def wrong(self) -> list[SavedFault]:
        return [fault for _, reading in self.readings[: len(self._lasting)] for fault in reading.faults]

    @property
    def with_weights(self) -> list[Written]:
        return [file for file, reading in self.readings if reading.faults or any(reading.regions.values())]

    def missing(self) -> Iterator[SavedFault]:
        """Weights that no file has. If several ranks write one path, any one may win, so only what all write counts."""
        by_path: dict[str, list[tuple[Written, Reading]]] = defaultdict(list)
        for file, reading in self.readings:
            by_path[file.save.path].append((file, reading))
        blamed = {fault.whole for fault in self.wrong}
        for whole in dict.fromkeys(whole for wholes in self.meant.values() for whole in wholes if whole not in blamed):
            regions = [[reading.regions[whole] for _, reading in writers] for writers in by_path.values()]
            if any(all(any(region.is_everything for region in own) for own in writers) for writers in regions):
                continue
            is_held = np.zeros(whole.shape, bool)
            for writers in regions:
                is_held |= np.logical_and.reduce([covered(whole.shape, own) for own in writers])
            if not is_held.all():
                yield self._absence(whole, ~is_held, list(by_path.values()))

    def _absence(self, whole: Whole, mask: Array, paths: list[list[tuple[Written, Reading]]]) -> SavedFault:
        writers = next((own for own in paths if any(reading.regions[whole] for _, reading in own)), paths[0])
        file, ranks = writers[0][0], self.trained.owners(whole, mask)
        if len(writers) > 1:
            text = (
                f"Each of {format_ranks(file.rank for file, _ in writers)} writes that path with only what it has "
                "itself, and the last to write replaces the rest."
            )
        elif mask.all():
            text = f"It is on {format_ranks(ranks)}, and in no file." if ranks else "It is in no file."
        else:
            text = f"The part of {format_ranks(ranks)} is in no file." if ranks else "A part of it is in no file."
        if file.save.is_collective and not mask.all():
            text += " A distributed checkpoint takes a plain tensor for a replica, and keeps one rank's."
        return SavedFault(file, whole, SavedDifference("missing", text, ranks))

    @cached_property
    def _lasting(self) -> list[Written]:
        """The files left after the step. Ranks that write a path from different lines, or add to it, leave the last."""
        by_path: dict[str, list[Written]] = defaultdict(list)
        for file in self.candidate:
            by_path[file.save.path].append(file)
        lasting = []
        for writers in by_path.values():
            keys = [{tensor.key for tensor in file.save.tensors} for file in writers]
            is_growing = all(keys) and all(one < other or other < one for one, other in combinations(keys, 2))
            if is_growing or len({file.save.site for file in writers}) > 1:
                writers = [max(writers, key=lambda file: file.save.time)]
            lasting += writers
        return lasting

    @cached_property
    def _reference_keys(self) -> set[str]:
        return {key for file in self.reference for key in keys_of(file)}

    @cached_property
    def _is_shared_out(self) -> bool:
        """Whether the ranks' files may have their own names for things, as pipeline stages that count from 0 do."""
        paths = [len({file.save.path for file in files}) for files in (self.reference, self.candidate)]
        has_own_keys = any(not keys_of(file) <= self._reference_keys for file in self.candidate)
        return paths[1] > paths[0] or has_own_keys or bool(self.beside) or any(file.rank for file in self.reference)

    @cached_property
    def _own_keys(self) -> dict[tuple[int, str], list[Whole]]:
        """The reference's keys, with each rank's names for the tensors."""
        found: dict[tuple[int, str], list[Whole]] = defaultdict(list)
        for key, wholes in self.meant.items():
            for whole in wholes:
                prefixes = [key.removesuffix(name) for name in whole.first.names if f".{key}".endswith(f".{name}")]
                for held in (part.held for part in whole.candidate):
                    renamed = [prefix + name for prefix in prefixes for name in held.names]
                    for own in [key] if held.name in whole.first.names else renamed:
                        for rank in held.ranks:
                            found[rank, own].append(whole)
        return dict(found)

    def _read(self, file: Written) -> Reading:
        reading = Reading()
        for key, why in file.save.unread.items():
            if self._may_matter(file, bare(key)) or not key:
                reading.doubts.append(why if not key or not file.save.tensors else f"{key} was not read: {why}")
        for tensor in file.save.tensors:
            if 0 not in tensor.stored.shape and self._may_matter(file, bare(tensor.key)):
                self._read_tensor(file, tensor, reading)
        return reading

    def _may_matter(self, file: Written, key: str) -> bool:
        is_own = self._is_shared_out and (file.rank, key) in self._own_keys
        return is_own or key in self.meant or key not in self._reference_keys

    def _read_tensor(self, file: Written, tensor: SavedTensor, reading: Reading) -> None:
        trained, key = self.trained, bare(tensor.key)
        array = trained.alignment.runs.candidate.load(file.rank, tensor.stored)
        named = self._own_keys.get((file.rank, key), []) if self._is_shared_out else self.meant.get(key, [])
        wrong: list[tuple[Saved, Array]] = []
        for whole in named:
            for region in self._regions(whole, file.rank, tensor):
                saved = taken_for(whole, region, array)
                wrong.append((saved, trained.wrong_elements(saved)))
        found = [saved for saved, elements in wrong if not elements.any()]
        if not found and self._is_shared_out:
            found = [*trained.find(array), *trained.find(array, in_parts=True)]
        if not (found or wrong):
            found = self._located(array, [*named, *self.meant.get(key, [])])
        if found and not self._is_shared_out and (text := _misshapen(found[0])):
            reading.faults.append(SavedFault(file, found[0].whole, SavedDifference("misplaced", text)))
        for saved in found:
            reading.regions[saved.whole].append(saved.region)
        if wrong and not found:
            saved, elements = min(wrong, key=lambda pair: float(pair[1].mean()))
            reading.faults.append(SavedFault(file, saved.whole, trained.difference(saved, elements)))
        elif not found and array.size > 1:
            reading.doubts.append(f"{tensor.key}, of {format_shape(array.shape)}, is no part of the model that we know")

    def _regions(self, whole: Whole, rank: int, tensor: SavedTensor) -> list[Region]:
        """The parts of a whole tensor that have the shape of a saved one."""
        stored = tensor.stored
        shape, inner = declared_shape(stored), declared_region(rank, stored)
        if tensor.whole_shape:
            axes = (range(start, start + length) for start, length in zip(tensor.offsets, stored.shape))
            shape, inner = tensor.whole_shape, Region(tensor.whole_shape, tuple(axes))
        if not fits_declaration(rank, stored) or (stored.sharding and "P" in stored.sharding.placements):
            return []
        if shape == whole.shape:
            return [inner]
        regions = [part.region.narrowed(inner) for part in whole.candidate if part.held.shape == shape]
        if inner.is_everything:
            pieces = self.trained.pieces(whole)
            regions += [piece.region for piece in pieces if piece.terms[0][1].shape == shape]
        return list({region.key: region for region in regions}.values())

    def _located(self, array: Array, wholes: Sequence[Whole]) -> list[Saved]:
        """Where in these tensors the array's values lie. A script may cut or pad a tensor just to save it."""
        for whole in dict.fromkeys(wholes):
            for values in self.trained.versions(whole):
                ours, theirs = working(array), working(values.astype(array.dtype))
                if region := locate(ours, theirs):
                    return [Saved(whole, region, ours, array.dtype.name)]
        return []


def _misshapen(saved: Saved) -> str | None:
    """How a tensor has been put together wrongly, if it has all the right values and not the reference's shape."""
    shape, size, region = saved.values.shape, math.prod(saved.whole.shape), saved.region
    if shape == region.lengths or region.size < size or saved.values.min() == saved.values.max():
        return None
    shapes = f"It is {format_shape(shape)} and not {format_shape(saved.whole.shape)}"
    if saved.values.size == size:
        is_in_order = all(isinstance(axis, range) for axis in region.axes)
        return None if is_in_order and len(shape) == 1 else f"{shapes}, as when shards are joined along the wrong dim."
    counts = np.unique(saved.values, return_counts=True)[1]
    is_repeated = saved.values.size % size == 0 and not (counts % (saved.values.size // size)).any()
    return f"{shapes}: replicas are joined as if they were shards." if is_repeated else None


def keys_of(file: Written) -> set[str]:
    return {bare(key) for key in (*(tensor.key for tensor in file.save.tensors), *file.save.unread)}
