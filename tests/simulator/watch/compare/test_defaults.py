"""Ordinary scripts, with no flags. Their first lines say what to expect, and `make compare` runs them fixed too."""

import re
from pathlib import Path

import pytest

from refshard.training.wording import describe
from refshard_sim.watch import compare_script
from tests.simulator.watch.releases import marked, needs_average

SCRIPTS = sorted((Path(__file__).parents[3] / "data/defaults").glob("*.py"))
CAUSES = {
    "idle_experts_skip_their_step": "none-or-zero",
    "masters_never_copied_back": "not-updated",
    "replicas_draw_other_masks": "replicas-differ",
    "sampler_misses_its_rank": "same-samples",
    "saved_before_parameter_gather": "stale",
    "token_mean_in_bfloat16": "sample-weights",
    "token_scale_ignores_averaging": "factor",
}


@pytest.mark.long
@pytest.mark.parametrize(
    "script",
    marked(SCRIPTS, needs_average, lambda path: path.stem == "token_scale_ignores_averaging"),
    ids=lambda path: path.stem,
)
def test_each_gets_what_it_expects(script):
    expected, *warnings = re.search(r"# expect: (.*)", script.read_text())[1].split()
    comparison = compare_script(script, nproc=2)
    if expected == "fail":
        assert [finding.cause for finding in comparison.findings[:1]] == [CAUSES[script.stem]], describe(comparison)
    else:
        found = comparison.exit_status, [warning.kind for warning in comparison.warnings]
        assert found == (0, warnings), describe(comparison)
