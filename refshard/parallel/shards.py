"""Which elements of each parameter a rank holds, and so of its gradient and its optimizer's state."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refshard.cases.training import Plan, TrainingCase, stage_layers
from refshard.dtypes import DTYPES, IntArray
from refshard.layout.layout import Layout
from refshard.layout.notation import format_placements
from refshard.layout.placements import REPLICATE, Placement, Shard
from refshard.layout.splits import chunk_length
from refshard.parallel.tensors import ModelTensor, tensors_of, units_of

_ALIGNMENT_BYTES = 16


class Holding(NamedTuple):
    """One tensor over all ranks."""

    tensor: ModelTensor
    elements: dict[int, IntArray]
    """For each rank that has the tensor: its shard of `arange(numel).reshape(shape)`."""
    copies: int
    """How many ranks hold each element."""


def layout_of(tensor: ModelTensor, plan: Plan) -> Layout:
    """Over one stage's mesh of replicas, shards and tensor parallelism. FSDP2 cuts what that has already cut."""
    outer = tensor.tensor_dim if plan.tensor_style else None
    inner = _sharded_dim(tensor, plan) if plan.data == "fsdp2" and not tensor.is_buffer else None
    placements: list[Placement] = [REPLICATE, *(REPLICATE if dim is None else Shard(dim) for dim in (inner, outer))]
    turns = (None, 1, 0) if inner is not None and inner == outer else (None,) * 3
    return Layout(tensor.shape, plan.mesh["replica", "shard", "tensor"], format_placements(placements, turns))


def _sharded_dim(tensor: ModelTensor, plan: Plan) -> int | None:
    if not tensor.shape:
        return None
    parts = plan.shards * (plan.tensor if tensor.tensor_dim == 1 else 1)
    return plan.shard_dim if len(tensor.shape) == 2 and tensor.shape[1] % parts == 0 else 0


def holdings(case: TrainingCase, plan: Plan) -> list[Holding]:
    per_stage = plan.world_size // plan.stages
    places = {layer: rank for rank, layers in zip(plan.stage_ranks, stage_layers(case.net, plan)) for layer in layers}
    spans = dict(_flat_spans(case, plan)) if plan.data == "fsdp1" else {}
    found = []
    for tensor in tensors_of(case.net, plan):
        every = np.arange(math.prod(tensor.shape))
        if tensor.name in spans:
            shards, copies = [every[span] for span in spans[tensor.name]] * plan.replicas, plan.replicas
        else:
            layout, every = layout_of(tensor, plan), every.reshape(tensor.shape)
            shards = [every[np.ix_(*layout.indices(rank))] for rank in range(per_stage)]
            copies = per_stage // layout.num_shards
        found.append(Holding(tensor, dict(enumerate(shards, places[tensor.layer] * per_stage)), copies))
    return found


def compute_itemsize(case: TrainingCase, plan: Plan) -> int:
    """Of the parameters as FSDP gathers them."""
    is_mixed = plan.data.startswith("fsdp") and case.precision in ("float32", "bfloat16")
    return DTYPES[case.precision if is_mixed else case.dtype].itemsize


def flat_offsets(unit: list[ModelTensor], case: TrainingCase, plan: Plan) -> tuple[list[int], int]:
    """Where each parameter starts in FSDP1's flat one, and the length of a rank's shard of that.

    With `use_orig_params`, each starts on a boundary of 16 bytes.
    """
    alignment = 1 if plan.flattens else _ALIGNMENT_BYTES // compute_itemsize(case, plan)
    offsets, end = [], 0
    for tensor in unit:
        offsets.append(end + -end % alignment)
        end = offsets[-1] + math.prod(tensor.shape)
    # Where nothing is sharded, it is still padded for all the replicas.
    padding = -end % plan.replicas if plan.shards == 1 and not plan.flattens else 0
    return offsets, chunk_length(end + padding, plan.shards)


def _flat_spans(case: TrainingCase, plan: Plan) -> Iterator[tuple[str, list[slice]]]:
    for unit in units_of(case.net, plan).values():
        offsets, length = flat_offsets(unit, case, plan)
        for tensor, offset in zip(unit, offsets):
            bounds = [max(0, shard * length - offset) for shard in range(plan.shards + 1)]
            yield tensor.name, list(map(slice, bounds, bounds[1:]))
