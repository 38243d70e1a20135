"""DDP, and the two FSDPs."""

import re
from typing import Any

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard.defects.entry import GITHUB
from refshard.defects.symptom import Failure, Observation, Symptom, hangs_in
from refshard.defects.training.entry import case_of, entry, error_with, found, has_repeated_block, is_first_gradient

_STALE = found(
    "from the second step on, the gradients of the weights as they were a step before",
    lambda finding, case, plan: finding["kind"] == "gradient" and finding["step"] in (2, 3),
)


def _is_zero_for_unused(finding: dict[str, Any], case: TrainingCase, plan: Plan) -> bool:
    return is_first_gradient(finding) and ".unused." in finding["name"] and "zero" in finding["message"]


def _is_of_repeated_block(finding: dict[str, Any], case: TrainingCase, plan: Plan) -> bool:
    repeated = tuple(f"blocks.{at}." for at, block in enumerate(case.net.blocks) if block.calls > 1)
    return is_first_gradient(finding) and bool(case.clips or finding["name"].startswith(repeated))


def _recomputes_twice(case: TrainingCase, plan: Plan) -> bool:
    return plan.recompute == "reentrant" and has_repeated_block(case)


def _recomputes_in_the_root(case: TrainingCase, plan: Plan) -> bool:
    is_reduced_too_soon = len(case.net.blocks) > 1 or plan.offloads
    return plan.data == "fsdp1" and plan.units == "root" and plan.recompute == "reentrant" and is_reduced_too_soon


def _is_crash_in_rerun_norm(seen: Observation) -> bool:
    return bool(re.search(error_with("SIGSEGV", r"in (rms|layer)_norm", r"checkpoint\.py.*in backward"), seen.report))


_LOSES_A_CALL = found("the module's gradient is not the sum over its calls", _is_of_repeated_block)
_RERUN_ON_SHARDS = error_with(
    "must be a matrix|size mismatch, got input|same shape as normalized_shape|for storage of size 0"
    "|to have the same dtype|mixed dtype|Device mismatch when accumulating gradients",
    r"checkpoint\.py.*in backward|_post_backward_hook",
)
_AROUND: dict[str, Any] = {"recompute": "reentrant", "recomputes_outside": True}

