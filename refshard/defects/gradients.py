"""Defects in the backward pass of DTensor's ops and conversions."""

import numpy as np

from refshard.cases.op_names import Op
from refshard.cases.ops import BackwardCase, Conversion, OpCase, OpGradientCase
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.ops.common import stands_for
from refshard.defects.symptom import Failure, Observation, Symptom, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.meaning import shard_of, value_of
from refshard.layout.mesh import Mesh
from refshard.layout.placements import Shard, as_plain
from refshard.layout.shard_order import decode_order, encode_order
from refshard.releases import ALL_RELEASES, since, until

_WHOLE = Layout((2,), Mesh((2, 2)), "R,R")


def _pinned(call: Conversion, layout: str, grad: str) -> BackwardCase:
    held, arriving, whole = (Layout((2,), Mesh(2), placements) for placements in (layout, grad, "R"))
    return BackwardCase(call, held, arriving, dst=whole if call is Conversion.REDISTRIBUTE else None)


def _meeting_ops(case: BackwardCase) -> list[tuple[str, str]]:
    """The reduce ops of the tensor and of its gradient, along each mesh dim where both have several terms."""
    held, arriving = case.layout.partials, case.grad.partials
    return [(held[at], arriving[at]) for at in held if at in arriving and case.layout.mesh.shape[at] > 1]


def _changes_reduce_op(case: BackwardCase) -> bool:
    """The graph planner, which shard orders go to, finds a way round through R."""
    encoded = [encode_order(layout) for layout in (case.layout, case.grad)]
    is_greedy = not any(layout.is_strided for layout in encoded) or None in map(decode_order, encoded)
    return case.call is Conversion.REDISTRIBUTE and is_greedy and any(a != b for a, b in _meeting_ops(case))


def _labels_copies_as_terms(case: BackwardCase) -> bool:
    summed = [at for at, op in case.layout.partials.items() if op == "sum" and case.layout.mesh.shape[at] > 1]
    return case.call is Conversion.TO_LOCAL and case.grad_placements is None and bool(summed and case.layout.numel)


def _are_copies_labelled_as_terms(seen: Observation) -> bool:
    untouched = [seen.inputs[0].get(rank, shard) for rank, shard in enumerate(seen.actual)]
    return seen.layout is not None and seen.layout.partials == seen.case.layout.partials and seen.shows(untouched)


def _has_no_step(case: BackwardCase) -> bool:
    """On one mesh dim there is always a step, if only one that does nothing. A strided shard equals a plain one."""
    held, arriving = ([as_plain(placement) for placement in layout.placements] for layout in (case.layout, case.grad))
    return case.call is Conversion.REDISTRIBUTE and len(held) > 1 and held == arriving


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
        id="backward-changes-reduce-op",
        area="gradients",
        cause="A redistribute's backward has no step from a Partial gradient to the input's other reduce op.",
        releases=since("2.11"),
        failures=(Failure.ERROR,),
        error_pattern="from one partial type",
        pinned=_pinned(Conversion.REDISTRIBUTE, "P(max)", "P(sum)"),
        predicate=_changes_reduce_op,
    ),
    Defect(
        id="backward-labels-terms-replicated",
        area="gradients",
        cause="The backward of a redistribute from a Partial labels a Partial gradient R without reducing it.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/170147",
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("each rank's own term of the gradient"),
        pinned=_pinned(Conversion.REDISTRIBUTE, "P(sum)", "P(sum)"),
        predicate=lambda case: case.call is Conversion.REDISTRIBUTE and bool(_meeting_ops(case) and case.layout.numel),
    ),
    Defect(
        id="from-local-gradient-unreduced",
        area="gradients",
        cause="from_local of a Partial gives each rank its term of a Partial gradient, though each needs all of it.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/173153",
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("each rank's own term of the gradient"),
        pinned=_pinned(Conversion.FROM_LOCAL, "P(sum)", "P(sum)"),
        predicate=lambda case: case.call is Conversion.FROM_LOCAL and bool(_meeting_ops(case) and case.layout.numel),
    ),
    Defect(
        id="to-local-gradient-counted-per-rank",
        area="gradients",
        cause="to_local of P(sum) labels the ranks' equal gradients P(sum), which counts the gradient once per rank.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/173454",
        failures=(Failure.WRONG_DATA,),
        symptom=Symptom("the ranks' own gradients, under the input's Partial", _are_copies_labelled_as_terms),
        pinned=_pinned(Conversion.TO_LOCAL, "P(sum)", "R"),
        predicate=_labels_copies_as_terms,
    ),
    Defect(
        id="backward-with-no-step",
        area="gradients",
        cause="On several mesh dims, a redistribute's backward fails an assertion if the gradient is already in place.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern="redistribute failed!",
        pinned=BackwardCase(Conversion.REDISTRIBUTE, _WHOLE, _WHOLE, dst=_WHOLE.with_placement(0, Shard(0))),
        predicate=_has_no_step,
    ),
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
