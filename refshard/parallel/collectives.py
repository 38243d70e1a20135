"""The collectives of one step's forward and backward passes, under FSDP and tensor parallelism."""

import math
from collections import Counter
from collections.abc import Iterator

from refshard.cases.training import Plan, TrainingCase
from refshard.dtypes import DTYPES
from refshard.layout.splits import chunk_length
from refshard.parallel.shards import compute_itemsize, flat_offsets, layout_of
from refshard.parallel.tensors import ROOT, ModelTensor, tensors_of, units_of
from refshard.releases import DEFAULT_RELEASE, Release, get_release

Issued = tuple[str, tuple[int, ...], int]
"""A collective's kind, its group's ranks, and the bytes that one rank puts in."""
_OnDim = tuple[str, str, int]
"""The same, with the name of a mesh dim for the group."""


def why_not_predicted(case: TrainingCase, plan: Plan) -> str | None:
    """A feature whose collectives are not modelled, if the plan has one."""
    is_split = bool(plan.tensor_style)
    features = {
        "DDP": plan.data == "ddp",
        "a pipeline": plan.stages > 1,
        "context parallelism": plan.context > 1,
        "compiling": plan.compiles,
        "a frozen embedding": case.net.has_frozen_embedding,
        "a module called twice under FSDP": plan.data and any(block.calls > 1 for block in case.net.blocks),
        "recomputation around FSDP": plan.data
        and plan.recompute
        and (plan.recomputes_outside or plan.units == "layers"),
        "resharding to fewer ranks": not isinstance(plan.reshard, bool),
        "weights that stay gathered": plan.skips == "sync+reshard" or plan.evaluates,
        "DTensors between modules": plan.tensor_style == "dtensor",
        "an embedding that is cut by feature": plan.embedding_dim,
        "recomputation under tensor parallelism": is_split and plan.recompute,
        "autocast under tensor parallelism": is_split and case.precision == "autocast",
    }
    return next((name for name, is_present in features.items() if is_present), None)


def step_collectives(
    case: TrainingCase, plan: Plan, rank: int, torch: str | Release = DEFAULT_RELEASE
) -> Counter[Issued]:
    """Those of a step that is not the first, less any within one rank."""
    issued: list[_OnDim] = []
    for at in range(plan.accumulation):
        is_last = at == plan.accumulation - 1
        if plan.data:
            for name, unit in units_of(case.net, plan).items():
                if plan.data == "fsdp2":
                    issued += _fsdp2(name, unit, case, plan, at, rank % plan.tensor)
                else:
                    issued += _fsdp1(name, unit, case, plan, at)
        if plan.tensor_style:
            issued += _tensor_parallel(case, plan)
        if plan.splits_sequence and plan.data and (is_last or plan.skips != "sync"):
            is_accumulated = at > 0 and plan.skips == "sync"
            issued += _sequence_sums(case, plan, is_accumulated or get_release(torch).fsdp2_widens_in_autograd)
    groups = {name: tuple(plan.mesh.submesh(name, rank=rank).members) for name in ("replica", "shard", "tensor")}
    return Counter((kind, groups[dim], size) for kind, dim, size in issued if len(groups[dim]) > 1)


def _reduce_itemsize(case: TrainingCase, plan: Plan) -> int:
    return DTYPES[case.dtype].itemsize if plan.reduces_wide else compute_itemsize(case, plan)


def _padded_numel(tensor: ModelTensor, plan: Plan, tensor_rank: int) -> int:
    """FSDP2 pads each shard to the size of the first."""
    return math.prod(layout_of(tensor, plan).local_shape(tensor_rank))


def _fsdp2(
    name: str, unit: list[ModelTensor], case: TrainingCase, plan: Plan, at: int, tensor_rank: int
) -> Iterator[_OnDim]:
    numels = {tensor: _padded_numel(tensor, plan, tensor_rank) for tensor in unit}
    gathered = sum(numels.values()) * compute_itemsize(case, plan)
    yield from [("all_gather", "shard", gathered)] * (2 if plan.reshard and name != ROOT else 1)
    reduced = sum(numels[tensor] for tensor in unit if tensor.has_gradient) * _reduce_itemsize(case, plan)
    is_last = at == plan.accumulation - 1
    if reduced and (is_last or plan.skips != "sync"):
        yield "reduce_scatter", "shard", reduced * plan.shards
    if reduced and (is_last or not plan.skips):
        yield "all_reduce", "replica", reduced


def _fsdp1(name: str, unit: list[ModelTensor], case: TrainingCase, plan: Plan, at: int) -> Iterator[_OnDim]:
    length = flat_offsets(unit, case, plan)[1]
    # Without resharding after the forward pass, no_sync also keeps the weights through the backward pass.
    is_kept = at > 0 and plan.skips and not plan.reshard
    gathers = (not is_kept) + (plan.reshard and name != ROOT)
    yield from [("all_gather", "shard", length * compute_itemsize(case, plan))] * gathers
    if any(tensor.has_gradient for tensor in unit) and (at == plan.accumulation - 1 or not plan.skips):
        for _ in range(1 + _nested_reductions(case, plan)):
            yield "reduce_scatter", "shard", length * plan.shards * _reduce_itemsize(case, plan)
            yield "all_reduce", "replica", length * _reduce_itemsize(case, plan)


def _nested_reductions(case: TrainingCase, plan: Plan) -> int:
    """A reentrant recomputation is a backward pass of its own, and each pass that reaches a flat parameter reduces it.

    With `use_orig_params` the first puts the original parameters back, so the later ones do not reach it.
    """
    if plan.recompute != "reentrant" or plan.units != "root":
        return 0
    return len(case.net.blocks) if plan.flattens else 1


def _tensor_parallel(case: TrainingCase, plan: Plan) -> Iterator[_OnDim]:
    net, itemsize = case.net, compute_itemsize(case, plan)
    tokens = case.rows // plan.batches // plan.accumulation * case.length
    stream = tokens * net.width * itemsize
    # Each row-wise layer sums its outputs, and each column-wise one its input's gradients.
    layers = 2 + 2 * sum(block.calls for block in net.blocks)
    if plan.splits_sequence:
        yield from [("reduce_scatter", "tensor", stream), ("all_gather", "tensor", stream // plan.tensor)] * layers
    else:
        yield from [("all_reduce", "tensor", stream)] * layers
    if plan.splits_loss:  # Each token's largest logit, its sum of exponentials, and its label's logit.
        yield from [("all_reduce", "tensor", tokens * max(itemsize, 4))] * 3
    else:
        yield "all_gather", "tensor", tokens * chunk_length(net.vocabulary, plan.tensor) * itemsize


def _sequence_sums(case: TrainingCase, plan: Plan, has_reduce_dtype: bool) -> Iterator[_OnDim]:
    """FSDP2 sums what each stretch of the sequence gave a norm, in the dtype that the gradient has by then."""
    itemsize = _reduce_itemsize(case, plan) if has_reduce_dtype else compute_itemsize(case, plan)
    for tensor in tensors_of(case.net, plan):
        if tensor.has_gradient and tensor.module.endswith((".norm", ".scale")):
            yield "all_reduce", "tensor", math.prod(tensor.shape) * itemsize
