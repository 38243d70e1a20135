"""A network with RReLU, whose first half may be recomputed in the backward pass."""

import sys

import torch
from showing import show_norms
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Sequential(nn.Linear(8, 16), nn.RReLU()), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(checkpoint(self.block, x, use_reentrant=False) if "--recompute" in sys.argv else self.block(x))


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
for step, (inputs, labels) in enumerate(zip(torch.randn(3, 8, 8), torch.randint(4, (3, 8)))):
    nn.functional.cross_entropy(model(inputs), labels).backward()
    if step == 0:
        show_norms("gradients", [weight.grad for weight in model.parameters()])
    optimizer.step()
    optimizer.zero_grad()
