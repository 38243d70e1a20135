"""Following one element: who holds it, where each step takes it, and which saved chunk it is read from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from refshard.dtypes import IntArray
from refshard.errors import InputError
from refshard.layout.integers import as_ints
from refshard.layout.layout import Layout
from refshard.layout.notation import parse_integers
from refshard.layout.splits import locate, to_global
from refshard.render.bands import coordinate_of
from refshard.render.wording import format_index, format_mesh_dims
from refshard.text import counted, format_ranks, format_shape, printable

if TYPE_CHECKING:
    from refshard.reads.chunks import ChunkStorageMetadata
    from refshard.reads.plan import ReadPlan
    from refshard.redistribute.plan import RedistributePlan

IndexLike: TypeAlias = int | str | Iterable[int]


@dataclass(frozen=True)
class Location:
    """Where an element is at one moment. Every rank that has it has it at the same local index."""

    when: str
    layout: Layout = field(repr=False)
    ranks: tuple[int, ...]
    local: tuple[int, ...]

    def __str__(self) -> str:
        ops = " and ".join(sorted(set(self.layout.partials.values())))
        held_as = f", as terms of a pending {ops}" if ops else ""
        return f"{self.when}: {format_ranks(self.ranks)} at local {format_index(self.local)}{held_as}"


@dataclass(frozen=True)
class ElementTrace:
    """One global element and the places that it passes through, in order."""

    element: tuple[int, ...]
    locations: tuple[Location, ...]
    chunk: "ChunkStorageMetadata | None" = None
    """For a load, the saved chunk that has the element."""

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that have it in the end."""
        return self.locations[-1].ranks

    @property
    def local(self) -> tuple[int, ...]:
        """Its index on those ranks."""
        return self.locations[-1].local

    def __str__(self) -> str:
        lines = [f"Element {format_index(self.element)}", *(f"  {location}" for location in self.locations)]
        if self.chunk:
            offsets, sizes = format_index(self.chunk.offsets), format_shape(self.chunk.sizes)
            lines.insert(2, f"  read from the {sizes} chunk at offset {offsets}")
        return "\n".join(map(printable, lines))


def holders(layout: Layout, pieces: Sequence[int]) -> IntArray:
    """`(copies, terms)`: the ranks that hold one given piece of every tensor dim."""
    at: list[int | slice] = [slice(None)] * layout.mesh.ndim
    for piece, chain in zip(pieces, layout.splits):
        coordinate = coordinate_of(chain, piece)
        for mesh_dim, _, _ in chain:
            at[mesh_dim] = slice(coordinate[mesh_dim], coordinate[mesh_dim] + 1)
    others = [dim for dim in range(layout.mesh.ndim) if dim not in layout.replica_dims]
    ranks = layout.mesh.ranks[tuple(at)].transpose(*layout.replica_dims, *others)
    return ranks.reshape(int(np.prod(ranks.shape[: len(layout.replica_dims)])), -1)


def local_index(layout: Layout, element: Sequence[int]) -> tuple[int, ...]:
    """Where its holders keep a global element."""
    return tuple(locate(*dim)[1] for dim in zip(layout.shape, layout.splits, element))


def _checked_index(index: IndexLike, shape: tuple[int, ...], what: str, within: str) -> tuple[int, ...]:
    given = parse_integers(index, what, "4,2") if isinstance(index, str) else as_ints(index, f"each entry of {what}")
    if 0 in shape:
        raise InputError(f"{what} {format_index(given)} is out of range: {within} is empty, so no index is valid.")
    valid = (
        f"Use {format_index([0] * len(shape))} to {format_index(size - 1 for size in shape)}." if shape else "Use ()."
    )
    if len(given) != len(shape):
        raise InputError(
            f"{what} {format_index(given)} has {counted(len(given), 'entry', 'entries')}, "
            f"but {within} has {counted(len(shape), 'dim')}. {valid}"
        )
    for dim, (at, size) in enumerate(zip(given, shape)):
        if not 0 <= at < size:
            raise InputError(
                f"{what} {format_index(given)} is out of range for {within}: "
                f"dim {dim} runs from 0 to {size - 1}. {valid}"
            )
    return given


def global_index(layout: Layout, rank: int, local: IndexLike) -> tuple[int, ...]:
    """The global element that a rank keeps at a local index."""
    coordinate = layout.mesh.coordinate(rank)
    if coordinate is None:
        members = format_ranks(np.flatnonzero(layout.mesh.on_mesh))
        raise InputError(f"rank {rank} is off mesh {layout.mesh}, and holds nothing. Use one of {members}.")
    shape = layout.local_shape(rank)
    index = _checked_index(local, shape, "local index", f"rank {rank}'s shard of shape {format_shape(shape)}")
    return tuple(
        to_global(length, chain, coordinate, at) for length, chain, at in zip(layout.shape, layout.splits, index)
    )


def _element(layout: Layout, element: IndexLike) -> tuple[int, ...]:
    return _checked_index(element, layout.shape, "element", f"shape {format_shape(layout.shape)}")


def _location(when: str, layout: Layout, element: tuple[int, ...]) -> Location:
    pieces = [locate(*dim)[0] for dim in zip(layout.shape, layout.splits, element)]
    ranks = np.sort(holders(layout, pieces), axis=None)
    return Location(when, layout, tuple(ranks.tolist()), local_index(layout, element))


def trace_layout(layout: Layout, element: IndexLike) -> ElementTrace:
    index = _element(layout, element)
    return ElementTrace(index, (_location(f"held as {layout}", layout, index),))


def trace_redistribute(plan: "RedistributePlan", element: IndexLike) -> ElementTrace:
    index = _element(plan.src, element)
    locations = [_location("at the start", plan.src, index)]
    for number, step in enumerate(plan.steps, 1):
        when = f"after step {number}, {step.action} on {format_mesh_dims(step.src.mesh, step.mesh_dims)}"
        locations.append(_location(when, step.dst, index))
    return ElementTrace(index, tuple(locations))


def trace_reads(plan: "ReadPlan", element: IndexLike) -> ElementTrace:
    from refshard.reads.chunks import ChunkStorageMetadata

    index = _element(plan.saved, element)
    held = _location("saved", plan.saved, index)
    writer = held.ranks[0]
    chunk = ChunkStorageMetadata(tuple(plan.saved.offsets[writer].tolist()), plan.saved.local_shape(writer))
    saved = Location(held.when, held.layout, (writer,), held.local)
    return ElementTrace(index, (saved, _location("loaded", plan.wanted, index)), chunk)
