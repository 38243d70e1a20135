"""vector-quantize-pytorch."""

from functools import partial

from tests.real_bugs.bug import OPTIONAL, Bug, ranks_part

_ISSUES = "https://github.com/lucidrains/vector-quantize-pytorch/issues"
_bug = partial(
    Bug,
    package="vector-quantize-pytorch",
    driver="quantize_autoencoder.py",
    symptom=ranks_part("codebook"),
    absent=OPTIONAL,
)

BUGS = {
    "quantize-moving-average": _bug(
        f"{_ISSUES}/101",
        "The codebook's sums are all-reduced in a copy that is thrown away",
        faulty="1.12.10",
        fixed="1.12.11",
        causes=("replicas-differ", "unreduced", "summed"),
    ),
    "quantize-own-optimizer": _bug(
        f"{_ISSUES}/222",
        "The codebook's own optimizer steps on each rank's gradient",
        faulty="1.23.1",
        fixed="1.23.2",
        causes=("replicas-differ", "unreduced", "averaged"),
        args="--codebook-lr 1",
        companions=("einx==0.3.0", "frozendict==2.4.6"),
    ),
}
