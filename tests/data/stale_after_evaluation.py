# Right on one rank. On several, FSDP2 trains on the weights that the evaluation left gathered.
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
if dist.get_world_size() > 1:
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 4, 4):
    own = batch.chunk(dist.get_world_size())[dist.get_rank()]
    model(own).square().mean().backward()
    with torch.no_grad():
        model(own)
    optimizer.step()
    optimizer.zero_grad()
