"""What differs between torch releases, without torch. `make matrix` holds the same model to each real one."""

import itertools
import math

import numpy as np
import pytest

import refshard as rs
from refshard.defects import ledger
from refshard.errors import InputError, UnsupportedError
from refshard.layout.meaning import shard_of
from refshard.layout.strides import reported_strides
from refshard.reads import ChunkStorageMetadata, create_read_items_for_chunk_list
from refshard.releases import RELEASES, get_release, nearest_release

LINE, SQUARE = rs.Mesh(2), rs.Mesh((2, 2))


def plan(shape, mesh, src, dst, torch, **options):
    return rs.plan_redistribute(rs.Layout(shape, mesh, src), rs.Layout(shape, mesh, dst), torch=torch, **options)


def by_release(answer):
    """`answer(name)` for 2.7, 2.11, 2.13 and 2.16, with a refusal as None."""

    def attempt(name):
        try:
            return answer(name)
        except UnsupportedError:
            return None

    return list(map(attempt, RELEASES))


def actions(*arguments, **options):
    return by_release(lambda name: [step.action for step in plan(*arguments, name, **options).steps])


def ids(planned):
    return [defect.id for defect in planned.defects]


@pytest.mark.parametrize("text", ["2.7", "2.7.1+cu126", " torch==2.7.0", "v2.7"])
def test_versions_are_read_as_people_write_them(text):
    assert get_release(text) is RELEASES["2.7"]


def test_a_release_with_no_record_is_refused_or_gets_the_nearest():
    with pytest.raises(InputError, match=r"2\.7, 2\.11, 2\.13, 2\.16"):
        get_release("2.9")
    versions = ["2.4.0", "2.9.1", "2.10.0", "2.12.0", "2.15.0.dev20260101", "3.0.0"]
    assert [nearest_release(each).name for each in versions] == ["2.7", "2.7", "2.11", "2.11", "2.16", "2.16"]


def test_entries_list_recorded_releases_in_order():
    for entry in ledger():
        assert entry.releases and list(entry.releases) == [name for name in RELEASES if name in entry.releases]


def test_collectives_merge_from_2_11():
    assert actions((8,), SQUARE.flatten(), "P,P", "R,R") == [["all_reduce"] * 2, *[["all_reduce"]] * 3]


def test_2_7_runs_steps_on_one_rank_and_so_promotes_integers():
    assert actions((4,), rs.Mesh(1), "S(0)", "R") == [["all_gather"], *[["skip"]] * 3]

    def dtype(name):
        return rs.distribute(np.arange(2), rs.Mesh(1), "R", torch=name).redistribute("P", allow_partial=True).dtype

    assert by_release(dtype) == ["float32", "int64", "int64", "int64"]


def test_strided_shards_that_encode_no_order():
    assert actions((4,), LINE, "SS(0,2)", "R") == [["all_gather"], None, ["all_gather"], ["all_gather"]]
    assert actions((5,), LINE, "SS(0,2)", "R") == [None, None, ["all_gather"], ["all_gather"]]
    assert by_release(lambda name: ids(plan((4,), LINE, "SS(0,2)", "S(0)", name))) == [
        ["strided-equals-shard"], None, [], [],
    ]  # fmt: skip


def test_2_7_has_no_graph_planner():
    assert actions((4,), LINE, "S(0)", "R", planner="graph") == [None, *[["all_gather"]] * 3]


@pytest.mark.parametrize("name", RELEASES)
def test_every_plan_that_a_release_accepts_is_right(name):
    array, accepted = np.arange(32.0).reshape(8, 4), 0
    spellings = ["R,S(0)", "S(0),S(1)", "SS(0,2),S(0)", "S(0)[1],S(0)[0]", "SS(0,2),R", "SS(0,4),SS(1,2)", "S(0),P"]
    for src, dst in itertools.product(spellings[:-1], spellings):
        try:
            result = rs.distribute(array, SQUARE, src, torch=name).redistribute(dst, allow_partial=True)
        except UnsupportedError:
            continue
        accepted += 1
        assert np.array_equal(result.full(), array), (src, dst)
    assert accepted >= 20


def test_2_16_zero_fills_a_shard_and_keeps_its_dtype():
    def terms(name):
        x = rs.distribute(np.arange(1, 4), LINE, "S(0)", torch=name).redistribute("P")
        return x.dtype, [each.tolist() for each in x.locals()]

    assert by_release(terms) == [None, None, None, ("int64", [[1, 2, 0], [0, 0, 3]])]
    through_r = ["all_gather", "partition"]
    assert actions((4,), LINE, "S(0)", "P", planner="graph") == [None, through_r, through_r, ["zero-fill"]]


