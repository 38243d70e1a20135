"""Elementwise ops and casts of a Partial."""

import numpy as np

from refshard.cases.op_names import IN_PLACE_ARITHMETIC, Op
from refshard.cases.ops import SCALARS, OpCase, scalar_before
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.ops.common import (
    WRONG_RULE,
    has_strided,
    partial_meets_unlike,
    pending,
    pinned_op,
    stands_for,
    whole_inputs,
    wrong_rule,
)
from refshard.defects.symptom import Failure, Observation, Symptom, as_replayed
from refshard.dtypes import as_dtype, is_integral
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import LINEAR_OPS, Partial, Replicate
from refshard.releases import ALL_RELEASES, until

_NO_WAY_TO_PARTIAL = (
    r"redistribute from \S+ to P\S* not supported|only support replicate to PartialSUM|from one partial type"
)


def _divisors(case: OpCase) -> list[int]:
    """The size of each mesh dim on which a replicated integer operand is divided, to meet a P(sum) one."""
    columns = zip(case.inputs[0].mesh.shape, zip(*(layout.placements for layout in case.inputs)))
    return [
        size
        for size, column in columns
        if set(column) == {Partial(), Replicate()}
        and is_integral(as_dtype(case.dtype))
        and (case.op not in IN_PLACE_ARITHMETIC or column[0].is_partial())
    ]


def _is_own_term(seen: Observation) -> bool:
    return all(found.item() == seen.inputs[0][rank].item() for rank, found in enumerate(seen.actual))


def _uses_an_earlier_scalar(seen: Observation) -> bool:
    (whole,), apply = whole_inputs(seen), {Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide}[seen.case.op]
    earlier = {scalar_before(scalar) for scalar in (*SCALARS, seen.case.argument)}
    return any(stands_for(seen, np.asarray(apply(whole, scalar))) for scalar in earlier)


def _followed(case: OpCase) -> dict[int, Layout]:
    """The operands whose placements an older rule may copy: the one written to, or else one with the most shards."""
    if case.op in IN_PLACE_ARITHMETIC:
        return {0: case.inputs[0]}
    most = 0 if has_strided(case.inputs) else max(operand.num_shards for operand in case.inputs)
    return {at: operand for at, operand in enumerate(case.inputs) if operand.num_shards >= most}


def _follows_a_partial_of(case: OpCase, ops: set[str]) -> bool:
    return any(ops & set(layout.partials.values()) for layout in _followed(case).values())


def _follows_a_partial_out_of_reach(case: OpCase) -> bool:
    return case.op.removesuffix("_") in (Op.ADD, Op.SUB, Op.MAXIMUM, Op.MINIMUM) and any(
        partial_meets_unlike(case, layout.partials) for layout in _followed(case).values()
    )


def _casts_terms_to_integers(case: OpCase) -> bool:
    """Rounding keeps the order of values, so it commutes with a max or a min. A test for zero does not."""
    if case.op != Op.TO or not is_integral(as_dtype(case.argument)) or as_dtype(case.argument) == as_dtype(case.dtype):
        return False
    return bool(pending(case.inputs[0]) - (set() if as_dtype(case.argument).kind == "b" else {"max", "min"}))


