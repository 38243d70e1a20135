"""Changes of dtype that are applied to each term of a Partial, where they do not commute with its reduction."""

import numpy as np

from refshard.cases.aten import AtenCall, Constant, TensorArgument, operand
from refshard.defects.aten.entry import (
    EXTREMES,
    PARTIALS,
    SHARDS,
    SUMS,
    aten_defect,
    call,
    cut_dims,
    is_uneven,
    keeps_partials,
    on_shards,
    pending,
    placed_like,
)
from refshard.dtypes import DTYPES, is_integral
from refshard.releases import ALL_RELEASES, since

_NARROW = ("bool", "uint8", "int8", "int16", "int32")


def _target(call: AtenCall) -> str:
    """The dtype that the call asks for, or else that of its first operand."""
    asked = call.arguments.get("dtype") or call.arguments.get("out")
    return asked.name if isinstance(asked, Constant) else str((asked or call.operands[0]).dtype)


def _is_integer(dtype: str) -> bool:
    return dtype in DTYPES and is_integral(DTYPES[dtype])


def _truncates_terms(call: AtenCall, source: TensorArgument) -> bool:
    return not _is_integer(source.dtype) and _is_integer(_target(call)) and bool(pending(source) & {"sum", "avg"})


def _wraps_extremes(call: AtenCall) -> bool:
    source, target = call.operands[0], _target(call)
    return (
        bool(pending(source) & {"max", "min"})
        and target in _NARROW[1:]
        and not np.can_cast(DTYPES[source.dtype], target)
    )


def _widens_a_sum(call: AtenCall) -> bool:
    narrow = [operand.dtype for operand in call.operands if operand.dtype in _NARROW and "sum" in pending(operand)]
    promotes = call.family in ("sum", "cumsum", "div") or {
        _target(call),
        *(operand.dtype for operand in call.operands),
    } != {*narrow}
    return bool(narrow) and promotes


def _splits_an_integer_replica(call: AtenCall) -> bool:
    return any(
        _is_integer(operand.dtype) and reduce_op == "sum" and mesh_dim not in operand.given.partials
        for operand in call.operands
        for mesh_dim, reduce_op in operand.layout.partials.items()
    )


def _resizes_elements(call: AtenCall) -> bool:
    return _target(call) in DTYPES and DTYPES[_target(call)].itemsize != DTYPES[call.operands[0].dtype].itemsize


ENTRIES = (
    aten_defect(
        id="bit-cast-of-partial",
        cause="view(dtype) reads the bits of each term of a Partial, and keeps the Partial.",
        ops="view",
        placements=PARTIALS,
        rule="_ops/_tensor_ops.py: the rule that view.dtype shares with clone",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("the bits of each term, under the same Partial", keeps_partials),
        pinned=call("view.dtype", self=operand((2,), "P(sum)"), dtype=Constant("int32")),
        when=lambda call: pending(call.operands[0]) and _target(call) != call.operands[0].dtype,
    ),
    aten_defect(
        id="bit-cast-of-uneven-shards",
        cause="view(dtype) to another element size keeps uneven shards of the last dim, which then misfit its "
        "new length.",
        ops="view",
        placements=SHARDS,
        rule="_ops/_tensor_ops.py: the rule that view.dtype shares with clone",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("the bits of each shard, under the same placements", placed_like("self")),
        pinned=call("view.dtype", self=operand((3,), "S(0)"), dtype=Constant("int8")),
        when=lambda call: (
            _resizes_elements(call) and call.layout().ndim - 1 in cut_dims(call.layout()) and is_uneven(call.layout())
        ),
    ),
    aten_defect(
        id="narrowing-cast-of-extremum",
        cause="A cast to a narrow integer passes P(max) and P(min) through, although a term that wraps around can win.",
        ops="_to_copy",
        placements=EXTREMES,
        rule="_ops/_tensor_ops.py: _partial_needs_reduce_for_dtype_cast",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("each term cast, under the same Partial", keeps_partials),
        pinned=call("_to_copy", self=operand((1,), "P(max)", [1], "int64"), dtype=Constant("uint8")),
        when=_wraps_extremes,
    ),
    aten_defect(
        id="widening-of-boolean-sum",
        cause="A P(sum) of booleans is an OR, and one of narrow integers wraps, yet both pass through ops that "
        "widen them.",
        ops="_to_copy sum cumsum add sub mul div cat stack copy",
        placements=("P(sum)",),
        rule="_ops/_tensor_ops.py: _partial_needs_reduce_for_dtype_cast, and the linear rows of other rules",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("each term widened, under the same Partial", keeps_partials),
        pinned=call("_to_copy", self=operand((1,), "P(sum)", [1], "bool"), dtype=Constant("float32")),
        when=_widens_a_sum,
    ),
    aten_defect(
        id="integer-sum-of-float-terms",
        cause="sum and cumsum with an integer dtype truncate each term of a floating P(sum), and not its value.",
        ops="sum nansum cumsum",
        placements=SUMS,
        rule="_ops/_math_ops.py: the rules of reductions and scans, which ignore dtype",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("the sum of each truncated term, under the same Partial", keeps_partials),
        pinned=call("sum", self=operand((1,), "P(sum)", [0.75]), dtype=Constant("int64")),
        when=lambda call: _truncates_terms(call, call.operands[0]),
    ),
    aten_defect(
        id="copy-truncates-terms",
        cause="copy_ from a floating Partial into an integer one truncates each term, and not the value.",
        ops="copy",
        placements=SUMS,
        rule="_ops/_pointwise_ops.py: all_partial_preserving_binary_ops",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("each term truncated, under the same Partial", keeps_partials),
        pinned=call("copy_", self=operand((1,), "P(sum)", dtype="int64"), src=operand((1,), "P(sum)", [0.75])),
        when=lambda call: _truncates_terms(call, call.operands[1]),
    ),
    aten_defect(
        id="integer-replica-split-into-terms",
        cause="To be written into or beside an integer P(sum), a replicated integer is divided among the ranks, so its "
        "terms are truncated or the result is float32.",
        ops="copy stack slice_scatter index_fill rsub addr addmv",
        placements=("P(sum)",),
        rule="placement_types.py: Partial._partition_value",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("the op on each rank's float32 share, labelled P(sum)", keeps_partials),
        pinned=call("copy_", self=operand((1,), "P(sum)", dtype="int64"), src=operand((1,), "R", dtype="int64")),
        when=_splits_an_integer_replica,
    ),
    aten_defect(
        id="integer-average-of-terms",
        cause="Average pooling and interpolation pass an integer P(sum) through, although they round each term.",
        ops="avg_pool2d avg_pool3d upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa "
        "_upsample_bicubic2d_aa",
        placements=("P(sum)",),
        rule="_ops/_math_ops.py: the rules of pooling and upsampling",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=on_shards("the rounded average of each term, under the same Partial", keeps_partials),
        pinned=call("avg_pool2d", self=operand((1, 1, 1, 2), "P(sum)", [1, 1], "int64"), kernel_size=[1, 2]),
        when=lambda call: _is_integer(call.operands[0].dtype) and "sum" in pending(call.operands[0]),
    ),
)