def test_2_7_neither_distributes_nor_publicly_keeps_a_partial():
    assert by_release(lambda name: str(rs.distribute([1.0], LINE, "P", torch=name).layout)) == [None, *["P(sum)"] * 3]

    def kept(name):
        x = rs.from_locals([np.ones(2)] * 4, rs.Layout((2,), SQUARE, "P,R"), torch=name)
        return x.redistribute("P,S(0)").full().tolist()

    assert by_release(kept) == [None, *[[2, 2]] * 3]


def test_2_7_prices_each_mesh_dim_alone():
    def costs(src, dst):
        layouts = rs.Layout((8,), SQUARE, src), rs.Layout((8,), SQUARE, dst)
        return by_release(lambda name: round(rs.redistribute_cost(*layouts, torch=name), 1))

    assert costs("R,S(0)", "S(0),S(0)") == [0, 9.3, 9.3, 9.3]
    assert costs("SS(0,2),S(0)", "R,R") == [18.6, math.inf, math.inf, math.inf]


def test_gloo_in_2_7_has_no_average():
    assert by_release(lambda name: bool(plan((2,), LINE, "P(avg)", "R", name).backend_limit)) == [True, *[False] * 3]
    assert ids(plan((2,), LINE, "P(avg)", "S(0)", "2.7")) == ["gloo-reduce-scatter-sums"]


def test_local_strides_are_divided_until_2_13_but_never_overlap():
    def strides(shape, rank):
        layout = rs.Layout(shape, LINE, "S(1)")
        return by_release(lambda name: reported_strides(layout, (shape[1], 1), get_release(name))[rank].tolist())

    assert strides((1, 3), 0) == [[1, 1], [1, 1], [2, 1], [2, 1]]
    assert strides((2, 3), 0) == [[2, 1]] * 4


def test_2_7_lists_reads_in_chunk_order():
    saved, wanted = [ChunkStorageMetadata((at,), (2,)) for at in (2, 0)], [ChunkStorageMetadata((0,), (4,))]
    orders = by_release(lambda name: create_read_items_for_chunk_list("w", saved, wanted, torch=name).storage_chunks)
    assert [order.tolist() for order in orders] == [[0, 1], *[[1, 0]] * 3]


@pytest.mark.parametrize("length", range(1, 8))
def test_reads_in_2_7_are_right_and_add_up_whatever_its_empty_offsets(length):
    array, meshes = np.arange(length), [rs.Mesh((2, 2)), rs.Mesh((2, 4)), rs.Mesh((3, 2))]
    layouts = [rs.Layout((length,), mesh, each) for mesh in meshes for each in ("S(0),S(0)", "R,S(0)", "R,R")]
    for saved, wanted in itertools.product(layouts, repeat=2):
        reads, ranks = rs.plan_reads(saved, wanted, torch="2.7"), range(wanted.mesh.size)
        loaded = reads.apply([shard_of(array, saved, rank) for rank in range(saved.mesh.size)])
        assert [each.tolist() for each in loaded] == [shard_of(array, wanted, rank).tolist() for rank in ranks]
        assert reads.counts.tolist() == [len(reads.for_rank(rank)) for rank in ranks]
        assert reads.readers.sum() == reads.counts.sum()


def test_an_empty_shard_in_2_7_can_hide_a_real_one_or_make_an_empty_read():
    nested, whole = rs.Layout((2,), SQUARE, "S(0),S(0)"), rs.Layout((2,), LINE, "R")
    assert by_release(lambda name: ids(rs.plan_reads(nested, whole, torch=name))) == [
        ["dcp-empty-shard-offset"], [], [], [],
    ]  # fmt: skip
    assert by_release(lambda name: rs.plan_reads(whole, nested, torch=name).counts.tolist()) == [
        [1, 1, 1, 1], *[[1, 0, 1, 0]] * 3,
    ]  # fmt: skip


def test_an_upgrade_splits_the_ledger_three_ways(cli):
    upgrade = cli("defects", "--from", "2.7.1", "--to", "2.16", "--json").json
    fixed, new, both = ({entry["id"] for entry in upgrade[key]} for key in ("fixed", "introduced", "remaining"))
    assert "strided-equals-shard" in fixed and "merged-uneven-gather" in new and "unsorted-mesh-scatter" in both
    assert (fixed | both, new | both) == tuple({entry.id for entry in ledger(name)} for name in ("2.7", "2.16"))
    text = cli("defects", "--from", "2.7", "--to", "2.16").stdout
    assert text.index("strided-equals-shard") < text.index("New in 2.16") < text.index("merged-uneven-gather")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--from", "2.7"), "go together"),
        (("--from", "2.7", "--to", "2.16", "--torch", "2.7"), "go together"),
        (("--from", "2.8", "--to", "2.16"), "has no record"),
        (("--reproducer",), "needs an entry"),
    ],
)
def test_bad_defects_options_exit_2(cli, arguments, message):
    result = cli("defects", *arguments)
    assert result.status == 2 and message in result.stderr
