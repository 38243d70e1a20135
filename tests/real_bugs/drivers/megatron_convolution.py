"""A block of two convolutions over the sequence, made tensor-parallel with Megatron-Core's two mappings."""

import os

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, reduce_from_tensor_model_parallel_region
from showing import show_norms
from torch import nn

STEPS, BATCH, LENGTH, WIDTH, CHANNELS = 3, 4, 8, 16, 24


class Block(nn.Module):
    def __init__(self, rank, ranks):
        super().__init__()
        self.up = nn.Parameter((0.1 * torch.randn(CHANNELS, WIDTH, 3)).chunk(ranks, dim=0)[rank].clone())
        self.down = nn.Parameter((0.1 * torch.randn(WIDTH, CHANNELS, 3)).chunk(ranks, dim=1)[rank].clone())

    def forward(self, hidden):
        channels = F.gelu(F.conv1d(copy_to_tensor_model_parallel_region(hidden).transpose(1, 2), self.up, padding=1))
        partial = F.conv1d(channels, self.down, padding=1).transpose(1, 2)
        return hidden + reduce_from_tensor_model_parallel_region(partial)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
parallel_state.initialize_model_parallel(world)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, WIDTH), Block(rank, world), nn.Linear(WIDTH, 3)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(STEPS):
    inputs, targets = torch.randn(BATCH, LENGTH, 5).cuda(), torch.randn(BATCH, LENGTH, 3).cuda()
    F.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
show_norms("replicated weights", [model[0].weight, model[2].weight])
