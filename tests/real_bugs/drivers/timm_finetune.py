"""Fine-tuning with frozen batch statistics. With several GPUs the norms are made synchronous, as is usual."""

import os

import timm
import torch
import torch.distributed as dist
from showing import show
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = timm.create_model("test_efficientnet", num_classes=4).cuda()
for module in model.modules():
    if isinstance(module, nn.BatchNorm2d):
        module.eval()
if dist.get_world_size() > 1:
    model = convert_sync_batchnorm(model)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
dataset = TensorDataset(torch.randn(16, 3, 32, 32), torch.randint(4, (16,)))

for images, labels in DataLoader(dataset, 4, sampler=DistributedSampler(dataset)):
    nn.functional.cross_entropy(model(images.cuda()), labels.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
show("running mean", model.module.bn1.running_mean)
dist.destroy_process_group()
