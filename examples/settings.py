"""A small trainer whose flags should not change what it trains. examples/settings.toml lists them.

    refshard check examples/settings.toml
    refshard check examples/settings.toml --args=--fault

`--fault` plants a bug that needs two of them at once: FSDP leaves out the division by the number of microbatches.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, TOKENS, BATCH = 50, 16, 6, 16

parser = argparse.ArgumentParser()
parser.add_argument("--accum", type=int, default=1, help="microbatches in each step")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--adam", choices=["loop", "foreach", "fused"], default="loop")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--fault", action="store_true")
options = parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.out(F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block = nn.Embedding(VOCABULARY, WIDTH), Block()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(checkpoint(self.block, x, use_reentrant=False) if options.recompute else self.block(x))


dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model()
if options.fsdp:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.block, model):
        fully_shard(module, mesh=mesh)
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), **({} if options.adam == "loop" else {options.adam: True}))
for batch in torch.randint(VOCABULARY, (options.steps, BATCH, TOKENS + 1)):
    for tokens in batch.chunk(dist.get_world_size())[dist.get_rank()].chunk(options.accum):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        (loss if options.fault and options.fsdp else loss / options.accum).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
