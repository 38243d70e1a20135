"""A loop over `accelerate`. Each rank has its own seed, so that their augmentations would differ."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin, set_seed
from showing import show
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--sync-each-batch", action="store_true")
parser.add_argument("--shuffle", choices=["no", "loader", "by-epoch"], default="no")
args = parser.parse_args()

accumulation = GradientAccumulationPlugin(num_steps=args.accumulate, sync_each_batch=args.sync_each_batch)
accelerator = Accelerator(gradient_accumulation_plugin=accumulation)
set_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
dataset = TensorDataset(torch.randn(32, 8), torch.randint(4, (32,)))
set_seed(0, device_specific=True)
sampler = DistributedSampler(dataset, num_replicas=1, rank=0) if args.shuffle == "by-epoch" else None
loader = DataLoader(dataset, args.batch_size, shuffle=args.shuffle == "loader", sampler=sampler)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

steps = 0
for epoch in range(args.epochs):
    loader.set_epoch(epoch)
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()
        steps += accelerator.sync_gradients
        show("samples", inputs[:, 0])
show("steps", [steps])
