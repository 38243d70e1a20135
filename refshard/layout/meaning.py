"""What a layout means, the same for every torch release.

These functions are slow and plain on purpose: they are right by inspection, and every faster path in the model,
and torch itself, is checked against them.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from refshard.dtypes import Array, IntArray
from refshard.layout.layout import Layout
from refshard.layout.reductions import reduce_terms


def _cut(indices: IntArray, parts: int) -> list[IntArray]:
    size = -(-len(indices) // parts)
    return [indices[part * size : (part + 1) * size] for part in range(parts)]


def owned_indices(layout: Layout, rank: int) -> list[IntArray]:
    """For each tensor dim, the global indices that a rank of the mesh holds, in local order."""
    coordinate = layout.mesh.coordinate(rank)
    assert coordinate is not None, "a rank off the mesh has no indices"
    owned = []
    for length, chain in zip(layout.shape, layout.splits):
        indices = np.arange(length)
        for mesh_dim, parts, blocks in chain:
            indices = np.concatenate([_cut(block, parts)[coordinate[mesh_dim]] for block in _cut(indices, blocks)])
        owned.append(indices)
    return owned


def shard_of(array: Array, layout: Layout, rank: int) -> Array:
    """The part of a global array that `rank` stands for. Off the mesh that is torch's empty vector."""
    if layout.mesh.coordinate(rank) is None:
        return np.empty(0, array.dtype)
    return np.asarray(array[np.ix_(*owned_indices(layout, rank))])


def value_of(shards: Sequence[Array] | Mapping[int, Array], layout: Layout) -> Array:
    """The global array that shards, indexed by global rank, stand for. Replicas are taken to be equal."""
    dtype = shards[layout.mesh.members[0]].dtype
    terms: dict[tuple[int, ...], Array] = {}
    for rank, coordinate in zip(layout.mesh.members, np.ndindex(layout.mesh.shape)):
        term = tuple(coordinate[mesh_dim] for mesh_dim in layout.partials)
        if term not in terms:
            terms[term] = np.empty(layout.shape, dtype)
        terms[term][np.ix_(*owned_indices(layout, rank))] = shards[rank]
    return reduce_terms(list(terms.values()), *layout.pending_reduction())
