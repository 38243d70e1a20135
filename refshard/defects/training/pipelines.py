"""Pipeline schedules."""

from refshard.cases.training import SPLITTING_SCHEDULES, V_SCHEDULES, Block, Net, Plan, TrainingCase, stage_layers
from refshard.defects.training.entry import (
    case_of,
    entry,
    error_with,
    found,
    has_repeated_block,
    is_first_gradient,
    is_first_to_show,
)

_TWO_BLOCKS = Block(), Block()


def _pipeline(schedule: str = "GPipe", **fields: object) -> Plan:
    return Plan(stages=2, schedule=schedule, microbatches=2, **fields)  # type: ignore[arg-type]


def _is_splitting(plan: Plan) -> bool:
    return plan.schedule in SPLITTING_SCHEDULES


def _scales_gradients(plan: Plan) -> bool:
    return plan.stages > 1 and not plan.scales_loss


def _after_frozen_stages(case: TrainingCase, plan: Plan) -> list[str]:
    """The layers of the first stage that trains, if it is not the very first."""
    frozen = {f"blocks.{at}" for at, block in enumerate(case.net.blocks) if block.frozen == "all"} | {"embedding"}
    stages = stage_layers(case.net, plan)
    first = next(layers for layers in stages if not frozen.issuperset(layers))
    return first if case.net.has_frozen_embedding and first != stages[0] else []


