# Right on one rank. On several, torch raises when FSDP2 prefetches inside selective checkpointing.
import torch
import torch.distributed as dist
import torch.nn as nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
inner = nn.Linear(4, 4)
block = checkpoint_wrapper(
    nn.Sequential(nn.Linear(4, 4), inner, nn.GELU(), nn.Linear(4, 4)),
    context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default]),
)
m = nn.Sequential(nn.Linear(4, 4), block)
if dist.get_world_size() > 1:
    fully_shard(inner, mesh=mesh)
    fully_shard(block, mesh=mesh)
    fully_shard(m, mesh=mesh)
    block.set_modules_to_forward_prefetch([inner])
    m.set_modules_to_forward_prefetch([block, inner])
m(torch.randn(2, 4)).sum().backward()
