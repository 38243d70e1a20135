"""Scripts of the kinds that are easily misjudged, with no flags. Their first lines say what to expect of each."""

import re
from pathlib import Path

import pytest

from refshard.training.wording import describe
from refshard_sim.watch import compare_script
from tests.simulator.watch.releases import marked, needs_jit

SCRIPTS = sorted((Path(__file__).parents[3] / "data/verdicts").glob("*.py"))
STATUSES = {"pass": (0,), "fail": (1,), "no-verdict": (2,), "not-pass": (1, 2)}
REASONS = {
    "average_never_moves": ("ema.0.weight", "not-updated"),
    "buffers_wrong_from_the_start": ("scale", "other-start"),
    "generator_steps_late": ("gen.2.weight", "averaged"),
    "nan_in_both_runs": "holds NaN",
    "no_decay_during_warm_up": ("0.weight", "settings"),
    "one_replica_never_updated": ("0.weight", "not-updated"),
    "own_noise_hides_a_fault": "does not repeat itself",
    "pretrained_weights_not_loaded": ("0.weight", "not-loaded"),
    "ranks_stop_early": (None, "stopped-early"),
    "second_group_not_reduced": ("2.weight", "averaged"),
    "shards_are_clones": ("up.weight", "clones"),
}


@pytest.mark.parametrize(
    "script", marked(SCRIPTS, needs_jit, lambda path: path.stem == "scripted_model"), ids=lambda path: path.stem
)
def test_the_verdict_and_its_reason(script):
    comparison = compare_script(script, nproc=2)
    assert comparison.exit_status in STATUSES[re.search(r"# expect: (.*)", script.read_text())[1]], describe(comparison)
    reason = REASONS.get(script.stem)
    if isinstance(reason, str):
        assert reason in comparison.inconclusive
    elif reason:
        assert (comparison.findings[0].name, comparison.findings[0].cause) == reason
    else:
        assert not comparison.warnings
