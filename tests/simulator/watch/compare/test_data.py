"""Where the runs see other samples the reference is fed the ranks', and what feeding may have made is no finding."""

import numpy as np
import pytest

from refshard.training.joining import Padding, join, padding_in

SETUP = """
import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
model, teacher = DDP(mlp()), mlp()
words = DDP(nn.Sequential(nn.Embedding(20, 8), nn.Tanh(), nn.Linear(8, 20)))
optimizer = torch.optim.AdamW((words if "words" in sys.argv else model).parameters(), 1e-2)
samples = TensorDataset(torch.randn(24, 6), torch.randn(24, 4))
loader = DataLoader(samples, 4, sampler=DistributedSampler(samples))
def step(loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
def token_loss(x, y, count):
    dist.all_reduce(count)
    total = F.cross_entropy(words(x).view(-1, 20), y.view(-1), reduction="sum")
    return total / (y != -100).sum() if is_wrong else total * world / count
"""
CONSUMERS = {
    "a teacher, and a loss by hand": """
torch.manual_seed(rank)
for _ in range(3):
    x = torch.randn(4, 6)
    with torch.no_grad():
        y = teacher(x)
    step((model(x) - y).square().mean())
""",
    "an input that requires a gradient": """
torch.manual_seed(rank)
for _ in range(3):
    x = torch.rand(4, 6, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    step((slope - x.sin()).square().mean() + model(x).square().mean())
""",
    "slices of each rank's shard": """
X, Y = torch.randn(32, 6)[rank::world], torch.randint(4, (32,))[rank::world]
for at in range(0, 12, 4):
    x, y = X[at : at + 4], Y[at : at + 4]
    step(-model(x.view(len(x), -1)).log_softmax(-1)[torch.arange(len(y)), y].sum() / len(y))
""",
    "batches that are made beforehand": """
torch.manual_seed(rank)
for x, y in zip(torch.randn(3, 4, 6), [torch.randn(4, 4) for _ in range(3)]):
    step((model(x) - y).abs().mean())
""",
    "microbatches in turn, fetched ahead": """
torch.manual_seed(rank)
def fetch():
    return torch.randn(4, 6), torch.randn(4, 4)
x, y = fetch()
for _ in range(3):
    for _ in range(2 // world):
        loss = (model(x) - y).square().mean() / (2 // world)
        x, y = fetch()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "strings from a loader": """
texts = [" ".join(map(str, row)) for row in torch.randn(24, 10).tolist()]
for lines in DataLoader(texts, 4, sampler=DistributedSampler(texts)):
    rows = torch.tensor([list(map(float, line.split())) for line in lines])
    step((model(rows[:, :6]) - rows[:, 6:] * torch.ones(4, 1)).square().mean())
""",
}


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_every_consumer_of_a_batch_is_fed(passes, consumer):
    assert passes(SETUP + CONSUMERS[consumer]).resolution.typical < 1e-4


def test_without_feeding_other_samples_are_no_finding_and_the_way_on_is_given(compared):
    message = compared(SETUP + CONSUMERS["a teacher, and a loss by hand"], same_data=False).inconclusive
    assert "the ranks saw 8 and the reference 4, with 4 in common" in message
    assert "--reference-args" in message and "--no-same-data" in message


FROM_NUMPY = """
generator = np.random.default_rng(rank)
for _ in range(2):
    tokens = generator.integers(20, size=(4, 9))
    labels = np.where(generator.random((4, 8)) < 0.3, -100, tokens[:, 1:])
    x, y = torch.from_numpy(tokens[:, :-1]), torch.from_numpy(labels)
    step(token_loss(x, y, {}))
"""
PADDED = """
texts = [torch.randint(2, 20, (length,)) for length in torch.randint(3, 12, (48,)).tolist()]
def collate(rows):
    pad = nn.utils.rnn.pad_sequence
    return pad([row[:-1] for row in rows], True, 1), pad([row[1:] for row in rows], True, -100)
for x, y in DataLoader(texts, 4, sampler=DistributedSampler(texts), collate_fn=collate):
    step(token_loss(x, y, (y != -100).sum()))
"""


@pytest.mark.parametrize("script", [FROM_NUMPY.format("(y != -100).sum()"), PADDED], ids=["numpy", "padded"])
def test_a_count_of_tokens_follows_the_feed_and_a_mean_of_means_still_shows(passes, first_finding, script):
    passes(SETUP + script, "words")
    assert first_finding(SETUP + script, "words").kind == "gradient"


def test_a_count_that_the_feed_cannot_reach_is_no_finding(compared):
    comparison = compared(SETUP + FROM_NUMPY.format("torch.tensor(int((labels != -100).sum()))"), "words")
    assert "may be a count of its own batch" in comparison.inconclusive


@pytest.mark.long
def test_a_loss_over_the_scripts_own_batch_size_passes_and_other_factors_do_not(passes, first_finding):
    script = SETUP + "for x, y in loader:\n    step((model(x) - y).square().{})"
    assert "divides by its own batch size" in passes(script.format("sum() / 4")).notes[-1]
    for loss in ("sum()", "mean() / 4 / world", "sum() / 4 * world"):
        assert first_finding(script.format(loss)).cause in ("factor", "scaled")


SCHEDULED = """
optimizer = torch.optim.AdamW(model.parameters(), {rate})
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {length})
for x, y in loader:
    step(F.mse_loss(model(x), y))
    for _ in range(world if is_wrong else 1):
        schedule.step()
