"""Moving an op's operands into the placements that its strategy wants."""

import itertools

import numpy as np

from refshard.cases.op_names import POSITIONS, Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.ops.common import pending, stands_for, terms_of, whole_inputs
from refshard.defects.symptom import Failure, Observation, Symptom
from refshard.dtypes import Array
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.reductions import reduce_terms
from refshard.layout.shard_order import uneven_strided_cuts
from refshard.releases import until

_BUILT_OF_OTHERS = (Op.MATMUL, Op.EINSUM, Op.CAT, Op.EMBEDDING)


def _values_if_summed(seen: Observation, operand: int) -> list[Array]:
    """What an operand comes to when its Partials are reduced in any order, each by its own op or by a sum."""
    ops, values = list(seen.case.inputs[operand].partials.values()), []
    if not ops:
        return [whole_inputs(seen)[operand]]
    for order in itertools.permutations(range(len(ops))):
        for chosen in itertools.product(*(("sum", ops[at]) for at in order)):
            value = terms_of(seen, operand).transpose(
                *order, *range(len(ops), len(ops) + seen.case.inputs[operand].ndim)
            )
            for op in chosen:
                value = reduce_terms(list(value), "sum", len(value)) if op == "avg" else reduce_terms(list(value), op)
            values.append(np.asarray(value))
    return values


def _has_summed_operands(seen: Observation) -> bool:
    assert seen.compute is not None
    choices = itertools.product(*(_values_if_summed(seen, operand) for operand in range(len(seen.inputs))))
    return any(stands_for(seen, seen.compute(list(operands))) for operands in choices)


def _may_pad_an_empty_shard(case: OpCase) -> bool:
    """Where the model knows torch's strategy, `pad-empty-shard` matches the very redistribute that fails."""
    may_move = case.op in (*_BUILT_OF_OTHERS, *POSITIONS, Op.NORM, Op.SOFTMAX, Op.SLICE, Op.SETITEM, Op.RESHAPE)
    return (
        may_move
        and any(operand.ndim > 1 for operand in case.inputs)
        and any(not operand.local_numels.all() for operand in case.inputs)
    )


ENTRIES = (
    Defect(
        id="op-scatters-as-sum",
        area="ops",
        cause="Gloo's reduce-scatter sums whatever the op, and products and cat scatter their Partial operands.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/issues/162338",
        failures=(Failure.WRONG_DATA,),
        symptom=Symptom(
            "the right result for operands whose terms were summed on some mesh dims", _has_summed_operands
        ),
        pinned=OpCase(Op.MATMUL, (Layout((2, 4, 4), Mesh(2), "P(max)"), Layout((4, 4), Mesh(2), "S(0)"))),
        predicate=lambda case: (
            case.op in _BUILT_OF_OTHERS and any(pending(operand) - {"sum"} for operand in case.inputs)
        ),
    ),
    Defect(
        id="op-unpads-empty-shard",
        area="ops",
        cause="An operand with an empty shard gets negative padding, or an embedding mask of the wrong shape.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern=r"negative padding|The shape of the mask \[0",
        pinned=OpCase(Op.MATMUL, (Layout((2, 3), Mesh((2, 2)), "R,S(1)"), Layout((3, 1), Mesh((2, 2)), "S(1),S(1)"))),
        predicate=_may_pad_an_empty_shard,
    ),
    Defect(
        id="op-refuses-strided-on-some-ranks",
        area="ops",
        cause="Moving an uneven strided operand is refused only on the ranks whose own piece "
        "is uneven, and others go on.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="requires even sharding",
        pinned=OpCase(
            Op.BMM, (Layout((1, 1, 9), Mesh((2, 4)), "S(2)[1],S(2)[0]"), Layout((1, 9, 8), Mesh((2, 4)), "S(2),R"))
        ),
        predicate=lambda case: any(True for layout in case.inputs for _ in uneven_strided_cuts(layout)),
    ),
)
