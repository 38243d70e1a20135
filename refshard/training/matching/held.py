"""A run's parameters and buffers, as far as the run itself says how they are sharded."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array, as_bytes
from refshard.training.pieces import Piece, assemble, declared_pieces, declared_shape
from refshard.training.records.reader import MAX_ELEMENTS, Record
from refshard.training.records.schema import START, Declared, Stored, Update
from refshard.training.regions import Region


def digest(array: Array) -> bytes:
    return hashlib.sha1(as_bytes(array).data, usedforsecurity=False).digest()


class _Summary(NamedTuple):
    digest: bytes
    constant: complex | None


@dataclass(frozen=True, eq=False)
class Held:
    """A plain tensor on one rank, or a DTensor or FSDP parameter on the ranks that hold it together."""

    record: Record
    name: str
    ranks: tuple[int, ...]

    @property
    def declared(self) -> Declared:
        return self.record.headers[self.ranks[0]].tensors[self.name]

    @property
    def stored(self) -> Stored:
        return self.record.start[self.ranks[0]].values[self.name]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return declared_shape(self.stored)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.declared.aliases

    @property
    def whole_name(self) -> str:
        return self.declared.layer_name or self.name

    @cached_property
    def declared_region(self) -> Region | None:
        """Where its framework says that it lies in the whole tensor."""
        share = self.declared.share
        if share is None:
            return None
        if not share.spans:
            return Region.everything(self.shape) if share.shape == self.shape else None
        length = share.shape[share.dim] if share.dim < len(share.shape) else 0
        if all(len(span) == 2 and span[0] <= span[1] <= length for span in share.spans):
            own = sum(stop - start for start, stop in share.spans)
            shape = (*share.shape[: share.dim], own, *share.shape[share.dim + 1 :])
            if shape == self.shape and math.prod(share.shape) <= MAX_ELEMENTS:
                return Region.along(share.shape, share.dim, np.concatenate([np.arange(*span) for span in share.spans]))
        raise self.record.damaged(f"{self.name} does not have the shape that its share gives it")

    @property
    def is_fused(self) -> bool:
        """Whether its framework declares several blocks. A single block is only what frameworks assume by default."""
        return self.declared.share is not None and len(self.declared.share.spans) > 1

    def values(self, step: int) -> list[Piece]:
        parts = self.record.step(step)
        found = [(rank, parts[rank].values.get(self.name)) for rank in self.ranks]
        return self._pieces((rank, stored) for rank, stored in found if stored)

    def is_touched_last(self, step: int) -> bool:
        return step == self.record.steps and self.name in self.record.touched_last[self.ranks[0]]

    def updates(self, step: int) -> dict[int, Update]:
        parts = self.record.step(step)
        return {rank: parts[rank].updates[self.name] for rank in self.ranks if self.name in parts[rank].updates}

    def gradients(self, step: int) -> list[Piece]:
        return self._pieces(
            (rank, gradient) for rank, update in self.updates(step).items() for gradient in update.gradients
        )

    def states(self, step: int, key: str) -> list[Piece]:
        """One tensor of the optimizer's state for it."""
        parts = self.record.step(step)
        kept = ((rank, state) for rank in self.ranks if (state := parts[rank].states.get(self.name)))
        return self._pieces((rank, stored) for rank, state in kept for stored in state.tensors.get(key, ()))

    def _pieces(self, tensors: Iterable[tuple[int, Stored]]) -> list[Piece]:
        """A tensor that has changed its shape since the start has no pieces."""
        return declared_pieces(self.record, (tensor for tensor in tensors if declared_shape(tensor[1]) == self.shape))

    def start(self) -> Array:
        pieces = self.values(START)
        return assemble(pieces) if pieces else np.zeros(self.shape, np.float32)

    @cached_property
    def _summary(self) -> _Summary:
        values = self.start().reshape(-1)
        is_constant = not values.size or (values[0] == values[-1] and bool((values == values[0]).all()))
        return _Summary(digest(values), complex(values[:1].sum()) if is_constant else None)

    @property
    def digest(self) -> bytes:
        return self._summary.digest

    @property
    def constant(self) -> complex | None:
        """Its one starting value, if it has only one. Its values then say nothing of where it belongs."""
        return self._summary.constant

    @cached_property
    def gradient_digest(self) -> bytes:
        """A hash of its first gradient, which tells replicas from shards that start alike."""
        pieces = [piece for step in self.record.taken_steps[:1] for piece in self.gradients(step)]
        return digest(assemble(pieces)) if pieces else b""

    @cached_property
    def is_idle(self) -> bool:
        """Whether the rank never uses it: another stage's layer, or a bias that only one rank of a group adds."""
        steps = range(1, self.record.steps + 1)
        if self.declared.is_watched and self.record.has_updates:
            is_used = any(self.name in self.record.step(at)[rank].own_gradients for at in steps for rank in self.ranks)
        else:
            owners = {name.rpartition(".")[0] for name in self.names if self.declared.in_module}
            is_used = any(not owners.isdisjoint(self.record.modules_run[rank]) for rank in self.ranks)
        return not (is_used or any(self.gradients(step) for step in steps))

    @property
    def is_parameter_in_use(self) -> bool:
        return self.declared.kind == "parameter" and self.declared.in_module and not self.is_idle

    @cached_property
    def is_untouched(self) -> bool:
        """Whether it belongs to a model that is never called, and keeps its first values throughout."""
        return all(_is_untouched(self.record, rank, self.name) for rank in self.ranks)


def _is_untouched(record: Record, rank: int, name: str) -> bool:
    """Whether a spare tensor never changes. Such a tensor is stored again only when it does."""
    if not record.headers[rank].tensors[name].is_spare:
        return False
    first = record.start[rank].values.get(name)
    return all(record.step(step)[rank].values.get(name, first) == first for step in range(1, record.steps + 1))


def names_in_use(*records: Record) -> frozenset[str]:
    """The names of the tensors that matter in any run: all but the spare ones that nothing changes."""
    return frozenset(
        name
        for record in records
        for rank, header in enumerate(record.headers)
        for name in header.tensors
        if not _is_untouched(record, rank, name)
    )


def held_tensors(record: Record, names: Collection[str]) -> list[Held]:
    """The named tensors of a run, by rank, and on each rank in the model's order."""
    holders: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for rank, (header, start) in enumerate(zip(record.headers, record.start)):
        for name in header.tensors:
            if name in names and (stored := start.values.get(name)):
                holders[name, (stored.sharding and stored.sharding.ranks) or (rank,)].append(rank)
    return [Held(record, name, tuple(ranks)) for (name, _), ranks in holders.items()]


def alike(helds: Iterable[Held], by_gradient: bool = False) -> list[list[Held]]:
    """The tensors in classes of equal ones, in order of their lowest rank."""
    classes: dict[object, list[Held]] = defaultdict(list)
    for held in sorted(helds, key=lambda tensor: tensor.ranks):
        classes[held.shape, held.digest, by_gradient and held.gradient_digest].append(held)
    return list(classes.values())
