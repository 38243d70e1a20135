"""`python -m torchtitan.train`, run from its checkout, with the flavors `tiny` and `dense`, and faults to plant."""

import argparse
import os
import sys
from dataclasses import replace

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--fault", choices=["stage-norm", "positions", "averaged-experts"])
parser.add_argument("--repair-pipeline", action="store_true")
options, sys.argv[1:] = parser.parse_known_args()  # Torchtitan reads the rest as it is imported.
sys.path.insert(0, os.getcwd())

from torchtitan import train  # noqa: E402
from torchtitan.models import deepseek_v3  # noqa: E402
from torchtitan.models.llama4.infra import parallelize  # noqa: E402

flavors = deepseek_v3.deepseekv3_args
sizes = {"dim": 32, "moe_inter_dim": 16, "n_layers": 2, "n_dense_layers": 0, "n_heads": 2, "kv_lora_rank": 16}
flavors["tiny"] = replace(flavors["debugmodel"], qk_nope_head_dim=8, qk_rope_head_dim=8, v_head_dim=16, **sizes)
flavors["dense"] = replace(flavors["tiny"], n_layers=4, n_dense_layers=4, inter_dim=32)
clip, split = train.dist_utils.clip_grad_norm_, train.prepare_context_parallel_input
keep_sums = parallelize.disable_fsdp_gradient_division


class Repaired(train.Trainer):
    """Under a pipeline, 0.2.2 divides only the loss that it logs by the count of tokens: pytorch/torchtitan#2972."""

    def forward_backward_step(self, **batch):
        loss = super().forward_backward_step(**batch)
        for part in self.model_parts if self.parallel_dims.pp_enabled else ():
            for parameter in part.parameters():
                parameter.grad /= float(batch["global_valid_tokens"])
        return loss


def clip_by_the_stages_own_norm(*args, pp_mesh, **kwargs):
    return clip(*args, **kwargs)


def split_without_positions(*args):
    inputs, labels, keywords = split(*args)
    return inputs, labels, keywords | {"positions": None}


def keep_sums_but_for_experts(model):
    keep_sums(model)
    for block in model.layers.values():
        if hasattr(block.moe.experts, "set_gradient_divide_factor"):
            block.moe.experts.set_gradient_divide_factor(2.0)


if options.fault == "stage-norm":
    train.dist_utils.clip_grad_norm_ = clip_by_the_stages_own_norm
elif options.fault == "positions":
    train.prepare_context_parallel_input = split_without_positions
elif options.fault == "averaged-experts":
    parallelize.disable_fsdp_gradient_division = keep_sums_but_for_experts
train.main(Repaired if options.repair_pipeline else train.Trainer)
