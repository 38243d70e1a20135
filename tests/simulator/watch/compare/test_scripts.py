"""Scripts of other shapes than a plain training loop, and what ends a comparison early."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from refshard.errors import CheckerError, InputError, UnavailableError
from refshard.training import compare_records
from refshard.training.wording import describe
from refshard_sim import standin
from refshard_sim.capture.training.settings import Recording
from refshard_sim.ranks.script import Job, run_job
from refshard_sim.testing import assert_trains_alike
from refshard_sim.watch import compare_script
from refshard_sim.watch.compare import launching
from tests.simulator.watch.releases import not_on_torch_2_7

EXAMPLE = Path(__file__).parents[4] / "examples/missing_all_reduce.py"

INFERENCE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
    def forward(self, x):
        parts = [torch.empty(len(x) // world, 4) for _ in range(world)]
        dist.all_gather(parts, self.layers(own(x)))
        return torch.cat(parts[::-1] if "wrong" in sys.argv else parts)
with torch.no_grad():
    Net()(torch.randn(8, 6))
"""

LOOP = """
model = DDP(mlp())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(10**9):
    {}
    model(own(torch.randn(8, 6))).square().mean().backward()
    optimizer.step()
"""


def test_a_script_with_no_optimizer_is_compared_by_its_outputs(compared):
    right = compared(INFERENCE)
    assert (right.exit_status, right.steps, right.resolution.kind) == (0, 0, "output")
    [finding] = compared(INFERENCE, "wrong").findings
    assert (finding.kind, finding.cause) == ("output", "permutation")


def test_a_script_that_runs_nothing_is_no_pass(compared):
    with pytest.raises(UnavailableError, match=r"ran no module and no optimizer\.\nneeds 8 GPUs"):
        compared("print('needs 8 GPUs')")


def test_an_endless_script_is_stopped_and_its_evaluations_are_left_out(compared):
    comparison = compared(LOOP.format("if rank == 0:\n        with torch.no_grad(): model.module(torch.ones(3, 6))"))
    assert (comparison.exit_status, comparison.steps) == (0, 2)


def test_a_closure_two_optimizers_and_a_bare_tensor(compared):
    script = """
    model, shift = mlp(), torch.zeros(4, requires_grad=True)
    first, second = torch.optim.Adam(model.parameters()), torch.optim.SGD([shift], 0.1)
    def closure():
        first.zero_grad(), second.zero_grad()
        (model(own(torch.randn(8, 6))) + shift).square().mean().backward()
        for each in [*model.parameters()] + [shift] * ("wrong" not in sys.argv):
            dist.all_reduce(each.grad.div_(world))
    for _ in range(3):
        first.step(closure)
        second.step()
    """
    right = compared(script)
    assert (right.exit_status, right.steps, len(right.compared)) == (0, 2, 5)
    assert [(each.name, each.cause) for each in compared(script, "wrong").findings] == [("shift", "averaged")]


def test_a_scripts_keywords_may_have_the_names_of_our_own_parameters(passes):
    script = """
    dist.DeviceMesh("cpu", mesh=list(range(world)))
    class Through(nn.Module):
        def forward(self, x, module, original):
            return module(x) + original
    net = DDP(mlp())
    fit(lambda x, through=Through(): through(x, module=net, original=1), torch.optim.SGD(net.parameters(), 0.1))
    """
    passes(script, steps=1)


def test_a_gpu_script_with_its_own_dropout_and_no_seed(compared):
    script = """
    torch.cuda.set_device(rank)
    data = torch.randn(3, 8, 6).cuda()
    torch.seed()
    model = DDP(nn.Sequential(mlp(), nn.Dropout(0.5)).cuda(), device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in data:
        with torch.autocast("cuda", torch.bfloat16):
            model(own(batch)).square().mean().backward()
        optimizer.step()
    """
    comparison = compared(script, backend="nccl")
    assert comparison.exit_status == 0 and "was given theirs" in comparison.notes[1], describe(comparison)
    assert comparison.notes[-1] == standin.NOTICE


def test_a_model_that_is_built_again_from_a_checkpoint(compared):
    script = """
    def build():
        model = DDP(mlp())
        return model, torch.optim.Adam(model.parameters())
    model, optimizer = build()
    for batch in torch.randn(3, 8, 6):
        model(own(batch)).square().mean().backward()
        optimizer.step()
        weights, moments = model.state_dict(), optimizer.state_dict()
        model, optimizer = build()
        model.load_state_dict(weights)
        if rank == 0 or "wrong" not in sys.argv:
            optimizer.load_state_dict(moments)
    """
    assert compared(script).exit_status == 0
    first = compared(script, "wrong").findings[0]
    assert (first.kind, first.step, first.ranks) == ("parameter", 2, (1,))


def test_a_bias_that_only_one_rank_adds_may_go_stale_on_the_others(compared):
    script = """
    class Row(nn.Linear):
        def forward(self, x):
            out = F.linear(own(x, 1), self.weight, None if rank else self.bias)
            dist.all_reduce(out.data)
            return out
    model = Row(6, 4)
    model.weight.data = own(model.weight.data, 1).clone()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(3, 8, 6):
        model(batch).square().mean().backward()
        optimizer.step()
    """
    assert compared(script).exit_status == 0


