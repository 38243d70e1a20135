"""Activation checkpointing."""

from refshard.cases.training import Block, Plan
from refshard.defects.entry import GITHUB
from refshard.defects.training.entry import case_of, entry, error_with, found, has_repeated_block

_NOT_KEPT = "encountered during backward but not found in storage"

ENTRIES = (
    entry(
        "rrelu-under-recomputation",
        "Recomputation stops once RReLU has saved its noise, which is before the op has filled it.",
        case_of(Plan("ddp", replicas=2, recompute="plain"), Block(ends_in_rrelu=True)),
        lambda case, plan: (
            plan.recompute in ("plain", "selective") and any(block.ends_in_rrelu for block in case.net.blocks)
        ),
        symptom=found(
            "gradients from memory that was never written, for all that comes before the RReLU",
            lambda finding, case, plan: (
                finding["kind"] == "gradient" and finding["step"] == 1 and (case.clips or "head" not in finding["name"])
            ),
        ),
        upstream=f"{GITHUB}/issues/193671",
    ),
    entry(
        "fsdp2-inside-selective-recomputation",
        "FSDP2's gathers, prefetches and profiler marks count as ops of the region, and differ when it is rerun.",
        case_of(Plan("fsdp2", shards=2, units="layers", recompute="selective"), Block(scale="buffer")),
        lambda case, plan: plan.data == "fsdp2" and plan.recompute == "selective" and plan.units != "root",
        error=error_with(_NOT_KEPT, "_fully_shard"),
    ),
    entry(
        "autocast-cache-inside-selective-recomputation",
        "Autocast has a weight's cast cached at a module's second call, and casts it anew when that call is rerun.",
        case_of(Plan("ddp", replicas=2, recompute="selective"), Block(calls=2), precision="autocast"),
        lambda case, plan: plan.recompute == "selective" and case.precision == "autocast" and has_repeated_block(case),
        error=rf"aten\._to_copy\.default (invocation index \d+ )?{_NOT_KEPT}",
    ),
    entry(
        "fsdp1-inside-selective-recomputation",
        "FSDP1's profiler marks count as ops of the region, and differ when it is rerun.",
        case_of(
            Plan("fsdp1", shards=2, units="layers", reshard=False, accumulation=3, skips="sync", recompute="selective"),
            Block(scale="buffer"),
        ),
        lambda case, plan: plan.data == "fsdp1" and plan.recompute == "selective" and plan.units != "root",
        error=error_with(_NOT_KEPT, "fsdp/_runtime_utils"),
    ),
    entry(
        "compiled-block-inside-selective-recomputation",
        "Waits for collectives count as ops of the region, and a compiled block has one more when it is rerun.",
        case_of(
            Plan(
                "fsdp2",
                tensor=2,
                tensor_style="local",
                units="blocks",
                compiles="blocks",
                recompute="selective",
                recomputes_outside=True,
            ),
            rows=2,
        ),
        lambda case, plan: plan.tensor_style and plan.compiles and plan.recompute == "selective",
        error=rf"wait_tensor\.default (invocation index \d+ )?{_NOT_KEPT}",
    ),
)
