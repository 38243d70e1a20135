from importlib.util import find_spec

import pytest

from refshard.training.wording import describe
from refshard_sim.watch import compare_script
from tests.outside.programs import DRIVERS

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs Megatron-Core")


def test_experts_under_the_distributed_optimizer_train_as_on_one_rank():
    """Each rank numbers its experts from 0, and the updated weights arrive during the next forward pass."""
    args = "--experts 4 --layers 1 --dist-opt --overlap --ep 2".split()  # noqa: SIM905
    comparison = compare_script(DRIVERS / "megatron_gpt.py", args, nproc=2, steps=2, reference_drop=["--ep"])
    assert (comparison.exit_status, comparison.warnings) == (0, []), "\n".join(describe(comparison))
    assert comparison.resolution.typical < 1e-4