"""


@pytest.mark.long
def test_a_learning_rate_may_follow_the_whole_batch(passes, first_finding, compared):
    script = SETUP + SCHEDULED.format(rate="1e-2 * world", length="len(loader)")
    assert "scales its learning rate by 2" in passes(script).notes[-1]
    assert first_finding(script).cause == "settings"
    by_samples = SETUP + SCHEDULED.format(rate="1e-2", length="len(samples) // (4 * world)")
    assert "goes by the samples seen" in compared(by_samples, steps=3).inconclusive


RECURRENT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(6, 8, batch_first="time-first" not in sys.argv), nn.Linear(8, 1)
    def forward(self, state, x):
        out, state = self.gru(x, state)
        return self.head(out), state.detach()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
stream, state = torch.randn(20, 4, 6, generator=data.manual_seed(rank)), torch.zeros(1, 4, 8)
for at in range(0, 15, 5):
    x = stream[at : at + 5] if "time-first" in sys.argv else stream.transpose(0, 1)[:, at : at + 5]
    out, state = model(state, x)
    step((out - x[..., :1]).square().mean())
"""


@pytest.mark.parametrize("args", [[], ["time-first"]])
def test_a_carried_state_and_batches_whose_time_comes_first(passes, args):
    passes(SETUP + RECURRENT, *args)


@pytest.mark.long
def test_batches_that_cannot_be_joined_are_no_finding_and_a_wrong_forward_pass_still_is(compared, first_finding):
    script = """
class Graph(nn.Linear):
    def forward(self, nodes, edges):
        return super().forward(nodes + nodes[edges] if "graph" in sys.argv else nodes) * (1 + is_wrong)
model = DDP(Graph(6, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(rank)
for _ in range(3):
    step(model(torch.randn(5, 6), torch.randint(5, (5,))).square().mean())
"""
    assert "changes what the model makes of each sample" in compared(SETUP + script, "graph").inconclusive
    assert first_finding(SETUP + script).kind == "gradient"


def test_feeding_does_not_hide_a_remainder_that_no_rank_takes(passes, first_finding):
    script = """
stream, size = torch.randn(30, 6), 9 // world
for at in range(0, 18, 9 if is_wrong else size * world):
    step(model(stream[at + rank * size :][:size]).square().mean())
"""
    assert first_finding(SETUP + script).cause == "dropped-samples"
    passes(SETUP + script.replace("18", "16"))