ENTRIES = (
    entry(
        "pipeline-rescales-accumulated-gradients",
        "Each schedule.step() divides the whole gradient by the microbatches, with what earlier calls accumulated.",
        case_of(_pipeline(accumulation=2)),
        lambda case, plan: _scales_gradients(plan) and plan.accumulation > 1,
        symptom=found(
            "the gradients lack most of all calls but the last",
            lambda finding, case, plan: is_first_to_show(finding, case) and finding["cause"] != "replicas-differ",
        ),
        upstream="https://github.com/pytorch/torchtitan/issues/1733",
    ),
    entry(
        "pipeline-evaluation-rescales-gradients",
        "schedule.eval() divides the gradients that it finds by the microbatches, as step() does.",
        case_of(_pipeline(evaluates="before")),
        lambda case, plan: _scales_gradients(plan) and plan.evaluates == "before",
        symptom=found(
            "gradients that are divided by the microbatches once more",
            lambda finding, case, plan: (
                is_first_gradient(finding)
                and (finding["cause"] == "factor" or abs((finding["error"] or 0) - 1 + 1 / plan.microbatches) < 0.05)
            ),
        ),
    ),
    entry(
        "pipeline-evaluation-drops-gradients",
        "Going between step() and eval() infers shapes again, and clears the gradients of FSDP2's modules afterwards.",
        case_of(_pipeline(data="fsdp2", shards=2, scales_loss=True, evaluates="before")),
        lambda case, plan: plan.stages > 1 and plan.data == "fsdp2" and plan.evaluates == "before",
        symptom=found(
            "the optimizer receives no gradients",
            lambda finding, case, plan: is_first_gradient(finding) and finding["cause"] == "missing",
        ),
    ),
    entry(
        "zero-bubble-after-frozen-stage",
        "A split backward finds weights only on paths to the stage's input, which has none behind frozen stages.",
        case_of(_pipeline("InterleavedZeroBubble"), net=Net(_TWO_BLOCKS, has_frozen_embedding=True)),
        lambda case, plan: _is_splitting(plan) and _after_frozen_stages(case, plan),
        symptom=found(
            "the first stage that should train gets no gradient, or that of only some microbatches",
            lambda finding, case, plan: (
                is_first_gradient(finding)
                and (case.clips or finding["name"].startswith(tuple(_after_frozen_stages(case, plan))))
            ),
        ),
    ),
    entry(
        "zero-bubble-with-resharding",
        "A split backward looks for a stage's parameters in its graph, and FSDP2 has put their shards back by then.",
        case_of(_pipeline("ZBVZeroBubble", data="fsdp2", shards=2, units="blocks"), *_TWO_BLOCKS),
        lambda case, plan: _is_splitting(plan) and plan.data == "fsdp2" and plan.units != "root" and plan.reshard,
        symptom=found(
            "the wrapped modules get no gradient, or that of only some microbatches",
            lambda finding, case, plan: (
                is_first_gradient(finding) and (case.clips or not finding["name"].startswith("embedding"))
            ),
        ),
    ),
    entry(
        "static-graph-after-shape-inference",
        "DDP with static_graph=True does not reduce the first step's gradients once a stage has run it to find shapes.",
        case_of(_pipeline(data="ddp", replicas=2, has_static_graph=True)),
        lambda case, plan: plan.stages > 1 and plan.has_static_graph and not plan.declares_shapes,
        symptom=found(
            "each replica keeps a gradient of its own",
            lambda finding, case, plan: (
                finding["step"] == 1 and (case.clips or finding["cause"] in ("averaged", "replicas-differ"))
            ),
        ),
    ),
    entry(
        "zero-bubble-with-shared-weights",
        "The pass for one weight that a stage uses twice frees the graph that the pass for the next one needs.",
        case_of(_pipeline("InterleavedZeroBubble"), Block(calls=2), Block()),
        lambda case, plan: _is_splitting(plan) and has_repeated_block(case),
        error=error_with("backward through the graph a second time", "stage_backward_weight"),
    ),
    entry(
        "zero-bubble-with-selective-recomputation",
        "A split backward recomputes twice, and selective checkpointing has kept its results for only one pass.",
        case_of(_pipeline("InterleavedZeroBubble", recompute="selective"), *_TWO_BLOCKS),
        lambda case, plan: _is_splitting(plan) and plan.recompute == "selective",
        error=error_with("Trying to backward an extra time", "stage_backward_weight"),
    ),
    entry(
        "zero-bubble-with-compile",
        "A split backward retains the graph, and a compiled stage has donated its buffers.",
        case_of(_pipeline("InterleavedZeroBubble", compiles="blocks"), Block(norm="rms"), Block(norm="rms")),
        lambda case, plan: _is_splitting(plan) and plan.compiles,
        error=error_with("non-empty donated buffers", "stage_backward_input"),
    ),
    entry(
        "v-schedule-evaluation",
        "schedule.eval() still hands a gradient between the two stages that are neighbours on one rank.",
        case_of(_pipeline("ZBVZeroBubble", evaluates="after"), *_TWO_BLOCKS),
        lambda case, plan: plan.schedule in V_SCHEDULES and plan.evaluates,
        error="can't steal_bwd_input if this stage doesn't have backward",
    ),
    entry(
        "shape-inference-with-reentrant-recomputation",
        "A stage finds its gradients' shapes with autograd.grad, which reentrant checkpointing refuses.",
        case_of(_pipeline(recompute="reentrant")),
        lambda case, plan: plan.stages > 1 and not plan.declares_shapes and plan.recompute == "reentrant",
        error=error_with(r"use_reentrant=True, torch.utils.checkpoint is incompatible with \.grad", "_inference"),
    ),
    entry(
        "shape-inference-with-ddp",
        "A stage finds its shapes in a pass through DDP with no backward of its own, which leaves the reducer askew.",
        case_of(_pipeline(data="ddp", replicas=2)),
        lambda case, plan: plan.stages > 1 and not plan.declares_shapes and plan.data == "ddp",
        error=error_with("rebuilt parameter indices size is not same", "pipelining"),
    ),
    entry(
        "pipeline-sends-strided-tensor",
        "A stage sends its output or gradient as it is, and one that DTensor has trimmed or split has gaps.",
        case_of(
            _pipeline(tensor=2, tensor_style="local", splits_sequence=True, embedding_dim=1),
            net=Net(width=5),
            rows=4,
            length=4,
        ),
        lambda case, plan: plan.stages > 1 and plan.tensor_style,
        error=error_with("P2P must be non-overlapping and dense|input tensor has to be contiguous", "pipelining"),
    ),
)
