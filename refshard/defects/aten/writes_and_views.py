"""Ops that write to an operand, or change its shape."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard.cases.aten import AtenCall, operand
from refshard.defects.aten.entry import (
    PARTIALS,
    SHARDS,
    aten_defect,
    call,
    cut_dims,
    is_alike,
    local_lengths,
    on_shards,
    stays_sharded,
)
from refshard.defects.symptom import Failure, Symptom, hangs_in
from refshard.layout import Layout, Mesh
from refshard.releases import ALL_RELEASES, since

_STATISTICS = ("running_mean", "running_var")


def _keeps_its_shards(seen: Any) -> bool:
    return is_alike(tuple((seen.given[0][rank],) for rank in seen.case.mesh.members), tuple(seen.actual))


def _moves_its_statistics(call: AtenCall) -> bool:
    statistics = [call.arguments.get(name) for name in _STATISTICS]
    return call.arguments.get("training", True) and any(
        statistic and statistic.given != statistic.layout for statistic in statistics
    )


def _statistics_are_stale(seen: Any) -> bool:
    """Of the two, one that was not moved is updated. The other results are right."""
    operands, ranks = seen.case.operands, seen.case.mesh.members
    positions = [
        at for name in _STATISTICS for at, operand in enumerate(operands) if operand is seen.case.arguments[name]
    ]

    def predicted(rank: int, right: tuple[Any, ...]) -> tuple[Any, ...]:
        kept = [
            seen.given[at][rank] if operands[at].given != operands[at].layout else right[turn]
            for turn, at in enumerate(positions)
        ]
        return (*kept, *right[len(kept) :])

    return all(
        right and is_alike(predicted(rank, right), found)
        for rank, right, found in zip(ranks, seen.on_shards, seen.actual)
    )


def _loses_a_dim_of_length_one(call: AtenCall) -> bool:
    dims, layout = call.arguments.get("dim"), call.layout()
    whole = Layout(layout.shape, Mesh(1), "R")
    return bool(((local_lengths(layout, dims) == 1) & (local_lengths(whole, dims) != 1)).any())


def _changes_shape(call: AtenCall) -> bool:
    whole = Layout(call.layout().shape, Mesh(1), "R")
    return (
        1 in local_lengths(whole, call.arguments.get("dim")) if call.family == "squeeze_" else len({*whole.shape}) > 1
    )


def _has_old_shape_and_elements(seen: Any) -> bool:
    reorder = np.transpose if seen.case.family == "t_" else np.asarray
    before = [reorder(seen.given[0][rank]).ravel() for rank in seen.case.mesh.members]
    return seen.results[:1] == (seen.case.layout(),) and is_alike(
        tuple(before), tuple(outputs[0].ravel() for outputs in seen.actual)
    )


def _leaves_dims_over(call: AtenCall) -> bool:
    def after_first_zero(shape: Sequence[int]) -> list[int]:
        return [length for length in itertools.dropwhile(bool, shape) if length != 1]

    size = [max(length, 0) for length in call.arguments.get("size", call.layout().shape)]
    return not call.layout().numel and len(after_first_zero(call.layout().shape)) != len(after_first_zero(size))


ENTRIES = (
    aten_defect(
        id="decomposed-op-in-place-is-lost",
        cause="An op in place that has no rule of its own writes to a redistributed copy, and relabels the "
        "untouched tensor.",
        ops="addbmm_ addmv_ cumprod_ cumsum_ fill_ floor_divide_ hardswish_ index_add_ index_copy_ masked_fill_ "
        "renorm_ "
        "scatter_add_ scatter_reduce_ tril_ triu_",
        placements=SHARDS + PARTIALS,
        rule="_decompositions.py: DecompShardingStrategy, which does not keep an op in place to its placements",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=Symptom("the shards that it had, under the new placements", _keeps_its_shards),
        pinned=call(
            "index_add_",
            self=operand((2,), "S(0)"),
            dim=0,
            index=operand((1,), "R", [0], "int64"),
            source=operand((1,)),
        ),
        when=lambda call: call.operands[0].given != call.layout(),
    ),
    aten_defect(
        id="batch-norm-statistics-are-lost",
        cause="Batch norm updates redistributed copies of its running statistics, so the module's own never change.",
        ops="_native_batch_norm_legit _batch_norm_with_update",
        placements=SHARDS + PARTIALS,
        rule="_ops/_math_ops.py: batch_norm_strategy",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=Symptom("the right output, and the running statistics as they were", _statistics_are_stale),
        pinned=call(
            "_native_batch_norm_legit",
            input=operand((2, 2), "S(1)"),
            weight=None,
            bias=None,
            running_mean=operand((2,)),
            running_var=operand((2,), "R", [1, 1]),
            training=True,
            momentum=0.5,
            eps=1e-5,
        ),
        when=_moves_its_statistics,
    ),
    aten_defect(
        id="reshape-in-place-keeps-shape",
        cause="squeeze_ and t_ reshape the shard, but leave the DTensor's shape as it was unless its placements "
        "change.",
        ops="squeeze_ t_",
        placements=("R", *SHARDS, *PARTIALS),
        rule="_dispatch.py: the fast path for ops in place, in _dispatch_fast_path_python_tail",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=Symptom(
            "the same elements in a reshaped shard, under the old shape",
            _has_old_shape_and_elements,
        ),
        pinned=call("squeeze_.dim", self=operand((2, 1), "S(0)"), dim=1),
        when=_changes_shape,
    ),
    aten_defect(
        id="squeeze-copy-of-short-shard",
        cause="squeeze_copy drops a sharded dim on the ranks that hold one element of it.",
        ops="squeeze_copy",
        placements=SHARDS,
        rule="_sharding_prop.py: squeeze_op_to_dims_variant, which lacks squeeze_copy",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("each shard squeezed by itself", stays_sharded),
        pinned=call("squeeze_copy.dim", self=operand((2,), "S(0)"), dim=0),
        when=_loses_a_dim_of_length_one,
    ),
    aten_defect(
        id="view-of-no-elements-never-ends",
        cause="A view of a tensor with no elements loops for ever when one shape has dims left over after the "
        "zeros pair up.",
        ops="view _unsafe_view view_copy reshape",
        placements=("R", *SHARDS, *PARTIALS),
        rule="_ops/_view_ops.py: view_groups",
        releases=ALL_RELEASES,
        failures=(Failure.HANG,),
        symptom=hangs_in("every rank loops while it groups the dims", "in view_groups"),
        pinned=call("view", self=operand((0, 2)), size=[0]),
        when=_leaves_dims_over,
    ),
    aten_defect(
        id="view-copy-out-takes-global-size",
        cause="With out=, view_copy hands each rank the size of the whole result, and not that of its shard.",
        ops="view_copy",
        placements=SHARDS,
        rule="_sharding_prop.py: op_to_shape_and_stride_idx, which lacks the form with out=",
        releases=since("2.13"),
        was_searched_for=True,
        symptom=on_shards("each shard viewed by itself at the global size", stays_sharded),
        raises="is invalid for input of size",
        pinned=call("view_copy.out", self=operand((6,), "S(0)"), size=[3, -1], out=operand((3, 2), "S(0)")),
        when=lambda call: "out" in call.arguments and "size" in call.arguments and cut_dims(call.layout()),
    ),
)
