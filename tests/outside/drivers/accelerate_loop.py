"""A loop over `accelerate`, in mixed precision on GPUs."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(mixed_precision="fp16")
assert accelerator.device.type == "cuda"
set_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4))
dataset = TensorDataset(torch.randn(32, 8), torch.randint(4, (32,)))
loader = DataLoader(dataset, 4, shuffle=True, pin_memory=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True), loader)
for inputs, labels in loader:
    loss = nn.functional.cross_entropy(model(inputs), labels)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(accelerator.gather(loss.detach()).mean().item())
accelerator.save_state("accelerate")
accelerator.end_training()