ENTRIES = (
    Defect(
        id="item-of-partial",
        area="ops",
        cause="item() of a Partial returns this rank's term, without reducing.",
        releases=ALL_RELEASES,
        failures=(Failure.WRONG_DATA,),
        symptom=Symptom("each rank's own term", _is_own_term),
        pinned=pinned_op(Op.ITEM, (), "P(sum)"),
        predicate=lambda case: case.op == Op.ITEM and bool(pending(case.inputs[0])),
        upstream=f"{GITHUB}/issues/166638",
    ),
    Defect(
        id="integer-terms-become-floats",
        area="ops",
        cause="To meet a P(sum) operand, a replicated integer is divided among the ranks, so the result is float32.",
        releases=ALL_RELEASES,
        was_searched_for=True,
        failures=WRONG_RULE,
        symptom=wrong_rule("float32 terms, of which the replicated operand gives each an equal part"),
        pinned=pinned_op(Op.ADD, (1,), "P(sum)", "R", dtype="int64"),
        predicate=lambda case: case.op in (Op.ADD, Op.SUB, Op.CAT) and any(size > 1 for size in _divisors(case)),
    ),
    Defect(
        id="integer-terms-cannot-be-added",
        area="ops",
        cause="add_ on an integer P(sum) divides the other operand into float32 terms, and then cannot store them.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern="can't be cast to the desired output type",
        pinned=pinned_op(Op.ADD_, (1,), "P(sum)", "R", dtype="int64"),
        predicate=lambda case: case.op in (Op.ADD_, Op.SUB_) and any(size > 1 for size in _divisors(case)),
    ),
    Defect(
        id="integer-cast-of-partial",
        area="ops",
        cause="An integer or boolean cast of a Partial is applied to each term instead of the value.",
        releases=until("2.11"),
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("each term, cast"),
        pinned=pinned_op(Op.TO, (8,), "P(sum)", argument="int64"),
        predicate=_casts_terms_to_integers,
        upstream=f"{GITHUB}/pull/172696",
    ),
    Defect(
        id="scalar-added-to-each-term",
        area="ops",
        cause="A scalar added to P(sum) is added once per rank.",
        releases=until("2.7"),
        failures=WRONG_RULE,
        symptom=wrong_rule("each term, plus the scalar"),
        pinned=pinned_op(Op.ADD, (1,), "P(sum)", argument=2),
        predicate=lambda case: case.op == Op.ADD and case.argument is not None and bool(case.inputs[0].partials),
        upstream=f"{GITHUB}/issues/163193",
    ),
    Defect(
        id="scalar-cached-with-strategy",
        area="ops",
        cause="When an op must redistribute, its scalar is cached with the strategy, and later "
        "calls reuse the first one.",
        releases=until("2.7"),
        failures=(Failure.WRONG_DATA,),
        symptom=Symptom("the right result for the scalar of an earlier call", _uses_an_earlier_scalar),
        pinned=pinned_op(Op.MUL, (1,), "P(sum)", argument=2),
        predicate=lambda case: (
            case.op in (Op.SUB, Op.MUL, Op.DIV) and case.argument is not None and bool(case.inputs[0].partials)
        ),
        upstream=f"{GITHUB}/issues/153603",
    ),
    Defect(
        id="add-passes-extrema",
        area="ops",
        cause="add passes P(max) and P(min) through as if they were sums.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/157340",
        failures=(*WRONG_RULE, Failure.NO_REFUSAL, Failure.ERROR),
        error_pattern="only support replicate to PartialSUM",
        symptom=wrong_rule("the sums of the terms, still labelled as a max or a min"),
        pinned=pinned_op(Op.ADD, (8,), "P(max)", "P(max)"),
        predicate=lambda case: case.op in (Op.ADD, Op.ADD_) and _follows_a_partial_of(case, {"max", "min"}),
    ),
    Defect(
        id="followed-partial-out-of-reach",
        area="ops",
        cause="A linear op asks every operand for the Partial of the one that it follows, which not all can become.",
        releases=until("2.11"),
        was_searched_for=True,
        failures=(*WRONG_RULE, Failure.NO_REFUSAL, Failure.ERROR),
        error_pattern=_NO_WAY_TO_PARTIAL,
        symptom=wrong_rule("the op applied term by term, with one operand's Partial taken for the other's kind"),
        pinned=OpCase(Op.ADD, (Layout((4,), Mesh((2, 2)), "S(0),P(sum)"), Layout((4,), Mesh((2, 2)), "R,S(0)"))),
        predicate=_follows_a_partial_out_of_reach,
    ),
    Defect(
        id="division-by-each-term",
        area="ops",
        cause="div passes a Partial divisor through, as if 1/(a+b) were 1/a + 1/b.",
        releases=("2.11",),
        was_searched_for=True,
        failures=WRONG_RULE,
        symptom=wrong_rule("the sum of the quotients by each term"),
        pinned=OpCase(Op.DIV, (Layout((), Mesh(2), "R"), Layout((2,), Mesh(2), "P(sum)"))),
        predicate=lambda case: (
            case.op == Op.DIV
            and any(at == 1 and LINEAR_OPS & pending(layout) for at, layout in _followed(case).items())
        ),
    ),
    Defect(
        id="one-integer-term-becomes-float",
        area="ops",
        cause="To meet a P(sum) over one rank, a replicated integer is divided by 1, which makes it float32.",
        releases=until("2.7"),
        was_searched_for=True,
        failures=(*WRONG_RULE, Failure.ERROR),
        error_pattern="can't be cast to the desired output type",
        symptom=wrong_rule("the right terms, as float32"),
        pinned=OpCase(Op.ADD, (Layout((1,), Mesh((2, 1)), "R,P"), Layout((1,), Mesh((2, 1)), "R,R")), "int64"),
        predicate=lambda case: case.op.removesuffix("_") in (Op.ADD, Op.SUB, Op.CAT) and 1 in _divisors(case),
    ),
)
