"""Each batch is copied on a side stream, and the model reads it without waiting for that stream."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
optimizer = torch.optim.SGD(model.parameters())
copies = torch.cuda.Stream()
for batch in torch.randn(3, 4, 8).pin_memory():
    with torch.cuda.stream(copies):
        x = batch.cuda(non_blocking=True)
    x.record_stream(torch.cuda.current_stream())
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
