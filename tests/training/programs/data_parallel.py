"""Data parallelism with gradient accumulation: by DDP, or with `--variant by-hand` through one flat bucket."""

import contextlib

import torch
import torch.distributed as dist
from common import (
    LENGTH,
    VOCABULARY,
    WIDTH,
    autocast,
    dtype,
    fault,
    options,
    part,
    rank,
    summed,
    texts,
    token_loss,
    variant,
    world,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("running_mean", torch.zeros(WIDTH))

    def forward(self, tokens):
        x = self.layer(self.embed(tokens))
        self.last_mean = x.detach().mean((0, 1))
        return self.head(x)


def reduce_by_hand(step):
    gradients = [each.grad for each in net.parameters()]
    bucket = torch.cat([each.flatten() for each in gradients])
    if fault("broadcast-for-all-reduce"):
        dist.broadcast(bucket, 0)
    elif not (fault("reduced-only-once") and step):
        dist.all_reduce(bucket)
        bucket /= 1 if fault("sum-for-mean") else world
    for gradient, values in zip(gradients, bucket.split([each.numel() for each in gradients])):
        is_transposed = fault("bucket-read-transposed") and gradient is net.head.weight.grad
        gradient.copy_(values.view(gradient.shape[::-1]).T if is_transposed else values.view_as(gradient))
    if fault("off-by-a-thousandth"):
        net.layer.linear1.weight.grad *= 1.001


net = Net().to(dtype)
model = net if variant("by-hand") else DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2 * (world if fault("learning-rate-by-rank-count") else 1))
torch.manual_seed(options.seed + 1 + rank)
for step, text in enumerate(texts()):
    targets = text[:, 1:].masked_fill(torch.arange(LENGTH) < torch.arange(len(text))[:, None] % LENGTH, -100)
    count = (targets != -100).sum() / world
    means = []
    for at, (tokens, labels) in enumerate(zip(part(text[:, :-1]).chunk(2), part(targets).chunk(2))):
        is_quiet = model is not net and (at == 0 or fault("never-leaves-no-sync"))
        with model.no_sync() if is_quiet else contextlib.nullcontext(), autocast():
            logits = (net if fault("forward-bypasses-ddp") else model)(tokens)
            own_count = 2 * (labels != -100).sum()
            loss = token_loss(logits, labels, "sum") / (own_count if fault("mean-of-means") else count)
            loss.backward()
        means.append(net.last_mean)
    if variant("by-hand"):
        reduce_by_hand(step)
    mean = sum(means) / 2
    net.running_mean.lerp_((mean if fault("statistics-by-rank") else summed(mean) / world).to(dtype), 0.1)
    if variant("clipped"):
        nn.utils.clip_grad_norm_(net.parameters(), 0.3)
    if fault("one-rank-skips-an-update") and rank == 1 and step == 1:
        net.head.bias.grad = None
    optimizer.step()
    optimizer.zero_grad()
