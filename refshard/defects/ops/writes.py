"""Ops that write in place."""

import numpy as np

from refshard.cases.op_names import IN_PLACE_ARITHMETIC, Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.ops.common import (
    WRONG_RULE,
    pending,
    pinned_op,
    wrong_rule,
)
from refshard.defects.symptom import Failure, exactly
from refshard.releases import ALL_RELEASES, until


def _writes_to_part_of_a_sharded_dim(case: OpCase) -> bool:
    layout = case.inputs[0]
    return case.op == Op.SETITEM and any(
        layout.splits[dim] and case.argument != (0, layout.shape[dim]) for dim in case.dims
    )


ENTRIES = (
    Defect(
        id="write-through-slice",
        area="ops",
        cause="A slice of a sharded dim is a gathered copy, so a write to it is lost.",
        releases=ALL_RELEASES,
        failures=(Failure.WRONG_DATA,),
        symptom=exactly("the tensor is unchanged", lambda seen, rank: seen.inputs[0][rank]),
        pinned=pinned_op(Op.SETITEM, (2,), "S(0)", dim=(0,), argument=(0, 1)),
        predicate=_writes_to_part_of_a_sharded_dim,
        upstream=f"{GITHUB}/issues/139735",
    ),
    Defect(
        id="fill-of-partial",
        area="ops",
        cause="fill_ writes the value into every term of a sum, which multiplies it by the number of ranks.",
        releases=ALL_RELEASES,
        was_searched_for=True,
        failures=(Failure.WRONG_DATA,),
        symptom=exactly(
            "the value as every term", lambda seen, rank: np.full_like(seen.inputs[0][rank], seen.case.argument)
        ),
        pinned=pinned_op(Op.FILL_, (1,), "P(sum)", argument=2),
        predicate=lambda case: case.op == Op.FILL_ and "sum" in pending(case.inputs[0]) and case.inputs[0].numel > 0,
    ),
    Defect(
        id="in-place-op-relabels-partial",
        area="ops",
        cause="An op in place on a Partial writes to a reduced copy, or to each term, where later releases refuse.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/164729",
        failures=(*WRONG_RULE, Failure.NO_REFUSAL),
        symptom=wrong_rule("the op applied to each term, or no change at all"),
        pinned=pinned_op(Op.MUL_, (4,), "P(max)", "R"),
        predicate=lambda case: case.op in IN_PLACE_ARITHMETIC and bool(case.inputs[0].partials),
    ),
)
