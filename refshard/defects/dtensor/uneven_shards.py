"""Padding and strides of shards that are uneven or empty."""

import numpy as np

from refshard.cases.layouts import Flaw, LayoutCase
from refshard.defects.dtensor.common import pinned_redistribute
from refshard.defects.dtensor.strided_shards import evenly_split_boxes
from refshard.defects.entry import Defect, Reach
from refshard.defects.symptom import Failure, Observation, Symptom
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE, Shard
from refshard.layout.shard_order import encode_order
from refshard.layout.strides import dense_strides, divided_strides, may_overlap
from refshard.releases import until

_EMPTY_PAD = "The input size 0, plus negative padding 0 and 0"


def _scatters_padded_empty_pieces(case: LayoutCase) -> bool:
    mesh, held = case.layout.mesh, Layout(case.layout.shape, case.layout.mesh, [REPLICATE] * case.layout.mesh.ndim)
    for mesh_dim, placement in enumerate(encode_order(case.layout).placements if case.scatter else ()):
        if isinstance(placement, Shard):
            shapes = held.local_shapes[:, placement.dim :]
            if ((shapes[:, 0] % mesh.shape[mesh_dim] > 0) & ~shapes.all(axis=1)).any():
                return True
        held = held.with_placement(mesh_dim, placement)
    return False


def _strides_overlap(case: LayoutCase) -> bool:
    stride = dense_strides(case.layout.shape, case.memory_order)
    # Only 2.7 counts a strided shard's pieces, and its strides matter only where its shapes are right.
    has_right_shapes = np.array_equal(evenly_split_boxes(encode_order(case.layout))[1], case.layout.local_shapes)
    readings = (False, True) if has_right_shapes else (False,)
    divided = [divided_strides(case.layout, stride, with_strided) for with_strided in readings]
    return any(may_overlap(case.layout.local_shapes, strides) for strides in divided)


def _has_divided_strides(seen: Observation) -> bool:
    layout = seen.case.layout
    stride = dense_strides(layout.shape, seen.case.memory_order)
    choices = [tuple(divided_strides(layout, stride, with_strided)) for with_strided in (False, True)]
    return any(seen.shows([choice if on_mesh else None for on_mesh in layout.mesh.on_mesh]) for choice in choices)


ENTRIES = (
    Defect(
        id="pad-empty-shard",
        area="redistribute",
        cause="Padding an uneven dim for a collective fails on each rank whose shard is empty in a later dim.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern=_EMPTY_PAD,
        pinned=pinned_redistribute((1, 1), Mesh((2, 2)), "S(1),S(0)", "S(1),R"),
        predicate=lambda case: Flaw.PADS_EMPTY in case.flaws,
    ),
    Defect(
        id="pad-empty-scatter",
        area="layout",
        cause="distribute_tensor fails to pad uneven pieces on each rank whose shard is empty in a later dim.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern=_EMPTY_PAD,
        pinned=LayoutCase(Layout((1, 1), Mesh((2, 2)), "S(1),S(0)"), scatter=True),
        predicate=_scatters_padded_empty_pieces,
    ),
    Defect(
        id="local-strides-overlap",
        area="layout",
        cause="Local strides are the global ones over the mesh size, so the rows of an uneven shard overlap in memory.",
        releases=until("2.11"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_STRIDES,),
        symptom=Symptom("the global strides, divided by the number of pieces inside each", _has_divided_strides),
        pinned=LayoutCase(Layout((2, 3), Mesh(2), "S(1)")),
        predicate=_strides_overlap,
    ),
)
