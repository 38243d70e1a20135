"""Data-parallel training in bfloat16, through the kernels of flash-attn and Apex."""

import torch
import torch.distributed as dist
from apex.normalization import FusedRMSNorm
from apex.optimizers import FusedAdam
from checks import GPU, RANK, WORLD
from flash_attn import flash_attn_varlen_qkvpacked_func
from flash_attn.layers.rotary import RotaryEmbedding
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.rotary = FusedRMSNorm(8), nn.Linear(8, 24, bias=False), RotaryEmbedding(4)

    def forward(self, x):
        qkv = self.rotary(self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4))).flatten(0, 1)
        bounds = torch.arange(0, len(qkv) + 1, 5, dtype=torch.int32, device=GPU)
        result = flash_attn_varlen_qkvpacked_func(qkv, bounds, 5, dropout_p=0.1, causal=True)
        assert result.dtype == torch.bfloat16
        return result


torch.cuda.set_device(GPU)
dist.init_process_group("nccl")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Model().to(GPU))
optimizer, batches = FusedAdam(model.parameters(), lr=0.01), torch.randn(3, 4, 5, 8)
torch.cuda.manual_seed(RANK)
for batch in batches:
    with torch.autocast("cuda", torch.bfloat16):
        model(batch.chunk(WORLD)[RANK].to(GPU)).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
