"""Reshapes, and the batched products that are built on them."""

import itertools
import math
import operator

import numpy as np

from refshard.cases.op_names import BUILT_ON_VIEWS, Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import Defect
from refshard.defects.symptom import Failure
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.splits import piece_count
from refshard.releases import ALL_RELEASES, since, until


def _is_uneven(layout: Layout) -> bool:
    return bool(np.ptp(layout.local_shapes[layout.mesh.on_mesh], axis=0).any())


def _views_an_uneven_shard(case: OpCase) -> bool:
    return case.op in BUILT_ON_VIEWS and any(map(_is_uneven, case.inputs))


def _regroups_a_nested_dim_unevenly(case: OpCase) -> bool:
    """Whether a dim that several mesh dims split is merged or cut, at a length that their product does not divide."""
    if case.op != Op.RESHAPE:
        return False
    layout, new_shape = case.inputs[0], case.argument
    # Each new dim's length, by the number of elements in the dims before it.
    new_lengths = dict(zip(itertools.accumulate(new_shape, operator.mul, initial=1), new_shape))
    for dim, (length, chain) in enumerate(zip(layout.shape, layout.splits)):
        becomes = new_lengths.get(math.prod(layout.shape[:dim]), 0)
        if chain and becomes != length:
            # A length that the outermost split does not divide is refused, which is no defect.
            shared = math.gcd(length, becomes)
            if shared % chain[0].parts == 0 and shared % piece_count(chain):
                return True
    return False


def _folds_a_nested_dim_unevenly(case: OpCase) -> bool:
    """Whether a batched operand, which a product views, has a dim that only its outermost split divides."""
    return case.op in (Op.MATMUL, Op.EINSUM) and any(
        chain and length % chain[0].parts == 0 and length % piece_count(chain)
        for layout in case.inputs
        if layout.ndim > 2
        for length, chain in zip(layout.shape, layout.splits)
    )


def _scatters_rows_across_batches(case: OpCase) -> bool:
    """Whether the rows of all batches can be scattered over two mesh dims, of which only the outer divides the batch.

    A product keeps a sum pending, so it is only another reduction that it scatters.
    """
    layout = case.inputs[0]
    if case.op not in (Op.MATMUL, Op.EINSUM) or layout.ndim < 3:
        return False
    batches, rows, sizes = layout.shape[0], math.prod(layout.shape[:-1]), layout.mesh.shape
    return any(
        batches % outer == 0 and batches % (outer * sizes[inner]) and rows % (outer * sizes[inner]) == 0
        for inner, op in layout.partials.items()
        if op in ("max", "min", "product")
        for outer in sizes[:inner]
    )


ENTRIES = (
    Defect(
        id="reshape-of-nested-shards",
        area="ops",
        cause="A reshape checks that each mesh dim divides a nested dim, but not that their product does.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern="is invalid for input of size",
        pinned=OpCase(Op.RESHAPE, (Layout((2, 4), Mesh((2, 2)), "S(0),S(0)"),), argument=(4, 2)),
        predicate=_regroups_a_nested_dim_unevenly,
    ),
    Defect(
        id="product-of-nested-shards",
        area="ops",
        cause="The views inside a batched product do not check that a nested dim's pieces divide it.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern="is invalid for input of size",
        pinned=OpCase(
            Op.EINSUM,
            (Layout((2, 2, 2), Mesh((2, 2)), "S(0),S(0)"), Layout((2, 1), Mesh((2, 2)), "R,R")),
            argument="bij,jk->bki",
        ),
        predicate=_folds_a_nested_dim_unevenly,
    ),
    Defect(
        id="product-nests-its-rows",
        area="ops",
        cause="A batched product scatters its rows over two mesh dims, and the view back to batches does not fit them.",
        releases=since("2.11"),
        failures=(Failure.ERROR,),
        error_pattern="is invalid for input of size",
        pinned=OpCase(Op.MATMUL, (Layout((2, 2, 1), Mesh((2, 2)), "R,P(max)"), Layout((1, 1), Mesh((2, 2)), "R,S(0)"))),
        predicate=_scatters_rows_across_batches,
    ),
    Defect(
        id="view-of-padded-shard",
        area="ops",
        cause="A shard that was trimmed of padding is not contiguous, so the view inside a batched product fails.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern="view size is not compatible",
        pinned=OpCase(
            Op.MATMUL, (Layout((9, 3, 5), Mesh((2, 2)), "S(1),R"), Layout((5, 6), Mesh((2, 2)), "S(0),P(sum)"))
        ),
        predicate=_views_an_uneven_shard,
    ),
    Defect(
        id="view-flattens-uneven-shard",
        area="ops",
        cause="A view that flattens an unevenly cut dim asks each rank for an even share, "
        "which its shard does not hold.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern="is invalid for input of size",
        pinned=OpCase(
            Op.EINSUM,
            (Layout((6, 9, 6), Mesh((4, 2)), "S(0),S(0)"), Layout((6, 8), Mesh((4, 2)), "S(1),R")),
            argument="bij,jk->bki",
        ),
        predicate=_views_an_uneven_shard,
    ),
)