def test_a_relu_that_rounds_the_other_way_is_no_finding(compared):
    script = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 4)
        def forward(self, x):
            hidden = self.up(x)
            hidden.data[0, 0] = 3e-8 if world == 1 else -3e-8
            return self.down(hidden.relu())
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(64, 6)).square().mean().backward()
    optimizer.step()
    """
    comparison = compared(script)
    assert comparison.exit_status == 0 and comparison.resolution.worst > 1e-3, describe(comparison)


def test_the_rounding_of_a_long_norm_is_no_finding(compared):
    script = """
    model = nn.Linear(2048, 2048, bias=False)
    model.weight.data = own(model.weight.data).clone()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(64, 2048)).square().sum().backward()
    squares = model.weight.grad.norm().square()
    dist.all_reduce(squares)
    model.weight.grad /= squares.sqrt()
    optimizer.step()
    """
    comparison = compared(script, precision="native")
    assert comparison.exit_status == 0, describe(comparison)
    # Torch 2.16 sums a long norm more exactly, which leaves nothing to excuse.
    assert comparison.measurements[0].error > 2e-5 or comparison.torch.startswith("2.16.")


@not_on_torch_2_7("it does not have this defect")
def test_a_defect_of_torchs_is_named(compared):
    script = """
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    mesh = init_device_mesh("cpu", (world,))
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    weights = distribute_tensor(torch.ones(8), mesh, [Shard(0)])
    weights[:3].zero_()
    (model(torch.randn(8, 6)).sum(1) * weights.full_tensor()).sum().backward()
    optimizer.step()
    """
    assert compared(script).findings[0].known == ("write-through-slice",)


def test_an_error_on_the_ranks_alone_is_a_finding_and_one_in_the_reference_is_not(compared):
    [finding] = compared(LOOP.format("assert world == 1, 'planted'")).findings
    assert (finding.kind, finding.ranks) == ("error", (0, 1)) and "planted" in finding.message
    with pytest.raises(UnavailableError, match=r"(?s)The reference fails on 1 rank.*--reference-args.*planted"):
        compared(LOOP.format("assert world > 1, 'planted'"))


def test_a_fault_of_the_recorder_is_ours(compared, monkeypatch):
    monkeypatch.setattr(launching, "Recording", lambda folder, *_, **__: Recording(folder, "planted"))
    with pytest.raises(CheckerError, match="fault in refshard"):
        compared(LOOP.format("pass"))


@pytest.mark.parametrize(
    "options", [{"steps": 0}, {"nproc": 0}, {"reference_script": "absent.py"}, {"hints": "absent"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError):
        compare_script(EXAMPLE, **{"nproc": 2} | options)


@pytest.mark.long
def test_another_plan_as_the_reference(cli):
    arguments = ["--nproc", "4", "--steps", "2", "--reference-nproc", "2", "--reference-args=--fixed", "--json"]
    assert cli("compare", *arguments, EXAMPLE, "--fixed").status == 0
    [finding] = cli("compare", *arguments, EXAMPLE).json["findings"]
    assert (finding["name"], finding["step"], finding["ranks"]) == ("blocks.0.norm.weight", 1, [0, 1, 2, 3])
    assert "self.norm(x)" in EXAMPLE.read_text().splitlines()[finding["line"] - 1]


def train(is_reduced):
    import torch
    import torch.distributed as dist

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if is_reduced else model
    wrapped(torch.randn(4, 4).chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    optimizer.step()


def test_a_function_that_trains():
    assert assert_trains_alike(train, True, nproc=2).compared == ["weight", "bias"]
    with pytest.raises(AssertionError, match="Averaged over ranks 0, 1 it equals the reference"):
        assert_trains_alike(train, False, nproc=2)


def test_a_job_that_is_killed_leaves_the_step_that_it_had_just_taken(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, torch\nmodel = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(model.parameters())\n"
        "model(torch.ones(2)).sum().backward()\noptimizer.step()\nos.kill(os.getpid(), 9)"
    )
    job = Job("refshard", ("record", "--out", str(tmp_path / "record"), str(script)), module=True)
    assert run_job(job, output=io.StringIO()).endings[0].kind == "crash"
    crashed = compare_records(tmp_path / "record", tmp_path / "record")
    assert crashed.exit_status == 2 and "crashed or was killed after 1 step" in crashed.inconclusive
    assert "--steps 1" in crashed.inconclusive
    first_step = compare_records(tmp_path / "record", tmp_path / "record", steps=1)
    assert (first_step.exit_status, first_step.compared) == (0, ["weight", "bias"])


@pytest.mark.long
def test_a_record_from_torchrun_is_judged_against_a_kept_one(cli, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "refshard"]
    subprocess.run([*launch, "record", "--out", tmp_path / "two", "--steps=2", EXAMPLE, "--fixed"], check=True)
    assert json.loads((tmp_path / "two/rank-00001/header.json").read_text())["version"] == 1
    document = cli("compare", EXAMPLE.parents[1] / "tests/data/records/one", tmp_path / "two", "--json").json
    assert (document["findings"], document["uncompared"], document["inconclusive"], document["steps"]) == (
        [],
        [],
        None,
        2,
    )
