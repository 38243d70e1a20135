import math

import pytest

import refshard as rs
from refshard import ops
from refshard.ops import DTensorSpec, OpSchema, OpSpec, OpStrategy, TensorMeta, expand_to_full_mesh_op_strategy

LINE, SQUARE = rs.Mesh(4), rs.Mesh((2, 2))


def listed(mesh, layouts, rows, torch="2.13", kwargs=None, **options):
    schema = OpSchema(
        "f", [rs.Layout(shape, mesh, placements) for shape, placements in layouts], kwargs or {}, torch=torch
    )
    return str(expand_to_full_mesh_op_strategy(mesh, schema, rows, **options)).splitlines()


def test_the_last_mesh_dim_varies_fastest_and_short_inputs_drop_out():
    rows = ["R,R", "S(0),S(0)"]
    assert listed(SQUARE, [((3,), "R,R")], rows) == ["[R,R] -> [R,R]", "[R,S(0)] -> [R,S(0)]", "[S(0),R] -> [S(0),R]"]
    assert len(listed(SQUARE, [((3,), "S(0),S(0)")], rows, allow_uneven_sharding=True)) == 4


def test_several_outputs_and_absent_tensors():
    row = ["S(0)", None, "P(sum)", "S(0)", None, "R"]
    found = listed(LINE, [((4,), "R"), ((4,), "R")], [row], input_index=3)
    assert found == ["[S(0)] [R] -> [S(0)] [None] [P(sum)]"]


def test_mixed_partials_drop_out_from_2_13():
    rows = ["P(sum),P(sum)", "P(max),P(max)"]
    assert [len(listed(SQUARE, [((4,), "R,R")], rows, torch)) for torch in ("2.11", "2.13")] == [4, 2]


def test_written_tensors_keep_their_placements():
    rows = ["R,R", "S(0),S(0)"]
    assert listed(LINE, [((4,), "S(0)")], rows, inplace_op=True) == ["[S(0)] -> [S(0)]"]
    out = {"out": rs.Layout((4,), LINE, "R")}
    assert listed(LINE, [((4,), "S(0)")], ["R,R,R", "S(0),S(0),S(0)"], kwargs=out) == ["[R] [R] -> [R]"]
    with pytest.raises(rs.UnsupportedError, match=r"f\(4 \[P\(sum\)\]\) keeps the placements"):
        listed(LINE, [((4,), "P")], rows, inplace_op=True)


def test_an_empty_expansion_is_refused_from_2_16():
    assert listed(LINE, [((1,), "R")], ["S(0),S(0)"]) == []
    with pytest.raises(rs.UnsupportedError, match="no strategy fits"):
        listed(LINE, [((1,), "R")], ["S(0),S(0)"], "2.16")


def test_a_callback_filters():
    found = listed(LINE, [((4,), "R")], ["R,R", "S(0),S(0)"], is_valid_strategy_cb=lambda _, out: str(out) != "R")
    assert found == ["[S(0)] -> [S(0)]"]


def test_too_many_strategies_are_refused_at_once():
    with pytest.raises(rs.InputError, match="above the limit"):
        listed(rs.Mesh((2,) * 16), [((4,), ["R"] * 16)], ["R,R", "S(0),S(0)", "P,P"])


def test_costs_come_from_each_spec_that_an_argument_may_have():
    specs = [DTensorSpec(LINE, each, TensorMeta((64, 64))) for each in ("R", "S(0)", "P")]
    costs = ops.generate_redistribute_costs(OpStrategy([OpSpec(spec) for spec in specs]), DTensorSpec(LINE, "P"))
    assert costs == [0, math.inf, 0]


@pytest.mark.parametrize(
    ("costs", "torch", "winner"),
    [
        ([0, 0, 0], "2.13", 2),
        ([0, 0, 0], "2.7", 0),
        ([0, 0, 1], "2.13", 1),
        ([-1, 0, -1], "2.13", 0),
        ([2, 1, 1], "2.13", 1),
    ],
)
def test_ties(costs, torch, winner):
    specs = [DTensorSpec(LINE, each, TensorMeta((4,))) for each in ("S(0)", "R", "R")]
    strategy = OpStrategy([OpSpec(spec, [spec], [[cost]]) for spec, cost in zip(specs, costs)])
    assert ops.select_min_cost_strategy(strategy, OpSchema("f", specs[1:2], torch=torch)) is strategy.strategies[winner]
