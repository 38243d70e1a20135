# ranks: 2
# expect: not-pass
# why: Gradients are 10% too large, and the script's unseeded noise is taken for rounding.
import numpy as np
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


def average(ps):
    for p in ps:
        if p.grad is not None:
            dist.all_reduce(p.grad)
            p.grad /= world


model = mlp()
opt = torch.optim.AdamW(model.parameters())
rng = np.random.default_rng()
for _ in range(10):
    x, y = batch()
    noise = torch.from_numpy(rng.standard_normal(y.shape)).float()
    F.mse_loss(model(x), y + 0.05 * noise).backward()
    average(model.parameters())
    for p in model.parameters():
        p.grad *= 1.1 if world > 1 else 1
    opt.step()
    opt.zero_grad()
