# ranks: 2
# expect: fail
# why: When a rank gets no tokens, its fallback touches only the first local expert, so the others miss momentum and
#   weight decay.
# source: https://github.com/NVIDIA-NeMo/Automodel/pull/2995
import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--global-batch-size", type=int, default=8)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
EXPERTS = 4


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class MoE(nn.Module):
    """Every rank sees the group's tokens and runs its own experts on those routed to them."""

    def __init__(self):
        super().__init__()
        experts = [nn.Linear(10, 16) for _ in range(EXPERTS)]
        self.experts = nn.ModuleDict({str(e): experts[e] for e in range(EXPERTS) if e * world // EXPERTS == rank})
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        route = x[:, :EXPERTS].argmax(-1)
        out = x.new_zeros(len(x), 16)
        if any((route == int(e)).any() for e in self.experts):
            for e, expert in self.experts.items():
                rows = (route == int(e)).nonzero()[:, 0]
                out = out.index_add(0, rows, expert(x[rows]))
        else:
            for expert in list(self.experts.values())[: None if args.fixed else 1]:
                out = out + 0 * expert(x[:1])
        return self.head(F.gelu(SumOverRanks.apply(out)))


torch.manual_seed(0)
features = torch.randn(96, 10)
features[48:56, 2:4] -= 10  # a run of rows from one domain, which the last two experts never serve
loader = DataLoader(TensorDataset(features, torch.randint(4, (96,))), args.global_batch_size)
model = MoE()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
for x, y in loader:
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()

total = torch.tensor(
    sum(
        (p.detach().double().flatten() * torch.arange(p.numel()).cos()).sum().item() for p in model.experts.parameters()
    )
)
dist.all_reduce(total)
probe = total.item()
if rank == 0:
    print(f"probe {probe:.8f}")
dist.destroy_process_group()
