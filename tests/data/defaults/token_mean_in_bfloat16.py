# ranks: 2
# expect: fail
# why: Each rank averages over its own tokens. The counts are close, so the error is 1.5%, below bfloat16's rounding.
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

FIXED = "--fixed" in sys.argv
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32)).cuda()
fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
data = torch.Generator().manual_seed(1)
for _ in range(4):
    tokens = torch.randint(32, (8, 65), generator=data)
    labels = tokens[:, 1:].clone()
    labels[0, -8:] = -100
    x, y = (each.chunk(world)[rank].cuda() for each in (tokens[:, :-1], labels))
    with torch.autocast("cuda", dtype=torch.bfloat16):
        total = F.cross_entropy(model(x).flatten(0, 1).float(), y.flatten(), reduction="sum")
    count = (labels != -100).sum().item() / world if FIXED else (y != -100).sum()
    (total / count).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
