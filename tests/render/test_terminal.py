import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refshard as rs
from refshard import strategies
from tests.render.plans import plans

LAYOUT = ("layout", "5x3", "--mesh", "4", "--placements", "S(0)")
ESCAPE = re.compile(r"\x1b\[[\d;]*m")


@settings(max_examples=60)
@given(st.one_of(strategies.layouts(), plans()), st.sampled_from([60, 80]))
def test_no_line_is_wider_than_the_terminal(value, width):
    assert max(map(len, value.to_text(width=width).splitlines())) <= width


@pytest.mark.parametrize("shape", ["128256x4096", "4096", "8x4096x128x128", "1000000000000x1000000"])
def test_huge_tensors_stay_short_and_narrow(shape):
    mesh = rs.Mesh((128, 8))
    src, dst = rs.Layout(shape, mesh, "S(0),S(-1)"), rs.Layout(shape, mesh, "SS(-1,8),S(0)")
    for value in (src, dst, rs.plan_reads(src, dst, dtype="int8")):
        lines = value.to_text().splitlines()
        assert len(lines) < 100 and max(map(len, lines)) <= 80


def test_colour_adds_nothing_that_a_pipe_lacks(cli, monkeypatch):
    piped = cli(*LAYOUT).stdout
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = cli(*LAYOUT).stdout
    assert "48;" in coloured and ESCAPE.sub("", coloured) == piped
    monkeypatch.setenv("NO_COLOR", "1")
    assert "48;" not in cli(*LAYOUT).stdout


def test_mesh_names_cannot_drive_the_terminal(cli):
    arguments = ("4", "--mesh", "\x1b[2J[red]a=2", "--from", "S(0)", "--to", "R", "--explain")
    for result in (cli("redistribute", *arguments), cli("redistribute", *arguments, "--element", "1")):
        assert "\x1b" not in result.stdout and r"\x1b[2J[red]a" in result.stdout
