"""Trainers that have no adapter, and that `compare` was not built on."""

from tests.outside.programs import DRIVERS, Program

PROGRAMS = {
    "olmo-core": Program("ai2-olmo-core 3.0.0", "scratch", f"{DRIVERS}/olmo_train.py", 2, leaves=("olmo",)),
    # It prints rank 0's own loss.
    "litgpt": Program(
        "litgpt 0.5.13", "scratch", f"{DRIVERS}/litgpt_finetune.py", 2, warnings=("logged-value",), leaves=("litgpt",)
    ),
}
