"""Other people's training programs, with their GPU settings and a tiny model."""

from dataclasses import dataclass
from pathlib import Path

DRIVERS = Path(__file__).parent / "drivers"
"""Libraries need a script to call them. These are written as their users write them, for GPUs."""


@dataclass(frozen=True)
class Repository:
    url: str
    commit: str
    paths: tuple[str, ...]
    """What to check out. The rest is large."""


REPOSITORIES = {
    "examples": Repository(
        "https://github.com/pytorch/examples", "77f55b912142e11fcfdf5b530231fb9c52f181e8", ("distributed",)
    ),
    "tutorials": Repository(
        "https://github.com/pytorch/tutorials",
        "3e7fe103ed34aa57568c6a031a9a77a91cea395b",
        ("intermediate_source/pipelining_tutorial.rst",),
    ),
    "nanoGPT": Repository("https://github.com/karpathy/nanoGPT", "3adf61e154c3fe3fca428ad6bc3818b27a3b8291", (".",)),
    "torchtitan": Repository(
        "https://github.com/pytorch/torchtitan",
        "73a0e6979dd10b6b1904098eb3c8f62c18ab87ce",
        ("torchtitan", "assets/version.txt", "tests/assets/tokenizer"),
    ),
}

PACKAGES = (
    *("transformers==5.27.1", "accelerate==1.16.0", "lightning==2.6.6", "megatron-core==0.16.1"),
    *("deepspeed==0.20.4", "peft==0.22.0", "trl==1.20.0"),
    *("datasets", "einops", "pillow", "psutil", "tensorboard", "tomli", "torchdata", "tyro"),  # They need these.
    "triton==3.6.0",  # Torchtitan imports it, though its debug model launches no kernel.
    *("bettermap", "boto3", "dataclass-extensions", "importlib_resources", "jsonargparse[signatures]<=4.41"),
)
WITHOUT_THEIR_PINS = ("litgpt==0.5.13", "ai2-olmo-core==3.0.0", "cached-path==1.8.10")
"""These ask for older releases of shared packages, and run on the newer ones. The last line above is what they need."""


@dataclass(frozen=True)
class Program:
    version: str
    folder: str
    """Where it runs, under the folder of outside programs."""
    script: str
    """A path from `folder`, `-m` and a module, or a launch line."""
    nproc: int
    args: str = ""
    plan: tuple[str, ...] | None = ()
    """The flags of `compare` that give the reference a parallel plan that it accepts. None if it has no other."""
    verdict: str = "PASS"
    because: str = ""
    """Words of the first finding, or of why there is no verdict."""
    warnings: tuple[str, ...] = ()
    """The kinds that it deserves."""
    leaves: tuple[str, ...] = ()
    """What it writes in `folder` and would resume from, so must be removed before each run."""
    cause: str | None = None
    """That of the first finding, for a fault that we have planted. Such a program is only compared."""


_EXAMPLES = "pytorch/examples 77f55b9"
_WITHOUT_TP = ("--reference-args=--tp 1",)
_NANOGPT = (
    "--dataset=tiny --n_layer=2 --n_head=2 --n_embd=16 --block_size=16 --batch_size=2 --max_iters=3 "
    "--gradient_accumulation_steps=2 --warmup_iters=1 --eval_interval=2 --eval_iters=1"
)
_TITAN = (
    "--job.config_file torchtitan/models/llama3/train_configs/debug_model.toml --training.dataset_path tiny "
    "--training.steps 3 --training.seq_len 32 --debug.seed 0 --training.local_batch_size 2"
)

PROGRAMS = {
    "tutorial-ddp": Program(
        _EXAMPLES,
        "examples/distributed/ddp-tutorial-series",
        "multigpu_torchrun.py",
        2,
        "1 1 --batch_size 256",
        verdict="NO VERDICT",
        because="every gradient is zero",  # Its loss has one class.
        leaves=("snapshot.pt",),
    ),
    "tutorial-fsdp2": Program(
        _EXAMPLES,
        "examples/distributed/FSDP2",
        "example.py",
        2,
        "--mixed-precision --explicit-prefetching --dcp-api",
        verdict="FAIL",
        because="never written",  # Nothing resets the blocks after `to_empty`.
        leaves=("checkpoints",),
    ),
    "tutorial-tensor-parallel": Program(
        _EXAMPLES,
        "examples/distributed/tensor_parallelism",
        "tensor_parallel_example.py",
        4,
        plan=("--reference-nproc=2",),
    ),
    "tutorial-sequence-parallel": Program(
        _EXAMPLES, "examples/distributed/tensor_parallelism", "sequence_parallel_example.py", 2
    ),
    "tutorial-pipeline": Program("pytorch/tutorials 3e7fe10", "tutorials", "pipelining_tutorial.py", 2, plan=None),
    "nanogpt": Program("karpathy/nanoGPT 3adf61e", "nanoGPT", "train.py", 2, _NANOGPT),
    "transformers-trainer": Program("transformers 5.27.1", "scratch", f"{DRIVERS}/transformers_trainer.py", 2),
    # It has dropout, and one seed for all ranks.
    "accelerate-loop": Program(
        "accelerate 1.16.0", "scratch", f"{DRIVERS}/accelerate_loop.py", 2, warnings=("same-random-numbers",)
    ),
    "lightning-ddp": Program("lightning 2.6.6", "scratch", f"{DRIVERS}/lightning_fit.py", 2),
    "lightning-model-parallel": Program(
        "lightning 2.6.6", "scratch", f"{DRIVERS}/lightning_fit.py", 4, "--tp 2", _WITHOUT_TP
    ),
    "torchtitan": Program(
        "torchtitan 0.2.2",
        "torchtitan",
        "-m torchtitan.train",
        4,
        f"{_TITAN} --parallelism.tensor_parallel_degree 2",
        (f"--reference-args={_TITAN}",),
    ),
    "megatron-gpt": Program(
        "megatron-core 0.16.1",
        "scratch",
        f"{DRIVERS}/megatron_gpt.py",
        2,
        "--tp 2 --save",
        ("--reference-set=--tp 1",),
        leaves=("megatron",),
    ),
}
