"""The gradient of a Partial, in the backward of `redistribute`, `from_local` and `to_local`."""

from refshard.cases.gradients import BackwardCase, Conversion
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.symptom import Failure, Observation, Symptom, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.shard_order import decode_order, encode_order
from refshard.releases import since, until


def _pinned(call: Conversion, layout: str, grad: str) -> BackwardCase:
    held, arriving, whole = (Layout((2,), Mesh(2), each) for each in (layout, grad, "R"))
    return BackwardCase(call, held, arriving, dst=whole if call is Conversion.REDISTRIBUTE else None)


def _meeting_ops(case: BackwardCase) -> list[tuple[str, str]]:
    """The reduce ops of the tensor and of its gradient, along each mesh dim where both have several terms."""
    held, arriving = case.layout.partials, case.grad.partials
    return [(held[at], arriving[at]) for at in held if at in arriving and case.layout.mesh.shape[at] > 1]


def _changes_reduce_op(case: BackwardCase) -> bool:
    """The graph planner, which shard orders go to, finds a way round through R."""
    encoded = [encode_order(each) for each in (case.layout, case.grad)]
    is_greedy = not any(each.is_strided for each in encoded) or None in map(decode_order, encoded)
    return case.call is Conversion.REDISTRIBUTE and is_greedy and any(a != b for a, b in _meeting_ops(case))


def _labels_copies_as_terms(case: BackwardCase) -> bool:
    summed = [at for at, op in case.layout.partials.items() if op == "sum" and case.layout.mesh.shape[at] > 1]
    return case.call is Conversion.TO_LOCAL and case.grad_placements is None and bool(summed and case.layout.numel)


def _are_copies_labelled_as_terms(seen: Observation) -> bool:
    untouched = [seen.inputs[0].get(rank, each) for rank, each in enumerate(seen.actual)]
    return seen.layout is not None and seen.layout.partials == seen.case.layout.partials and seen.shows(untouched)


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
)
