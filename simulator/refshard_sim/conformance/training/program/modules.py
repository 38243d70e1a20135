"""The model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from refshard.cases.training import Block, Net


class Scale(nn.Module):
    def __init__(self, net: Net, block: Block) -> None:
        super().__init__()
        if block.scale == "buffer":
            self.register_buffer("weight", torch.empty(net.width))
        else:
            self.weight = nn.Parameter(torch.empty(() if block.scale == "scalar" else (1,)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight.to(x.dtype)


class Residual(nn.Module):
    def __init__(self, net: Net, block: Block) -> None:
        super().__init__()
        self.block = block
        if block.norm:
            self.norm = nn.LayerNorm(net.width) if block.norm == "layer" else nn.RMSNorm(net.width, eps=1e-5)
        self.up = nn.Linear(net.width, block.up_width, bias=block.has_bias)
        self.down = nn.Linear(block.down_width, net.width, bias=block.has_bias)
        if block.scale:
            self.scale = Scale(net, block)
        if block.has_unused:
            self.unused = nn.Linear(net.width, 3, bias=False)
        if block.frozen:
            (self if block.frozen == "all" else self.up).requires_grad_(False)

    def forward(self, x: torch.Tensor) -> Any:
        block = self.block
        hidden = self.up(self.norm(x) if block.norm else x)
        if block.activation == "attention":
            query, key, value = hidden.unflatten(-1, (-1, 3, block.head_width)).permute(3, 0, 2, 1, 4).contiguous()
            hidden = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        else:
            hidden = F.gelu(hidden) if block.activation == "gelu" else hidden.tanh()
        hidden = self.down(hidden)
        hidden = self.scale(hidden) if block.scale else hidden
        return x + (rrelu(hidden) if block.ends_in_rrelu else hidden)


def rrelu(x: Any) -> Any:
    """RReLU with one slope, so that it draws nothing. It runs on local shards, as DTensor has no rule for it."""
    if not isinstance(x, DTensor):
        return F.rrelu(x, 0.25, 0.25, training=True)
    x = x.redistribute(placements=[Replicate() if placement.is_partial() else placement for placement in x.placements])
    return DTensor.from_local(rrelu(x.to_local()), x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


class LanguageModel(nn.Module):
    """A pipeline's stage is the model less the other stages' layers."""

    def __init__(self, net: Net, seed: int) -> None:
        super().__init__()
        self.embedding: Any = nn.Embedding(net.vocabulary, net.width)
        self.blocks = nn.ModuleDict({str(at): Residual(net, block) for at, block in enumerate(net.blocks)})
        self.head: Any = nn.Linear(net.width, net.vocabulary, bias=False)
        self.calls = {str(at): block.calls for at, block in enumerate(net.blocks)}
        self.call: Callable[..., Any] = lambda layer, x: layer(x)
        if net.is_tied:
            self.head.weight = self.embedding.weight
        elif net.has_frozen_embedding:
            self.embedding.requires_grad_(False)
        generator = torch.Generator().manual_seed(seed)
        # A model that blows up magnifies rounding until no fault would show.
        for tensor in self.state_dict().values():
            mean, spread = (0.0, min(0.4, tensor.shape[1] ** -0.5)) if tensor.ndim > 1 else (1.0, 0.4)
            tensor.normal_(mean, spread, generator=generator)

    def keep_only(self, layers: list[str]) -> None:
        self.embedding = self.embedding if "embedding" in layers else None
        self.blocks = nn.ModuleDict({key: layer for key, layer in self.blocks.items() if f"blocks.{key}" in layers})
        self.head = self.head if "head" in layers else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.embedding is not None:
            x = self.embedding(x)
        for key, layer in self.blocks.items():
            for _ in range(self.calls[key]):
                x = self.call(layer, x)
        return x if self.head is None else self.head(x)


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
