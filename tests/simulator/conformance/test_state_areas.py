"""The areas for sharded tensors, save plans, state dicts and FSDP agree with torch."""

import pytest

from refshard.defects import get_defect
from refshard_sim.conformance import conform
from tests.reproducers import run_reproducer
from tests.simulator.conformance.faults import FaultyWorlds

AREAS = ("sharded-tensor", "save-plan", "state-dict", "fsdp")


@pytest.mark.parametrize("area", AREAS)
def test_an_area_agrees_with_torch_on_every_class(area):
    report = conform([area], cases=40, world_sizes=[4], worlds=FaultyWorlds()).areas[area]
    assert (report.cases, report.divergences, report.skipped) == (40, [], None)
    assert all(report.classes.values())


@pytest.mark.long
def test_a_reproducer_runs_by_itself():
    status, output = run_reproducer(get_defect("dcp-int-keys"))
    assert status != 0 and "expected {'m': {3: 1}}, got {'m': {3: 0, '3': 1}}" in output
