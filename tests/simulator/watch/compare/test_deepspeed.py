from importlib.util import find_spec

import pytest

from refshard.training.wording import describe
from refshard_sim.watch import compare_script
from tests.outside.programs import DRIVERS

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")


def compared(args, reference_args):
    script = DRIVERS / "deepspeed_zero.py"
    options = {"nproc": 2, "steps": 2, "precision": "wide"}
    return compare_script(script, args.split(), reference_args=reference_args.split(), **options)


def test_stage_3_with_offload_trains_as_stage_1_does_on_one_rank():
    """Both step their two groups in turn. The shards are padded, and the groups are reordered."""
    comparison = compared("--stage 3 --offload --dtype bf16", "--stage 1 --round-robin --dtype bf16")
    assert (comparison.exit_status, comparison.warnings) == (0, []), "\n".join(describe(comparison))
    assert comparison.resolution.typical < 1e-4


@pytest.mark.long
def test_a_fault_under_stage_2_is_named_against_stage_3():
    finding = compared("--stage 2 --fault", "--stage 3").findings[0]
    assert (finding.kind, finding.step, finding.cause) == ("gradient", 1, "sample-weights")


@pytest.mark.long
@pytest.mark.parametrize("stage, status", [(0, 2), (2, 0)])
def test_muons_update_is_held_to_an_update_and_never_to_a_gradient(stage, status):
    script, args = DRIVERS.parents[1] / "real_bugs/drivers/deepspeed_zero.py", ["--optimizer=Muon", "--stage"]
    comparison = compare_script(script, [*args, str(stage)], reference_args=[*args, "1"], nproc=2, steps=2)
    assert comparison.exit_status == status, "\n".join(describe(comparison))
    assert not status or "finished updates" in comparison.inconclusive
