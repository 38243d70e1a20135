"""Finding each rank's part of each tensor."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refshard.dtypes import DTYPES
from refshard.errors import InputError
from refshard.training import compare_records
from refshard.training.matching.hints import read_hints
from refshard.training.matching.locating import locate
from refshard.training.matching.matcher import match
from refshard.training.records.reader import Record
from refshard.training.records.schema import Declared, Draw, Share, StartOrigin
from refshard.training.start.check import check_start
from tests.training.records import drawn, write_record

FUSED = np.arange(12).reshape(3, 2, 2).transpose(1, 0, 2).reshape(2, 6)
"""The rows that each of two ranks has of three fused matrices."""


@settings(max_examples=50)
@given(st.data(), st.sampled_from(["float32", "bfloat16"]), st.integers(0, 1))
def test_any_rows_or_columns_are_found(data, dtype, dim):
    whole = drawn(0, 12, 10).astype(DTYPES[dtype]).astype(np.float32)
    indices = data.draw(st.lists(st.integers(0, whole.shape[dim] - 1), min_size=1, unique=True))
    region = locate(whole.take(indices, dim), whole)
    assert np.array_equal(
        region.take(np.arange(120).reshape(12, 10)), np.arange(120).reshape(12, 10).take(indices, dim)
    )


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x[3:9, 5:],
        lambda x: x.T,
        lambda x: x[::2, ::3],
        lambda x: x.reshape(-1)[17:60],
        lambda x: np.pad(x.reshape(-1)[100:], (0, 4)),
        lambda x: np.pad(x[7:], ((0, 2), (0, 0))),
    ],
)
def test_boxes_transposes_flat_stretches_and_padding_are_found(cut):
    whole, positions = drawn(0, 12, 10), np.arange(1, 121).reshape(12, 10)
    region = locate(np.ascontiguousarray(cut(whole)), whole)
    assert region.take(positions).reshape(-1).tolist() == [each for each in cut(positions).reshape(-1) if each]


def test_other_values_are_not_found():
    whole = drawn(0, 12, 10)
    part = whole[:6].copy()
    part[3, 3] += 1
    assert locate(part, whole) is None


def whole_layer():
    return {"qkv.weight": (drawn(0, 12, 4), drawn(1, 12, 4)), "qkv.bias": (np.zeros(12, np.float32), drawn(2, 12))}


def rows_of(tensors, rows):
    return {name: (start[rows], gradient[rows]) for name, (start, gradient) in tensors.items()}


def test_a_zero_bias_is_cut_as_its_fused_weight_is(tmp_path):
    one = write_record(tmp_path / "one", [whole_layer()])
    two = write_record(tmp_path / "two", [rows_of(whole_layer(), rows) for rows in FUSED])
    assert compare_records(one, two).exit_status == 0


def test_a_reference_on_two_ranks_is_compared_with_one_on_three(tmp_path):
    two = write_record(tmp_path / "two", [rows_of(whole_layer(), rows) for rows in FUSED])
    ranks = [rows_of(whole_layer(), slice(at, at + 4)) for at in (0, 4, 8)]
    assert compare_records(two, write_record(tmp_path / "three", ranks)).exit_status == 0
    ranks[2]["qkv.bias"][1][0] += 1
    [finding] = compare_records(two, write_record(tmp_path / "wrong", ranks)).findings
    assert (finding.name, finding.ranks) == ("qkv.bias", (2,))


def test_two_runs_of_one_plan_are_compared_rank_by_rank(tmp_path):
    ranks = [rows_of(whole_layer(), rows) for rows in FUSED]
    before = write_record(tmp_path / "before", ranks)
    assert compare_records(before, write_record(tmp_path / "same", ranks)).exit_status == 0
    ranks[1]["qkv.bias"][1][0] += 1
    [finding] = compare_records(before, write_record(tmp_path / "after", ranks)).findings
    assert (finding.name, finding.ranks) == ("qkv.bias (of rank 1)", (1,))


@pytest.fixture
def lone_constant(tmp_path):
    whole = {"gain": (np.ones(12, np.float32), drawn(0, 12))}
    ranks = [rows_of(whole, rows) for rows in FUSED]
    marked = {"gain": Declared("parameter", partition_dim=0, partition_stride=3)}
    return [
        write_record(tmp_path / "one", [whole]),
        write_record(tmp_path / "two", ranks),
        write_record(tmp_path / "marked", ranks, declared=marked),
    ]


def test_a_guess_that_does_not_fit_asks_for_a_hint(lone_constant):
    one, two, marked = lone_constant
    comparison = compare_records(one, two)
    assert (comparison.exit_status, list(comparison.uncompared)) == (2, ["gain"])
    assert "--hints" in comparison.inconclusive
    assert compare_records(one, marked).exit_status == 0
    for hint in ({"stride": 3}, {"dim": 0, "sections": [4, 4, 4]}):
        assert compare_records(one, two, hints={"tensors": {"g*": hint}}).exit_status == 0
    assert compare_records(one, two, hints={"tensors": {"gain": {}}}).findings[0].cause == "permutation"


def shared_as(rows):
    """What a framework says of a rank that has these rows of `whole_layer`."""
    spans = tuple((int(run[0]), int(run[-1]) + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1))
    return {
        name: Declared("parameter", share=Share(start.shape, 0, spans)) for name, (start, _) in whole_layer().items()
    }


BLOCKS = np.arange(12).reshape(2, 6)


def test_declared_shares_place_what_no_values_do_in_either_run(tmp_path):
    whole = {name: (np.ones_like(start), gradient) for name, (start, gradient) in whole_layer().items()}
    one = write_record(tmp_path / "one", [whole])
    fused, blocks = (
        write_record(tmp_path / name, [rows_of(whole, rows) for rows in cut], declared=list(map(shared_as, cut)))
        for name, cut in (("fused", FUSED[::-1]), ("blocks", [*BLOCKS, *BLOCKS]))
    )
    assert [compare_records(*pair).exit_status for pair in ((one, fused), (one, blocks), (fused, blocks))] == [0, 0, 0]


def test_values_overrule_a_framework_that_takes_a_fused_layer_for_blocks(tmp_path):
    one, ranks = write_record(tmp_path / "one", [whole_layer()]), [rows_of(whole_layer(), rows) for rows in FUSED]
    two = write_record(tmp_path / "two", ranks, declared=list(map(shared_as, BLOCKS)))
    assert compare_records(one, two).exit_status == 0


@pytest.mark.parametrize(
    ("origin", "causes"),
    [(StartOrigin(("loaded",)), ["other-start"]), (StartOrigin(("drawn",), (Draw("site", "values"),)), [])],
)
def test_a_fused_weight_may_be_drawn_in_blocks_but_not_loaded_so(tmp_path, origin, causes):
    one = write_record(tmp_path / "one", [whole_layer()], origin=origin)
    ranks = [rows_of(whole_layer(), rows) for rows in BLOCKS]
    two = write_record(tmp_path / "two", ranks, declared=list(map(shared_as, FUSED)), origin=origin)
    start = check_start(match(Record(one), Record(two), read_hints(None)))
    assert ([fault.cause for fault in start.faults], len(start.drawn)) == (causes, 1 - len(causes))


@pytest.mark.parametrize(
    "share",
    [Share((12,), 1, ((0, 6),)), Share((12,), 0, ((8, 14),)), Share((12,), 0, ((0, 5),)), Share((12,), 0, ((),))],
)
def test_a_share_that_does_not_fit_its_tensor_is_damage(tmp_path, share):
    one, ranks = write_record(tmp_path / "one", [whole_layer()]), [rows_of(whole_layer(), rows) for rows in BLOCKS]
    two = write_record(tmp_path / "two", ranks, declared={"qkv.bias": Declared("parameter", share=share)})
    with pytest.raises(InputError, match=r"damaged: qkv\.bias"):
        compare_records(one, two)


def experts(*numbers, seed=0):
    """Numbered from 0, as a rank does."""
    tensors = {}
    for at, number in enumerate(numbers):
        tensors[f"experts.{at}.weight"] = drawn(seed + number, 4, 4), drawn(10 + number, 4, 4)
        tensors[f"experts.{at}.bias"] = np.zeros(4, np.float32), drawn(20 + number, 4)
    return tensors


def test_zero_biases_go_with_experts_that_are_dealt_out_in_turn(tmp_path):
    one = write_record(tmp_path / "one", [experts(0, 1, 2, 3)])
    comparison = compare_records(one, write_record(tmp_path / "two", [experts(0, 2), experts(1, 3)]))
    assert (comparison.exit_status, len(comparison.compared)) == (0, 8)


def test_unequal_tensors_of_one_name_are_replicas_only_if_they_can_be_nothing_else(tmp_path):
    def judged(name, reference, ranks):
        return compare_records(write_record(tmp_path / name, [reference]), write_record(tmp_path / f"{name}s", ranks))

    def router(count):
        return {"router.weight": (drawn(30, count, 4), drawn(31, count, 4))}

    ranks = [experts(0), experts(1, seed=100)]
    assert judged("replica", experts(0), ranks).findings[0].cause == "replicas-differ"
    vacant = judged("vacant", experts(0, 1, 2), ranks)
    smaller = judged("smaller", experts(0) | router(1), [own | router(2) for own in ranks])
    for comparison in (vacant, smaller):
        assert comparison.exit_status == 2 and "which is which" in comparison.uncompared["experts.0.weight"]


def test_a_stage_that_counts_from_0_is_placed_with_its_constants(tmp_path):
    layers = [
        (drawn(at, 3, 3) if at % 2 else np.ones(3, np.float32), drawn(9 + at, *[3] * (1 + at % 2))) for at in range(6)
    ]
    one = write_record(tmp_path / "one", [{f"{at}.weight": each for at, each in enumerate(layers)}])
    stages = [{f"{at}.weight": each for at, each in enumerate(own)} for own in (layers[:2], layers[2:])]
    comparison = compare_records(one, write_record(tmp_path / "two", stages))
    assert (comparison.exit_status, len(comparison.compared)) == (0, 6)


def test_another_programs_names_are_paired_by_values_and_then_in_order(tmp_path):
    tensors = [*whole_layer().values(), (np.ones(3, np.float32), drawn(0, 3))]
    one = write_record(tmp_path / "one", [dict(zip(["qkv.weight", "qkv.bias", "final.gain"], tensors))])
    two = write_record(tmp_path / "two", [dict(zip(["in.weight", "in.bias", "last.scale"], tensors))] * 2)
    assert compare_records(one, two).compared == ["qkv.weight", "qkv.bias", "final.gain"]


def test_what_no_rank_holds_or_the_reference_lacks_is_no_pass(tmp_path):
    constant = np.ones(3, np.float32), drawn(0, 3)
    one = write_record(tmp_path / "one", [whole_layer() | {"first.gain": constant, "final.gain": constant}])
    two = write_record(tmp_path / "two", [whole_layer() | {"last.gain": constant}] * 2)
    comparison = compare_records(one, two)
    assert (comparison.exit_status, sorted(comparison.uncompared)) == (2, ["final.gain", "first.gain", "last.gain"])
    hinted = compare_records(one, two, hints={"rename": [{"name": "last", "to": "final"}]})
    assert hinted.uncompared == {"first.gain": "no rank holds it"}


@pytest.mark.parametrize(
    ("hints", "words"),
    [
        ({"tensors": {"gain": {"strides": 3}}}, "Did you mean 'stride'"),
        ({"tensors": {"gian": {}}}, "matches no tensor"),
        ({"tensors": {"gain": {"stride": 0}}}, r"tensors\['gain'\]\.stride is 0, but must be a number from 1"),
        ({"tensors": {"gain": {"sections": [4, -4]}}}, "sections is .* whole numbers from 0 up"),
        ({"tensors": []}, "tensors is .* an object"),
        ({"rename": [{"name": "gain"}]}, r"rename\[0\]\.to is missing"),
        ({"tensors": {"gain": {"stride": 10**12}}}, "does not fit"),
        ({"tensors": {"gain": {"sections": [4, 4]}}}, "does not fit"),
        ({"tensors": {"gain": {"dim": 1}}}, "does not fit"),
        ({"rename": [{"name": "absent", "to": "gain"}]}, "absent"),
        ({"version": 2}, "version 2"),
    ],
)
def test_bad_hints_are_refused(lone_constant, hints, words):
    with pytest.raises(InputError, match=words):
        compare_records(*lone_constant[:2], hints=hints)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hints_file_opens_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "hints.json").write_text('{"version": 1,\r\n "tensors": {"*": {"stride": 2}}}', encoding=encoding)
    assert read_hints(tmp_path / "hints.json").for_tensor("any").stride == 2
