"""Ops that look elements up, or scatter them."""

from typing import Any

import numpy as np

from refshard.cases.aten import AtenCall, TensorArgument, operand
from refshard.defects.aten.entry import (
    PARTIALS,
    SHARDS,
    aten_defect,
    call,
    cut_dims,
    is_alike,
    local_lengths,
    on_shards,
    placed_like,
    reduced_by,
)
from refshard.defects.symptom import Symptom
from refshard.releases import ALL_RELEASES, since


def _is_cut_unlike_its_index(call: AtenCall, name: str) -> bool:
    """Whether both are sharded on a dim whose lengths differ, so that a rank's two pieces start at other rows."""
    tensor, index = call.layout(name), call.layout("index")
    return any(dim in cut_dims(index) and tensor.shape[dim] != index.shape[dim] for dim in cut_dims(tensor))


def _ids(values: list[int], shape: tuple[int, ...], placements: str = "S(0)") -> TensorArgument:
    return operand(shape, placements, values, "int64")


def _writes_within_each_shard(seen: Any) -> bool:
    """Whether each rank took the bounds of the slice, or the index, to count within its shard of the result."""
    given, predicted = seen.case.arguments, []
    place = given["index"] if "index" in given else slice(given["start"], given["end"], given["step"])
    for rank, shard in seen.inputs[0].items():
        local = np.zeros(seen.results[0].local_shape(rank), shard.dtype)
        try:
            local[(..., place, *[slice(None)] * (-1 - given["dim"]))] = shard
        except (IndexError, ValueError):
            return False
        predicted.append((local,))
    return is_alike(tuple(predicted), tuple(seen.actual))


def _has_a_shard_before_the_negative_dim(call: AtenCall) -> bool:
    dim, gradient = call.arguments["dim"], call.layout("grad_output")
    return dim < 0 and any(chain for chain in gradient.splits[: dim + gradient.ndim + 1])


ENTRIES = (
    aten_defect(
        id="gather-with-shorter-index",
        cause="gather shards the input and the index alike on a dim where the index is shorter, so ranks read "
        "the wrong rows.",
        ops="gather",
        placements=SHARDS,
        rule="_ops/_tensor_ops.py: the rule of gather",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("each rank's index applied to its own rows of the input", placed_like("index")),
        raises="Size does not match at dimension",
        pinned=call("gather", self=operand((4, 2), "S(0)"), dim=1, index=_ids([0, 1, 1, 0], (2, 2))),
        when=lambda call: _is_cut_unlike_its_index(call, "self"),
    ),
    aten_defect(
        id="scatter-add-with-longer-source",
        cause="scatter_add shards src as it does the index, even where src is longer, so ranks add the wrong rows.",
        ops="scatter_add",
        placements=SHARDS,
        rule="_ops/_tensor_ops.py: the rule of scatter_add",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("each rank's index applied to its own rows of src", placed_like("self")),
        raises="Expected index .* to be (smaller|no larger)",
        pinned=call(
            "scatter_add", self=operand((2, 1), "S(0)"), dim=1, index=_ids([0, 0], (2, 1)), src=operand((4, 1), "S(0)")
        ),
        when=lambda call: _is_cut_unlike_its_index(call, "src"),
    ),
    aten_defect(
        id="gather-without-rows",
        cause="gather sends masked indices to local row 0, and so raises on a rank that has no rows of the input.",
        ops="gather",
        placements=SHARDS + PARTIALS,
        rule="_ops/_tensor_ops.py: the rule of gather",
        releases=ALL_RELEASES,
        raises="index 0 is out of bounds for dimension . with size 0",
        pinned=call("gather", self=operand((4,), "S(0)", mesh=3), dim=0, index=operand((1,), "R", [0], "int64", 3)),
        when=lambda call: call.layout().numel and not local_lengths(call.layout(), call.arguments["dim"]).all(),
    ),
    aten_defect(
        id="embedding-frequency-per-shard",
        cause="With scale_grad_by_freq, an embedding's gradient is scaled by how often each id occurs in the "
        "rank's own shard.",
        ops="embedding_dense_backward",
        placements=SHARDS,
        rule="_ops/_embedding_ops.py: embedding_dense_backward_strategy",
        releases=ALL_RELEASES,
        was_searched_for=True,
        symptom=on_shards("each shard's own scaled gradient, labelled P(sum)", reduced_by("sum", "indices")),
        pinned=call(
            "embedding_dense_backward",
            grad_output=operand((2, 1), "S(0)"),
            indices=_ids([0, 0], (2,)),
            num_weights=2,
            padding_idx=-1,
            scale_grad_by_freq=True,
        ),
        when=lambda call: call.arguments["scale_grad_by_freq"] and cut_dims(call.layout("indices")),
    ),
    aten_defect(
        id="slice-gradient-over-negative-dim",
        cause="The backward of a slice does not gather a sharded dim that is counted from the end, so each rank "
        "writes the gradient at the slice's bounds within its own shard.",
        ops="slice_backward",
        placements=SHARDS,
        rule="_ops/_tensor_ops.py: slice_backward_rules",
        releases=("2.11", "2.13"),
        was_searched_for=True,
        symptom=Symptom(
            "zeros, with the rank's piece of the gradient at the slice's bounds", _writes_within_each_shard
        ),
        raises="must match the existing size|doesn't match the broadcast shape|must match the size",
        pinned=call(
            "slice_backward", grad_output=operand((2,), "S(0)"), input_sizes=[4], dim=-1, start=0, end=2, step=1
        ),
        when=lambda call: (
            call.arguments["dim"] + call.layout("grad_output").ndim in cut_dims(call.layout("grad_output"))
        ),
    ),
    aten_defect(
        id="select-gradient-over-negative-dim",
        cause="The backward of select shifts every sharded dim by one when its dim is counted from the end.",
        ops="select_backward",
        placements=SHARDS,
        rule="_ops/_tensor_ops.py: select_backward_strategy",
        releases=("2.11", "2.13"),
        was_searched_for=True,
        symptom=Symptom("the rank's piece of the gradient, in a shard of the wrong dim", _writes_within_each_shard),
        raises=r"select\(\): index|must match the (existing )?size|doesn't match the broadcast shape",
        pinned=call("select_backward", grad_output=operand((2,), "S(0)"), input_sizes=[2, 2], dim=-1, index=0),
        when=_has_a_shard_before_the_negative_dim,
    ),
)
