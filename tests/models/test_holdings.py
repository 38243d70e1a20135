import math
from pathlib import Path

import numpy as np
import pytest

import refshard as rs
from tests.models.placings import MODEL, PLACINGS, layouts_of

ROOT = Path(__file__).parents[2]
CHECKPOINT = ROOT / "tests/data/checkpoints/intact/dev-basic-t213"


@pytest.mark.parametrize("rules", PLACINGS)
def test_totals_equal_the_sum_over_the_tensors(rules):
    held, layouts = rs.layout_model(MODEL, rules), layouts_of(rules)
    sizes = [each.local_numels * np.dtype(MODEL[key].dtype).itemsize for key, each in layouts.items()]
    assert held.bytes.tolist() == np.sum(sizes, axis=0).tolist()
    assert held.counts.tolist() == np.sum([each.mesh.on_mesh for each in layouts.values()], axis=0).tolist()
    uneven = {key for key, each in layouts.items() if len(set(each.local_numels[each.mesh.on_mesh])) > 1}
    assert {key for each in held.uneven for key in each.keys} == uneven


def test_the_report_names_uneven_empty_and_unsharded_tensors(cli, shapes_file):
    path = shapes_file({"w": [5, 2], "even": [8], "missed": [3]})
    flags = "--mesh", 4, "--placements", "w=S(0)", "--placements", "even=S(0)"
    document = cli("layout", path, *flags, "--json").json
    assert (document["bytes"], document["padding_bytes"]) == ([36, 36, 28, 20], [0, 0, 8, 16])
    assert (document["imbalance"], document["replicated"], document["defects"]) == (1.2, ["missed"], [])
    assert document["uneven"] == [
        {"keys": ["w"], "shape": [5, 2], "placements": "S(0)", "smallest": [0, 2], "largest": [2, 2], "empty_ranks": 1}
    ]
    assert "Not sharded: missed." in cli("layout", path, *flags).stdout


@pytest.mark.parametrize(
    ("mesh", "rules", "torch", "met"),
    [
        ("dp=3,tp=2", ["S(0)[1],S(0)[0]"], "2.13", "dcp-shard-order"),
        ("pp=2,dp=3,tp=2", ["a.{0..1}=@pp", "@pp=0", "S(0)[1],S(0)[0]"], "2.13", "dcp-shard-order"),
        ("6", ["S(0)[1],S(0)[0] on 3x2"], "2.13", "dcp-shard-order"),
        ("2", ["SS(0,2)"], "2.13", "dcp-save-strided"),
        ("2x2", ["S(0)[1],S(0)[0]"], "2.7", "dcp-strided-offsets"),
        ("2", ["P(sum)"], "2.7", "dcp-saves-partial"),
    ],
)
def test_each_defect_comes_with_rules_and_a_shape_that_avoid_it(cli, shapes_file, mesh, rules, torch, met):
    def defects(shapes, rules):
        flags = [word for rule in rules for word in ("--placements", rule)]
        return cli("layout", shapes_file(shapes), "--mesh", mesh, *flags, "--torch", torch, "--json").json["defects"]

    shapes = {"a.0": [7, 6], "a.1": [7, 6], "bias": [7]}
    [found] = [each for each in defects(shapes, rules) if each["id"] == met]
    assert sorted(found["keys"]) == sorted(shapes)
    assert defects(shapes, [*(rule for each in found["avoid"] for rule in each["rules"]), *rules]) == []
    if "[1]" in rules[-1]:
        assert defects({key: each["padded_shape"] for each in found["avoid"] for key in each["keys"]}, rules) == []


def test_fsdp_is_moved_to_another_dim_and_tensor_parallelism_is_kept():
    held = rs.layout_model({"odd": (7, 6), "even": (12, 6)}, rs.PlacementRules(rs.Mesh((3, 2)), "S(0)[1],S(0)[0]"))
    assert {(*each.keys, str(each.avoiding)) for hazard in held.hazards for each in hazard.affected} == {
        ("odd", "S(1),S(0)")
    }


def test_a_weight_that_tensor_parallelism_leaves_a_rank_none_of_meets_defects_of_training():
    held = rs.layout_model({"router": (3, 8), "up": (8, 8)}, rs.PlacementRules(rs.Mesh((2, 4)), "S(0)[1],S(0)[0]"))
    [hazard] = [each for each in held.hazards if each.defect.id == "fsdp2-over-empty-shard"]
    assert (hazard.keys, hazard.calls) == (["router"], ["training under FSDP2 over tensor parallelism"])


def test_a_stage_with_unsorted_ranks_is_found_among_sorted_ones():
    mesh = rs.Mesh((2, 2), ("pp", "dp"), ranks=[0, 1, 3, 2])
    held = rs.layout_model({"l.0": (4,), "l.1": (4,)}, rs.PlacementRules(mesh, ["l.{0..1}=@pp", "S(0)"]))
    [hazard] = [each for each in held.hazards if each.defect.id == "unsorted-mesh-collective"]
    assert (hazard.keys, hazard.calls, hazard.affected[0].sorts_ranks) == (["l.1"], ["full_tensor"], True)


def test_a_checkpoint_and_its_shapes_file_give_one_answer(cli, tmp_path):
    assert cli("shapes", CHECKPOINT, "--out", tmp_path / "shapes.json").status == 0
    flags = "--mesh", 3, "--placements", "R", "--json"
    direct, written = (cli("layout", source, *flags).json["bytes"] for source in (CHECKPOINT, tmp_path / "shapes.json"))
    assert direct == written == [sum(each.nbytes for each in rs.open_checkpoint(CHECKPOINT).tensors.values())] * 3
    assert "exists" in cli("shapes", CHECKPOINT, "--out", tmp_path / "shapes.json").stderr


@pytest.mark.parametrize(
    ("name", "keys", "parameters"),
    [("llama-405b", "model.*", 405_853_388_800), ("moe-256-experts", "*", 671_026_419_200)],
)
def test_the_examples_have_their_models_parameters(name, keys, parameters):
    model = rs.read_model(ROOT / f"examples/{name}.json", keys=keys)
    assert sum(math.prod(tensor.shape) for tensor in model.tensors.values()) == parameters
