"""Trains with dropout, a schedule, a scaler, a norm and a moving average. Each argument but `resume` plants a fault."""

import copy
import os
import sys
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

has = set(sys.argv[1:]).__contains__
dist.init_process_group("cpu:gloo,cuda:nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(0)
xs, ys = torch.randn(12, 8, 6).cuda(), torch.randn(12, 8, 4).cuda()
net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12) if has("norm") else nn.Tanh(), nn.Dropout(), nn.Linear(12, 4))
average = copy.deepcopy(net.cuda()).requires_grad_(False)
model = fully_shard(net) if has("dcp") else nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
scaler = torch.amp.GradScaler(init_scale=16, growth_interval=2, enabled=not has("dcp"))
torch.manual_seed(1 + rank)
calls = 0


def state_after(step):
    weights, moments = get_state_dict(net, optimizer)
    state = {"weights": weights, "moments": moments, "schedule": schedule.state_dict(), "scaler": scaler.state_dict()}
    generators = [None] * world
    dist.all_gather_object(generators, torch.cuda.get_rng_state())
    return state | {"step": step, "calls": calls, "average": average.state_dict(), "generators": generators}


def save(state):
    if has("weights-rounded"):
        state["weights"] = {name: weight.bfloat16() for name, weight in state["weights"].items()}
    if has("moments-unsaved"):
        del state["moments"]
    if has("generators-unsaved"):
        del state["generators"]
    if has("dcp"):
        return dcp.async_save(
            {key: state[key] for key in ("weights", "moments", "schedule", "step")}, checkpoint_id="c"
        )

    def write(copied):
        torch.save(copied, "unfinished.pt")
        os.replace("unfinished.pt", "last.pt")

    return rank == 0 and threading.Thread(target=write, args=[copy.deepcopy(state)]).start()


start = 0
if has("resume"):
    state = state_after(0)
    if has("dcp"):
        part = {key: state[key] for key in ("weights", "moments", "schedule", "step") if not has(f"{key}-unloaded")}
        dcp.load(part, checkpoint_id="c")
        state |= part
    else:
        state |= torch.load("last.pt")
    if has("weights-unloaded"):
        state["weights"] = net.state_dict()
    set_state_dict(net, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
    for name, holder in (("schedule", schedule), ("scaler", scaler), ("average", average)):
        if not has(f"{name}-unloaded"):
            holder.load_state_dict(state[name])
    torch.cuda.set_rng_state(state["generators"][0 if has("generator-of-rank-0") else rank % len(state["generators"])])
    start = state["step"] + has("skips") - has("repeats")
    calls = 0 if has("counter-unloaded") else state["calls"]
for step in range(start, 6 - (has("resume") and has("ends-early"))):
    calls += not has("dcp")
    if has("dcp"):  # Its checkpoint has no generator's state.
        torch.manual_seed(10 * step + rank)
    x, y = (data[step - start * has("data-restarts")].chunk(world)[rank] for data in (xs, ys))
    if has("unseeded"):
        x = x + int.from_bytes(os.urandom(2)) / 2**16
    scaler.scale(F.mse_loss(model(x), y) * (1 + calls / 10)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    schedule.step()
    for mean, weight in () if has("dcp") else zip(average.parameters(), net.parameters()):
        mean.lerp_(weight.detach(), 0.1)
    if step == 0 and has("best-first") and rank == 0:
        torch.save(net.state_dict(), "best.pt")
    if step + 1 == (6 if has("saves-last") else 3):
        save(state_after(step + 1))
