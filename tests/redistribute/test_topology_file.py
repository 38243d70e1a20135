import json
from pathlib import Path

import pytest

from refshard.cli.sharding.topology_option import read_topology
from refshard.errors import InputError, InputWarning
from refshard.layout import Layout, Mesh
from refshard.redistribute import Topology, plan_redistribute, redistribute_cost
from refshard.redistribute.topology_file import load_topology, save_topology

EXAMPLE = Path(__file__).parents[1] / "data/topology.json"
GIB_OF_FLOATS = (2**14, 2**14)


def predicted(mesh, src, dst, planner="torch"):
    layouts = Layout(GIB_OF_FLOATS, mesh, src), Layout(GIB_OF_FLOATS, mesh, dst)
    return plan_redistribute(*layouts, topology=load_topology(EXAMPLE), planner=planner).predicted_time


@pytest.mark.parametrize(
    ("mesh", "src", "dst", "wire", "copied_gib"),
    [
        (Mesh((4, 8)), "R,S(0)", "R,R", 7 * 2 + 7 / 8 / 200 * 1e6, 0),
        (Mesh((4, 8)), "R,S(1)", "R,R", 7 * 2 + 7 / 8 / 200 * 1e6, 1),
        (Mesh((4, 8)), "P(sum),R", "R,R", 6 * 10 + 6 / 4 / 20 * 1e6, 0),
        (Mesh((4, 8)), "R,S(0)", "R,S(1)", 7 * 3 + 7 / 64 / 100 * 1e6, 0),
        (Mesh((4, 8)), "R,R", "S(0),R", 0, 1 / 4),
        # Another mesh is laid over the measured links: by where its groups lie, not by its dims' numbers.
        (Mesh((2, 4)), "S(0),R", "R,R", 2 + 1 / 2 / 200 * 1e6, 0),
        (Mesh(2, ranks=[7, 8]), "S(0)", "R", 10 + 1 / 2 / 20 * 1e6, 0),
        (Mesh(64), "S(0)", "R", 63 * 10 + 63 / 64 / 20 * 1e6, 0),
        (Mesh((4, 8)).flatten(0, 1), "P(sum),P(sum)", "R,R", 62 * 10 + 62 / 32 / 20 * 1e6, 0),
    ],
)
def test_predicted_time_by_hand(mesh, src, dst, wire, copied_gib):
    assert predicted(mesh, src, dst) == pytest.approx(40 + 15 + wire + copied_gib / 1000 * 1e6)


def test_a_direct_plan_is_priced_by_its_own_bytes():
    assert (
        40 < predicted(Mesh((4, 8)), "S(0),S(0)", "R,S(0)", "direct") < predicted(Mesh((4, 8)), "S(0),S(0)", "R,S(0)")
    )


def test_timings_leave_torchs_cost_alone():
    layouts = Layout((9, 9), Mesh((2, 8)), "S(0),P(sum)"), Layout((9, 9), Mesh((2, 8)), "R,S(1)")
    costs = {redistribute_cost(*layouts, topology=each) for each in (load_topology(EXAMPLE), Topology("cuda", 8))}
    assert len(costs) == 1
    assert plan_redistribute(*layouts).predicted_time is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_survives_saving_and_an_editor(tmp_path, encoding):
    path = tmp_path / "links.json"
    save_topology(load_topology(EXAMPLE), path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load_topology(path) == load_topology(EXAMPLE)


def test_only_the_links_are_required(tmp_path):
    document = json.loads(EXAMPLE.read_text())
    del document["local"], document["devices_per_host"], document["mesh_dims"][0]["name"]
    (tmp_path / "short.json").write_text(json.dumps(document))
    short = load_topology(tmp_path / "short.json")
    save_topology(short, tmp_path / "again.json")
    assert (load_topology(tmp_path / "again.json"), short.timings.predict([])) == (short, 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"refshard-topology"', '"other"', "format must be"),
        ('"version": 1', '"version": 2, "new": 0', "version is 2"),
        ('"version": 1', '"version": true', "version is True"),
        ('"version": 1,', "", "version is missing"),
        ('"cuda"', '"tpu"', "device_type is 'tpu'"),
        ('"devices_per_host": 8', '"devices_per_host": 0', "devices_per_host is 0"),
        ('"size": 4', '"size": 4.5', "mesh_dims[0].size is 4.5"),
        ('"size": 4', '"size": 4, "size": 2', "'size' is given twice"),
        ('"size": 8, ', "", "mesh_dims[1].size is missing"),
        ('"name": "gpu"', '"name": 3', "mesh_dims[1].name is 3"),
        ('"latency_us": 10', '"latency": 10', "'mesh_dims[0].latency' is not a field. Did you mean 'latency_us'?"),
        ('"latency_us": 10', '"latency_us": "10"', "mesh_dims[0].latency_us is '10'"),
        ('"latency_us": 10', '"latency_us": NaN', "mesh_dims[0].latency_us is nan"),
        ('"latency_us": 10', '"latency_us": -1', "mesh_dims[0].latency_us is -1"),
        (
            '"bandwidth_gib_s": 100}',
            '"bandwidth_gib_s": 0}',
            "mesh_dims[1].collectives.all_to_all.bandwidth_gib_s is 0",
        ),
        ('"all_to_all"', '"alltoall"', "Did you mean 'all_to_all'?"),
        ('"mesh_dims": [', '"mesh_dims": [7, ', "mesh_dims[0] is 7"),
        ('"step_us": 15', '"step_us": null', "local.step_us is None"),
        ('"step_us": 15', '"step_us": 15,', "line 13"),
        pytest.param('"step_us": 15', '"step_us": ' + "[" * 100_000, "not JSON", id="deep"),
        pytest.param('"step_us": 15', " " * 2**20, "limit of 1 MiB", id="long"),
    ],
)
def test_a_malformed_file_names_the_field(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=r"topology file .*bad\.json") as error:
        load_topology(tmp_path / "bad.json")
    assert message in str(error.value)


@pytest.mark.parametrize("version", ['"1"', "1.0"])
def test_a_version_may_be_quoted(tmp_path, version):
    (tmp_path / "links.json").write_text(EXAMPLE.read_text().replace('"version": 1', f'"version": {version}'))
    assert load_topology(tmp_path / "links.json") == load_topology(EXAMPLE)


def test_dims_listed_innermost_first_are_warned_of(tmp_path):
    document = json.loads(EXAMPLE.read_text())
    (tmp_path / "links.json").write_text(json.dumps(document | {"mesh_dims": document["mesh_dims"][::-1]}))
    with pytest.warns(InputWarning, match="outermost first"):
        load_topology(tmp_path / "links.json")


def test_other_options_may_not_contradict_the_file():
    assert read_topology("CUDA", 8, EXAMPLE) == read_topology(None, None, EXAMPLE) == load_topology(EXAMPLE)
    for device, hosts in [("cpu", None), (None, 4)]:
        with pytest.raises(InputError, match="Drop one"):
            read_topology(device, hosts, EXAMPLE)


def test_the_commands_take_the_file(cli, tmp_path):
    arguments = ["redistribute", "16384x16384", "--mesh", "4x8", "--from", "R,S(0)", "--to", "R,S(1)", "--json"]
    assert cli(*arguments, "--topology", EXAMPLE).json["predicted_time"] == predicted(Mesh((4, 8)), "R,S(0)", "R,S(1)")
    missing = cli(*arguments, "--topology", tmp_path / "none.json")
    assert (missing.status, "refshard calibrate" in missing.stderr) == (2, True)
