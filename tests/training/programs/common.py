"""What the programs with planted faults share: their options, their data and differentiable collectives.

Each program is right unless it is given `--fault NAME`, and even then it is right on one rank.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F

VOCABULARY, WIDTH, LENGTH, BATCH, HEADS, STEPS = 24, 16, 8, 8, 4, 4

parser = argparse.ArgumentParser()
parser.add_argument("--fault")
parser.add_argument("--variant", action="append", default=[])
parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16", "float16", "mixed"])
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
dtype = torch.float32 if options.precision == "mixed" else getattr(torch, options.precision)
torch.manual_seed(options.seed)


def fault(name):
    return options.fault == name and world > 1


def variant(name):
    return name in options.variant


def autocast():
    return torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "mixed")


def mesh_of(outer, inner, size=2):
    size = min(size, world)
    return dist.init_device_mesh("cpu", (world // size, size), mesh_dim_names=(outer, inner))


def texts():
    """The whole batch of each step, the same on every rank."""
    generator = torch.Generator().manual_seed(1000 + options.seed)
    return [torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator) for _ in range(STEPS)]


def part(tensor, group=None, dim=0):
    return tensor.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)]


def token_loss(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction=reduction)


def summed(tensor, group=None):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor, group=group)
    return tensor


def gathered(tensor, group=None, dim=0):
    parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return torch.cat(parts, dim)


def average_gradients(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, forward, backward):
        ctx.backward = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.backward(gradient), None, None


def communicate(tensor, forward=torch.clone, backward=torch.clone):
    """One function of the tensor on the way forward, and another of its gradient on the way back."""
    return _Both.apply(tensor, forward, backward)
