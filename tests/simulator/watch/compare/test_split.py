"""How the samples are shared out, in scripts. The rules for an epoch are tested in tests/training/test_epochs.py."""

import pytest

DATA = """
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset
X, Y = torch.randn(200, 6), torch.randint(4, (200,))
samples = TensorDataset(X, Y)
class Augmented(TensorDataset):
    def __getitem__(self, index):
        return X[index] + torch.randn(6), Y[index]
class ByRank(IterableDataset):
    def __iter__(self):
        return zip(X[rank::world], Y[rank::world])
model = DDP(mlp())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(rank)
def shared(dataset, **options):
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, **options))
def train(batches, between=lambda: None):
    for _ in range(3):
        for x, y in batches:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            between()
"""


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ("shared(Augmented(X), num_replicas=1, rank=0)", "same-samples"),
        ("[(X[at + rank :][:16], Y[at + rank :][:16]) for at in range(0, 160, 16)]", "same-samples"),
        ("shared(samples, seed=rank)", "repeated-samples"),
        ("DataLoader(ByRank(), 4, num_workers=2, multiprocessing_context='fork')", "repeated-samples"),
        ("shared(Subset(samples, range(rank, 200, world)))", "dropped-samples"),
    ],
)
def test_faults_in_the_split(first_finding, batches, cause):
    finding = first_finding(f"{DATA}train({batches})", steps=4)
    assert (finding.kind, finding.cause) == ("samples", cause)


def test_only_the_ranks_that_coincide_are_named(first_finding):
    finding = first_finding(f"{DATA}train(shared(samples, rank=min(rank, 1)))", nproc=3)
    assert (finding.cause, finding.ranks) == ("same-samples", (1, 2))


def test_duplicate_rows_and_evaluation_on_every_rank_are_right(passes):
    script = """
@torch.no_grad()
def evaluate():
    for x, _ in DataLoader(Subset(samples, range(40)), 8, shuffle=True):
        model.module(x)
train(shared(TensorDataset(X.repeat_interleave(2, 0), Y.repeat_interleave(2)), shuffle=False), evaluate)
"""
    passes(DATA + script)


def test_a_sampler_that_is_never_told_its_epoch(passes):
    script = f"{DATA}train(shared(Subset(samples, range(15))))"
    passes(script, steps=3, warnings=["same-order"])
    assert any("set_epoch" in note for note in passes(script, steps=1).notes)


@pytest.mark.parametrize("script", [f"{DATA}train([(X[:4], Y[:4])])", "own = lambda tensor: tensor\nfit(mlp())"])
def test_one_dummy_batch_and_ranks_that_never_communicate_are_only_warned(passes, script):
    passes(script, warnings=["same-samples"])
