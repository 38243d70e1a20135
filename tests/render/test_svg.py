"""What the SVG says, read back out of it, is what the meaning says."""

import itertools
import re
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refshard as rs
from refshard import strategies
from refshard.layout.meaning import owned_indices, shard_of
from refshard.render.scene import rank_colour
from tests.render.svg_reading import elements, read_grids

# Elements, blocks, and panels of each. None has so many panels that some are left out.
SHAPES = st.one_of(
    strategies.shapes(max_dims=2),
    st.tuples(st.integers(33, 70)),
    st.tuples(st.integers(33, 50), st.integers(1, 9)),
    st.tuples(st.integers(1, 7), st.integers(1, 5), st.sampled_from([2, 5, 35])),
)


def owners_by_meaning(layout):
    owners = defaultdict(set)
    for rank in layout.mesh.members:
        for element in itertools.product(*(each.tolist() for each in owned_indices(layout, rank))):
            owners[element].add(rank)
    return owners


def names(label, owners):
    """Whether a label lists just these ranks; or, cut short, one of many."""
    listed = set(map(int, re.findall(r"\d+", label)))
    return listed < owners and len(owners) > 4 if "…" in label else listed == owners


@settings(max_examples=150)
@given(SHAPES.flatmap(lambda shape: strategies.layouts(shape=shape)))
def test_the_map_names_each_elements_owners_once(layout):
    owners = owners_by_meaning(layout)
    for cell in (cell for grid in read_grids(layout.to_svg()) if grid.rank is None for cell in grid.cells):
        assert cell.colour == rank_colour(int(re.match(r"\d+", cell.text)[0]))
        assert cell.box == (",".join(f"{span.start}:{span.stop}" for span in cell.indices) or "()")
        for element in elements(cell):
            assert names(cell.text, owners.pop(element)), (element, cell)
    assert not owners


@settings(max_examples=60)
@given(strategies.shapes(max_dims=2).flatmap(lambda shape: strategies.layouts(shape=shape)))
def test_each_ranks_panel_is_its_shard_in_local_order(layout):
    numbered = np.arange(layout.numel).reshape(layout.shape)
    panels = {grid.rank: grid for grid in read_grids(layout.to_svg()) if grid.rank is not None}
    assert set(panels) == set(layout.mesh.members)
    for rank, panel in panels.items():
        assert [int(cell.text) for cell in panel.cells] == shard_of(numbered, layout, rank).ravel().tolist()
        assert {cell.colour for cell in panel.cells} <= {rank_colour(rank)}


@settings(max_examples=60)
@given(SHAPES.flatmap(lambda shape: st.tuples(*[strategies.layouts(shape=shape, partial=False)] * 2)))
def test_the_overlay_names_each_elements_readers_and_writer(pair):
    saved, wanted = map(owners_by_meaning, pair)
    for cell in (cell for grid in read_grids(rs.plan_reads(*pair).to_svg()) for cell in grid.cells if "←" in cell.text):
        readers, writer = cell.text.split("←")
        for element in elements(cell):
            assert names(readers, wanted.pop(element)) and int(writer) == min(saved[element])
    assert not wanted


def test_terms_and_copies_are_told_apart():
    layout = rs.Layout((1,), rs.Mesh((2, 2)), "P(sum),R")
    assert read_grids(layout.to_svg())[0].cells[0].text == "0+2,1+3"


def test_an_array_shows_its_values_and_empty_shards():
    array = rs.distribute(np.array([0.5, -2, 1e9], "bfloat16"), rs.Mesh(4), "S(0)")
    panels = [grid for grid in read_grids(array._repr_svg_()) if grid.rank is not None]
    assert [[cell.text for cell in panel.cells] for panel in panels] == [["0.5"], ["-2"], ["9.982e+08"], []]
    assert ">empty<" in array.to_svg()


@pytest.mark.parametrize(("mesh", "placements"), [("32x32", "S(0),S(1)"), ("1024", "S(0)"), ("128x8", "SS(0,8),S(0)")])
def test_a_thousand_ranks_are_all_drawn_in_a_small_file(mesh, placements):
    layout = rs.Layout((128256, 4096), rs.parse_mesh(mesh), placements)
    svg = layout.to_svg()
    drawn = {int(cell.text): cell.indices for grid in read_grids(svg) if grid.rank is None for cell in grid.cells}
    held = {rank: layout.runs(rank) for rank in np.flatnonzero(layout.local_numels).tolist()}
    assert drawn == {rank: [runs[0] for runs in dims] for rank, dims in held.items()}
    assert len(svg.encode()) < 2_000_000


def test_the_middle_is_left_out_of_what_cannot_be_drawn_whole():
    layout = rs.Layout((10**12 + 1,), rs.Mesh(2), "SS(0,1000000000)")
    cells = [cell for grid in read_grids(layout.to_svg()) if grid.rank is None for cell in grid.cells]
    assert (cells[0].indices[0].start, cells[-1].indices[0].stop) == (0, 10**12 + 1)
    assert len(cells) < 40 and ">…<" in layout.to_svg()
    assert all(layout.trace_element(cell.indices[0][-1]).ranks == (int(cell.text),) for cell in cells)


def test_mesh_names_stay_text():
    mesh = rs.Mesh((2, 2), names=("<b>&\"'", "\x1b[2J\ud800"))
    svg = rs.plan_redistribute(rs.Layout((4,), mesh, "S(0),S(0)"), rs.Layout((4,), mesh, "R,R")).to_svg()
    assert read_grids(svg.encode()) and "<b>" not in svg and "&lt;b&gt;&amp;" in svg
