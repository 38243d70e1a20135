"""Tensor, sequence and loss parallelism."""

from typing import Any

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard.defects.entry import GITHUB
from refshard.defects.training.entry import (
    case_of,
    entry,
    error_with,
    found,
    has_empty_piece,
    has_short_cut,
    is_first_gradient,
)

_IN_PLACE = "in-place operations that require placement changes are not supported. The input has placement"


def _split(ranks: int = 2, style: str = "local", **fields: Any) -> Plan:
    return Plan(tensor=ranks, tensor_style=style, **fields)


def thawed(case: TrainingCase, plan: Plan) -> tuple[str, ...]:
    """The frozen modules that sequence parallelism replicates."""
    frozen = [(at, block) for at, block in enumerate(case.net.blocks) if block.frozen == "all" and plan.splits_sequence]
    norms = (f"blocks.{at}.norm." for at, block in frozen if block.norm)
    return *norms, *(f"blocks.{at}.scale." for at, block in frozen if block.scale in ("scalar", "vector"))


ENTRIES = (
    entry(
        "sequence-parallel-unfreezes",
        "SequenceParallel makes each parameter anew with requires_grad=True, so a frozen norm is trained.",
        case_of(_split(splits_sequence=True), Block(norm="rms", frozen="all")),
        thawed,
        symptom=found(
            "a gradient for the frozen module, which clipping counts too",
            lambda finding, case, plan: (
                is_first_gradient(finding) and (case.clips or finding["name"].startswith(thawed(case, plan)))
            ),
        ),
    ),
    entry(
        "vocabulary-shard-is-empty",
        "A row-wise embedding looks up row 0 for the tokens that a rank lacks, even if it has no rows.",
        case_of(_split(3)),
        lambda case, plan: not plan.embedding_dim and has_empty_piece(case.net.vocabulary, plan.tensor),
        error=error_with(r"index_select\(\): self indexing axis dim should be positive", "in embedding"),
    ),
    entry(
        "loss-parallel-shard-is-empty",
        "loss_parallel gathers logit 0 for the labels that a rank lacks, even if it has no logits.",
        case_of(_split(3, splits_loss=True, embedding_dim=1), net=Net((Block(hidden=3),), width=6)),
        lambda case, plan: plan.splits_loss and has_empty_piece(case.net.vocabulary, plan.tensor),
        error=error_with(r"is out of bounds for dimension \d with size 0", "_nll_loss_forward"),
    ),
    entry(
        "embedding-gradient-stays-partial",
        "The backward of a row-wise embedding's all-reduce turns a P(sum) gradient into a masked one, and cannot.",
        case_of(_split(style="dtensor")),
        lambda case, plan: plan.tensor_style == "dtensor" and not plan.embedding_dim,
        error=r"Redistribution from one partial type \(P\(sum\)\) to another \(MaskP",
    ),
    entry(
        "compiled-row-wise-embedding",
        "A row-wise embedding's mask lives in a cached placement, so tracing meets a real tensor or an older fake one.",
        case_of(_split(data="fsdp2", units="layers", compiles="whole")),
        lambda case, plan: plan.tensor_style and not plan.embedding_dim and plan.compiles == "whole",
        error=error_with("Mixing fake modes NYI|Please convert all Tensors to FakeTensors first", "[Mm]ask"),
    ),
    entry(
        "compiled-recomputation-saves-a-mesh",
        "Compiling a recomputed block under tensor parallelism leaves a DeviceMesh among the saved tensors.",
        case_of(
            _split(style="dtensor", embedding_dim=1, recompute="plain", compiles="whole"),
            Block(activation="attention"),
            Block(activation="attention", norm="rms"),
        ),
        lambda case, plan: plan.tensor_style and plan.compiles and plan.recompute,
        error="expected all tensors_saved_with_vc_check to be Tensors.*DeviceMesh",
        releases=("2.13",),
    ),
    entry(
        "optimizer-on-too-few-rows",
        "A weight with fewer rows than ranks gets a gradient of other placements, which no op in place can take.",
        case_of(_split(style="dtensor", splits_sequence=True), Block(hidden=1), length=5),
        lambda case, plan: plan.tensor_style and has_short_cut(case, plan),
        error=rf"aten\.\w*(add|lerp|mul|div|fused)\S*: {_IN_PLACE} \(Shard",
    ),
    entry(
        "zeroing-a-partial-gradient",
        "zero_grad(set_to_none=False) with foreach has no rule that keeps a sequence-parallel gradient's P(sum).",
        case_of(_split(splits_sequence=True), Block(norm="rms"), kernel="foreach", keeps_gradients=True),
        lambda case, plan: plan.tensor_style and case.kernel and case.keeps_gradients,
        error=rf"aten\.zero\.default: {_IN_PLACE} \(Partial",
    ),
    entry(
        "fsdp2-over-empty-shard",
        "FSDP2 cannot pack a gradient for its reduce-scatter where tensor parallelism has left a rank nothing of it.",
        case_of(_split(style="dtensor", data="fsdp2", shards=2, embedding_dim=1), Block(hidden=1)),
        lambda case, plan: plan.data == "fsdp2" and has_short_cut(case, plan),
        error=error_with("_chunk_cat expects non-empty tensor", "foreach_reduce"),
    ),
    entry(
        "fsdp2-reshapes-empty-shard",
        "FSDP2 gives a shard with no elements the shape (0, 0), which no longer fits its DTensor's other dim.",
        case_of(
            Plan("fsdp2", shards=3),
            net=Net((Block(hidden=3),), vocabulary=3),
            save="full",
            next_plan=_split(3, data="fsdp2", embedding_dim=1),
        ),
        lambda case, plan: plan.data == "fsdp2" and (case.save or plan.shard_dim) and has_short_cut(case, plan),
        error=error_with(
            r"The size of tensor a \(0\) must match|requires even sharding: local_tensor.size..=torch.Size\(\[0",
            "_load_model_state_dict|reset_sharded_param",
        ),
    ),
    entry(
        "compiled-block-gives-a-plain-gradient",
        "Between compiled blocks and eager layers, the backward of a redistribute is handed a plain tensor.",
        case_of(_split(compiles="blocks"), Block(8, has_bias=True), length=3),
        lambda case, plan: plan.tensor_style and plan.compiles == "blocks",
        error=error_with("'Tensor' object has no attribute '_local_tensor'", r"_redistribute\.py.*in backward"),
    ),
    entry(
        "compiled-hook-guards-a-lost-size",
        "Compiling a style's hook again for another shape makes a size dynamic, for which no guard can name a source.",
        case_of(
            _split(data="fsdp2", splits_loss=True, embedding_dim=1, units="layers", compiles="whole"),
            net=Net((Block(8, has_bias=True),), vocabulary=2, width=7),
            rows=4,
            length=5,
        ),
        lambda case, plan: plan.tensor_style and plan.compiles,
        error=error_with("IndexError: list index out of range", "in issue_guard"),
        releases=("2.13",),
    ),
    entry(
        "compiled-block-drops-its-input-gradient",
        "Compiling unwraps an input that awaits its collective, and the tensor inside is no part of the graph.",
        case_of(_split(compiles="blocks"), Block(frozen="all")),
        lambda case, plan: plan.tensor_style == "local" and plan.compiles == "blocks",
        symptom=found(
            "the embedding gets no gradient from the blocks",
            lambda finding, case, plan: is_first_gradient(finding) and (case.clips or "embedding" in finding["name"]),
        ),
        upstream=f"{GITHUB}/pull/191113",
    ),
    entry(
        "compiled-block-marks-a-lost-tensor",
        "Compiling a recomputed block for a second shape marks a saved tensor as dynamic by an index past the last.",
        case_of(
            _split(recompute="plain", compiles="whole"),
            net=Net(
                (
                    Block(activation="attention", scale="vector"),
                    Block(activation="gelu", norm="rms", ends_in_rrelu=True),
                    Block(activation="gelu", scale="vector"),
                ),
                vocabulary=31,
                width=5,
            ),
            rows=4,
            length=3,
        ),
        lambda case, plan: plan.tensor_style and plan.compiles,
        error=error_with("IndexError: list index out of range", "in _codegen_save_from_forward"),
        releases=("2.16",),
    ),
    entry(
        "compiled-block-hashes-a-dynamic-size",
        "Compiling again for a later block makes a size or a stride dynamic, which DTensor then tries to hash.",
        case_of(
            _split(3, splits_sequence=True, embedding_dim=1, compiles="blocks"),
            net=Net((Block(3, "attention", "layer"), Block(6, "attention", "layer")), vocabulary=12, width=7),
            rows=2,
            length=6,
        ),
        lambda case, plan: plan.tensor_style and plan.compiles,
        error=error_with("unhashable type: non-nested SymInt", "DTensor"),
    ),
)
