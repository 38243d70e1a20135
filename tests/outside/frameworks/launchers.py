"""Programs that come with their launch line, or start their own ranks."""

import shlex

from tests.outside.programs import DRIVERS, Program

_HERE = shlex.quote(str(DRIVERS / "launched"))


def _accelerate(flags: str, path: str) -> Program:
    line = f"accelerate launch {flags} {_HERE}/accelerate_configured.py"
    return Program("accelerate 1.16.0", "scratch", line, 2, path)


PROGRAMS = {
    "accelerate-launch-multi-gpu": _accelerate("--multi_gpu --num_processes 2 --mixed_precision bf16", "MULTI_GPU"),
    "accelerate-launch-fsdp2": _accelerate(f"--config_file {_HERE}/fsdp2.yaml --num_processes 2", "FSDP"),
    "accelerate-launch-deepspeed": _accelerate(f"--config_file {_HERE}/zero2.yaml", "DEEPSPEED"),
    "deepspeed-launcher": Program(
        "deepspeed 0.20.4", "scratch", f"deepspeed --include localhost:2,3 {_HERE}/deepspeed_initialized.py", 2
    ),
    "lightning-own-ranks": Program(
        "lightning 2.6.6",
        "scratch",
        f"python {_HERE}/lightning_alone.py",
        2,
        "--devices 2",
        ("--reference-set=--devices=1",),
    ),
    "tutorial-spawn": Program(
        "pytorch/examples 77f55b9",
        "examples/distributed/ddp-tutorial-series",
        "python multigpu.py",
        2,
        "1 1 --batch_size 256",
        verdict="NO VERDICT",
        because="every gradient is zero",  # Its loss has one class.
        leaves=("checkpoint.pt",),
    ),
}
