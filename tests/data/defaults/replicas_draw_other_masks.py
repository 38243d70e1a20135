# ranks: 2
# expect: fail
# why: Ranks that hold replicas and see the same data, as in tensor parallelism, draw other dropout masks and drift
#   apart.
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data_rng = torch.Generator().manual_seed(1)


class M(nn.Module):
    def __init__(s):
        super().__init__()
        s.inp = nn.Linear(8, 8)
        s.drop = nn.Dropout(0.5)
        s.out = nn.Linear(8, 4)

    def forward(s, x):
        return s.out(s.drop(s.inp(x)))


model = M()
opt = torch.optim.AdamW(model.parameters())
torch.manual_seed(100 + rank)
for _ in range(10):
    x, y = torch.randn(8, 8, generator=data_rng), torch.randn(8, 4, generator=data_rng)
    F.mse_loss(model(x), y).backward()
    opt.step()
    opt.zero_grad()
