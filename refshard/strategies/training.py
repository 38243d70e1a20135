"""Small models, and plans to train them. What torch's documentation rules out is not drawn."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from refshard.cases.training import (
    LOOPED_SCHEDULES,
    SINGLE_STAGE_SCHEDULES,
    SPLITTING_SCHEDULES,
    V_SCHEDULES,
    Block,
    Net,
    Plan,
    TrainingCase,
)
from refshard.strategies.choices import one_in, pick

_MOST_STAGES = 4
_SCHEDULES = (*SINGLE_STAGE_SCHEDULES, *LOOPED_SCHEDULES, *V_SCHEDULES)
_SAVES = (*("sharded", "flattened", "async", "full", "broadcast") * 3, "broadcast-together")


def _sometimes(draw: st.DrawFn, odds: int, *choices: str) -> str:
    return pick(draw, choices) if one_in(draw, odds) else ""


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(2, number + 1) if number % divisor == 0]


def _factor(draw: st.DrawFn, ranks: int, odds: int, most: int) -> int:
    """A part of the ranks for one kind of parallelism, which mostly leaves some for the others."""
    divisors = [divisor for divisor in _divisors(ranks) if divisor <= most]
    return pick(draw, divisors[:1] + divisors) if divisors and one_in(draw, odds) else 1


@st.composite
def plans(draw: st.DrawFn, world_size: int, device: str = "cpu") -> Plan:
    """Plans for this many ranks. Context parallelism needs the device `cuda`, and compiling is drawn for `cpu`."""
    stages = _factor(draw, world_size, 4, _MOST_STAGES)
    tensor = _factor(draw, world_size // stages, 3, world_size)
    plan = _data_parallel(draw, Plan(stages=stages, tensor=tensor), world_size // stages // tensor, device)
    if tensor > 1:
        style = pick(draw, ("local", "local", "dtensor"))
        plan = replace(plan, tensor_style=style, splits_sequence=one_in(draw, 2), splits_loss=one_in(draw, 2))
        plan = replace(plan, embedding_dim=int(one_in(draw, 5) != (style == "dtensor")))
    if stages > 1:
        # Neither DDP nor reentrant recomputation works under `autograd.grad`.
        schedule = pick(
            draw, [schedule for schedule in _SCHEDULES if plan.data != "ddp" or schedule not in SPLITTING_SCHEDULES]
        )
        fewest = 2 * stages if schedule == "DualPipeV" else stages
        plan = replace(plan, schedule=schedule, microbatches=fewest + pick(draw, (0, 0, 0, stages, 1)))
        is_declared = tensor == 1 and one_in(draw, 4) != (plan.data == "ddp")
        plan = replace(plan, declares_shapes=is_declared, scales_loss=one_in(draw, 2))
    accumulation = pick(draw, (2, 2, 3)) if one_in(draw, 8 if stages > 1 else 3) else 1
    skips = {"ddp": ("sync",), "fsdp1": ("sync",), "fsdp2": ("sync", "sync+reshard", "all-reduce")}.get(plan.data)
    if accumulation > 1 and skips and stages == 1:
        # FSDP1 cannot accumulate offloaded gradients but under no_sync.
        is_needed = plan.data == "fsdp1" and plan.offloads
        plan = replace(plan, skips="sync" if is_needed else pick(draw, ("", *skips)))
    recompute = _sometimes(
        draw, 3, "plain", "selective", "plain" if plan.schedule in SPLITTING_SCHEDULES else "reentrant"
    )
    return replace(
        plan,
        accumulation=accumulation,
        recompute=recompute,
        recomputes_outside=bool(recompute) and one_in(draw, 3),
        compiles=_sometimes(draw, 24, "blocks", "whole") if device == "cpu" else "",
        evaluates=_sometimes(draw, 6, "after", "after", "after", "before"),
    )


def _data_parallel(draw: st.DrawFn, plan: Plan, ranks: int, device: str) -> Plan:
    if ranks == 1 and not one_in(draw, 4):
        return plan
    kinds = ["fsdp2", "fsdp2"] + ([] if plan.tensor > 1 else ["ddp"] if plan.stages > 1 else ["ddp", "fsdp1", "fsdp1"])
    plan = replace(plan, data=pick(draw, kinds), context=_factor(draw, ranks, 3, ranks) if device == "cuda" else 1)
    if plan.context > 1:
        plan = replace(plan, rotation=pick(draw, ("allgather", "alltoall")))
    if plan.data == "ddp":
        plan = replace(plan, replicas=ranks, has_bucket_views=one_in(draw, 2), has_small_buckets=one_in(draw, 2))
        return replace(plan, has_static_graph=one_in(draw, 5))
    replicas = _factor(draw, ranks, 3, ranks)
    shards = ranks // replicas
    plan = replace(
        plan,
        replicas=replicas,
        shards=shards,
        units=pick(
            draw, ("root", "blocks", "blocks", "layers", "layers", *(["pairs"] if plan.data == "fsdp2" else []))
        ),
        reshard=not one_in(draw, 3),
        prefetch=_sometimes(draw, 3, "forward", "backward", "both"),
        offloads=one_in(draw, 6),
        reduces_wide=one_in(draw, 2),
    )
    if plan.data == "fsdp1":
        return replace(plan, flattens=one_in(draw, 3), offloads=plan.offloads and device == "cuda")
    smaller = _divisors(shards)[:-1]
    reshard = pick(draw, smaller) if smaller and one_in(draw, 6) else plan.reshard
    return replace(plan, reshard=reshard, shard_dim=int(one_in(draw, 5)))


@st.composite
def nets(draw: st.DrawFn, plans: Sequence[Plan] = ()) -> Net:
    """Models that each of `plans` can train."""
    fewest = max([1, *(len(plan.stage_ranks) - 2 for plan in plans)])
    blocks = tuple(_block(draw, plans) for _ in range(fewest + pick(draw, (0, 1, 0) if fewest == 1 else (0, 0, 1))))
    # Reentrant recomputation gives no gradient to a block whose input needs none, and declared inputs do need one.
    may_freeze = all(plan.recompute != "reentrant" and not plan.declares_shapes for plan in plans)
    is_tied = all(plan.stages == 1 and not plan.embedding_dim for plan in plans) and one_in(draw, 3)
    return Net(
        blocks,
        vocabulary=pick(draw, (4, 3, 5, 7, 8, 11, 12, 23, 24, 31)),
        width=pick(draw, (4, 3, 5, 6, 7, 8)),
        is_tied=is_tied,
        has_frozen_embedding=may_freeze and not is_tied and one_in(draw, 6),
    )


def _block(draw: st.DrawFn, plans: Sequence[Plan]) -> Block:
    kinds = ["tanh"] * 4 + ["gelu"] * 3 + ["attention"] * (16 if any(plan.context > 1 for plan in plans) else 3)
    activation = pick(draw, kinds)
    # A module that takes local tensors assumes that they are of one size, and attention needs whole heads.
    is_dtensor = activation != "attention"
    even = math.lcm(*(plan.tensor for plan in plans if not (is_dtensor and plan.tensor_style == "dtensor")))
    hidden = pick(draw, (1, 2) if even > 1 or activation == "attention" else (2, 1, 3, 4, 5, 7, 8, 9))
    # DDP takes a parameter in two reentrant recomputations, or an unused one beside any, only as a static graph.
    is_plain = any(p.data == "ddp" and p.recompute == "reentrant" and not p.has_static_graph for p in plans)
    return Block(
        hidden * even,
        activation,
        norm=_sometimes(draw, 2, "layer", "rms"),
        has_bias=one_in(draw, 2),
        scale=_sometimes(draw, 3, *["vector", "buffer"] * 8, "scalar"),
        frozen=_sometimes(draw, 6, "up", "all"),
        has_unused=not is_plain and one_in(draw, 12),
        ends_in_rrelu=one_in(draw, 20),
        calls=2 if not is_plain and one_in(draw, 8) else 1,
    )


@st.composite
def training_cases(draw: st.DrawFn, world_size: int, devices: Sequence[str] = ("cpu",)) -> TrainingCase:
    """A model, a plan, an optimizer, and at times a save that is loaded under another plan."""
    device = pick(draw, devices)
    chosen = [draw(plans(world_size, device)) for _ in range(2 if one_in(draw, 4) else 1)]
    # Stages have different keys, so only a flat checkpoint that all ranks write holds them.
    saves = ("flattened", "async") if any(plan.stages > 1 for plan in chosen) else _SAVES
    sequence_parts = (
        plan.context * (plan.tensor if plan.splits_sequence and plan.tensor_style == "local" else 1) for plan in chosen
    )
    # Context parallelism gives each rank two stretches of the sequence.
    even = math.lcm(*sequence_parts, *(2 * plan.context for plan in chosen if plan.context > 1))
    optimizer = pick(draw, ("SGD", "AdamW", "AdamW", "Adagrad", "RMSprop"))
    kernels = ["", "foreach"] * 4 + ["fused"] * {"AdamW": 4, "SGD": 1, "Adagrad": device == "cpu"}.get(optimizer, 0)
    mixed = ("float32", "float32", "bfloat16") if any(plan.data.startswith("fsdp") for plan in chosen) else ("",)
    is_declared = any(plan.declares_shapes for plan in chosen)
    return TrainingCase(
        draw(nets(chosen)),
        chosen[0],
        rows=math.lcm(*(plan.batches * plan.accumulation * plan.microbatches for plan in chosen)) * pick(draw, (1, 2)),
        length=even * pick(draw, (2, 3, 5) if even == 1 else (1, 2)),
        optimizer=optimizer,
        kernel=pick(draw, kernels),
        clips=_sometimes(draw, 3, "2", "2", "2", "2", "inf"),
        keeps_gradients=one_in(draw, 5),
        precision="" if is_declared else _sometimes(draw, 3, *mixed, "autocast"),
        device=device,
        save=pick(draw, saves) if len(chosen) > 1 else "",
        next_plan=chosen[1] if len(chosen) > 1 else Plan(),
    )
