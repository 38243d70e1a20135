"""Pointwise ops that pass P(max) or P(min) through, where they are not monotonic."""

from refshard.cases.aten import AtenCall, operand
from refshard.defects.aten.entry import EXTREMES, aten_defect, call, keeps_partials, on_shards, pending
from refshard.layout import Layout
from refshard.releases import since


def _has_extremes(call: AtenCall) -> bool:
    return any(pending(operand) & {"max", "min"} for operand in call.operands)


def _stays_partial(call: AtenCall, result: Layout) -> bool:
    return all(operand.layout.partials.keys() <= result.partials.keys() for operand in call.operands)


ENTRIES = (
    aten_defect(
        id="threshold-of-extremum",
        cause="threshold passes P(max) and P(min) through, although it is not monotonic when value exceeds threshold.",
        ops="threshold",
        placements=EXTREMES,
        rule="_ops/_pointwise_ops.py: non_decreasing_unary_ops",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=on_shards("each term thresholded, under the same Partial", keeps_partials),
        pinned=call("threshold", self=operand((1,), "P(max)"), threshold=0, value=5),
        when=lambda call: _has_extremes(call) and call.arguments["value"] > call.arguments["threshold"],
    ),
    aten_defect(
        id="negation-of-unsigned-extremum",
        cause="neg turns P(max) into P(min) for unsigned integers too, whose zero stays the smallest.",
        ops="neg",
        placements=EXTREMES,
        rule="_ops/_pointwise_ops.py: _NEG_RULES",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=on_shards("each term negated, under the opposite Partial", _stays_partial),
        pinned=call("neg", self=operand((1,), "P(max)", [3], "uint8")),
        when=lambda call: _has_extremes(call) and call.operands[0].dtype.startswith("uint"),
    ),
)
