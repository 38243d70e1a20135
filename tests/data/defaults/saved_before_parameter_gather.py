# ranks: 2
# expect: fail
# why: The gather of updated shards is put off to the next forward pass, so the saved model has the other ranks' shards
#   a step old.
# source: https://github.com/NVIDIA-NeMo/RL/pull/949
import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--global-batch-size", type=int, default=8)
parser.add_argument("--no-overlap-param-gather", action="store_true")
parser.add_argument("--out", default="model.pt")
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(80, 10), torch.randint(4, (80,)))
loader = DataLoader(dataset, args.global_batch_size // world, sampler=DistributedSampler(dataset))
model = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Linear(16, 4))
params = list(model.parameters())
shards = [nn.Parameter(p.data.view(world, -1)[rank]) for p in params]  # views: a step updates this rank's part in place
optimizer = torch.optim.AdamW(shards, lr=1e-2)


def gather(*_):
    for p, shard in zip(params, shards):
        dist.all_gather(list(p.data.view(world, -1)), shard.data.clone())


if not args.no_overlap_param_gather:
    model.register_forward_pre_hook(gather)
for x, y in loader:
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for p, shard in zip(params, shards):
        dist.all_reduce(p.grad)
        shard.grad = p.grad.view(world, -1)[rank] / world
    optimizer.step()
    if args.no_overlap_param_gather:
        gather()

if args.fixed:
    gather()
if rank == 0:
    torch.save(model.state_dict(), args.out)
    probe = sum(
        (p.detach().double().flatten() * torch.arange(p.numel()).cos()).sum().item()
        for p in torch.load(args.out).values()
    )
if rank == 0:
    print(f"probe {probe:.8f}")
dist.destroy_process_group()
