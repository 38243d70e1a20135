"""Collectives that torch merges once a mesh has been flattened."""

from dataclasses import replace

from refshard.cases.layouts import Flaw, RedistributeCase
from refshard.defects.dtensor.common import LENGTH_ERRORS, WRONG_LENGTHS, pinned_redistribute
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.symptom import Failure, as_replayed
from refshard.layout.mesh import Mesh
from refshard.releases import since


def _merges_an_integer_average(case: RedistributeCase) -> bool:
    merged = {dim for _, dims in case.collectives if len(dims) > 1 for dim in dims if case.src.mesh.shape[dim] > 1}
    return case.dtype.startswith(("int", "uint", "bool")) and "avg" in map(case.src.partials.get, merged)


def _cannot_be_public(case: RedistributeCase) -> bool:
    """`DTensor.redistribute` takes neither a spec's shard order nor a new Partial, and casts its result back."""
    return not case.as_strided or not case.dst.partials.items() <= case.src.partials.items()


ENTRIES = (
    Defect(
        id="merged-uneven-gather",
        area="redistribute",
        cause="After _flatten(), nested all-gathers merge into one that takes uneven pieces for a flat split.",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        failures=WRONG_LENGTHS,
        error_pattern=LENGTH_ERRORS,
        symptom=as_replayed("padding between the pieces, and as many elements missing from the end"),
        pinned=pinned_redistribute((2,), Mesh((2, 2)).flatten(), "S(0),S(0)", "R,R"),
        predicate=lambda case: Flaw.MERGED_GATHER in case.flaws,
        upstream=f"{GITHUB}/pull/194457",
    ),
    Defect(
        id="merged-uneven-scatter",
        area="redistribute",
        cause="After _flatten(), reduce-scatters merge if the global length is even, though the shard's is not.",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the pieces of one flat split"),
        pinned=pinned_redistribute((4,), Mesh((2, 2, 2)).flatten(1, 2), "R,P,P", "S(0),S(0),S(0)"),
        predicate=lambda case: Flaw.MERGED_SCATTER in case.flaws,
    ),
    Defect(
        id="merged-strided-steps",
        area="redistribute",
        cause="After _flatten(), like steps on strided shards merge, and the merged step fails an assertion.",
        releases=since("2.13"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="assumes no flattened transforms",
        pinned=pinned_redistribute((1,), Mesh((2, 2)).flatten(), "SS(0,2),SS(0,2)", "R,R"),
        predicate=lambda case: Flaw.MERGED_STRIDED in case.flaws,
    ),
    Defect(
        id="merged-integer-average",
        area="redistribute",
        cause="After _flatten(), a merged average of integers gives float32 shards under a spec that says integer.",
        releases=("2.11",),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the exact average, as float32"),
        pinned=pinned_redistribute((2,), Mesh((2, 2)).flatten(), "P(avg),P(avg)", "R,R", "int64"),
        predicate=_merges_an_integer_average,
    ),
    Defect(
        id="merged-one-rank-average",
        area="redistribute",
        cause="After _flatten(), an average over one rank merges with the sums after it, and turns them into averages.",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA, Failure.ERROR),
        error_pattern="Cannot use ReduceOp.AVG|can't be cast to the desired output type",
        symptom=as_replayed("the sum, divided by its number of terms"),
        pinned=pinned_redistribute((2,), Mesh((1, 2)).flatten(), "P(avg),P(sum)", "R,R"),
        predicate=lambda case: Flaw.MERGED_AVERAGE in case.flaws,
    ),
    Defect(
        id="merged-integer-average-in-ops",
        area="redistribute",
        cause="After _flatten(), the redistribute that ops call leaves a merged average of integers as float32.",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the exact average, as float32"),
        pinned=replace(
            pinned_redistribute((2,), Mesh((2, 2)).flatten(), "P(avg),P(avg)", "R,R", "int64"), as_strided=False
        ),
        predicate=lambda case: _merges_an_integer_average(case) and _cannot_be_public(case),
    ),
)
