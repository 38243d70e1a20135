"""Scripts that go silently wrong. `make compare` runs all the planted ones, in every precision."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from refshard.training.wording import describe
from refshard_sim.watch import compare_script
from tests.simulator.watch.releases import marked, needs_average
from tests.training.planted import FAULTS, RIGHT

REPORTED = Path(__file__).parents[3] / "data/silent-bugs"
CAUSES = {
    "clip_norm_counts_replicas_twice": "If they are clipped, their norm is wrong",
    "expert_gradient_wrong_divisor": "2 times the reference",
    "fused_gate_up_split_wrongly": "forward pass, at the input of down (",
    "loss_mean_over_unequal_tokens": "weighs samples unequally",
    "muon_on_shards": "Each rank holds only a shard",
    "replicas_from_different_seeds": "replicas start out different",
    "sequence_parallel_norm_not_reduced": "Summed over ranks 0, 1 it equals the reference",
    "tied_embedding_not_synced": "Summed over ranks 0, 1 it equals the reference",
}
AVERAGED = ("loss_mean_over_unequal_tokens", "replicas_from_different_seeds")
# One of each kind of finding and cause, on as few ranks as there are.
SAMPLED_FAULTS = {(one.kind, one.cause): one for one in sorted(FAULTS, key=lambda one: one.nproc)[::-1]}
SAMPLED_RIGHT = {
    "zero/chunks": "bfloat16",
    "zero/fsdp1": "float32",
    "tensor_parallel/own-draws": "float32",
    "expert_parallel/own-draws": "float32",
}


@pytest.mark.parametrize("name", marked(CAUSES, needs_average, lambda name: name in AVERAGED))
def test_reported_faults_are_found_and_their_fixes_pass(name):
    script = REPORTED / f"{name}.py"
    nproc = int(re.search(r"# ranks: (\d+)", script.read_text())[1])
    kind, *names = re.search(r"# first: (.*)", script.read_text())[1].split()
    first = compare_script(script, nproc=nproc, steps=1).findings[0]
    assert first.kind == kind and any(fnmatchcase(first.name, each) for each in names)
    assert CAUSES[name] in first.message
    fixed = compare_script(script, ["--fixed"], nproc=nproc, steps=2)
    assert fixed.exit_status == 0, describe(fixed)


@pytest.mark.long
@pytest.mark.parametrize(
    "program", marked(SAMPLED_FAULTS.values(), needs_average, lambda one: "hybrid" in str(one)), ids=str
)
def test_planted_faults(program):
    comparison = program.compare(steps=max(1, program.step))
    assert program.mistakes_in(comparison) == [], describe(comparison)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_thousandth_shows_in_a_narrow_script_and_the_sweep_can_fail(precision):
    program = next(one for one in FAULTS if one.fault == "off-by-a-thousandth")
    comparison = program.compare(precision, steps=1)
    assert program.mistakes_in(comparison) == []
    assert program._replace(name="embed.weight").mistakes_in(comparison)
    assert program._replace(cause="summed").mistakes_in(comparison)
    assert program.mistakes_in(replace(comparison, findings=[]))


@pytest.mark.long
@pytest.mark.parametrize("program", [each for each in RIGHT if str(each) in SAMPLED_RIGHT], ids=str)
def test_right_programs(program):
    comparison = program.compare(SAMPLED_RIGHT[str(program)], steps=2)
    assert comparison.exit_status == 0 and comparison.resolution.typical < 1e-4, describe(comparison)


def test_a_sum_that_is_missing_behind_a_residual_connection_is_named(first_finding):
    """No module puts out the partial sum itself, and the block's output has its input once on each rank."""
    finding = first_finding("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = (nn.Parameter(own(torch.randn(8, 6) / 3).clone()) for _ in range(2))
            def forward(self, x):
                branch = F.linear(x, self.up).tanh() @ self.down
                return x + (branch if is_wrong else Summed.apply(branch))
        model = nn.Sequential(Block(), nn.Linear(6, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randn(8, 6, generator=data)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert (finding.cause, finding.parting.module) == ("summed", "0")
    assert "is its input plus a term that" in finding.to_json()["message"]
