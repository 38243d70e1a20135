"""Losses, and their gradients."""

from refshard.cases.aten import AtenCall, operand
from refshard.defects.aten.entry import (
    SHARDS,
    aten_defect,
    call,
    cut_dims,
    is_uneven,
    on_shards,
    reduced_by,
    stays_sharded,
)
from refshard.defects.entry import GITHUB
from refshard.releases import since, until

_MEAN = 1
_MEANS_WITH_A_RULE = ("aten.mean.default", "aten.mean.dim", "aten.mean.out")
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")


def _takes_a_mean(call: AtenCall) -> bool:
    return bool(call.arguments.get("reduction", _MEAN) == _MEAN)


def _weighs_a_sharded_batch(call: AtenCall) -> bool:
    return _takes_a_mean(call) and bool(cut_dims(call.layout("target")))


ENTRIES = (
    aten_defect(
        id="mean-loss-of-uneven-shards",
        cause="A loss with reduction='mean' averages the ranks' means, although the shards differ in size.",
        ops=" ".join([*_LOSSES, "binary_cross_entropy_with_logits", "mean"]),
        placements=SHARDS,
        rule="_decompositions.py: DecompShardingStrategy, which traces on a mesh of one rank, where no shard is uneven",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("each rank's own mean, labelled P(avg)", reduced_by("avg")),
        pinned=call("mse_loss", self=operand((3,), "S(0)"), target=operand((3,), "S(0)", [0, 0, 0])),
        when=lambda call: _takes_a_mean(call) and call.op not in _MEANS_WITH_A_RULE and is_uneven(call.layout()),
    ),
    aten_defect(
        id="mean-loss-gradient-per-shard",
        cause="The gradient of a mean loss divides by the size of the shard, not of the tensor, even if shards "
        "are even.",
        ops=" ".join(f"{name}_backward" for name in _LOSSES),
        placements=SHARDS,
        rule="_decompositions.py: DecompShardingStrategy, which takes the decomposition's numel() for a constant",
        releases=since("2.11"),
        was_searched_for=True,
        symptom=on_shards("the gradient of each shard's own mean", stays_sharded),
        pinned=call(
            "mse_loss_backward",
            grad_output=operand(()),
            self=operand((2,), "S(0)"),
            target=operand((2,), "S(0)", [0, 0]),
            reduction=_MEAN,
        ),
        when=lambda call: _takes_a_mean(call) and cut_dims(call.layout()),
    ),
    aten_defect(
        id="nll-loss-averages-shards",
        cause="nll_loss and cross_entropy average the ranks' means, though ignore_index or class weights give the "
        "shards unequal weight.",
        ops="nll_loss_forward nll_loss2d_forward",
        placements=SHARDS,
        rule="_ops/_math_ops.py: nll_loss_forward_strategy",
        releases=until("2.13"),
        symptom=on_shards("each rank's own mean, labelled P(avg)", reduced_by("avg")),
        pinned=call(
            "nll_loss_forward",
            self=operand((4, 2), "S(0)"),
            target=operand((4,), "S(0)", [0, 1, 0, -100], "int64"),
            weight=None,
            reduction=_MEAN,
            ignore_index=-100,
        ),
        when=_weighs_a_sharded_batch,
        upstream=f"{GITHUB}/issues/185167",
    ),
)
