"""The areas for sharded tensors, save plans, state dicts and FSDP agree with torch."""

import pytest

from refshard.cases.state import StateDictCase, TensorCase
from refshard.defects import get_defect
from refshard.layout import Layout, Mesh
from refshard.releases import get_release
from refshard_sim.conformance import conform
from refshard_sim.conformance.area import run_case
from refshard_sim.conformance.areas import get_area
from refshard_sim.ranks.outcome import Outcome, RankFailure
from tests.reproducers import run_reproducer
from tests.simulator.conformance.faults import FaultyWorlds

AREAS = ("sharded-tensor", "save-plan", "state-dict", "fsdp")


@pytest.mark.parametrize("area", AREAS)
def test_an_area_agrees_with_torch_on_every_class(area):
    report = conform([area], cases=40, world_sizes=[4], worlds=FaultyWorlds()).areas[area]
    assert (report.cases, report.divergences, report.skipped) == (40, [], None)
    assert all(report.classes.values())


@pytest.mark.parametrize(("length", "verdict"), [(8, "known"), (16, "diverged"), (10, "diverged")])
def test_an_abort_before_a_refusal_is_known_only_where_unequal_buffers_are_gathered(monkeypatch, length, verdict):
    """Torch 2.7 does this, so the outcome is made up. 16 is cut equally, and 10 is refused before any gather."""
    failures = [RankFailure(rank, "crash", "", "killed by SIGABRT", "") for rank in range(4)]
    monkeypatch.setattr(FaultyWorlds, "run", lambda *_: Outcome([None] * 4, failures, [""] * 4))
    tensor = TensorCase((length,), layout=Layout((length,), Mesh((2, 2)), "SS(0,3),SS(0,2)"))
    area, case, release = get_area("state-dict"), StateDictCase(4, "gather", {"a": tensor}), get_release("2.7")
    assert run_case(area, case, FaultyWorlds(), release).verdict == verdict
    assert '"an error"' in area.script(case, release)


@pytest.mark.long
def test_a_reproducer_runs_by_itself():
    status, output = run_reproducer(get_defect("dcp-int-keys"))
    assert status != 0 and "expected {'m': {3: 1}}, got {'m': {3: 0, '3': 1}}" in output
