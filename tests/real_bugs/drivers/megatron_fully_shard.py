"""A classifier under Megatron-FSDP's `fully_shard`, which shards parameters, gradients and optimizer state."""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core.distributed.fsdp.src.megatron_fsdp import MixedPrecisionPolicy, fully_shard
from showing import show_norms
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).cuda()
policy = MixedPrecisionPolicy(main_grads_dtype=torch.float32, grad_comm_dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer = fully_shard(model, optimizer, fsdp_unit_modules=[nn.Linear], mixed_precision_policy=policy)
for step, batch in enumerate(zip(torch.randn(3, 8, 8).cuda(), torch.randint(4, (3, 8)).cuda())):
    own = (part.chunk(dist.get_world_size())[dist.get_rank()].chunk(args.accumulate) for part in batch)
    for inputs, labels in zip(*own):
        (nn.functional.cross_entropy(model(inputs), labels) / args.accumulate).backward()
    optimizer.step()
    if step == 0:
        show_norms("gradients", [state["exp_avg"].to_local() for state in optimizer.state.values()])
    optimizer.zero_grad()
