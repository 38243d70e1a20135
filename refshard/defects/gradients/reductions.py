"""The backward of a reduction."""

import numpy as np

from refshard.cases.gradients import OpGradientCase
from refshard.cases.op_names import Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import Defect
from refshard.defects.ops.common import stands_for
from refshard.defects.symptom import Failure, Observation, Symptom
from refshard.layout.layout import Layout
from refshard.layout.meaning import shard_of, value_of
from refshard.layout.mesh import Mesh
from refshard.releases import ALL_RELEASES


def _stretches_a_sharded_dim(case: OpGradientCase) -> bool:
    forward = case.forward
    if forward.op not in (Op.SUM, Op.MEAN) or not forward.keepdim:
        return False
    return any(case.grad.splits[dim] and forward.inputs[0].shape[dim] != 1 for dim in forward.dims)


def _counts_maxima_over_no_dims(case: OpGradientCase) -> bool:
    return case.forward.op is Op.AMAX and case.forward.dim is None and any(case.forward.inputs[0].splits)


def _counts_maxima_of_nested_shards(case: OpGradientCase) -> bool:
    return _counts_maxima_over_no_dims(case) and any(len(chain) > 1 for chain in case.forward.inputs[0].splits)


def _is_divided_by_the_first_shards_count(seen: Observation) -> bool:
    layout = seen.case.forward.inputs[0]
    whole, arriving = value_of(seen.inputs[0], layout), value_of(seen.inputs[1], seen.case.grad)
    is_largest = (whole == whole.max()).astype(whole.dtype)
    with np.errstate(all="ignore"):
        return stands_for(seen, arriving / shard_of(is_largest, layout, layout.mesh.members[0]).sum() * is_largest)


ENTRIES = (
    Defect(
        id="amax-gradient-counts-first-shard",
        area="gradients",
        cause="The backward of amax with no dim counts the maxima of the first shard alone, and divides by that.",
        releases=("2.7", "2.13"),
        was_searched_for=True,
        failures=(Failure.WRONG_DATA,),
        symptom=Symptom("NaN and infinity, if the first shard has no maximum", _is_divided_by_the_first_shards_count),
        pinned=OpGradientCase(OpCase(Op.AMAX, (Layout((2, 2), Mesh(2), "S(0)"),)), Layout((), Mesh(2), "R")),
        predicate=_counts_maxima_over_no_dims,
    ),
    Defect(
        id="amax-gradient-of-nested-shards",
        area="gradients",
        cause="The backward of amax with no dim fails on some ranks where two mesh dims cut one dim.",
        releases=("2.13",),
        failures=(Failure.ERROR,),
        error_pattern="narrow unexpectedly changed concrete size",
        pinned=OpGradientCase(
            OpCase(Op.AMAX, (Layout((4,), Mesh((2, 2)), "S(0),S(0)"),)), Layout((), Mesh((2, 2)), "R,R")
        ),
        predicate=_counts_maxima_of_nested_shards,
    ),
    Defect(
        id="kept-dim-gradient-sharded",
        area="gradients",
        cause="The backward of a sum or mean with keepdim fails in expand if the gradient is sharded on the kept dim.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern=r"KeyError: \d|RuntimeError: \d\s+Sharding propagation failed for .*aten\.expand",
        pinned=OpGradientCase(
            OpCase(Op.SUM, (Layout((2,), Mesh(2), "R"),), dim=(0,), keepdim=True), Layout((1,), Mesh(2), "S(0)")
        ),
        predicate=_stretches_a_sharded_dim,
    ),
)
