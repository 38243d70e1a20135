"""Megatron-Core's parallel plans, each right and with a planted fault, in float32 or bfloat16."""

from dataclasses import replace

from tests.outside.programs import DRIVERS, Program

_PLANS = {  # What both runs have, what the ranks have too, a fault, and its cause.
    "optimizer": ("--dist-opt --overlap", "", "never-gathered", "not-updated"),
    "optimizer-bfloat16": ("--dist-opt --overlap --bf16", "", "never-gathered", "not-updated"),
    "pipeline": ("--layers 4 --tie", "--pp 2 --chunks 2", "embedding-not-reduced", "summed"),
    "experts-bfloat16": ("--experts 4 --bf16", "--ep 2", "experts-divided-by-copies", "factor"),
    "tensor-bfloat16": ("--gated --bf16", "--tp 2", "norms-not-reduced", "summed"),
}

PROGRAMS: dict[str, Program] = {}
for name, (common, parallel, fault, cause) in _PLANS.items():
    plan = (f"--reference-args={common}",) if parallel else ()
    right = Program("megatron-core 0.16.1", "scratch", f"{DRIVERS}/megatron_gpt.py", 2, f"{common} {parallel}", plan)
    PROGRAMS[f"megatron-{name}"] = right
    PROGRAMS[f"megatron-{name}-faulty"] = replace(
        right, args=f"{right.args} --fault {fault}", verdict="FAIL", cause=cause
    )