def test_the_order_of_samples_does_not_matter(passes):
    script = (
        SETUP.replace("samples, 4,", "samples, 8 // world,") + "for x, y in loader:\n    step(F.mse_loss(model(x), y))"
    )
    assert not any("was fed" in note for note in passes(script).notes)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[5, 6, 7, 8], [5, 6, -100, -100]], Padding(-100, False, True)),
        ([[5, 6, 7, 8], [9, 9, 7, 8]], Padding(9, True, True)),
        ([[1, 1, 1, 1], [0, 0, 1, 1]], Padding(0, True, True)),
        ([[1, 1, 1, 1], [1, 1, 0, 0]], Padding(0, False, True)),
        ([[5, 6, 7, 8], [4, 3, 1, 1]], Padding(1, False, True)),
        ([[5, 6, 7, 8], [4, 3, 2, 1]], Padding()),
    ],
)
def test_batches_are_padded_as_the_script_pads(rows, expected):
    assert padding_in([np.array(rows)]) == expected
    joined, is_guessed = join([np.array(rows), np.array([[2, 3, 4]])], [np.array(rows)], 0)
    short = joined[-1].tolist()
    assert is_guessed != expected.is_known
    assert short == ([expected.value, 2, 3, 4] if expected.is_on_the_left else [2, 3, 4, expected.value])


EPOCHS = """
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
samples = TensorDataset(torch.randn(13, 6), torch.randn(13, 4))
sampler = DistributedSampler(samples, rank=0 if is_wrong else rank)
loader = DataLoader(samples, 8 // world if "shared-out" in sys.argv else 4, sampler=sampler)
model = DDP(mlp())
optimizer = torch.optim.AdamW(model.parameters())
by_step = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(loader))
by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        by_step.step()
    by_epoch.step()
"""


def test_a_fed_loader_has_the_ranks_epochs(passes):
    assert passes(EPOCHS, steps=None).steps == 6


def test_a_samplers_padding_is_made_up_for_even_without_feeding(passes):
    assert "pads or cuts" in passes(EPOCHS, "shared-out", steps=None, same_data=False).notes[0]


def test_feeding_does_not_hide_ranks_that_all_get_the_same_samples(first_finding):
    finding = first_finding(EPOCHS)
    assert (finding.kind, finding.cause, finding.ranks) == ("samples", "same-samples", (0, 1))


def test_samples_that_no_module_is_given_are_no_grounds_for_a_finding(compared):
    script = """
    weight = torch.randn(6, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    (torch.randn(5, 6, generator=data.manual_seed(rank)) @ weight).square().mean().backward()
    average([weight])
    optimizer.step()
    """
    assert "may just see different samples" in compared(script).inconclusive


def test_padding_is_no_excuse_for_other_samples_in_later_epochs(first_finding):
    script = EPOCHS.replace("sampler.set_epoch(epoch)", "sampler.set_epoch(0 if rank else epoch)")
    assert first_finding(script.replace("0 if is_wrong else rank", "rank"), "shared-out", steps=None).kind == "samples"


@pytest.mark.parametrize(("count", "sampler", "loader"), [(17, True, False), (15, False, True)])
def test_a_last_batch_that_only_one_run_drops(passes, count, sampler, loader):
    script = EPOCHS.replace("13", str(count)).replace("range(3)", "range(1)").replace("3 * len(loader)", "9")
    script = script.replace("else rank)", f"else rank, drop_last={sampler})")
    script = script.replace("sampler=sampler", f"sampler=sampler, drop_last={loader}")
    passes(script, "shared-out", steps=None, warnings=["fewer-steps"])


@pytest.mark.long
def test_feeding_does_not_hide_ranks_that_stop_early(passes, first_finding):
    script = "data.manual_seed(rank)\nfit(DDP(mlp()), steps=({} if is_wrong else 24 // world))"
    assert passes(script.format(0), steps=None, warnings=["fewer-steps"]).steps == 12
    assert first_finding(script.format(5), steps=None).cause == "stopped-early"


def test_other_one_hot_rows_are_other_samples(compared):
    script = """
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.eye(6)[rank : rank + 3]).square().mean().backward()
    optimizer.step()
    """
    assert "different samples" in compared(script, same_data=False).inconclusive
