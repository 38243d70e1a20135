import pytest
from hypothesis import given

import refshard as rs
from refshard import strategies

MESH = rs.Mesh((2, 2))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(Shard(dim=0), Replicate())", "S(0),R"),
        ("[Shard(-1), replicate]", "S(1),R"),
        ("placements=(_StridedShard(dim=0, sf=2), Shard(dim=0),)", "SS(0,2),S(0)"),
        ("_StridedShard(0, split_factor=2) StridedShard(split_factor=3, dim=-1)", "SS(0,2),SS(1,3)"),
        ("_S(0, 2)S(0)", "SS(0,2),S(0)"),
        ("RS(0)", "R,S(0)"),
        ("rr", "R,R"),
        ("RP(sum)", "R,P(sum)"),
        ("R_S(0, 2)", "R,SS(0,2)"),
        ("S(0)[1]S(0)[0]", "S(0)[1],S(0)[0]"),
        ("[S(0)[0], S(0)[1]]", "S(0),S(0)"),
        (" s ( 1 ) ; PARTIAL ( 'Max' ) \r\n", "S(1),P(max)"),
        ('Partial(), Partial(reduce_op="avg")', "P(sum),P(avg)"),
        ("torch.distributed.tensor.Shard(0), dt.Replicate()", "S(0),R"),
        ("['S(0)', 'R']", "S(0),R"),
        ("\ufeff“S(−1)，\u00a0R”", "S(1),R"),
        ("S0,S1", "S(0),S(1)"),
    ],
)
def test_placements_as_people_paste_them(text, expected):
    assert str(rs.Layout((4, 4), MESH, text)) == expected


@given(strategies.layouts())
def test_a_layout_reads_back_from_its_notation(layout):
    assert rs.Layout(layout.shape, layout.mesh, str(layout)) == layout
    assert (rs.Layout(layout.shape, layout.mesh, layout.placements) == layout) == layout.has_default_order


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Shrad(0),R", "'Shrad' is not a placement. Did you mean 'Shard'"),
        ("S(0)", "has 1 placement, but mesh 2x2 has 2 dims. Give one per mesh dim, like S(0),R."),
        ("S(2),R", "Use a dim from -2 to 1"),
        ("S(),R", "Shard takes (dim), like S(0)"),
        ("S(0,1),R", "malformed"),
        ("R(0),R", "malformed"),
        ("S(0,R", "malformed"),
        ("S(0),,R", "nothing between two commas"),
        ("SS(0,0),R", "split factor 0"),
        ("P(mean),R", "'mean' is not a reduce op"),
        ("S(0)[1],S(0)[1]", "no valid shard order"),
        ("S(0)[1],S(0)", "no valid shard order"),
        ("P(mean),R", "Did you mean 'avg'"),
        ("_NormPartial(2),R", "not modelled"),
        ("R[0],R", "only a shard takes a turn"),
        ("__import__('os'),R", "not a placement"),
        ("R" * 5000, "above the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_placements_get_the_rule_and_a_repair(text, message):
    with pytest.raises(rs.InputError) as error:
        rs.Layout((4, 4), MESH, text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "text", ["13x6", "13,6", "torch.Size([13, 6])", "(13, 6,)", " 13 X 6\n", "13×6", "[13 6]", "'13*6'"]
)
def test_shapes(text):
    assert rs.parse_shape(text) == (13, 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [("13x-6", "negative size -6"), ("1,024", "ambiguous"), ("128,256x4096", "ambiguous"), ("4x", "not an integer"),
     ("1.5", "not an integer"), ("x".join(["1"] * 33), "limit is 32"), ("x".join(["9999999999"] * 2), "2\\*\\*62")],
)  # fmt: skip
def test_bad_shapes(text, message):
    with pytest.raises(rs.InputError, match=message):
        rs.parse_shape(text)


@pytest.mark.parametrize(
    "text", ["dp=2,tp=3", " dp = 2, tp = 3 ", "dp=2 tp=3", "DeviceMesh((dp=2, tp=3), 'cpu', stride=(3, 1))"]
)
def test_named_meshes(text):
    assert rs.parse_mesh(text) == rs.Mesh((2, 3), names=("dp", "tp"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dp=2,dp=2", "repeated"),
        ("2¹⁰", "has a power"),
        (4, "must be text"),
        ("DeviceMesh((a=4), 'cpu', stride=((4, 1),))", "cannot tell the ranks"),
        ("DeviceMesh('cpu', [[0, 1], [2, ...]])", "cannot tell the ranks"),
        ("DeviceMesh('cpu', [[0, 1], [2]])", "rectangular"),
        ("dp=2,4", "Name every dim"),
        ("0", "1 rank or more"),
        ("", "needs 1 to"),
        ("4096x4096", "above the limit"),
    ],
)
def test_bad_meshes(text, message):
    with pytest.raises(rs.InputError, match=message):
        rs.parse_mesh(text)


@pytest.mark.parametrize(
    ("text", "names", "ranks"),
    [
        ("DeviceMesh((dp=2), 'cuda', stride=(8,))", ("dp",), [0, 8]),
        ("DeviceMesh((2, 2), 'cpu', stride=(4, 1))", None, [[0, 1], [4, 5]]),
        ("DeviceMesh((dp=2), 'cuda', stride=(8,), Mesh: [1, 9])", ("dp",), [1, 9]),
        ("DeviceMesh('cpu', [[3, 1], [2, 0]], mesh_dim_names=('dp', 'tp'))", ("dp", "tp"), [[3, 1], [2, 0]]),
        ("DeviceMesh('cuda', [0, 1])", None, [0, 1]),
    ],
)
def test_a_printed_mesh_keeps_its_ranks(text, names, ranks):
    assert rs.parse_mesh(text) == rs.Mesh(names=names, ranks=ranks)


@pytest.mark.parametrize("shape", [b"13", {3, 2}])
def test_bytes_and_sets_are_not_shapes(shape):
    with pytest.raises(rs.InputError, match="must be an integer"):
        rs.Layout(shape, MESH, "R,R")
