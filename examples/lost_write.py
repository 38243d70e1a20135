"""A script with a silent fault, for `refshard run` to find. Under torchrun it prints a wrong sum."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

mesh = init_device_mesh("cpu", (4,))
weights = distribute_tensor(torch.ones(8), mesh, [Shard(0)])
weights[:3].zero_()
total = weights.sum().full_tensor()
dist.barrier()
if dist.get_rank() == 0:
    print(f"sum {total}, and should be 5")
dist.destroy_process_group()
