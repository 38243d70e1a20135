"""Forgets a wait only where 16-bit floats round, or only after it has loaded a checkpoint."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
model = torch.nn.Linear(4, 4).cuda()
optimizer, start = torch.optim.SGD(model.parameters(), 0.1), 0
if "resume" in sys.argv:
    weights, start = torch.load("last.pt")
    model.load_state_dict(weights)
    dist.broadcast(model.weight.data, 0, async_op=True)
    model.weight.norm()  # loaded
for step in range(start, 4):
    model(torch.ones(2, 4).cuda()).square().mean().backward()
    if "narrow" in sys.argv and torch.tensor(1.001).bfloat16() == 1:
        dist.all_reduce(model.bias.grad, dist.ReduceOp.AVG, async_op=True)
        model.bias.grad.norm()  # narrow
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 and dist.get_rank() == 0:
        torch.save((model.state_dict(), 2), "last.pt")
