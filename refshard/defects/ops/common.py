"""What the entries about ops share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from refshard.cases.ops import OpCase
from refshard.defects.symptom import Failure, Observation, Symptom
from refshard.dtypes import Array, IntArray, as_dtype
from refshard.layout.layout import Layout
from refshard.layout.meaning import owned_indices, shard_of, value_of
from refshard.layout.mesh import Mesh
from refshard.layout.placements import Partial, Replicate
from refshard.layout.shard_order import encode_order

WRONG_RULE = (Failure.WRONG_DATA, Failure.WRONG_PLAN)
"""A wrong rule can give right values by luck, and the model still has another on purpose."""


def partial_meets_unlike(case: OpCase, mesh_dims: Iterable[int]) -> bool:
    """Whether on one of these mesh dims an operand is Partial, and another is neither that nor able to become it."""
    columns = ({layout.placements[mesh_dim] for layout in case.inputs} for mesh_dim in mesh_dims)
    return any(len(column) > 1 and column != {Partial(), Replicate()} for column in columns)


def has_strided(layouts: Iterable[Layout]) -> bool:
    return any(encode_order(layout).is_strided for layout in layouts)


def pending(layout: Layout) -> set[str]:
    """The reduce ops that have more than one term."""
    return {op for mesh_dim, op in layout.partials.items() if layout.mesh.shape[mesh_dim] > 1}


def lengths_of_its_dims(case: OpCase) -> IntArray:
    layout = case.inputs[0]
    return layout.local_shapes[layout.mesh.on_mesh][:, list(case.dims)]


def pinned_op(op: str, shape: tuple[int, ...], *placements: str, **fields: Any) -> OpCase:
    return OpCase(op, tuple(Layout(shape, Mesh(2), placement) for placement in placements), **fields)


def stands_for(seen: Observation, whole: Array) -> bool:
    """Whether torch's result is this array, under the placements that torch gave it."""
    layout = seen.layout
    if layout is None or layout.shape != whole.shape:
        return False
    shards = [shard_of(whole, layout, rank) for rank in range(len(seen.actual))]
    if not layout.partials or any(right.shape != found.shape for right, found in zip(shards, seen.actual)):
        return seen.shows(shards)
    return seen.same(whole, value_of(seen.actual, layout))


def whole_inputs(seen: Observation) -> list[Array]:
    return [value_of(shards, layout) for shards, layout in zip(seen.inputs, seen.case.inputs)]


def terms_of(seen: Observation, operand: int) -> Array:
    """An operand's terms as whole arrays, with a leading axis for each mesh dim that is Partial."""
    layout, shards = seen.case.inputs[operand], seen.inputs[operand]
    counts = [layout.mesh.shape[dim] for dim in layout.partials]
    terms = np.empty((*counts, *layout.shape), as_dtype(seen.case.dtype))
    for rank, coordinate in zip(layout.mesh.members, np.ndindex(layout.mesh.shape)):
        terms[(*(coordinate[dim] for dim in layout.partials), ...)][np.ix_(*owned_indices(layout, rank))] = shards[rank]
    return terms


def shows_wrong_rule(seen: Observation) -> bool:
    """Whether a Partial that should have been reduced is in the result, and each rank just applied the op."""
    if seen.failure is Failure.WRONG_PLAN:
        return bool(seen.layout and seen.layout.partials)
    return seen.failure is Failure.NO_REFUSAL or seen.is_as_replayed


def wrong_rule(text: str) -> Symptom:
    return Symptom(text, shows_wrong_rule)
