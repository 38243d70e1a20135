"""Self-supervised pretraining with DDP, and one of lightly's losses over the whole batch."""

import argparse
import os

import lightly.loss
import torch
import torch.distributed as dist
from showing import show_norms
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--loss", choices=["NTXentLoss", "BarlowTwinsLoss", "SIGReg"], required=True)
args = parser.parse_args()

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 6)).cuda())
options = {"num_vectors": 256} if args.loss == "SIGReg" else {}  # Releases differ in its default.
criterion = getattr(lightly.loss, args.loss)(gather_distributed=True, **options).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
images = torch.randn(48, 8)
dataset = TensorDataset(images + 0.3 * torch.randn_like(images), images + 0.3 * torch.randn_like(images))

for step, (first, second) in enumerate(DataLoader(dataset, 8, sampler=DistributedSampler(dataset))):
    views = model(first.cuda()), model(second.cuda())
    loss = sum(map(criterion, views)) if args.loss == "SIGReg" else criterion(*views)
    loss.backward()
    if step == 0:
        show_norms("gradients", [weight.grad for weight in model.parameters()])
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
