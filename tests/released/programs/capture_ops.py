"""The program of the stored op records. Its one fault comes last, so that only a reader of the whole finds it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

from refshard_sim.capture.ops import capture_ops
from refshard_sim.capture.sink import FileSink

if __name__ == "__main__":
    torch.manual_seed(0)
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    with Path(sys.argv[1], f"rank-{rank}.ops").open("wb") as file, capture_ops(FileSink(file), max_elements=1000):
        x = distribute_tensor(torch.randn(5, 4), mesh, [Shard(1)])
        weight = distribute_tensor(torch.randn(4, 3), mesh, [Shard(0)]).requires_grad_()
        (x @ weight).redistribute(placements=[Replicate()]).tanh().sum().backward()
        x[1:3].to(torch.bfloat16).mul_(2).to_local()
        dist.all_reduce(torch.ones(2))
        DTensor.from_local(torch.ones(2) * rank, mesh)
    dist.destroy_process_group()
