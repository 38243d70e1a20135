"""A few of the planted faults. `make compare` runs them all, on the same and on another number of ranks."""

from pathlib import Path

import pytest

from refshard.training.wording import describe
from refshard_sim.watch import compare_script
from tests.training.resume_sweep import CASES, check

DATA = Path(__file__).parents[3] / "data/resume"


@pytest.mark.parametrize(("flags", "nproc"), [(flags, case.in_ci) for flags, case in CASES.items() if case.in_ci])
def test_planted(flags, nproc):
    assert check(flags, nproc) is None


def test_moments_that_were_saved_and_not_loaded(cli):
    script = DATA / "adam_moments_dropped.py"
    result = cli("compare", "--resume", "--resume-args=--resume", "--nproc", 2, "--steps", 1, "--json", script)
    assert (result.status, result.json["resumed_after"]) == (1, 6)
    assert result.json["findings"][0]["message"].split("\n  ") == [
        "resumed after step 6: the optimizer's state was not restored",
        "exp_avg and exp_avg_sq are zero for all 4 parameters, and step is 0 where it was 6.",
        "It is in the checkpoint (ckpt/__0_0.distcp), and was not loaded.",
    ]


def test_a_script_that_resumes_by_itself_in_the_wrong_epochs_order():
    comparison = compare_script(DATA / "epoch_order_forgotten.py", nproc=2, resume_nproc=1, steps=2)
    assert [finding.cause for finding in comparison.findings] == ["data"], describe(comparison)
    assert "Step 7 has the samples that the first run had in step 3." in comparison.findings[0].message


def test_a_forgotten_flag_is_no_finding():
    comparison = compare_script(DATA / "adam_moments_dropped.py", ["--fixed"], nproc=1, resume=True, steps=1)
    assert comparison.exit_status == 2 and "--resume-args" in comparison.inconclusive


def test_there_is_no_reference_to_set(cli):
    result = cli("compare", "--resume", "--reference-args=--fixed", DATA / "adam_moments_dropped.py")
    assert result.status == 2 and "no --reference- option" in result.stderr


def test_numpys_noise_on_a_loaders_batches_is_not_taken_for_other_data(compared):
    body = """
    import numpy as np
    np.random.seed(0)
    model, rows = mlp(), torch.randn(3, 4, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if start := os.path.exists("saved.pt"):
        model.load_state_dict(torch.load("saved.pt"))
    for batch in torch.utils.data.DataLoader(rows[int(start) :].flatten(0, 1), 4):
        model(batch + torch.from_numpy(np.random.randn(4, 6)).float()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if not os.path.exists("saved.pt"):
            torch.save(model.state_dict(), "saved.pt")
    """
    assert [finding.cause for finding in compared(body, nproc=1, resume=True).findings] == ["random"]
