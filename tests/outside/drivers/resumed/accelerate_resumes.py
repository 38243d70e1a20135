"""A loop over `accelerate` with dropout and a schedule, which saves at the end of each epoch."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--resume", action="store_true")
parser.add_argument("--fault", action="store_true", help="the schedule is not registered for checkpointing")
options = parser.parse_args()

accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True))
set_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4))
loader = DataLoader(TensorDataset(torch.randn(24, 8), torch.randint(4, (24,))), 8, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if not options.fault:
    accelerator.register_for_checkpointing(schedule)
set_seed(0, device_specific=True)

start = len(list(Path("accelerate").iterdir())) if options.resume else 0
if options.resume:
    accelerator.load_state(f"accelerate/{start}")
for epoch in range(start, 2):
    loader.set_epoch(epoch)
    for inputs, labels in loader:
        accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    accelerator.save_state(f"accelerate/{epoch + 1}")
