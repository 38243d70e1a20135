"""What fine-tuning and mixtures of experts bring: collators, sampled rollouts, and routers near a tie."""

import pytest
import torch
from torch import nn

from refshard_sim.capture.training.data import named_arguments
from refshard_sim.capture.training.randomness import draws_its_own_masks, keep_every_path

PAIRS = """
from torch.utils.data import DataLoader, DistributedSampler
pairs = list(torch.randn(16, 2, 6))
def chosen_then_rejected(rows):
    return torch.stack(rows).transpose(0, 1).flatten(0, 1)
model = DDP(mlp())
optimizer = torch.optim.AdamW(model.parameters())
for x in DataLoader(pairs, 4, sampler=DistributedSampler(pairs), collate_fn=chosen_then_rejected):
    chosen, rejected = model(x).square().sum(1).chunk(2)
    F.softplus(rejected - chosen).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_batch_whose_halves_are_paired_is_collated_and_not_joined(passes):
    assert passes(PAIRS).resolution.typical < 1e-4


ROLLOUTS = """
from torch.utils.data import DataLoader, DistributedSampler
prompts = [{"prompt": f"{1 + at % 7} {1 + at // 7}"} for at in range(48)]
model = DDP(nn.Sequential(nn.Embedding(8, 8), nn.Tanh(), nn.Linear(8, 8)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
torch.manual_seed(rank)
@torch.no_grad()
def generate(tokens):
    is_open = torch.ones(len(tokens), 1, dtype=torch.bool)
    while is_open.any():
        logits = model.module(tokens).mean(1) * (1.1 if "temperature" in sys.argv and rank else 1)
        token = torch.multinomial(logits.softmax(-1), 1) * is_open
        tokens, is_open = torch.cat([tokens, token], 1), token != 0
    return tokens
for turn, rows in enumerate(DataLoader(prompts, 3, sampler=DistributedSampler(prompts), collate_fn=list)):
    tokens = generate(torch.tensor([list(map(int, row["prompt"].split())) for row in rows]))
    rewards = (tokens == 3).sum(1) + tokens[:, 0] / 8
    order = torch.randperm(len(tokens))
    order = order[tokens[order].count_nonzero(1).argsort()]
    tokens, rewards = tokens[order], rewards if "unshuffled" in sys.argv and is_wrong else rewards[order]
    losses = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], ignore_index=0, reduction="none")
    (losses.sum(1) * rewards).mean().backward()
    if turn % 2:
        optimizer.step()
        optimizer.zero_grad()
"""


def test_rollouts_that_end_at_other_lengths_on_each_rank_are_replayed(passes):
    assert passes(ROLLOUTS).resolution.typical < 1e-4


def test_replaying_rollouts_hides_neither_their_policy_nor_their_rewards(first_finding):
    finding = first_finding(ROLLOUTS, "temperature", steps=1)
    assert (finding.cause, finding.ranks) == ("other-policy", (1,))
    finding = first_finding(ROLLOUTS, "unshuffled", steps=1)
    assert (finding.kind, finding.parting.phase) == ("gradient", "backward")


ROUTED = """
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(6, 8), nn.Parameter(torch.randn(8, 6, 4))
    def forward(self, x):
        # The ranks round the scores otherwise, as a sum in another order would.
        scores = self.gate(x).float() / 10 + 1
        scores = scores.bfloat16() if world == 1 else (scores * 3).bfloat16() / 3
        weights, chosen = scores.topk(2)
        return torch.einsum("tk,ti,tkio->to", weights, x.bfloat16(), self.experts[chosen].bfloat16())
model = DDP(nn.Sequential(Mixture()))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(own(torch.randn(32, 6))).float().square().mean().backward()
optimizer.step()
"""


def test_a_routers_near_ties_fall_as_on_the_ranks(passes):
    comparison = passes(ROUTED, precision="native", steps=1)
    experts = next(one for one in comparison.measurements if (one.kind, one.name) == ("gradient", "0.experts"))
    assert experts.error < 0.02 and experts.allowance < 0.15


class Bare(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.eps, self.share = function, 1e-5, 0.25

    def forward(self, x):
        return self.function(x, self.share) if self.training else x


def by_sample(x, keep):
    return x * torch.rand(len(x), 1, 1).add(keep).floor() / keep


@pytest.mark.parametrize(
    ("function", "rate", "left", "has_masks"),
    [
        (lambda x, drop: by_sample(x, 1 - drop), 0.25, 0, True),
        (by_sample, 0.75, 1, True),
        (lambda x, drop: x * (torch.rand(()) >= drop), 0.25, 0, False),
        (lambda x, scale: x + scale * torch.randn_like(x), None, 0.25, False),
        (lambda x, scale: x * scale, None, 0.25, False),
        (lambda x, _: x.view(7), None, 0.25, False),
    ],
)
def test_stochastic_depth_is_known_by_what_it_does(function, rate, left, has_masks):
    module, state = Bare(function), torch.get_rng_state()
    assert draws_its_own_masks(module) == has_masks
    assert (keep_every_path(module), module.share, module.eps) == (rate, left, 1e-5)
    assert torch.equal(state, torch.get_rng_state())


def test_arguments_are_in_the_order_of_the_signature():
    named = named_arguments(nn.Bilinear(1, 1, 1), (), {"other": 0, "input2": 2, "input1": 1})
    assert list(named.items()) == [("input1", 1), ("input2", 2), ("other", 0)]
