"""Reductions, histograms and comparisons of whole tensors."""

from refshard.cases.aten import AtenCall, operand
from refshard.defects.aten.entry import (
    SHARDS,
    aten_defect,
    call,
    cut_dims,
    has_empty_shard,
    keeps_partials,
    local_lengths,
    on_shards,
    pending,
    placed_like,
    reduced_by,
    stays_sharded,
)
from refshard.defects.entry import Reach
from refshard.layout import Layout
from refshard.releases import ALL_RELEASES, since, until


def _keeps_dims_before_a_shard(call: AtenCall) -> bool:
    layout = call.layout()
    reduced = [dim % max(layout.ndim, 1) for dim in call.arguments["dim"]]
    sharded = [dim for dim, chain in enumerate(layout.splits) if chain]
    return bool(call.arguments.get("keepdim")) and any(dim < other for dim in reduced for other in sharded)


def _is_labelled_as_if_dims_were_dropped(call: AtenCall, result: Layout) -> bool:
    return stays_sharded(call, result) and not placed_like("self")(call, result)


ENTRIES = (
    aten_defect(
        id="logsumexp-drops-keepdim",
        cause="logsumexp looks for keepdim among the keywords, where it never is, and labels the wrong dim as sharded.",
        ops="logsumexp",
        placements=SHARDS,
        rule="_ops/_math_ops.py: the rule of logsumexp",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("the right shards, labelled with an earlier dim", _is_labelled_as_if_dims_were_dropped),
        pinned=call("logsumexp", self=operand((2, 2), "S(1)"), dim=[0], keepdim=True),
        when=_keeps_dims_before_a_shard,
    ),
    aten_defect(
        id="reduction-over-no-dims",
        cause="A reduction with dim=[] reduces all dims, but its rule takes it to reduce none, and keeps the shards.",
        ops="sum nansum mean amax amin linalg_vector_norm var std var_mean std_mean logsumexp",
        placements=SHARDS,
        rule="_ops/_math_ops.py: _infer_reduction_dims",
        releases=until("2.13"),
        was_searched_for=True,
        symptom=on_shards("each shard's own result, labelled as a shard", stays_sharded),
        pinned=call("sum.dim_IntList", self=operand((4,), "S(0)"), dim=[], keepdim=True),
        when=lambda call: call.arguments.get("dim") == [] and cut_dims(call.layout()),
    ),
    aten_defect(
        id="power-sum-of-partial",
        cause="The sum of powers inside a norm passes P(sum) through, as if (a+b)^p were a^p + b^p.",
        ops="linalg__powsum",
        placements=("P(sum)",),
        rule="_ops/_math_ops.py: the rule of linalg__powsum",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        symptom=on_shards("each term's sum of powers, under the same Partial", keeps_partials),
        pinned=call("linalg__powsum", self=operand((2,), "P(sum)"), ord=2),
        when=lambda call: "sum" in pending(call.operands[0]),
    ),
    aten_defect(
        id="histogram-range-per-shard",
        cause="histc with equal, non-zero bounds takes its range from the data, and each rank takes it from its "
        "own shard.",
        ops="histc",
        placements=SHARDS,
        rule="_ops/_math_ops.py: the rule of histc",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("each shard's histogram over its own range, labelled P(sum)", reduced_by("sum")),
        pinned=call("histc", self=operand((4,), "S(0)"), bins=4, min=1, max=1),
        when=lambda call: call.arguments["min"] == call.arguments["max"] and cut_dims(call.layout()),
    ),
    aten_defect(
        id="item-of-empty-shard",
        cause="item() of a sharded tensor with one element raises on every rank but the one that holds it.",
        ops="_local_scalar_dense",
        placements=SHARDS,
        rule="_sharding_prop.py: the special case for _local_scalar_dense, which skips the op's rule",
        releases=ALL_RELEASES,
        raises="Empty tensor not supported|a Tensor with 0 elements",
        pinned=call("_local_scalar_dense", self=operand((1,), "S(0)")),
        when=lambda call: has_empty_shard(call.layout()),
    ),
    aten_defect(
        id="scan-over-negative-dim",
        cause="cumsum and its like do not gather a sharded dim that is counted from the end, so each shard "
        "starts afresh.",
        ops="cumsum cumprod logcumsumexp cummax cummin",
        placements=SHARDS,
        rule="_ops/_math_ops.py: scan_strategy",
        releases=("2.11", "2.13"),
        was_searched_for=True,
        symptom=on_shards("each shard scanned by itself", placed_like("self")),
        pinned=call("cumsum", self=operand((2,), "S(0)"), dim=-1),
        when=lambda call: call.arguments["dim"] + call.layout().ndim in cut_dims(call.layout()),
    ),
    aten_defect(
        id="decomposed-extremum-of-empty-shard",
        cause="aminmax, and norms of a negative order, raise on the ranks whose shard of a reduced dim is empty.",
        ops="aminmax linalg_vector_norm",
        placements=SHARDS,
        rule="_ops/_math_ops.py: the rules of amin and of norms, which allow empty shards",
        releases=since("2.11"),
        raises=r"aminmax.*(non-zero size|empty)|cannot compute the -\d",
        pinned=call("aminmax", self=operand((4,), "S(0)", mesh=3), dim=0),
        when=lambda call: (
            call.arguments.get("ord", -1) < 0 and not local_lengths(call.layout(), call.arguments.get("dim")).all()
        ),
    ),
)
