"""Sums, means and norms."""

import math

import numpy as np

from refshard.cases.op_names import Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.ops.common import (
    WRONG_RULE,
    has_strided,
    lengths_of_its_dims,
    pending,
    pinned_op,
    stands_for,
    terms_of,
    wrong_rule,
)
from refshard.defects.symptom import Failure, Observation, Symptom
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import LINEAR_OPS
from refshard.releases import until

_COMMUTES = {
    Op.SUM: LINEAR_OPS,
    Op.MEAN: LINEAR_OPS,
    Op.PROD: {"product"},
    Op.MAX: {"max"},
    Op.AMAX: {"max"},
    Op.MIN: {"min"},
    Op.AMIN: {"min"},
    Op.NORM: set(),
    Op.MAX_INDICES: set(),
}
"""The Partials that each reduction may pass through."""


def _cuts_its_dims_unevenly(case: OpCase) -> bool:
    return bool(np.ptp(lengths_of_its_dims(case), axis=0).any())


def _is_the_norm_of_all_terms(seen: Observation) -> bool:
    terms, extreme = np.abs(terms_of(seen, 0)), np.max if seen.case.argument > 0 else np.min
    each_element = extreme(terms, tuple(range(len(seen.case.inputs[0].partials))))
    return stands_for(seen, np.asarray(extreme(each_element, seen.case.dims, keepdims=seen.case.keepdim)))


ENTRIES = (
    Defect(
        id="norm-of-extremum",
        area="ops",
        cause="An infinity norm passes P(max) or P(min) through, although the absolute value is not monotonic.",
        releases=until("2.13"),
        was_searched_for=True,
        failures=(Failure.WRONG_DATA,),
        symptom=Symptom("the largest, or smallest, of the terms' norms", _is_the_norm_of_all_terms),
        pinned=pinned_op(Op.NORM, (8,), "P(max)", argument=math.inf),
        predicate=lambda case: (
            case.op == Op.NORM and {math.inf: "max", -math.inf: "min"}.get(case.argument) in pending(case.inputs[0])
        ),
    ),
    Defect(
        id="mean-of-uneven-shards",
        area="ops",
        cause="mean averages the shards' means, although the shards differ in size.",
        releases=until("2.7"),
        failures=WRONG_RULE,
        symptom=wrong_rule("the average of the shards' means"),
        pinned=pinned_op(Op.MEAN, (3,), "S(0)"),
        predicate=lambda case: case.op == Op.MEAN and _cuts_its_dims_unevenly(case),
        upstream=f"{GITHUB}/issues/162692",
    ),
    Defect(
        id="mean-of-uneven-strided",
        area="ops",
        cause="mean averages the means of strided shards that differ in size: a test for even shards overlooks them.",
        releases=until("2.11"),
        was_searched_for=True,
        failures=(*WRONG_RULE, Failure.NO_REFUSAL),
        symptom=wrong_rule("the average of the shards' means"),
        pinned=OpCase(Op.MEAN, (Layout((6,), Mesh((2, 2)), "S(0)[1],S(0)[0]"),)),
        predicate=lambda case: case.op == Op.MEAN and has_strided(case.inputs) and _cuts_its_dims_unevenly(case),
    ),
    Defect(
        id="reduction-ignores-partial",
        area="ops",
        cause="A reduction passes any Partial through, so that the max of a pending sum is a sum of maxima.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/165962",
        failures=WRONG_RULE,
        symptom=wrong_rule("each term reduced by itself, under the same Partial"),
        pinned=pinned_op(Op.SUM, (4,), "P(max)"),
        predicate=lambda case: case.op in _COMMUTES and not set(case.inputs[0].partials.values()) <= _COMMUTES[case.op],
    ),
)
