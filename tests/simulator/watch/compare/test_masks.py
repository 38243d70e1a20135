"""What turning dropout off would hide. Replicas that draw other masks are in test_helps.py."""

import pytest

NET = """
from torch.utils.checkpoint import checkpoint
class DropPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_prob = 0.5
    def forward(self, x):
        return x * x.new_empty(len(x), 1).bernoulli_(1 - self.drop_prob) if self.drop_prob else x
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.drop, self.path = nn.Linear(6, 12), nn.Linear(12, 4), nn.Dropout(0.3), DropPath()
    def attend(self, x):
        return F.scaled_dot_product_attention(*[x.view(-1, 1, 3, 4)] * 3, dropout_p=0.2).flatten(1)
    def block(self, x):
        return self.attend(self.path(self.drop(x)))
    def forward(self, x):
        x = self.first(x.to(device))
        return self.last({}).cpu()
device = f"cuda:{{rank}}" if "cuda" in sys.argv else "cpu"
model, private = DDP(Net().to(device)), torch.Generator().manual_seed(rank)
if "one-seed" not in sys.argv:
    torch.manual_seed(1 + rank)
"""
FIT = "fit(model)"


@pytest.mark.parametrize(
    ("forward", "device", "module"),
    [("self.drop(x)", "cpu", "drop"), ("self.path(x)", "cpu", "path"), ("self.attend(x)", "cuda", "")],
)
def test_data_parallel_ranks_with_one_seed_are_warned(passes, forward, device, module):
    options = {"backend": "nccl" if device == "cuda" else "gloo", "warnings": ["same-random-numbers"]}
    assert passes(NET.format(forward) + FIT, "one-seed", device, **options).warnings[0].name == module


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), ("cuda", "nccl")])
def test_own_seeds_and_a_checkpoint_that_restores_them_pass(passes, device, backend):
    passes(NET.format("checkpoint(self.block, x, use_reentrant=False)") + FIT, device, backend=backend)


@pytest.mark.parametrize(
    "forward",
    [
        "checkpoint(self.block, x, use_reentrant=True, preserve_rng_state=False)",
        "checkpoint(lambda x: x * (torch.rand(x.shape, generator=private) > 0.3), x, use_reentrant=False)",
    ],
)
def test_a_recomputation_with_other_masks_fails(first_finding, forward):
    finding = first_finding(NET.format(forward) + FIT)
    assert (finding.cause, finding.ranks) == ("recomputed-differently", (0, 1))


def test_a_rank_left_in_evaluation_mode_fails_though_it_never_calls_dropout(first_finding):
    script = NET.format("F.dropout(x, 0.2) if self.training else x") + "fit(model, steps=1)\nmodel.train(not rank)\n"
    finding = first_finding(script + FIT)
    assert (finding.kind, finding.step, finding.ranks) == ("dropout", 2, (1,))


def test_ranks_that_crash_only_with_dropout_on_are_warned(passes):
    passes(NET.format("x if self.drop(x).all() else None") + FIT, warnings=["fails-with-dropout"])
