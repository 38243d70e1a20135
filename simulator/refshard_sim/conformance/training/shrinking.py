"""Simpler cases than a given one. Hypothesis would need thousands of trials to shrink so many choices."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from refshard.cases.training import Block, Net, Plan, TrainingCase

_T = TypeVar("_T", Block, Net, Plan, TrainingCase)
_OF_FSDP = "units reshard prefetch shard_dim offloads flattens reduces_wide"
# Fields that go back to their defaults together.
_OF_A_PLAN = (
    "compiles", "stages schedule microbatches declares_shapes scales_loss", "scales_loss", "context rotation",
    "tensor tensor_style splits_sequence splits_loss embedding_dim", "declares_shapes", "embedding_dim",
    f"data replicas shards context rotation skips has_bucket_views has_static_graph has_small_buckets {_OF_FSDP}",
    _OF_FSDP, "has_small_buckets",
    "recompute recomputes_outside", "accumulation skips", "evaluates", "splits_sequence", "splits_loss", "rotation",
    "recomputes_outside", "skips", "has_bucket_views", "has_static_graph", *_OF_FSDP.split(),
)  # fmt: skip
_OF_A_CASE = ("device", "precision", "optimizer kernel", "kernel", "clips", "keeps_gradients")
_OF_A_BLOCK = ("activation", "norm", "has_bias", "scale", "frozen", "has_unused", "ends_in_rrelu", "calls")


def simpler(case: TrainingCase) -> Iterator[TrainingCase]:
    """Cases that are simpler in one respect, and still right programs. The largest steps come first."""
    return (changed for changed in _changes(case) if changed != case and _is_right(changed))


def _without(value: _T, fields: str) -> _T:
    defaults: dict[str, Any] = {name: getattr(type(value), name) for name in fields.split()}
    return replace(value, **defaults)


def _changes(case: TrainingCase) -> Iterator[TrainingCase]:
    for plan in case.plans:
        yield replace(case, plan=plan, save="", next_plan=Plan())
    if case.save:
        for plan in (*case.plans, Plan("fsdp2", shards=2), Plan("ddp", replicas=2)):
            yield replace(case, plan=plan, next_plan=plan)
        yield from (replace(case, plan=one, next_plan=other) for one, other in zip(*map(_simpler_plans, case.plans)))
        yield from (replace(case, next_plan=plan) for plan in _simpler_plans(case.next_plan))
    yield from (replace(case, plan=plan) for plan in _simpler_plans(case.plan))
    yield from (_without(case, fields) for fields in _OF_A_CASE)
    yield from (replace(case, net=net) for net in _simpler_nets(case.net))
    yield replace(case, rows=math.lcm(*(plan.batches * plan.accumulation * plan.microbatches for plan in case.plans)))


def _simpler_plans(plan: Plan) -> Iterator[Plan]:
    yield from (_without(plan, fields) for fields in _OF_A_PLAN)
    yield replace(plan, replicas=1)
    for dim in ("replicas", "shards", "tensor", "stages"):
        size = getattr(plan, dim)
        smaller: dict[str, Any] = {dim: next((divisor for divisor in range(2, size) if size % divisor == 0), size)}
        yield replace(plan, **smaller)
    yield replace(plan, schedule=plan.schedule and "GPipe")


def _simpler_nets(net: Net) -> Iterator[Net]:
    for at in range(len(net.blocks)):
        yield replace(net, blocks=net.blocks[:at] + net.blocks[at + 1 :])
    yield from (_without(net, field) for field in ("is_tied", "has_frozen_embedding", "vocabulary", "width"))
    for at, block in enumerate(net.blocks):
        for field in _OF_A_BLOCK:
            yield replace(net, blocks=(*net.blocks[:at], _without(block, field), *net.blocks[at + 1 :]))


def _is_right(case: TrainingCase) -> bool:
    is_reused = case.net.has_unused or any(block.calls > 1 for block in case.net.blocks)
    return all(
        plan.is_parallel
        and plan.world_size == case.plan.world_size
        and len(case.net.layers) >= max(3, len(plan.stage_ranks))
        and (plan.replicas * plan.shards) % plan.context == 0
        and case.rows % (plan.batches * plan.accumulation * plan.microbatches) == 0
        and (case.device == "cuda" or not (plan.context > 1 or (plan.data == "fsdp1" and plan.offloads)))
        and (isinstance(plan.reshard, bool) or (plan.shards > plan.reshard and plan.shards % plan.reshard == 0))
        and not (plan.data == "fsdp1" and plan.offloads and plan.accumulation > 1 and not plan.skips)
        and not (plan.data == "ddp" and plan.recompute == "reentrant" and is_reused and not plan.has_static_graph)
        for plan in case.plans
    )
