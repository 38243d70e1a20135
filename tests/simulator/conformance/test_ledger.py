"""Each entry's pinned case shows its symptom just on the listed releases, and no other wrong result is excused."""

import ast
import dataclasses
import re
import sys

import numpy as np
import pytest

from refshard import Layout, Mesh
from refshard.cases.layouts import RedistributeCase
from refshard.cases.ops import OpCase, OpGradientCase
from refshard.defects import Failure, LayoutCase, ReadsCase, get_defect, ledger
from refshard.defects.training.entry import RELEASES
from refshard_sim.conformance.area import run_case
from refshard_sim.conformance.areas import get_area
from refshard_sim.conformance.runner import installed_release
from refshard_sim.conformance.values import source_shards
from tests.reproducers import run_reproducer

EVERY_ENTRY = pytest.mark.parametrize("defect", ledger(), ids=lambda defect: defect.id)
QUICK_TRAINING = ("sequence-parallel-unfreezes", "v-schedule-evaluation")


def marks_of(defect):
    """Most cases of training end in an error, which costs new ranks."""
    if defect.area != "training":
        return []
    is_old = pytest.mark.skipif(installed_release().name not in RELEASES, reason="the area needs a newer torch")
    return [is_old] if defect.id in QUICK_TRAINING else [is_old, pytest.mark.long]


WRONG_VALUES = (Failure.WRONG_DATA, Failure.WRONG_METADATA, Failure.WRONG_STRIDES, Failure.WRONG_TIE)


def spoilt(value):
    """`value` with every number in it changed, also in the text that stands for a tensor."""
    if isinstance(value, dict):
        return type(value)((key, spoilt(entry)) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return type(value)(map(spoilt, value or [0]))
    if isinstance(value, str):
        return re.sub(r"\d+", lambda number: str(int(number[0]) + 7), value)
    if isinstance(value, bool) or (isinstance(value, np.ndarray) and value.dtype == bool):
        return value ^ True
    if isinstance(value, np.ndarray):
        return np.asarray(np.nan_to_num(value) + 7 if value.size else [7], value.dtype)
    return value + 7 if isinstance(value, int | float) else 7


@pytest.mark.parametrize("defect", [pytest.param(each, marks=marks_of(each), id=each.id) for each in ledger()])
def test_the_pinned_case_shows_the_symptom_on_the_listed_releases_and_nothing_else_passes_for_it(defect, worlds):
    release = installed_release()
    check = run_case(get_area(defect.area), defect.pinned, worlds, release)
    shown = [each.seen for each in check.mismatches if defect in check.excuses(each)]
    assert not check.unexcused
    assert bool(shown) == (release.name in defect.releases)
    for seen in shown:
        if seen.failure in WRONG_VALUES:
            assert not defect.explains(dataclasses.replace(seen, actual=spoilt(list(seen.actual))))
        elif seen.failure in (Failure.ERROR, Failure.HANG) and not seen.replay.buffers_differ:
            assert not defect.explains(dataclasses.replace(seen, report="RuntimeError: something else"))


@EVERY_ENTRY
def test_every_kind_of_failure_has_a_symptom(defect):
    assert bool(defect.error_pattern) == (Failure.ERROR in defect.failures)
    assert bool(defect.symptom) == (defect.failures != (Failure.ERROR,))


def redistribute(mesh, src, dst, dtype="float32"):
    return "redistribute", RedistributeCase(Layout((2,), mesh, src), Layout((2,), mesh, dst), dtype)


def op(name, mesh, *tensors, **fields):
    return "ops", OpCase(name, tuple(Layout(shape, mesh, placements) for shape, placements in tensors), **fields)


@pytest.mark.parametrize(
    ("area", "case"),
    [
        redistribute(Mesh((2, 1)).flatten(), "P(sum),P(avg)", "R,R"),
        redistribute(Mesh((1, 2)), "P(avg),P(sum)", "R,R"),
        redistribute(Mesh(ranks=[1, 0]), "P(sum)", "R"),
        op("add", Mesh(2), ((4,), "P(sum)"), ((4,), "S(0)"), dtype="int64"),
        op("add_", Mesh(2), ((4,), "R"), ((4,), "P(sum)"), dtype="int64"),
        op("fill_", Mesh(2), ((0,), "P(sum)"), argument=2),
        op("setitem", Mesh(2), ((2,), "S(0)"), dim=(0,), argument=(0, 2)),
    ],
)
def test_no_entry_matches_a_near_miss_that_torch_gets_right(area, case, worlds):
    check = run_case(get_area(area), case, worlds, installed_release())
    assert bool(check.defects) == bool(check.mismatches)


@pytest.mark.parametrize(
    ("area", "case"),
    [
        ("layout", LayoutCase(Layout((1, 7, 4), Mesh((2, 3)), "S(2)[1],S(2)[0]"))),
        ("reads", ReadsCase(*(Layout((13,), Mesh((2, 2)), each) for each in ("R,S(0)", "SS(0,2),SS(0,2)")))),
        (
            "gradients",
            OpGradientCase(
                OpCase("tanh", (Layout((2, 3), Mesh((2, 2)), "R,P(sum)"),), "float64"),
                Layout((2, 3), Mesh((2, 2)), "R,R"),
            ),
        ),
    ],
    ids=["strides beside empty shards", "a box longer than its shard", "a saturated tanh"],
)
def test_a_rare_case_is_agreed_on_or_explained(area, case, worlds):
    assert not run_case(get_area(area), case, worlds, installed_release()).unexcused


def test_an_average_over_one_rank_divides_the_sum_that_it_is_merged_with(worlds):
    area, case = redistribute(Mesh((1, 1, 3)).flatten(), "P(sum),P(avg),P(sum)", "P(sum),R,R")
    check = run_case(get_area(area), case, worlds, installed_release())
    assert (check.verdict, [each.id for each in check.defects]) == ("known", ["merged-one-rank-average"])
    terms = source_shards(case.src, case.dst, case.dtype)
    assert np.array_equal(3 * check.mismatches[0].seen.actual[0], sum(terms.values()))


@EVERY_ENTRY
def test_the_reproducer_imports_only_torch_and_the_standard_library(defect, cli):
    nodes = list(ast.walk(ast.parse(cli("defects", defect.id, "--reproducer").stdout)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}


@pytest.mark.long
def test_a_reproducer_runs_by_itself_and_shows_the_wrong_shard():
    status, output = run_reproducer(get_defect("unsorted-mesh-collective"))
    assert status != 0 and "expected ((2,), [1.0, 2.0]), got ((2,), [2.0, 1.0])" in output
