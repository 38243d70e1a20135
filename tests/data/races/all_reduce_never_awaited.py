# ranks: 2
# expect: kind race
# why: The all-reduce is never waited for. Host work hides that on CPUs.
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data_rng = torch.Generator().manual_seed(1)


def mlp(i=8, o=4):
    return nn.Sequential(nn.Linear(i, 16), nn.Tanh(), nn.Linear(16, o))


def batch(n=8):
    x, y = torch.randn(n, 8, generator=data_rng), torch.randn(n, 4, generator=data_rng)
    return x.chunk(world)[rank], y.chunk(world)[rank]


nccl = dist.new_group(backend="nccl")
model = mlp().cuda()
opt = torch.optim.AdamW(model.parameters())
for _ in range(10):
    x, y = batch()
    (F.mse_loss(model(x.cuda()), y.cuda()) / world).backward()
    for p in model.parameters():
        dist.all_reduce(p.grad, group=nccl, async_op=True)
    time.sleep(0.2)  # stands for host work, such as logging
    opt.step()
    opt.zero_grad()
