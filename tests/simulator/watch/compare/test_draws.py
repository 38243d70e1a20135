"""The reference takes the ranks' random numbers, wherever they are drawn."""

import pytest

SETUP = """
import numpy as np
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
class Noisy(nn.Linear):
    def noisy(self, x):
        return super().forward(x) * torch.empty(len(x), 6).normal_(generator=generator if "own" in sys.argv else None)
    def forward(self, x):
        return (self.noisy(x) if "own" in sys.argv else checkpoint(self.noisy, x, use_reentrant=False)).tanh()
class Timed(nn.Linear):
    def forward(self, time, x):
        return super().forward(x + time[:, None] / 10)
first, last = DDP((Timed if "timed" in sys.argv else Noisy if "noisy" in sys.argv else nn.Linear)(6, 6)), DDP(mlp())
optimizer = torch.optim.AdamW([*first.parameters(), *last.parameters()])
samples = TensorDataset(torch.randn(16, 6), torch.randn(16, 4))
size = 8 // world if "shared-out" in sys.argv else 4
generator, numpy_generator = torch.Generator().manual_seed(rank), np.random.default_rng(rank)
torch.manual_seed(10 + rank)
for x, y in DataLoader(samples, size, sampler=DistributedSampler(samples)):
    loss = {}
    (loss * (1 + is_wrong * rank / 100)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
PLAIN = "F.mse_loss(last(first(x)), y)"
LOSSES = {
    "between modules": ("F.mse_loss(last((hidden := first(x)) + torch.randn_like(hidden)), y)", "shared-out"),
    "in the loss": ("(last(first(x)) * (torch.rand(size, 4) > 0.5)).square().mean()",),
    "timesteps": ("F.mse_loss(last(first(torch.randint(10, (size,)), x + torch.randn_like(x))), y)", "timed"),
    "sampled tokens": (
        "-(choice := torch.distributions.Categorical(logits=last(first(x)))).log_prob(choice.sample()).mean()",
    ),
    "a permutation of the batch": ("F.mse_loss(last(first(x + x[torch.randperm(len(x))])), y)",),
    "recomputed": (PLAIN, "noisy"),
    "from its own generator": (PLAIN, "noisy", "own", "shared-out"),
    "by numpy": (
        "F.mse_loss(last(first(x) * torch.from_numpy(numpy_generator.normal(size=x.shape)).float()), y)",
        "shared-out",
    ),
}


@pytest.mark.parametrize("where", LOSSES)
def test_draws_are_replayed(passes, where):
    loss, *args = LOSSES[where]
    assert passes(SETUP.format(loss), *args).resolution.typical < 1e-4


@pytest.mark.parametrize("where", ["between modules", "timesteps"])
def test_replaying_hides_no_fault_in_the_loss(first_finding, where):
    loss, *args = LOSSES[where]
    assert first_finding(SETUP.format(loss), *args).cause == "sample-weights"


@pytest.mark.long
@pytest.mark.parametrize(
    "hidden",
    ["first(x) * torch.rand(())", "F.rrelu(first(x), training=True)", "first(x) + torch.normal(0, world, x.shape)"],
)
def test_draws_that_cannot_be_replayed_are_no_finding_and_no_pass(compared, hidden):
    assert (
        "draws random numbers" in compared(SETUP.format(f"last({hidden}).square().mean()"), "shared-out").inconclusive
    )


def test_a_mixup_whose_weight_each_rank_draws_is_no_finding(compared, passes):
    script = SETUP.format("F.mse_loss(last(first((weight := np.random.beta(1, 1)) * x)), y) * weight")
    assert compared(script).exit_status == 2
    passes("import numpy\nnumpy.random.seed(0)" + script)


def test_numpys_noise_may_be_alike_on_all_ranks(passes):
    passes(SETUP.format(LOSSES["by numpy"][0]).replace("default_rng(rank)", "default_rng(0)"))


def test_noise_that_all_ranks_draw_alike_is_a_warning(passes):
    passes(SETUP.format(LOSSES["between modules"][0]).replace("10 + rank", "10"), warnings=["same-random-numbers"])


def test_a_buffer_that_is_filled_at_random_is_no_finding_and_no_pass(compared):
    body = """
    class Memory(nn.Linear):
        def forward(self, x):
            self.kept.copy_(torch.arange(8.0 * world)[torch.randperm(8 * world)[:4]])
            return super().forward(x)
    net = Memory(6, 4)
    net.register_buffer("kept", torch.zeros(4))
    fit(DDP(net))
    """
    assert "the runs part at the buffer kept" in compared(body, steps=1).inconclusive
