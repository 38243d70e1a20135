import itertools
import json
from xml.etree import ElementTree

import pytest

from refshard.layout import Mesh
from refshard.redistribute import Collective, plan_redistribute
from refshard.redistribute.timings import DimTiming, Rate, Timings
from refshard.redistribute.topology_file import load_topology
from refshard_sim.calibration import calibrate
from refshard_sim.calibration.fit import fit_costs, score
from refshard_sim.calibration.workload import Probe, TimedCase
from refshard_sim.conformance.worlds import Worlds
from refshard_sim.ranks import Outcome

MACHINE = Timings(
    (DimTiming("0", 2, Rate(200.0, 0.5)), DimTiming("1", 3, Rate(30.0, 4.0))),
    call=50.0,
    local=Rate(20.0, 2.0),
    issue=70.0,
    padding=40.0,
)


class Clockwork(Worlds):
    """Ranks whose times follow MACHINE, but for a busy spell, and for the trials in `slowed`."""

    def __init__(self, slowed=()):
        super().__init__()
        self.calls, self.slowed = itertools.count(), slowed

    def run(self, world_size, name, arguments, timeout):
        if name.endswith("devices_per_host"):
            return Outcome([1], [], [])
        mesh, operations, _ = arguments
        busy = 30 if 10 <= next(self.calls) < 45 else 1
        times = [self.time(mesh, operation) * busy for operation in operations]
        return Outcome([[0.0] * len(times), times], [], [])

    def time(self, mesh, operation):
        if isinstance(operation[0], Collective):
            return MACHINE.dims[operation[1]].rate.time(*Probe(*operation).load(mesh))
        layouts = TimedCase(*operation).layouts(mesh)
        return MACHINE.predict(plan_redistribute(*layouts).steps) * (10 if layouts in self.slowed else 1)


def test_the_fit_recovers_a_known_machine_through_a_busy_spell():
    result = calibrate(Mesh((2, 3)), worlds=Clockwork(), cases=20)
    for fitted, true in zip(result.timings.dims, MACHINE.dims, strict=True):
        for rate in (fitted.rate, *dict(fitted.collectives).values()):
            assert rate == pytest.approx(true.rate, rel=1e-3)
    assert (result.timings.call, *result.timings.local) == pytest.approx((MACHINE.call, *MACHINE.local), rel=1e-2)
    assert (result.timings.issue, result.timings.padding) == pytest.approx((MACHINE.issue, MACHINE.padding), rel=1e-2)
    assert result.scores["refshard"] == pytest.approx((1, 0, 0), abs=1e-2)
    assert result.scores["torch"].rank_correlation < 0.99


def test_held_out_times_do_not_reach_the_fit():
    first = calibrate(Mesh((2, 3)), worlds=Clockwork(), cases=5, repeats=2)
    slowed = [(each.src, each.dst) for each in first.held_out]
    second = calibrate(Mesh((2, 3)), worlds=Clockwork(slowed), cases=5, repeats=2)
    assert second.topology == first.topology
    assert [each.measured for each in second.held_out] == pytest.approx([10 * each.measured for each in first.held_out])


def test_no_fitted_cost_is_negative():
    latency, per_byte = fit_costs([(1, 10), (1, 20), (1, 30)], [5.0, 4.0, 3.0])
    assert (3 < latency < 5, per_byte) == (True, 0)


def test_scores():
    assert score([1, 2, 3, 4], [10, 20, 30, 40]) == pytest.approx((1, 0.9, 0))
    assert score([1, 3, 2, 4], [1, 2, 3, 4]).rank_correlation == pytest.approx(0.8)
    assert score([0, 0, 1], [1, 2, 3]).rank_correlation == pytest.approx(3**0.5 / 2)
    assert score([0, 0, 0], [1, 2, 3]) == (None, 1, 1)


def test_the_command_times_real_ranks_and_writes_a_topology_and_a_plot(cli, tmp_path):
    out = tmp_path / "links.json"
    result = cli("calibrate", "--mesh", "tp=2", "--max-mib", 0.25, "--repeats", 1, "--cases", 6, "--out", out, "--json")
    assert result.status == 0
    assert result.json["topology"] == json.loads(out.read_text())
    assert [(dim.name, dim.size) for dim in load_topology(out).timings.dims] == [("tp", 2)]
    assert all(each["measured"] > 0 for each in result.json["held_out"] + result.json["collectives"])
    assert set(result.json["scores"]) == {"torch", "refshard"}
    assert len(ElementTree.parse(tmp_path / "links.svg").findall(".//{*}circle")) == 2 * 6


def test_the_tables(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("refshard_sim.calibration.run.open_worlds", lambda _: Clockwork())
    lines = cli("calibrate", "--mesh", "2x3", "--cases", 5, "--out", tmp_path / "links.json").stdout.splitlines()
    assert ["1", "3", "any", "30.0", "4.000"] in [line.split() for line in lines]
    assert ["refshard", "1.000", "0%", "0%"] in [line.split() for line in lines]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mesh", "1x4"], "no link to time"),
        (["--mesh", "16x16"], "Cannot run 256 ranks"),
        (["--max-mib", "nan"], "--max-mib is nan"),
        (["--repeats", 0], "--repeats is 0"),
        (["--cases", 10**6], "--cases is 1000000"),
        (["--out", "missing/links.json"], "a folder that exists"),
        (["--out", "links.svg"], "would both be"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = cli("calibrate", *options)
    assert (result.status, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr
