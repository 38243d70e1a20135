"""TRL's SFT with LoRA under FSDP2, DPO, and GRPO with LoRA, each right and with a planted fault."""

from tests.outside.programs import DRIVERS, Program

_CAUSES = {"sft": "sample-weights", "sft --float32": "sample-weights", "dpo": "averaged", "grpo": "unknown"}

PROGRAMS: dict[str, Program] = {}
for args, cause in _CAUSES.items():
    name = "trl-" + args.replace(" --", "-")
    launch = "trl 1.20.0, peft 0.22.0", "scratch", f"{DRIVERS}/trl_trainers.py", 2
    PROGRAMS[name] = Program(*launch, args, leaves=("trl",))
    PROGRAMS[f"{name}-faulty"] = Program(*launch, f"{args} --fault", verdict="FAIL", cause=cause, leaves=("trl",))
