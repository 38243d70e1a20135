"""Runs that see other samples get no verdict, unless the reference is fed the ranks'."""

import pytest

from refshard.training.wording import describe

DRAWN_BY_RANK = """
model = DDP(mlp())
optimizer = torch.optim.Adam(model.parameters())
data = torch.Generator().manual_seed(rank)
microbatches = 2 // world if "accumulate" in sys.argv else 1
for _ in range(3):
    for _ in range(microbatches):
        x, y = torch.randn(5, 6, generator=data), torch.randn(5, 4, generator=data)
        loss = (model(x) - y).square().mean() if "by-hand" in sys.argv else F.mse_loss(model(x), y)
        (loss / microbatches * (world if "wrong" in sys.argv else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""

FROM_A_LOADER = """
from torch.utils.data import DataLoader, DistributedSampler
samples = [{"x": torch.randn(6), "y": torch.randn(4), "name": "sample"} for _ in range(32)]
size = 8 // world if "shared-out" in sys.argv else 4
loader = DataLoader(samples, size, sampler=DistributedSampler(samples))
model = DDP(mlp())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in loader:
    (model(batch["x"]) - batch["y"]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_other_samples_are_no_finding_and_the_way_on_is_given(compared):
    comparison = compared(DRAWN_BY_RANK)
    assert (comparison.exit_status, comparison.findings) == (2, [])
    assert "the ranks saw 10 and the reference 5, with 5 in common" in comparison.inconclusive
    assert "Pass --same-data" in comparison.inconclusive


def test_feeding_is_not_advised_where_it_would_not_work(compared):
    message = compared(DRAWN_BY_RANK, "by-hand").inconclusive
    assert "--same-data" not in message and "--reference-args" in message


@pytest.mark.parametrize(
    ("script", "args"), [(DRAWN_BY_RANK, []), (DRAWN_BY_RANK, ["accumulate"]), (FROM_A_LOADER, [])]
)
def test_the_reference_is_fed_joined_or_as_microbatches(compared, script, args):
    comparison = compared(script, *args, same_data=True)
    assert comparison.exit_status == 0, describe(comparison)
    assert "the split of the data was not checked" in comparison.notes[-1]


def test_a_fault_still_shows_on_the_same_data(compared):
    assert compared(DRAWN_BY_RANK, "wrong", same_data=True).findings[0].cause == "factor"


@pytest.mark.parametrize("args", [["by-hand"], ["by-hand", "accumulate"]])
def test_labels_that_cannot_be_fed_are_no_finding(compared, args):
    comparison = compared(DRAWN_BY_RANK, *args, same_data=True, steps=1)
    assert comparison.exit_status == 2 and "cannot feed" in comparison.inconclusive


def test_other_samples_that_give_nearly_the_same_gradient_are_no_pass(compared):
    script = """
    model = DDP(mlp().bfloat16())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    model(1 + torch.randn(64, 6).bfloat16() / 50).square().mean().backward()
    optimizer.step()
    """
    comparison = compared(script)
    assert not any(each.differs for each in comparison.measurements) and comparison.exit_status == 2


def test_the_order_of_samples_does_not_matter(compared):
    assert compared(FROM_A_LOADER, "shared-out").exit_status == 0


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
    assert passes(EPOCHS, same_data=True, steps=None).steps == 6


def test_a_samplers_padding_at_an_epochs_end_needs_no_flag(passes):
    assert "pads or cuts" in passes(EPOCHS, "shared-out", steps=None).notes[0]


def test_feeding_does_not_hide_ranks_that_all_get_the_same_samples(first_finding):
    finding = first_finding(EPOCHS, same_data=True)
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


def test_padding_is_no_excuse_for_other_samples_in_later_epochs(compared):
    script = EPOCHS.replace("sampler.set_epoch(epoch)", "sampler.set_epoch(0 if rank else epoch)")
    assert "different samples" in compared(script, "shared-out", steps=None).inconclusive


@pytest.mark.parametrize(("count", "sampler", "loader"), [(17, True, False), (15, False, True)])
def test_a_last_batch_that_only_one_run_drops(passes, count, sampler, loader):
    script = EPOCHS.replace("13", str(count)).replace("range(3)", "range(1)").replace("3 * len(loader)", "9")
    script = script.replace("else rank)", f"else rank, drop_last={sampler})")
    script = script.replace("sampler=sampler", f"sampler=sampler, drop_last={loader}")
    passes(script, "shared-out", steps=None, warnings=["fewer-steps"])


def test_feeding_does_not_hide_ranks_that_stop_early(passes, first_finding):
    script = "data.manual_seed(rank)\nfit(DDP(mlp()), steps=({} if is_wrong else 24 // world))"
    assert passes(script.format(0), same_data=True, steps=None, warnings=["fewer-steps"]).steps == 12
    assert first_finding(script.format(5), same_data=True, steps=None).cause == "stopped-early"


def test_ranks_that_all_have_the_references_samples_get_a_warning(passes):
    passes("own = lambda tensor: tensor\nfit(DDP(mlp()))", warnings=["same-samples"])


def test_other_one_hot_rows_are_other_samples(compared):
    script = """
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.eye(6)[rank : rank + 3]).square().mean().backward()
    optimizer.step()
    """
    assert "different samples" in compared(script).inconclusive
