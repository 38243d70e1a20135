"""PyTorch Lightning."""

from functools import partial

from tests.real_bugs.bug import OPTIONAL, Bug, differs, ranks_overlap, ranks_part, second_launch_parts

_REPOSITORY = "https://github.com/Lightning-AI/pytorch-lightning"
_PKG_RESOURCES = ("setuptools==69.5.1",)
_bug = partial(Bug, package="pytorch-lightning", driver="lightning_classify.py", absent=OPTIONAL)

BUGS = {
    "lightning-shuffle": _bug(
        f"{_REPOSITORY}/pull/17713",
        "With no global seed, the ranks' shards of a shuffled dataset overlap",
        faulty="2.0.2",
        fixed="2.0.3",
        args="--shuffle",
        symptom=ranks_overlap("samples"),
        causes=("repeated-samples", "dropped-samples"),
        companions=_PKG_RESOURCES,
    ),
    "lightning-static-graph": _bug(
        f"{_REPOSITORY}/issues/18086",
        "With manual optimization and a static graph, gradients are not all-reduced",
        faulty="2.5.6",
        fixed="2.6.0",
        args="--seed 0 --manual --static-graph",
        symptom=ranks_part("gradients"),
        causes=("averaged", "summed", "unreduced"),
    ),
    "lightning-short-window": _bug(
        f"{_REPOSITORY}/issues/19987",
        "An epoch's short last window of microbatches is divided by the full length",
        faulty="2.6.6",
        fixed=None,
        args="--seed 0 --accumulate 3",
        nproc=1,
        reference_args="--seed 0 --batch-size 12",
        symptom=second_launch_parts("third gradients"),
        causes=("scaled", "factor"),
    ),
    "lightning-validation": _bug(
        f"{_REPOSITORY}/pull/18710",
        "Validation between two microbatches erases the gradients so far",
        faulty="2.0.9",
        fixed="2.1.0",
        args="--seed 0 --batch-size 2 --accumulate 4 --validate-every 3",
        nproc=1,
        reference_args="--seed 0 --batch-size 8",
        symptom=differs("gradients"),
        causes=("sample-weights", "accumulation"),
        companions=_PKG_RESOURCES,
    ),
}
