"""DeepSpeed's ZeRO, directly and under a `Trainer`. Each stage has both dtypes, offload, and a planted fault."""

from tests.outside.programs import DRIVERS, Program

_DIRECT = {
    "1": "--stage 1 --round-robin",
    "1-bfloat16-offload": "--stage 1 --dtype bf16 --offload --optimizer fused",
    "2-offload": "--stage 2 --offload --accumulation 2",
    "2-bfloat16": "--stage 2 --dtype bf16 --optimizer fused",
    "2-float16": "--stage 2 --dtype fp16",
    "3": "--stage 3 --optimizer fused",
    "3-bfloat16-offload": "--stage 3 --dtype bf16 --offload --optimizer fused --accumulation 2",
}
_UNDER_A_TRAINER = {
    "1": "--zero 1 --float32",
    "2-bfloat16-offload": "--zero 2 --offload",
    "3-bfloat16": "--zero 3",
}


def _right_and_faulty(name: str, driver: str, args: str) -> dict[str, Program]:
    program = "deepspeed 0.20.4", "scratch", f"{DRIVERS}/{driver}.py", 2
    leaves = "deepspeed", "trainer"
    faulty = Program(*program, f"{args} --fault", verdict="FAIL", cause="sample-weights", leaves=leaves)
    return {name: Program(*program, args, leaves=leaves), f"{name}-faulty": faulty}


PROGRAMS: dict[str, Program] = {}
for name, args in _DIRECT.items():
    PROGRAMS |= _right_and_faulty(f"zero-{name}", "deepspeed_zero", args)
for name, args in _UNDER_A_TRAINER.items():
    PROGRAMS |= _right_and_faulty(f"trainer-zero-{name}", "transformers_trainer", args)
