"""The program of the stored training records. Its argument says how the ranks share the work."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, TensorDataset

STEPS, BATCH = 5, 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(4, 8), nn.Linear(8, 4, bias=False)
        self.gate_up = nn.Linear(4, 8, bias=False)
        self.head = nn.Linear(4, 2)
        self.register_buffer("scale", torch.linspace(0.5, 2, 4))

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.head((self.mix(self.qkv(x).tanh()) + (gate.sigmoid() * up).sum(-1, keepdim=True)) * self.scale)


class Fused(nn.Module):
    """The same in plain tensors, Megatron's way: each rank has its share of every fused part."""

    def __init__(self, whole, rank):
        super().__init__()
        self.qkv, self.mix, self.gate_up, self.last = whole.qkv, whole.mix, whole.gate_up, whole.head
        self.register_buffer("scale", whole.scale)
        for module, name, dim, sections in [
            (self.qkv, "weight", 0, [4, 2, 2]),
            (self.qkv, "bias", 0, [4, 2, 2]),
            (self.mix, "weight", 1, [4, 2, 2]),
            (self.gate_up, "weight", 0, [4, 4]),
        ]:
            parts = getattr(module, name).detach().split(sections, dim)
            setattr(module, name, nn.Parameter(torch.cat([part.chunk(2, dim)[rank] for part in parts], dim)))

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        term = self.mix(self.qkv(x).tanh()) + (gate.sigmoid() * up).sum(-1, keepdim=True)
        total = term.detach().clone()
        dist.all_reduce(total)
        return self.last((total + (term - term.detach())) * self.scale)


def parallelize(model, plan):
    if plan == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if plan == "fused":
        return Fused(model, dist.get_rank())
    return nn.parallel.DistributedDataParallel(model) if plan == "ddp" else model


def train(plan):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(STEPS * BATCH, 4), torch.randn(STEPS * BATCH, 2))
    model = parallelize(Model(), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    replica, replicas = (0, 1) if plan == "fused" else (dist.get_rank(), dist.get_world_size())
    for inputs, targets in DataLoader(data, BATCH // replicas, sampler=range(replica, len(data), replicas)):
        nn.functional.mse_loss(model(inputs), targets).backward()
        if plan == "missing-all-reduce":
            for name, parameter in model.named_parameters():
                if name != "mix.weight":
                    dist.all_reduce(parameter.grad.div_(replicas))
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    train(sys.argv[1])
