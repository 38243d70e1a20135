"""Each area reports the faults that are planted on either side, also where the ledger expects a defect."""

import pytest

from tests.simulator.conformance.mutants import MUTANTS, SHIFTED_OFFSETS, case_that_reports, label

SLOW_AREAS = ("gradients", "fsdp", "state-dict", "training")
CASES = [pytest.param(one, marks=[pytest.mark.long] if label(one).startswith(SLOW_AREAS) else []) for one in MUTANTS]


@pytest.mark.parametrize("mutant", CASES, ids=label)
def test_a_default_run_reports_the_fault(mutant):
    assert case_that_reports(mutant)


def test_a_divergence_is_shrunk_shown_and_written_out(cli, tmp_path):
    with SHIFTED_OFFSETS.planted():
        result = cli("conform", "--area", "layout", "--cases", 6, "--world", 2, "--out", tmp_path)
    assert result.status == 1
    assert "Layout((2,), Mesh((2,)), 'S(0)'), dtype='float32'" in result.stdout
    assert ["1", "((1,),", "(1,))", "((1,),", "(2,))"] in map(str.split, result.stdout.splitlines())
    assert "compute_local_shape_and_global_offset((2,), mesh" in (tmp_path / "repro_layout_1.py").read_text()
