"""Ranks' tensors as pieces of the tensor that they stand for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from refshard.dtypes import Array
from refshard.errors import InputError
from refshard.layout import Layout, Mesh
from refshard.layout.reductions import reduce_terms
from refshard.numerics.noise import working
from refshard.numerics.rounding import unit_roundoff
from refshard.text import format_shape
from refshard.training.records.reader import MAX_ELEMENTS, Record
from refshard.training.records.schema import Sharding, Stored
from refshard.training.regions import Region, compact, covers


@dataclass(frozen=True, eq=False)
class Piece:
    """Some elements of a tensor, read when asked for. It has several terms if it is a DTensor's Partial."""

    record: Record
    region: Region
    terms: tuple[tuple[int, Stored], ...]
    reduction: tuple[str, int] = ("sum", 1)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for rank, _ in self.terms)

    @property
    def dtype(self) -> str:
        return self.terms[0][1].dtype

    @property
    def is_partial(self) -> bool:
        return len(self.terms) > 1

    def load(self) -> Array:
        """The values, in at least single precision."""
        terms = self._load_terms()
        return reduce_terms(terms, *self.reduction) if self.is_partial else terms[0]

    def rounding_of_sum(self) -> Array:
        """For each element, about how far it can move if its terms are added in another order."""
        sizes = [np.abs(term) for term in self._load_terms()]
        return np.asarray(unit_roundoff(self.dtype) * reduce_terms(sizes, *self.reduction))

    def _load_terms(self) -> list[Array]:
        return [working(self.region.trim(self.record.load(*term))) for term in self.terms]

    def within(self, outer: Region) -> "Piece":
        return Piece(self.record, outer.narrowed(self.region), self.terms, self.reduction)


@lru_cache(maxsize=4096)
def layout_of(sharding: Sharding) -> Layout:
    return Layout(sharding.shape, Mesh(sharding.mesh_shape, ranks=list(sharding.ranks)), sharding.placements)


def declared_shape(stored: Stored) -> tuple[int, ...]:
    """The shape of the tensor that torch takes this to be a part of."""
    return stored.sharding.shape if stored.sharding else stored.shape


def declared_region(rank: int, stored: Stored) -> Region:
    """The part of that tensor which torch says the rank holds."""
    return _everything(stored.shape) if stored.sharding is None else _shard_region(rank, stored.sharding)


_everything = lru_cache(maxsize=4096)(Region.everything)


@lru_cache(maxsize=16384)
def _shard_region(rank: int, sharding: Sharding) -> Region:
    if sharding.span:
        return Region.flat(sharding.shape, range(*sharding.span))
    return Region(sharding.shape, tuple(map(compact, layout_of(sharding).indices(rank))))


def fits_declaration(rank: int, stored: Stored) -> bool:
    """Whether the rank's tensor has the shape that its placements give it."""
    if stored.sharding is None:
        return True
    if len(stored.sharding.span) not in (0, 2):
        return False
    region = declared_region(rank, stored)
    if region.is_flat:
        return region.size == math.prod(stored.shape) and max(region.axes[0][-1:], default=-1) < math.prod(region.shape)
    return region.lengths == stored.shape or region.size == math.prod(stored.shape) == 0


def declared_pieces(record: Record, tensors: Iterable[tuple[int, Stored]]) -> list[Piece]:
    """The pieces that ranks' tensors make. The terms of a Partial make one together."""
    pieces: list[Piece] = []
    partials: dict[object, list[tuple[int, Stored]]] = defaultdict(list)
    for rank, stored in tensors:
        if 0 in stored.shape:
            continue
        if math.prod(declared_shape(stored)) > MAX_ELEMENTS:
            raise InputError(
                f"A tensor of {format_shape(declared_shape(stored))} is larger than the limit of 2**34 elements."
            )
        if not fits_declaration(rank, stored):
            raise record.damaged(f"a tensor of rank {rank} does not have the shape that its sharding gives it")
        layout = layout_of(stored.sharding) if stored.sharding and stored.sharding.placements else None
        if layout is None or not layout.partials:
            pieces.append(Piece(record, declared_region(rank, stored), ((rank, stored),)))
        else:
            position = enumerate(layout.mesh.coordinate(rank) or ())
            partials[layout, tuple(at for dim, at in position if dim not in layout.partials)].append((rank, stored))
    for terms in partials.values():
        sharding = terms[0][1].sharding
        assert sharding is not None
        pieces.append(Piece(record, declared_region(*terms[0]), tuple(terms), layout_of(sharding).pending_reduction()))
    return pieces


def copies(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """The pieces, with those that hold the same elements together."""
    found: dict[object, list[Piece]] = defaultdict(list)
    for piece in pieces:
        found[piece.region.key].append(piece)
    return list(found.values())


def assemble(pieces: Sequence[Piece], fill: Array | None = None) -> Array:
    """The whole tensor, from the first copy of each piece. Elements in no piece come from `fill`, or are zero."""
    if pieces[0].region.is_everything:
        return pieces[0].load()
    whole = None if fill is None else np.empty_like(fill, order="C") if is_covered(pieces) else fill.copy()
    for first, *_ in reversed(copies(pieces)):
        values = first.load()
        whole = np.zeros(first.region.shape, values.dtype) if whole is None else whole
        first.region.put(whole, values)
    assert whole is not None
    return whole


def is_covered(pieces: Sequence[Piece]) -> bool:
    """Whether they have every element between them."""
    return bool(pieces) and covers(pieces[0].region.shape, [piece.region for piece in pieces])


def ranks_of(pieces: Iterable[Piece]) -> tuple[int, ...]:
    return tuple(sorted({rank for piece in pieces for rank in piece.ranks}))
