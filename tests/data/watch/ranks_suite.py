"""A user's test file, most of which fails on purpose. tests/simulator/testing/test_ranked.py reads the results."""

import os
import threading
import time
import unittest
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from refshard_sim.testing import ranks

UNPICKLABLE = threading.Lock()
SETTING = "original"


def rank():
    return int(os.environ["RANK"])


def barrier():
    __import__("torch").distributed.barrier()


def check_in_helper(values):
    assert values == [0, 1, 2]


@pytest.fixture
def flavour(monkeypatch):
    monkeypatch.setenv("FLAVOUR", "mint")
    return {"size": 3}


@pytest.mark.parametrize("number", [1, 2])
@ranks(2)
def test_arguments(number, flavour, tmp_path):
    with UNPICKLABLE:
        (tmp_path / str(rank())).touch()
    barrier()
    assert len(list(tmp_path.iterdir())) == 2 and flavour["size"] > number and os.environ["FLAVOUR"] == "mint"


@ranks(2)
def test_one_rank_fails():
    print("hello from", rank())
    doubled = rank() * 2
    assert doubled == 0
    barrier()


@ranks(2)
def test_all_fail_alike():
    check_in_helper([0, 1, 7])


@ranks(2, timeout=3)
def test_hangs():
    if rank():
        time.sleep(600)
    barrier()


@ranks(2)
def test_after_the_hang(monkeypatch):
    monkeypatch.setitem(globals(), "SETTING", "patched")
    barrier()


@ranks(2)
def test_nothing_leaks():
    assert SETTING == "original" and "FLAVOUR" not in os.environ


@ranks(2)
def test_exits():
    raise SystemExit(0)


@ranks(2)
def test_skips_on_one_rank():
    if rank():
        pytest.skip("not today")
    barrier()


@ranks(2)
def test_skips_on_one_rank_and_fails_on_the_other():
    pytest.skip("not today") if rank() else pytest.fail("broken")


@ranks(2)
def test_calls_xfail():
    pytest.xfail("later")


@pytest.mark.xfail(raises=KeyError, strict=True)
@ranks(2)
def test_expected_error():
    raise KeyError("k")


@pytest.mark.xfail(raises=KeyError)
@ranks(2)
def test_unexpected_error():
    raise ValueError("v")


@settings(max_examples=20, derandomize=True, database=None, deadline=1)
@given(st.integers(0, 100))
@ranks(2)
def test_given(number):
    assume(number % 2)
    time.sleep(0.005)
    assert number % 2


@ranks(2)
@settings(derandomize=True, database=None)
@given(st.integers(0, 1000))
def test_shrinks(number):
    assert number < 17 or rank() == 0


@ranks(2)
def test_runner_fixture(capsys):
    pass


@pytest.mark.parametrize("stream", [(n for n in range(3))])
@ranks(2)
def test_unpicklable_argument(stream):
    pass


@ranks(2)
@mock.patch("os.getlogin", lambda: "nobody")
def test_under_another_decorator():
    with UNPICKLABLE:
        assert os.getlogin() == "nobody"


class TestMethods:
    size = 2

    @ranks(2)
    def test_method(self):
        assert int(os.environ["WORLD_SIZE"]) == self.size


class TestUnittest(unittest.TestCase):
    def setUp(self):
        self.size = 2

    @ranks(2)
    def test_case(self):
        self.assertEqual(rank() + self.size, 2)
