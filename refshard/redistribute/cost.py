"""Torch's estimate of a redistribute, which is what its op strategies are chosen by."""

import math
from typing import NamedTuple

from refshard.dtypes import as_dtype
from refshard.layout.layout import Layout
from refshard.layout.overlap import check_same_shape
from refshard.redistribute.route import torch_route
from refshard.redistribute.steps import Move
from refshard.redistribute.topology import CPU, GIB, Link, Topology
from refshard.releases import DEFAULT_RELEASE, get_release


class CostTerm(NamedTuple):
    """One move's part of the cost."""

    move: Move
    link: Link
    gib: float
    """The shard's size before the move, as if every split were even."""
    microseconds: float


def cost_terms(
    src: Layout, dst: Layout, dtype: object, topology: Topology, *, always_search: bool = False
) -> list[CostTerm]:
    """The terms between two unstrided layouts on one mesh."""
    dtype = as_dtype(dtype)
    links, terms = topology.links(src.mesh), []
    gib = src.numel * dtype.itemsize / src.num_shards / GIB
    for move in torch_route(src, dst, dtype, topology, always_search=always_search).moves:
        microseconds, after = links[move.mesh_dim].move_cost(move.before, move.after, gib)
        terms.append(CostTerm(move, links[move.mesh_dim], gib, microseconds))
        gib = after
    return terms


def redistribute_cost(
    src: Layout,
    dst: Layout,
    *,
    dtype: object = "float32",
    topology: Topology = CPU,
    torch: str = DEFAULT_RELEASE,
    min_cost: bool = False,
) -> float:
    """Torch's number, in microseconds. It ignores padding and merging, and is infinite for strided shards.

    `min_cost` stands for torch's `use_min_cost_redistribution_plan()`.

    >>> from refshard import Mesh
    >>> round(redistribute_cost(Layout((64, 64), Mesh(4), "S(0)"), Layout((64, 64), Mesh(4), "R")), 3)
    15.293
    """
    check_same_shape(src, dst)
    dtype = as_dtype(dtype)
    get_release(torch)
    if not src.mesh.same_grid(dst.mesh):
        return math.inf
    if len(src.replica_dims) == src.mesh.ndim or (src.placements, src.splits) == (dst.placements, dst.splits):
        return 0.0
    if src.is_strided or dst.is_strided:
        return math.inf
    return sum((term.microseconds for term in cost_terms(src, dst, dtype, topology, always_search=min_cost)), 0.0)
