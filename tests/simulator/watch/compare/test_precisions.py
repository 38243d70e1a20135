"""A script is judged with its narrow floats widened, and then as it is."""

import io

import pytest

from refshard.errors import InputError
from refshard_sim.watch.compare.progress import ProgressLines

NARROW = """
model = DDP(mlp().bfloat16())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{}
fit(lambda x: model(x.bfloat16()).float() * scale, optimizer)
"""
LOST_MASTERS = """
model = DDP(nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 4)).bfloat16())
masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
optimizer = torch.optim.Adam(masters, 1e-4)
for _ in range(30):
    loss_of(lambda x: model(x.bfloat16()).float()).backward()
    for master, parameter in zip(masters, model.parameters()):
        master.grad, parameter.grad = parameter.grad.float(), None
    optimizer.step()
    for master, parameter in zip(masters, model.parameters()):
        parameter.data.copy_(master)
        if is_wrong:
            master.data.copy_(parameter)
"""


def test_an_error_below_the_scripts_rounding_shows_only_widened(compared):
    script = NARROW.format("scale = 1.001 if is_wrong else 1")
    both, native = (compared(script, "wrong", precision=precision) for precision in ("both", "native"))
    assert (both.exit_status, native.exit_status) == (1, 0) and "widened" in both.notes[0]
    assert native.resolution.typical > 0.01


def test_what_only_its_own_precision_shows(passes, compared):
    assert "also agree in its own precision" in passes(LOST_MASTERS, steps=8).notes[0]
    assert "did not run in its own precision" in passes(LOST_MASTERS, "wrong", steps=8, precision="wide").notes[0]
    comparison = compared(LOST_MASTERS, "wrong", steps=8)
    assert comparison.exit_status == 1 and "comes of the script's precision" in comparison.notes[0]


@pytest.mark.parametrize("where", ["True", "world > 1"])
def test_a_script_that_cannot_be_widened_gets_the_blunter_verdict_and_a_warning(passes, where):
    check = f"scale = 1\nassert not ({where}) or torch.tensor(1.001).bfloat16().item() == 1, 'it must round'"
    comparison = passes(NARROW.format(check), warnings=["not-widened"])
    assert "it must round" in comparison.warnings[0].message and comparison.resolution.typical > 0.01


def test_a_crash_in_both_precisions_is_the_scripts(first_finding):
    assert first_finding(NARROW.format("scale = 1 / (not is_wrong)")).kind == "error"


def test_a_float32_script_runs_in_one_precision(passes, tmp_path):
    passes("fit(DDP(mlp()))", keep=tmp_path / "kept")
    assert not list((tmp_path / "kept").glob("native-*"))


def test_an_unknown_precision(compared):
    with pytest.raises(InputError, match="wide"):
        compared("", precision="wid")


def test_progress_is_told_only_every_few_seconds():
    stream, times = io.StringIO(), iter([0, 1, 6, 7, 12])
    progress = ProgressLines(stream, lambda: next(times))
    for doing in "abcd":
        progress.tick(lambda doing=doing: doing)
    assert stream.getvalue() == "refshard: 6 s: b\nrefshard: 12 s: d\n"