ENTRIES = (
    entry(
        "fsdp2-stale-after-evaluation",
        "A forward pass between backward() and step() leaves weights gathered, and the next one does not gather again.",
        case_of(Plan("fsdp2", shards=2, evaluates="before")),
        lambda case, plan: plan.data == "fsdp2" and plan.evaluates == "before",
        symptom=_STALE,
    ),
    entry(
        "fsdp1-stale-after-evaluation",
        "A forward pass between backward() and step() leaves a flat parameter gathered, which is then used again.",
        case_of(Plan("fsdp1", shards=2, evaluates="before")),
        lambda case, plan: plan.data == "fsdp1" and plan.evaluates == "before",
        symptom=_STALE,
    ),
    entry(
        "fsdp1-unused-parameter-decays",
        "An unused parameter gets zeros from its flat parameter's gradient, and not None, so the optimizer moves it.",
        case_of(Plan("fsdp1", shards=2), Block(has_unused=True)),
        lambda case, plan: plan.data == "fsdp1" and case.net.has_unused,
        symptom=found("a gradient of zeros for the unused parameter", _is_zero_for_unused),
    ),
    entry(
        "fsdp1-recomputes-a-repeated-module",
        "FSDP1 reduces and reshards after the first backward of a module that reentrant checkpointing runs twice.",
        case_of(Plan("fsdp1", shards=2, units="blocks", **_AROUND), Block(calls=2), precision="float32"),
        lambda case, plan: plan.data == "fsdp1" and _recomputes_twice(case, plan),
        error=_RERUN_ON_SHARDS,
        symptom=_LOSES_A_CALL,
        upstream=f"{GITHUB}/pull/89781",
    ),
    entry(
        "fsdp2-recomputes-a-repeated-module",
        "A nested backward of reentrant checkpointing ends FSDP2's pass, though the module has a call to come.",
        case_of(Plan("fsdp2", shards=2, units="blocks", **_AROUND), Block(calls=2)),
        lambda case, plan: plan.data == "fsdp2" and plan.units != "root" and _recomputes_twice(case, plan),
        error=error_with(
            "got mixed torch.Tensor and DTensor|must have the same mesh", r"torch/(nn/utils/clip_grad|optim)"
        ),
        symptom=_LOSES_A_CALL,
        upstream=f"{GITHUB}/issues/153354",
    ),
    entry(
        "fsdp1-clips-in-float32",
        "FSDP1's clip_grad_norm_ takes each norm with dtype=float32, which float64 gradients refuse.",
        case_of(Plan("fsdp1", shards=2), clips="2", precision="float32"),
        lambda case, plan: plan.data == "fsdp1" and case.clips and case.dtype == "float64",
        error=error_with("should be convertible without narrowing", "_get_grad_norm"),
    ),
    entry(
        "fsdp1-unsharded-narrow-accumulation",
        "Unsharded FSDP1 with use_orig_params gives a parameter the narrow gradient that no_sync has left.",
        case_of(Plan("fsdp1", replicas=2, accumulation=2, skips="sync"), net=Net(is_tied=True), precision="bfloat16"),
        lambda case, plan: plan.data == "fsdp1" and plan.shards == 1 and plan.skips and case.precision,
        error=error_with("attempting to assign a gradient with dtype", "_use_sharded_grad_views"),
    ),
    entry(
        "infinity-norm-of-empty-shard",
        "Clipping by the infinity norm takes the maximum of each shard alone, and an empty one has none.",
        case_of(Plan("fsdp2", shards=2), Block(hidden=1), clips="inf"),
        lambda case, plan: case.clips == "inf" and (plan.shards > 1 or plan.tensor > 1),
        error=error_with("(inf|infinity) norm on an empty", "_get_total_norm|_get_grad_norm"),
    ),
    entry(
        "fsdp2-reshards-uneven-to-fewer",
        "reshard_after_forward=N cuts the padded gathered tensor, and reads it with the unpadded tensor's sizes.",
        case_of(Plan("fsdp2", shards=4, units="blocks", reshard=2, shard_dim=1), net=Net((Block(hidden=8),), width=3)),
        lambda case, plan: not isinstance(plan.reshard, bool) and plan.shard_dim,
        error=error_with("setStorage: sizes", "to_sharded_post_forward"),
        releases=("2.13",),
    ),
    entry(
        "fsdp2-reshards-to-fewer-in-a-submesh",
        "reshard_after_forward=N makes groups from each rank's own sub-mesh, and other sub-meshes make other ones.",
        case_of(Plan("fsdp2", shards=4, tensor=2, tensor_style="local", units="blocks", reshard=2)),
        lambda case, plan: not isinstance(plan.reshard, bool) and plan.tensor * plan.stages > 1,
        symptom=hangs_in("ranks wait in making the smaller groups", "_get_post_forward_mesh_info"),
        failures=(Failure.HANG,),
    ),
    entry(
        "static-graph-without-sync",
        "DDP with static_graph=True reduces at the end of its first backward pass, even under no_sync.",
        case_of(Plan("ddp", replicas=2, has_static_graph=True, accumulation=2, skips="sync")),
        lambda case, plan: plan.has_static_graph and (plan.skips or plan.stages > 1),
        error="expect_autograd_hooks_ INTERNAL ASSERT FAILED",
    ),
    entry(
        "compiled-ddp-with-small-buckets",
        "Compiling under DDP asserts that bucket_cap_mb is no less than the first bucket's fixed 1 MiB.",
        case_of(Plan("ddp", replicas=2, has_small_buckets=True, compiles="blocks")),
        lambda case, plan: plan.has_small_buckets and plan.compiles,
        error="First bucket should be smaller/equal to other buckets",
    ),
    entry(
        "fsdp1-recomputes-twice-in-one-unit",
        "FSDP1 reshards a unit after the first of its reentrant checkpoints, and the next one is rerun on the shards.",
        case_of(Plan("fsdp1", shards=2, recompute="reentrant"), Block(), Block()),
        _recomputes_in_the_root,
        error=_RERUN_ON_SHARDS,
    ),
    entry(
        "fsdp1-offloads-before-the-last-recomputation",
        "Unsharded FSDP1 offloads a unit's gradient after its first reentrant checkpoint, and loses the others'.",
        case_of(Plan("fsdp1", replicas=2, offloads=True, recompute="reentrant"), Block(), Block(), device="cuda"),
        lambda case, plan: _recomputes_in_the_root(case, plan) and plan.shards == 1 and plan.offloads,
        symptom=found(
            "the earlier blocks get zeros, or only a part of their gradients",
            lambda finding, case, plan: is_first_gradient(finding) and (case.clips or "blocks" in finding["name"]),
        ),
    ),
    entry(
        "fsdp1-recomputes-on-freed-weights",
        "FSDP1 frees a unit's weights after one reentrant checkpoint, and the next reruns a norm that reads them.",
        case_of(Plan("fsdp1", shards=2, flattens=True, recompute="reentrant"), Block(8, norm="rms", calls=2)),
        lambda case, plan: (
            plan.data == "fsdp1" and (_recomputes_twice(case, plan) or _recomputes_in_the_root(case, plan))
        ),
        symptom=Symptom("a segmentation fault in the recomputation of a norm", _is_crash_in_rerun_norm),
        failures=(Failure.CRASH,),
    ),
    entry(
        "fsdp2-reshards-columns-to-fewer",
        "reshard_after_forward=N leaves flat pieces, and gathering those for a Shard(1) weight asks for their dim 1.",
        case_of(Plan("fsdp2", shards=4, units="layers", reshard=2, shard_dim=1), Block(hidden=8)),
        lambda case, plan: not isinstance(plan.reshard, bool) and plan.shard_dim,
        error=error_with("IndexError: list index out of range", "in foreach_all_gather_copy_out"),
        releases=("2.13",),
    ),
    entry(
        "compiled-evaluation-before-the-step",
        "Compiling copies a weight that FSDP1 has gathered together with its gradient, which is still a shard.",
        case_of(Plan("fsdp1", shards=2, compiles="whole", evaluates="before"), Block(hidden=8)),
        lambda case, plan: plan.data == "fsdp1" and plan.compiles and plan.evaluates == "before",
        error=error_with("InternalTorchDynamoError", "attempting to assign a gradient of size"),
    ),
)
