"""Torch's two readings of `_StridedShard`: a left-to-right split, or the encoding of a shard order."""

import math

import numpy as np

from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import AnyShard, Placement, Shard, StridedShard
from refshard.layout.segments import Segments
from refshard.layout.splits import Chain, Split, piece_lengths


def encode_order(layout: Layout) -> Layout:
    """The left-to-right layout whose placements torch uses to stand for `layout`'s shard order.

    A mesh dim's split factor is the number of pieces that mesh dims to its right have already made.
    """
    if layout.has_default_order:
        return layout
    placements = list(layout.placements)
    for dim, chain in enumerate(layout.splits):
        for turn, split in enumerate(chain):
            made = math.prod(earlier.parts for earlier in chain[:turn] if earlier.mesh_dim > split.mesh_dim)
            if made > 1:
                placements[split.mesh_dim] = StridedShard(dim, made)
    return Layout(layout.shape, layout.mesh, placements)


def decode_order(layout: Layout) -> Layout | None:
    """The ordered layout that torch takes strided placements to stand for, or None if they encode no order."""
    if not layout.is_strided:
        return layout
    chains = []
    for chain in layout.splits:
        order: list[Split] = []
        for split in reversed(chain):
            made = [math.prod(earlier.parts for earlier in order[:turn]) for turn in range(len(order) + 1)]
            if split.blocks not in made:
                return None
            order.insert(made.index(split.blocks), Split(split.mesh_dim, split.parts))
        chains.append(tuple(order))
    placements: list[Placement] = [
        Shard(each.dim) if isinstance(each, AnyShard) else each for each in layout.placements
    ]
    return Layout.from_splits(layout.shape, layout.mesh, tuple(placements), tuple(chains))


def same_split(length: int, mesh: Mesh, first: Chain, second: Chain) -> bool:
    """Whether two chains give every mesh coordinate the same indices."""
    if [split for split in first if split.parts > 1] == [split for split in second if split.parts > 1]:
        return True
    ours, theirs = (mesh.axis(*(split.mesh_dim for split in chain)) for chain in (first, second))
    shared = Segments(length, first, second).shared_length(ours, theirs)
    return bool(
        np.all((shared == piece_lengths(length, first)[ours]) & (shared == piece_lengths(length, second)[theirs]))
    )


def same_ownership(first: Layout, second: Layout) -> bool:
    """Whether two layouts of one shape and mesh give every rank the same indices."""
    return all(
        same_split(length, first.mesh, *chains) for length, *chains in zip(first.shape, first.splits, second.splits)
    )


def readings_differ(layout: Layout) -> bool:
    """Whether torch's placements for `layout` own other indices under their other reading."""
    other = decode_order(layout) if layout.is_strided else encode_order(layout)
    return other is not None and not same_ownership(layout, other)
