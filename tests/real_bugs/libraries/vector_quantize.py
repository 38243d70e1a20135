"""vector-quantize-pytorch."""

from functools import partial

from tests.real_bugs.bug import OPTIONAL, Bug, ranks_part

_REPOSITORY = "https://github.com/lucidrains/vector-quantize-pytorch"
_bug = partial(
    Bug,
    package="vector-quantize-pytorch",
    driver="quantize_autoencoder.py",
    symptom=ranks_part("codebook"),
    absent=OPTIONAL,
)

BUGS = {
    "quantize-dead-codes": _bug(
        f"{_REPOSITORY}/pull/17",
        "Each rank replaces unused codes with vectors from its own batch",
        faulty="0.7.3",
        fixed="0.8.0",
        causes=("replicas-differ",),
        miss="The fixed release gets no verdict, since it picks the new codes by draws that the reference cannot "
        "share.",
    ),
    "quantize-own-optimizer": _bug(
        f"{_REPOSITORY}/issues/222",
        "The codebook's own optimizer steps on each rank's gradient",
        faulty="1.23.1",
        fixed="1.27.21",  # The fix is in 1.23.2, where it raises.
        causes=("replicas-differ", "unreduced", "averaged"),
        args="--codebook-lr 1",
        companions=("einx==0.3.0", "frozendict==2.4.6"),
    ),
}

LEADS = {
    f"{_REPOSITORY}/issues/101": "1.12.10 all-reduces `x.contiguous()`, but on torch 2.13 that is `x` itself.",
}
