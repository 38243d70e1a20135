"""Which silent entries are one mistake, made in several rules or met in several ways. The groups are model-labelled."""

from refshard.defects.entry import Defect

SHARED = {
    "Rules pass a Partial through although its dtype rounds or wraps each term.": (
        "copy-truncates-terms",
        "integer-average-of-terms",
        "integer-cast-of-partial",
        "integer-sum-of-float-terms",
        "narrowing-cast-of-extremum",
        "negation-of-unsigned-extremum",
        "widening-of-boolean-sum",
    ),
    "A replica becomes a P(sum) by true division, even if it is an integer.": (
        "integer-replica-split-into-terms",
        "integer-terms-become-floats",
        "one-integer-term-becomes-float",
    ),
    "Rules pass P(max) and P(min) through ops that do not keep the terms' order.": (
        "add-passes-extrema",
        "norm-of-extremum",
        "threshold-of-extremum",
    ),
    "view(dtype) has the rule of clone.": ("bit-cast-of-partial", "bit-cast-of-uneven-shards"),
    "Rules overlook a dim that is counted from the end.": (
        "scan-over-negative-dim",
        "select-gradient-over-negative-dim",
        "slice-gradient-over-negative-dim",
    ),
    "Rules take an index to be as long as the tensor beside it.": (
        "gather-with-shorter-index",
        "scatter-add-with-longer-source",
    ),
    "The rules of linear algebra pair their operands' batch dims wrongly.": (
        "cross-shards-broadcast-dim",
        "pinv-replicates-tolerances",
        "solve-shards-broadcast-batch",
        "solve-triangular-replicates-batch",
    ),
    "A mean is taken of each shard alone, as if all weighed the same.": (
        "mean-loss-gradient-per-shard",
        "mean-loss-of-uneven-shards",
        "mean-of-uneven-shards",
        "mean-of-uneven-strided",
        "nll-loss-averages-shards",
    ),
    "The rule of reductions takes an empty list of dims for none, and not for all.": (
        "amax-gradient-counts-first-shard",
        "reduction-over-no-dims",
    ),
    "A write goes to a redistributed copy.": (
        "batch-norm-statistics-are-lost",
        "decomposed-op-in-place-is-lost",
        "in-place-op-relabels-partial",
        "write-through-slice",
    ),
    "The tables that fit a view's arguments to a shard lack its copying form.": (
        "squeeze-copy-of-short-shard",
        "view-copy-out-takes-global-size",
    ),
    "Collectives follow sorted ranks, and not the mesh's order.": ("unsorted-mesh-collective", "unsorted-mesh-scatter"),
    "A pipeline schedule divides whatever gradients it finds, at the end of each call.": (
        "pipeline-evaluation-rescales-gradients",
        "pipeline-rescales-accumulated-gradients",
    ),
    "FSDP keeps gathered weights that the optimizer's step outdates.": (
        "fsdp1-stale-after-evaluation",
        "fsdp2-stale-after-evaluation",
    ),
    "FSDP takes the end of a nested backward pass for the end of a module's.": (
        "fsdp1-offloads-before-the-last-recomputation",
        "fsdp1-recomputes-a-repeated-module",
        "fsdp2-recomputes-a-repeated-module",
    ),
    "Gloo's reduce-scatter always sums.": ("gloo-reduce-scatter-sums", "op-scatters-as-sum"),
}


def root_cause(entry: Defect) -> str:
    """The mistake that it shares with others, or else its own cause."""
    return next((cause for cause, ids in SHARED.items() if entry.id in ids), entry.cause)
