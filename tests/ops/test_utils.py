import refshard as rs
from refshard import ops

SPEC = ops.DTensorSpec(rs.Mesh(4), "S(0)")


def test_dims_keep_their_container():
    assert [ops.normalize_dims(each, 3) for each in (-1, [-1, 0], (-3,))] == [(2,), [2, 0], (0,)]
    assert (ops.normalize_dim(-5, 3), ops.as_list((1,)), ops.as_list([1]), ops.prod([])) == (-2, [(1,)], [1], 1)


def test_shardable_is_not_the_same_as_having_no_empty_shard():
    assert [ops.is_tensor_shardable([length], SPEC) for length in (0, 3, 5)] == [False, False, True]
    assert [ops.is_tensor_evenly_shardable([length], SPEC) for length in (0, 5, 8)] == [True, False, True]
    assert [ops.is_tensor_evenly_shardable_on_dim([5, 5], SPEC, dim) for dim in (0, -1)] == [False, True]
    assert not ops.is_tensor_shardable([], SPEC)


def test_a_layout_serves_as_a_spec():
    layout = rs.Layout((4, 4), rs.Mesh((4, 2)), "SS(0,2),P")
    assert (ops.is_tensor_dim_sharded(layout, 0), ops.is_tensor_dim_sharded(layout, 1)) == (True, False)
    assert ops.is_tensor_partial(layout)
    assert [ops.is_tensor_shardable(layout.shape, layout, torch=torch) for torch in ("2.7", "2.13")] == [True, False]


def test_placements_follow_their_dims():
    def text(placements):
        return ",".join(map(str, placements))

    dims_map = ops.infer_broadcast_dims_map((1, 3, 4), (1, 4))
    assert text(ops.map_placements_after_broadcast("S(1),SS(2,2),P", (1, 3, 4), dims_map)) == "R,SS(1,2),P(sum)"
    assert text(ops.map_placements_after_broadcast("P", (4,), [0], partial_to_replicate=True)) == "R"
    assert text(ops.shift_shard_dims_after_insert("S(0),SS(1,2)", 1)) == "S(0),SS(2,2)"
    assert text(ops.shift_shard_dims_after_remove("S(0),S(2)", 1)) == "S(0),S(1)"
