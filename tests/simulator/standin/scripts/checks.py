"""What the scripts here share. They are written for real GPUs, and know nothing of the stand-in."""

import contextlib
import os
import re

import torch
import torch.distributed as dist

RANK, WORLD, LOCAL_RANK = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
GPU = torch.device("cuda", LOCAL_RANK)


def run_checks(names):
    """Call each of a script's `check_` functions."""
    for name, function in list(names.items()):
        if name.startswith("check_"):
            function()


@contextlib.contextmanager
def raises(pattern):
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"nothing raised {pattern!r}")


def from_each_rank(value):
    values = [None] * WORLD
    dist.all_gather_object(values, value)
    return values


def steps_alike(make, make_expected, device=GPU, dtype=torch.float32):
    """Hold an optimizer to another over three steps, with two groups and a falling rate."""
    ends = []
    for maker in (make, make_expected):
        draw = torch.Generator().manual_seed(0)
        weights = [torch.randn(shape, generator=draw).to(device, dtype).requires_grad_() for shape in ((3, 5), (7,))]
        optimizer = maker([{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0.0}])
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape, generator=draw).to(weight)
            optimizer.step()
            for group in optimizer.param_groups:
                group["lr"] *= 0.5
        ends.append(weights)
    torch.testing.assert_close(*ends)


class Lamb(torch.optim.Optimizer):
    """The paper's algorithm: AdamW's step for a rate of 1, scaled to the rate times the weight's norm."""

    def __init__(self, groups, lr, ratio=lambda value, group: value, max_norm=float("inf"), **options):
        self.adam, self.ratio, self.max_norm = torch.optim.AdamW(groups, lr=1, **options), ratio, max_norm
        super().__init__([dict(group, lr=lr) for group in self.adam.param_groups], {})

    @torch.no_grad()
    def step(self):
        starts = {weight: weight.clone() for group in self.param_groups for weight in group["params"]}
        torch.nn.utils.clip_grad_norm_(list(starts), self.max_norm)
        self.adam.step()
        for group in self.param_groups:
            for weight in group["params"]:
                start, step = starts[weight], weight - starts[weight]
                weight.copy_(start + step * group["lr"] * self.ratio(start.norm() / step.norm(), group))
