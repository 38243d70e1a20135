"""Tensor parallelism in Megatron's style, with plain tensors, under data parallelism.

Variants: `sequence` shards the norms' inputs by sequence; `own-draws` has each rank draw its shards; `partition-dim`
marks them as Megatron does; `recompute` checkpoints the attention.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import (
    HEADS,
    VOCABULARY,
    WIDTH,
    autocast,
    average_gradients,
    communicate,
    dtype,
    fault,
    gathered,
    mesh_of,
    options,
    part,
    summed,
    texts,
    variant,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

mesh = mesh_of("dp", "tp")
dp, tp, size, index = mesh.get_group("dp"), mesh.get_group("tp"), mesh["tp"].size(), mesh["tp"].get_local_rank()
own_draws = torch.Generator().manual_seed(options.seed + 100 * size + index)


def shard(shape, dim, stride=1):
    """This rank's part of each of `stride` fused tensors."""
    sections = (torch.randn(shape) * shape[-1] ** -0.5).chunk(stride, dim)
    values = torch.cat(
        [each.chunk(size, dim)[0 if fault("same-shard-everywhere") else index] for each in sections], dim
    )
    if variant("own-draws"):
        values = torch.randn(values.shape, generator=own_draws) * shape[-1] ** -0.5
    parameter = nn.Parameter(values.clone())
    if variant("partition-dim"):
        parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, dim, stride
    return parameter


def enter(x):
    if variant("sequence"):
        reduce = torch.clone if fault("scatter-without-reduce") else lambda each: summed(each, tp)
        return communicate(x, lambda each: gathered(each, tp, 1), lambda each: part(reduce(each), tp, 1))
    return x if fault("backward-not-reduced") else communicate(x, backward=lambda each: summed(each, tp))


def leave(x, group=tp):
    if variant("sequence"):
        return communicate(x, lambda each: part(summed(each, tp), tp, 1).clone(), lambda each: gathered(each, tp, 1))
    backward = (lambda each: summed(each, tp)) if fault("backward-reduced-twice") else torch.clone
    return communicate(x, lambda each: summed(each, group), backward)


class Column(nn.Module):
    def __init__(self, outputs, stride=1):
        super().__init__()
        self.weight, self.bias = shard((outputs, WIDTH), 0, stride), nn.Parameter(torch.zeros(outputs // size))

    def forward(self, x):
        return F.linear(enter(x), self.weight, self.bias)


class Row(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.weight, self.bias = shard((WIDTH, inputs), 1), nn.Parameter(torch.randn(WIDTH) * 0.3)

    def forward(self, x):
        if fault("bias-on-every-rank"):
            return leave(F.linear(x, self.weight, self.bias))
        partial = F.linear(x, self.weight)
        if fault("reduced-in-float8"):
            partial = communicate(partial, lambda each: each.to(torch.float8_e5m2).to(each.dtype))
        return (
            partial if fault("forward-not-reduced") else leave(partial, dp if fault("wrong-group") else tp)
        ) + self.bias


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = shard((VOCABULARY, WIDTH), 0)

    def forward(self, tokens):
        own = tokens - index * len(self.weight)
        outside = (own < 0) | (own >= len(self.weight) + fault("embedding-mask-off-by-one"))
        return leave(F.embedding(own.clamp(0, len(self.weight) - 1), self.weight).masked_fill(outside[..., None], 0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = Column(3 * WIDTH, 1 if fault("qkv-cut-in-blocks") else 3), Row(WIDTH)
        self.gate_up, self.down = Column(4 * WIDTH, 2), Row(2 * WIDTH)

    def attend(self, qkv):
        if fault("recomputed-from-other-input") and self.has_attended:
            qkv = qkv.flip(1)
        self.has_attended = True
        heads = (each.unflatten(-1, (HEADS // size, -1)).transpose(1, 2) for each in qkv.chunk(3, -1))
        return F.scaled_dot_product_attention(*heads, is_causal=True, dropout_p=0.1).transpose(1, 2).flatten(2)

    def forward(self, x):
        qkv, self.has_attended = self.qkv(self.norm1(x)), False
        x = x + self.out(checkpoint(self.attend, qkv, use_reentrant=True) if variant("recompute") else self.attend(qkv))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = Embedding(), nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), Column(VOCABULARY)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def sharded_loss(logits, labels):
    logits, own = logits.float(), labels - index * logits.shape[-1]
    largest = logits.detach().amax(-1, keepdim=True)
    if not fault("softmax-by-own-maximum"):
        dist.all_reduce(largest, dist.ReduceOp.MAX, tp)
    logits = logits - largest
    chosen = (
        logits.gather(-1, own.clamp(0, logits.shape[-1] - 1)[..., None])[..., 0] * (own >= 0) * (own < logits.shape[-1])
    )
    terms = communicate(torch.stack([logits.exp().sum(-1), chosen]), lambda each: summed(each, tp))
    return (terms[0].log() - terms[1]).mean()


model = Net().to(dtype)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
on_sequence_shards = [
    each for module in model.modules() if isinstance(module, nn.LayerNorm) for each in module.parameters()
]
on_sequence_shards += [module.bias for module in model.modules() if isinstance(module, Row)]
torch.manual_seed(options.seed + 1 + mesh["dp"].get_local_rank())
for text in texts():
    with autocast():
        sharded_loss(model(part(text[:, :-1], dp)), part(text[:, 1:], dp)).backward()
    average_gradients(model.parameters(), dp)
    for parameter in on_sequence_shards if variant("sequence") else ():
        if not (fault("norm-not-reduced") and parameter is model.blocks[0].norm1.weight):
            dist.all_reduce(parameter.grad, group=tp)
    optimizer.step()
    optimizer.zero_grad()
