"""An embedding trained with DDP, and a contrastive loss over the whole batch."""

import os

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils.distributed import DistributedLossWrapper
from showing import show_norms
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 6)).cuda())
criterion = DistributedLossWrapper(losses.NTXentLoss())
optimizer = torch.optim.Adam(model.parameters())
dataset = TensorDataset(torch.randn(48, 8), torch.randint(4, (48,)))

for step, (inputs, labels) in enumerate(DataLoader(dataset, 8, sampler=DistributedSampler(dataset))):
    criterion(model(inputs.cuda()), labels.cuda()).backward()
    if step == 0:
        show_norms("gradients", [weight.grad for weight in model.parameters()])
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
