"""PyTorch itself, in the release that the base environment has."""

from tests.real_bugs.bug import OPTIONAL, Bug, second_launch_parts

BUGS = {
    "torch-rrelu": Bug(
        "https://github.com/pytorch/pytorch/issues/193671",
        "A recomputation stops before RReLU has written its slopes",
        "torch",
        "2.13.0",
        None,
        "torch_recompute.py",
        second_launch_parts("gradients"),
        ("recomputed-differently",),
        args="--recompute",
        nproc=1,
        reference_args="",
        absent=OPTIONAL,
        miss="It names RReLU's backward pass. The slopes are no module's output, so the check of recomputation does "
        "not see them.",
    ),
}
