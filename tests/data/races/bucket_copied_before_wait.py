# ranks: 2
# expect: kind race
# why: The gradient bucket is copied back as soon as its asynchronous all-reduce is queued, not when it is done.
# source: https://github.com/NERSC/sc24-dl-tutorial/pull/1
import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--global-batch-size", type=int, default=8)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(80, 10), torch.randn(80, 4))
loader = DataLoader(dataset, args.global_batch_size // world, sampler=DistributedSampler(dataset))
model = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))


def reduce_gradients():
    grads = [p.grad for p in model.parameters()]
    bucket = torch.cat([g.flatten() for g in grads]) / world
    work = dist.all_reduce(bucket, async_op=True)
    if args.fixed:
        work.wait()
    for g, piece in zip(grads, bucket.split([g.numel() for g in grads])):
        g.copy_(piece.view_as(g))
    return work


for x, y in loader:
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    reduce_gradients().wait()
    optimizer.step()
    schedule.step()

probe = sum((p.detach().double().flatten() * torch.arange(p.numel()).cos()).sum().item() for p in model.parameters())
if rank == 0:
    print(f"probe {probe:.8f}")
dist.destroy_process_group()
