import numpy as np
import pytest

from refshard import InputError, Layout, Mesh, checkpoint, distribute
from refshard.checkpoint import DefaultLoadPlanner, DefaultSavePlanner, Metadata, SavePlan, TensorStorageMetadata
from refshard.layout.specs import TensorProperties
from refshard.reads import ChunkStorageMetadata
from refshard.state_dict import empty, traits_of


def faults(shape, boxes, plans=2):
    entry = TensorStorageMetadata(TensorProperties(), shape, [ChunkStorageMetadata(*box) for box in boxes])
    return checkpoint.validate_global_plan([SavePlan([])] * plans, Metadata({"w": entry}))


def test_validation_names_the_key_and_the_chunks():
    boxes = [([9], [0]), ([0], [3]), ([2], [2]), ([5], [2])]
    assert faults((6,), boxes) == [
        "'w' of shape 6: chunk 3 [5:7] is out of bounds",
        "'w' of shape 6: no chunk covers [4:5]",
        "'w' of shape 6: chunks 1 [0:3] and 2 [2:4] overlap",
    ]
    assert [fault for fault in faults((6,), boxes) if "covers" not in fault] == faults((6,), boxes, plans=1)


def test_validation_agrees_with_counting():
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(300):
        cuts = rng.integers(1, 3, 2)
        boxes = np.array([[(0, 0), (cuts[0], 3)], [(cuts[0], 0), (3 - cuts[0], cuts[1])], [cuts, 3 - cuts]])
        boxes[tuple(rng.integers((3, 2, 2)))] += rng.integers(2)
        times = np.zeros((5, 5), int)
        for (row, column), (rows, columns) in boxes:
            times[row : row + rows, column : column + columns] += 1
        tiles = bool((times[:3, :3] == 1).all() and times.sum() == 9)
        assert (not faults((3, 3), boxes.tolist())) == tiles
        verdicts.add(tiles)
    assert verdicts == {True, False}


def test_a_tie_follows_the_order_of_a_python_set():
    plans = [SavePlan(checkpoint.create_write_items("n", 1) if rank in (1, 8) else []) for rank in range(9)]
    writers = [
        [bool(plan.items) for plan in checkpoint.dedup_save_plans(plans, low)].index(True) for low in (False, True)
    ]
    assert writers == [8, 1]


def test_caching_sends_only_the_plans_that_changed_and_still_saves_new_values():
    planner = DefaultSavePlanner(enable_plan_caching=True)
    checkpoint.save([{"a": np.zeros(2)}, {"b": np.zeros(2)}], planner=planner)
    saved = checkpoint.save([{"a": np.ones(2)}, {"b": np.ones(3)}], planner=planner)
    assert [plan.usable for plan in saved.local_plans] == [False, True]
    assert [record.tolist() for record in saved.records.values()] == [[1, 1], [1, 1, 1]]


def test_comparing_plans_ignores_dtypes_and_sees_shapes():
    plans = [SavePlan(checkpoint.create_write_items("w", each)) for each in (np.ones(2), np.ones(2, int), np.ones(3))]
    assert [checkpoint.compare_save_plans(plans[0], plan) for plan in plans] == [True, True, False]


def test_the_planner_gives_each_rank_the_reads_that_it_would_plan_alone():
    saved = checkpoint.save({"w": distribute(np.ones((7, 6)), Mesh((2, 3)), "S(0),S(1)")})
    target = {"w": empty(Layout((7, 6), Mesh((2, 2)), "SS(0,2),S(1)"))}
    alone = [checkpoint.create_default_local_load_plan(target, saved.metadata, rank=rank) for rank in range(4)]
    assert repr(checkpoint.load(target, saved)) == repr(alone)


def test_a_save_is_planned_from_shapes_alone():
    planner = DefaultSavePlanner()
    planner.set_up_planner({"w": empty(Layout((2**20, 2**20), Mesh((2, 4)), "R,S(0)"), device="meta")})
    plans, metadata = planner.create_global_plan([planner.create_local_plan(rank) for rank in range(8)])
    assert len(metadata.state_dict_metadata["w"].chunks) == sum(len(plan.items) for plan in plans) == 4


def test_meta_tensors_are_materialised_at_any_depth_and_stay_shared():
    tied = empty(Layout((3,), Mesh(2), "S(0)"), device="meta")
    state = {"a": [tied, (empty((2,), "int64", "meta"), {1})], "b": tied}
    checkpoint.init_state_dict(state)
    assert state["a"][0] is state["b"] and traits_of(state["b"]).device == "cpu"
    assert (state["a"][1][0].tolist(), state["a"][1][1]) == ([0, 0], {1})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"y": 0}, "no key 'y'"),
        ({"z": np.zeros(3)}, "'z' has shape 3, but was saved with shape 2"),
        ({"z": 0}, "'z' is 0, which has no chunks"),
        ({"z": np.broadcast_to(0.0, 2)}, "'z' is a read-only"),
    ],
)
def test_a_failed_load_changes_nothing(extra, message):
    saved = checkpoint.save({"a": np.ones(2), "b": np.ones(2), "c": np.ones(2), "n": 1, "z": np.ones(2)})
    target = {"a": np.zeros(2), "b": empty(Layout((2,), Mesh(2), "S(0)")), "c": empty((2,), device="meta"), "n": 0}
    target |= extra
    with pytest.raises(InputError, match=message):
        checkpoint.load(target, saved)
    assert not target["a"].any() and not target["b"].full().any() and traits_of(target["c"]).is_meta
    assert target["n"] == 0


def test_ranks_that_disagree_about_a_key_are_refused():
    rows = distribute(np.ones(4), Mesh(2), "S(0)")
    with pytest.raises(InputError, match=r"'w' of shape 4: no chunk covers \[2:4\]"):
        checkpoint.save([{"w": rows}, {}])
    with pytest.raises(InputError, match="'w' is 6 float64 on rank 1, but 4 float64"):
        checkpoint.save([{"w": rows}, {"w": distribute(np.ones(6), Mesh(2), "S(0)")}])


def test_a_checkpoint_with_whole_dicts_from_before_torch_2_4_loads():
    saved = checkpoint.save({"scheduler": {"step": 3}}, planner=DefaultSavePlanner(flatten_state_dict=False))
    target = {"scheduler": {"step": 0}}
    checkpoint.load(target, saved, planner=DefaultLoadPlanner())
    assert target == {"scheduler": {"step": 3}}
