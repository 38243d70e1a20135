"""A correct training script for four ranks or for one, in each kind of parallelism. It needs only torch.

    torchrun --nproc-per-node 4 examples/train.py --parallel fsdp+tp --dtype bfloat16
    refshard run --nproc 4 examples/train.py --parallel fsdp+tp --dtype bfloat16
    refshard compare --nproc 4 examples/train.py --parallel fsdp+tp --dtype bfloat16

`--model llama` trains a small Llama from `transformers` instead, and `--device cuda` trains on GPUs.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, HEADS, LAYERS, DROPOUT = 101, 4, 2, 0.1


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head_width = width // HEADS
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        heads = (each(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.norm1(x)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def split_transformer(model, mesh, by_sequence):
    """Activations stay DTensors between layers: replicated, or sharded along the sequence."""
    between = Shard(1) if by_sequence else Replicate()
    row = {"output_layouts": between, "use_local_output": False}
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), **row),
        "layers.*.attention": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
        "layers.*.attention.[qkv]": ColwiseParallel(),
        "layers.*.attention.out": RowwiseParallel(**row),
        "layers.*.up": ColwiseParallel(input_layouts=between, use_local_output=False),
        "layers.*.down": RowwiseParallel(**row),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)
    for norm in [each for each in model.modules() if isinstance(each, nn.LayerNorm)]:
        if by_sequence:
            parallelize_module(norm, mesh, SequenceParallel())
        else:
            distribute_module(norm, mesh)


def build_llama(width):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    config = LlamaConfig(vocab_size=VOCABULARY, attention_dropout=DROPOUT, use_cache=False, **sizes, **heads)
    return LlamaForCausalLM(config)


def split_llama(model, mesh):
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


def build(options):
    """The parallel model, the number of this rank's slice of each batch, and how many slices there are."""
    kinds, world, dtype = options.parallel.split("+"), dist.get_world_size(), getattr(torch, options.dtype)
    is_llama = options.model == "llama"
    model = build_llama(options.width) if is_llama else Transformer(options.width)
    model.to(options.device)
    if kinds == ["ddp"]:
        return DistributedDataParallel(model.to(dtype)), dist.get_rank(), world
    if kinds == ["hsdp"]:
        copies = min(2, world)
        data_mesh = dist.init_device_mesh(
            options.device, (copies, world // copies), mesh_dim_names=("replicate", "shard")
        )
        data_rank = dist.get_rank()
    else:
        tp = 1 if kinds == ["fsdp"] else max(1, world // len(kinds))
        mesh = dist.init_device_mesh(options.device, (world // tp, tp), mesh_dim_names=("dp", "tp"))
        data_mesh, data_rank = mesh["dp"], mesh["dp"].get_local_rank()
        if tp > 1 and is_llama:
            split_llama(model, mesh["tp"])
        elif tp > 1:
            split_transformer(model, mesh["tp"], "sp" in kinds)
    if kinds[0] not in ("fsdp", "hsdp"):
        return model.to(dtype), data_rank, data_mesh.size()
    for module in (*(model.model if is_llama else model).layers, model):
        fully_shard(module, mesh=data_mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return model, data_rank, data_mesh.size()


def clip(parameters, most):
    """`clip_grad_norm_`, for gradients that may lie on different meshes."""
    by_mesh = {}
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    if len(by_mesh) == 1:
        return whole(nn.utils.clip_grad_norm_(*by_mesh.values(), most))
    norms = [whole(nn.utils.get_total_norm([each.grad for each in group])) for group in by_mesh.values()]
    total = torch.stack(norms).norm()
    for group in by_mesh.values():
        nn.utils.clip_grads_with_norm_(group, most, total)
    return total


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--parallel", default="fsdp+tp", choices=["ddp", "fsdp", "hsdp", "tp", "sp", "fsdp+tp", "fsdp+sp"]
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default="transformer", choices=["transformer", "llama"])
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=8, help="the length of each sequence")
    parser.add_argument("--batch", type=int, default=8, help="the sequences of all ranks together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    torch.manual_seed(options.seed)
    model, data_rank, data_ranks = build(options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(options.seed + 1 + data_rank)  # Dropout draws other masks for other samples.
    data = torch.Generator().manual_seed(options.seed)
    for step in range(options.steps):
        start = time.perf_counter()
        tokens = torch.randint(VOCABULARY, (options.batch, options.tokens + 1), generator=data)
        tokens = tokens.chunk(data_ranks)[data_rank].to(options.device)
        output = model(tokens[:, :-1])
        loss = F.cross_entropy(getattr(output, "logits", output).float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        norm = clip(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}, gradient norm {norm:.4f}, {time.perf_counter() - start:.4f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
