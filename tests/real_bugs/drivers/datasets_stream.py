"""DDP on a streamed dataset, which is split by rank. Each rank holds its first rows out."""

import os

import torch
import torch.distributed as dist
from datasets import IterableDataset
from datasets.distributed import split_dataset_by_node
from showing import show
from torch import nn
from torch.utils.data import DataLoader


def read(shards):
    for shard in shards:
        for row in torch.randn(8, 8, generator=torch.Generator().manual_seed(shard)):
            yield {"inputs": row.tolist(), "label": int(row[:4].argmax())}


dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).cuda())
optimizer = torch.optim.AdamW(model.parameters())
dataset = IterableDataset.from_generator(read, gen_kwargs={"shards": list(range(4))})
dataset = split_dataset_by_node(dataset, dist.get_rank(), dist.get_world_size()).skip(4)

for batch in DataLoader(dataset.with_format("torch"), 4):
    show("samples", batch["inputs"][:, 0])
    nn.functional.cross_entropy(model(batch["inputs"].cuda()), batch["label"].cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
