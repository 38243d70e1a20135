"""Megatron-Core, with its local layers."""

from functools import partial

from tests.real_bugs.bug import Bug, Shown, are_close, differs, ranks_part, second_launch_parts

GITHUB = "https://github.com/NVIDIA/Megatron-LM"
MegatronBug = partial(
    Bug,
    package="megatron-core",
    faulty="0.16.1",
    fixed="0.19.2",
    driver="megatron_experts.py",
    absent=("transformers",),
)


def only_router_differs(faulty: Shown, fixed: Shown) -> bool:
    return differs("router", 0.05)(faulty, fixed) and are_close(faulty["experts"], fixed["experts"])


BUGS = {
    "megatron-strided-reduce": MegatronBug(
        f"{GITHUB}/pull/5338",
        "The tensor-parallel all-reduce returns a tensor that is not contiguous unreduced",
        driver="megatron_convolution.py",
        symptom=ranks_part("replicated weights"),
        causes=("summed",),
    ),
    "megatron-expert-group": MegatronBug(
        f"{GITHUB}/pull/5916",
        "Experts that tensor parallelism does not cut are reduced over the dense layers' group",
        args="--tp 2 --expert-tp 1",
        reference_args="",
        symptom=ranks_part("experts"),
        causes=("summed", "unreduced"),
    ),
    "megatron-balance-scale": MegatronBug(
        f"{GITHUB}/pull/5047",
        "With a loss per token, the balancing loss is divided by the tensor-parallel size",
        args="--balance aux_loss --tp 2",
        reference_args="--balance aux_loss",
        symptom=only_router_differs,
        causes=("factor",),
        miss="It names the router's gradient, of which only the balancing loss's term has the wrong factor.",
    ),
    "megatron-sequence-balance": MegatronBug(
        f"{GITHUB}/pull/5798",
        "With a loss per token, each sequence's balancing loss is divided by the microbatch's size",
        args="--balance seq_aux_loss --micro-batch 2",
        reference_args="--balance seq_aux_loss --micro-batch 1",
        symptom=only_router_differs,
        causes=("factor",),
        miss="It names the router's gradient, of which only the balancing loss's term has the wrong factor.",
    ),
    "megatron-fsdp-one-rank": MegatronBug(
        f"{GITHUB}/issues/6660",
        "In a group of one, Megatron-FSDP doubles the gradient so far with each microbatch",
        faulty="0.21.0",
        fixed=None,  # The report is closed, but with a narrower type for communication 0.21.0 still has it.
        driver="megatron_fully_shard.py",
        args="--accumulate 4",
        nproc=1,
        reference_args="",
        symptom=second_launch_parts("gradients"),
        causes=("accumulation",),
        miss="Each microbatch's own gradient is not recorded under Megatron-FSDP, so their weights cannot be fitted.",
    ),
    "megatron-group-rates": MegatronBug(
        f"{GITHUB}/issues/7173",
        "A resume that overrides the schedule gives every group the global learning rate",
        faulty="0.20.1",
        fixed=None,
        driver="megatron_resume.py",
        resume_args="--load checkpoints",
        symptom=second_launch_parts("rates"),
        causes=("settings",),
    ),
}

LEADS = {
    f"{GITHUB}/pull/6920": "no release has it. 0.19.2 lacks the faulty code, and the next, 0.20.1, has the fix.",
}
