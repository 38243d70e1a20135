"""lightly: losses that gather over the ranks."""

from functools import partial

from tests.real_bugs.bug import OPTIONAL, Bug, differs, is_scaled

_bug = partial(
    Bug,
    package="lightly",
    driver="lightly_pretrain.py",
    symptom=is_scaled("gradients", 1 / 2),
    causes=("factor",),
    companions=("torchvision==0.28.0",),
    absent=OPTIONAL,
    environment={"LIGHTLY_DID_VERSION_CHECK": "True"},  # Or it asks its maker's server for the newest release.
)

BUGS = {
    "lightly-gather": _bug(
        "https://github.com/lightly-ai/lightly/pull/1531",
        "The gather's backward pass drops the other ranks' terms",
        faulty="1.5.3",
        fixed="1.5.4",
        args="--loss NTXentLoss",
        symptom=differs("gradients"),
        causes=("unreduced", "summed"),
        miss="It says to look at the loss. The terms that the gather drops are never computed, so no sum of the ranks'"
        " gradients is right.",
    ),
    "lightly-sigreg": _bug(
        "https://github.com/lightly-ai/lightly/pull/1923",
        "SIGReg's all-reduce is hidden from autograd, so gradients are 1/N",
        faulty="1.5.23",
        fixed="1.5.24",
        args="--loss SIGReg",
    ),
    "lightly-barlow-twins": _bug(
        "https://github.com/lightly-ai/lightly/pull/1980",
        "The same, in the Barlow Twins loss",
        faulty="1.5.25",
        fixed="1.5.26",
        args="--loss BarlowTwinsLoss",
        miss="In both releases each rank normalises by its own batch's statistics, so the fixed one really differs "
        "from one rank too.",
    ),
}
