import textwrap

import pytest

from refshard.training.wording import describe
from refshard_sim.watch import compare_script

PRELUDE = """\
import copy, os, sys
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
def mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4))
def own(tensor, dim=0):
    return tensor.chunk(world, dim)[rank]
is_wrong = "wrong" in sys.argv and world > 1
data = torch.Generator().manual_seed(1)
def loss_of(model, scale=1):
    x, y = own(torch.randn(8, 6, generator=data)), own(torch.randn(8, 4, generator=data))
    return F.mse_loss(out := model(x), scale * y.to(out.device))
def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.grad.div_(world))
def fit(model, optimizer=None, steps=30):
    optimizer = optimizer or torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-2)
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
class Summed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: (total := x.clone(), dist.all_reduce(total))[0])
    backward = staticmethod(lambda _, gradient: gradient)
"""


@pytest.fixture
def compared(tmp_path):
    """Compares a script, after a prelude, on two ranks for two steps."""

    def compare(body, *args, backend="gloo", **options):
        path = tmp_path / "script.py"
        path.write_text(PRELUDE.replace("gloo", backend) + textwrap.dedent(body))
        return compare_script(path, args, **{"nproc": 2, "steps": 2} | options)

    return compare


@pytest.fixture
def passes(compared):
    """As `compared`, for a script that must pass with just these kinds of warning."""

    def compare(body, *args, warnings=(), **options):
        comparison = compared(body, *args, **options)
        found = comparison.exit_status, [warning.kind for warning in comparison.warnings]
        assert found == (0, list(warnings)), "\n".join(describe(comparison))
        return comparison

    return compare


@pytest.fixture
def first_finding(compared):
    """As `compared`, for a script that is given the argument `wrong`, and must fail."""

    def compare(body, *args, **options):
        comparison = compared(body, "wrong", *args, **options)
        assert comparison.exit_status == 1, "\n".join(describe(comparison))
        return comparison.findings[0]

    return compare
