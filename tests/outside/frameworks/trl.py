"""TRL's SFT with LoRA under FSDP2, DPO, and GRPO with LoRA, each right and with a planted fault."""

from tests.outside.programs import DRIVERS, Program

_CAUSES = {"sft": "sample-weights", "dpo": "unreduced", "grpo": "unknown"}

PROGRAMS: dict[str, Program] = {}
for method, cause in _CAUSES.items():
    launch = "trl 1.20.0, peft 0.22.0", "scratch", f"{DRIVERS}/trl_trainers.py", 2
    PROGRAMS[f"trl-{method}"] = Program(*launch, method, leaves=("trl",))
    PROGRAMS[f"trl-{method}-faulty"] = Program(
        *launch, f"{method} --fault", verdict="FAIL", cause=cause, leaves=("trl",)
    )
