"""Reducing a Partial, or changing its reduce op."""

from refshard.cases.layouts import RedistributeCase
from refshard.defects.dtensor.common import pinned_redistribute
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.symptom import ACCEPTED, Failure, as_replayed
from refshard.layout.mesh import Mesh
from refshard.layout.placements import LINEAR_OPS
from refshard.releases import since, until


def _scatters_a_complex_nonlinear_reduction(case: RedistributeCase) -> bool:
    scattered = {case.src.partials.get(dims[0]) for kind, dims in case.collectives if kind == "reduce_scatter"}
    return case.dtype.startswith("complex") and bool(scattered & {"product", "min", "max"})


def _scatters_other_than_a_sum(case: RedistributeCase) -> bool:
    scattered = {case.src.partials.get(dims[0]) for kind, dims in case.collectives if kind == "reduce_scatter"}
    return bool(scattered - {"sum", None})


def _changes_a_reduce_op(case: RedistributeCase) -> bool:
    before, after = case.src.partials, case.dst.partials
    return any(before[dim] != after[dim] and case.src.mesh.shape[dim] > 1 for dim in before.keys() & after.keys())


def _mixes_reduce_ops(case: RedistributeCase) -> bool:
    ops = set(case.src.partials.values())
    return len(ops) > 1 and ops != LINEAR_OPS


ENTRIES = (
    Defect(
        id="complex-reduce-scatter",
        area="redistribute",
        cause="Gloo's reduce-scatter applies product, min or max to real and imaginary parts separately.",
        releases=since("2.11"),
        upstream=f"{GITHUB}/pull/179633",
        failures=(Failure.WRONG_DATA, Failure.NO_REFUSAL),
        symptom=as_replayed("the op applied to the real parts, and to the imaginary parts"),
        pinned=pinned_redistribute((2,), Mesh(2), "P(product)", "S(0)", "complex64"),
        predicate=_scatters_a_complex_nonlinear_reduction,
    ),
    Defect(
        id="gloo-reduce-scatter-sums",
        area="redistribute",
        cause="Gloo's reduce-scatter ignores the reduce op, and always sums.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/issues/162338",
        failures=(Failure.WRONG_DATA, Failure.NO_REFUSAL),
        symptom=as_replayed("the sum of the terms"),
        pinned=pinned_redistribute((2,), Mesh(2), "P(avg)", "S(0)"),
        predicate=_scatters_other_than_a_sum,
    ),
    Defect(
        id="partial-relabelled",
        area="redistribute",
        cause="A step from one Partial to another does nothing, so the same terms come to stand for another value.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.NO_REFUSAL,),
        symptom=ACCEPTED,
        pinned=pinned_redistribute((2,), Mesh(2), "P(sum)", "P(avg)"),
        predicate=_changes_a_reduce_op,
    ),
    Defect(
        id="mixed-partials-accepted",
        area="redistribute",
        cause="Partials of different reduce ops are accepted together, and their value depends on the plan's order.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/172609",
        failures=(Failure.NO_REFUSAL,),
        symptom=ACCEPTED,
        pinned=pinned_redistribute((2,), Mesh((2, 2)), "P(sum),P(max)", "R,R"),
        predicate=_mixes_reduce_ops,
    ),
)
