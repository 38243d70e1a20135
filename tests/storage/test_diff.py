import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from refshard.dtypes import DTYPES
from refshard.layout import Mesh
from refshard.layout.patterns import PlacementRules
from refshard.storage import open_checkpoint
from refshard.storage.records import payload
from refshard.storage.tools.comparing import DiffTolerance, compare_pieces, same_value
from refshard.storage.tools.diff import diff
from refshard.storage.tools.reshard import reshard
from tests.storage.samples import BASIC, DAMAGED

NAN, INF = math.nan, math.inf


def saved(path, **tensors):
    save_file(tensors, path.with_suffix(".safetensors"))
    return open_checkpoint(path.with_suffix(".safetensors"))


@pytest.mark.parametrize(
    ("a", "b", "dtypes", "tolerance", "error"),
    [
        (NAN, NAN, "float32", None, None),
        (0.0, -0.0, "bfloat16", None, 0),
        (0.0, -0.0, "bfloat16", DiffTolerance(), None),
        (NAN, 1, "float16", DiffTolerance(1, 1), INF),
        (1, INF, "float64", DiffTolerance(1, 1), INF),
        (INF, INF, "float32 float64", DiffTolerance(1, 0), None),
        (10, 8, "float8_e4m3fn", DiffTolerance(rtol=0.25), None),
        (8, 10, "float32", DiffTolerance(rtol=0.125, atol=0.5), 2),
        (2**62, 2**62 + 1, "int64", DiffTolerance(), 1),
        (-(2**63), 2**63 - 1, "int64", None, 2.0**64),
        (1, 255, "uint8", None, 254),
        (-1, 2**64 - 1, "int8 uint64", None, 2.0**64),
        (True, False, "bool", None, 1),
        (3j, 4, "complex128", None, 5),
        (1.001, 1.001, "bfloat16 float64", DiffTolerance(rtol=0.01), None),
    ],
)
def test_one_element(a, b, dtypes, tolerance, error):
    first, second = np.array(a, DTYPES[dtypes.split()[0]]), np.array(b, DTYPES[dtypes.split()[-1]])
    found = compare_pieces(first, [((), second)], tolerance)
    assert (found.count, found.largest_error) == (error is not None, error)


def test_the_first_index_is_global_whatever_order_the_chunks_come_in(tmp_path, monkeypatch):
    monkeypatch.setattr(payload, "BLOCK_BYTES", 16)
    changed = np.zeros((6, 8), np.float32)
    changed[4, 0], changed[1, 7], changed[5, 3] = 1, 2, -9
    reshard(saved(tmp_path / "b", w=changed), tmp_path / "columns", PlacementRules(Mesh(4), "S(1)"))
    [difference] = diff(saved(tmp_path / "a", w=changed * 0 + 0), open_checkpoint(tmp_path / "columns")).differences
    assert difference.message == (
        "w: 3 of 48 elements differ, first at [1, 7] (0.0 in A, 2.0 in B); largest error 9 at [5, 3]"
    )


def test_keys_shapes_dtypes_and_types(tmp_path):
    ones = np.ones(2, np.float32)
    a = saved(tmp_path / "a", same=ones, gone=ones, shape=ones, dtype=ones)
    b = saved(tmp_path / "b", same=ones, new=ones, shape=ones[None], dtype=ones.astype(np.int8))
    result = diff(a, b)
    kinds = {"gone": "only-in-a", "new": "only-in-b", "shape": "shape", "dtype": "dtype"}
    assert {found.key: found.kind for found in result.differences} == kinds and result.equal_keys == 1
    result = diff(saved(tmp_path / "c", step=ones), open_checkpoint(BASIC).matching(["step", "run"]))
    assert [found.kind for found in result.differences] == ["type"] and result.not_compared == ["run"]


def test_damage_names_its_side():
    good, bad = open_checkpoint(BASIC), open_checkpoint(DAMAGED / "flip-bit")
    assert [found.message[:19] for found in diff(bad, good).differences] == ["A is damaged: w.row"]
    assert [found.message[:19] for found in diff(good, bad).differences] == ["B is damaged: w.row"]


def test_plain_values():
    assert same_value({"a": [NAN, (1,)], "b": 2}, {"b": 2, "a": [NAN, (1,)]})
    assert same_value([0.1], [0.1001], DiffTolerance(atol=0.01)) and not same_value([0.1], [0.1001])
    for a, b in [(1, True), ([1], (1,)), ([1], [1, 1]), ({"a": 1}, {"b": 1}), (np.ones(2), np.ones(3))]:
        assert not same_value(a, b)
