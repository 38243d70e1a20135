"""A loop over `accelerate` that saves in the middle of its second epoch, and can resume there."""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from showing import show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SAVED_EPOCH, SAVED_BATCHES = 1, 2

accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
set_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
loader = DataLoader(TensorDataset(torch.randn(40, 8), torch.randint(4, (40,))), 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

first_epoch, skipped = (SAVED_EPOCH, SAVED_BATCHES) if "--resume" in sys.argv else (0, 0)
if skipped:
    accelerator.load_state("checkpoint")
for epoch in range(first_epoch, SAVED_EPOCH + 1):
    loader.set_epoch(epoch)
    batches = accelerator.skip_first_batches(loader, skipped) if skipped else loader
    for count, (inputs, labels) in enumerate(batches, skipped + 1):
        accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
        optimizer.zero_grad()
        show("samples", inputs[:, 0])
        if (epoch, count) == (SAVED_EPOCH, SAVED_BATCHES):
            accelerator.save_state("checkpoint")
