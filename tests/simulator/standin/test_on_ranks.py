"""`@ranks` stands in for CUDA too."""

import pytest

from refshard_sim.standin import NoStandInError
from refshard_sim.testing import ranks


def average_on_gpus():
    import torch
    import torch.distributed as dist

    value = torch.tensor([2 * dist.get_rank()], device="cuda")
    dist.all_reduce(value, dist.ReduceOp.AVG)  # Gloo has no average of integers.
    assert (value.item(), value.device.index) == (1, dist.get_rank())


def on_plain_cpus():
    import torch

    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_test_may_use_gpus_and_leaves_nothing_for_the_next(capsys):
    ranks(2)(average_on_gpus)()
    assert "The CPU stood in for CUDA" in capsys.readouterr().out
    ranks(2)(on_plain_cpus)()
    assert capsys.readouterr().out == ""


@ranks(1, device="cpu")
def test_the_stand_in_can_be_turned_off():
    from refshard_sim import standin

    assert not standin.is_installed()


@ranks(1)
def test_a_view_whose_base_was_written_to_can_be_given_new_data():
    import torch

    base = torch.ones(4, device="cuda", requires_grad=True)
    view = base.split(2)[0]
    with torch.no_grad():
        base.mul_(2)
    view.data = torch.zeros(2, device="cuda")
    assert view.is_cuda


def test_what_has_no_stand_in_is_named():
    with pytest.raises(NoStandInError, match="no stand-in for Transformer Engine"):
        ranks(2)(lambda: __import__("transformer_engine"))()
