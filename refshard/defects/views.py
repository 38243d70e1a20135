"""Defects in reshaping a DTensor."""

import itertools
import math
import operator

from refshard.defects.entry import Defect, Failure
from refshard.defects.ops import OpCase
from refshard.layout import Layout, Mesh
from refshard.layout.splits import piece_count


def _regroups_a_nested_dim_unevenly(case: OpCase) -> bool:
    """Whether a dim that several mesh dims split is merged or cut, at a length that their product does not divide."""
    if case.op != "reshape":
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
    return case.op in ("matmul", "einsum") and any(
        chain and length % chain[0].parts == 0 and length % piece_count(chain)
        for layout in case.inputs
        if layout.ndim > 2
        for length, chain in zip(layout.shape, layout.splits)
    )


ENTRIES = (
    Defect(
        id="reshape-of-nested-shards",
        area="ops",
        cause="A reshape checks that each mesh dim divides a nested dim, but not that their product does.",
        releases=("2.7", "2.11", "2.13", "2.16"),
        failures=(Failure.ERROR,),
        pinned=OpCase("reshape", (Layout((2, 4), Mesh((2, 2)), "S(0),S(0)"),), argument=(4, 2)),
        predicate=_regroups_a_nested_dim_unevenly,
        error_pattern="is invalid for input of size",
    ),
    Defect(
        id="product-of-nested-shards",
        area="ops",
        cause="The views inside a batched product do not check that a nested dim's pieces divide it.",
        releases=("2.7", "2.11", "2.13", "2.16"),
        failures=(Failure.ERROR,),
        pinned=OpCase(
            "einsum",
            (Layout((2, 2, 2), Mesh((2, 2)), "S(0),S(0)"), Layout((2, 1), Mesh((2, 2)), "R,R")),
            argument="bij,jk->bki",
        ),
        predicate=_folds_a_nested_dim_unevenly,
        error_pattern="is invalid for input of size",
    ),
)
