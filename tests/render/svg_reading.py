"""Reads a picture as a person does: by the text in it and where that text stands."""

import itertools
import re
from typing import NamedTuple
from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


class ReadCell(NamedTuple):
    text: str
    indices: list[range]
    """From the panel's title and the labels beside and above the cell."""
    colour: str
    box: str


class ReadGrid(NamedTuple):
    title: str
    rank: int | None
    cells: list[ReadCell]


def _span(label):
    start, _, stop = label.partition(":")
    return range(int(start), int(stop or int(start) + 1))


def _labels(grid, kind, axis):
    """The labels of rows or columns, by position. A range on two lines is joined."""
    labels = {}
    for text in grid.iter(f"{SVG}text"):
        if kind in text.get("class", "").split():
            labels[text.get(axis)] = labels.get(text.get(axis), "") + text.text.rpartition(") ")[2].strip()
    return labels


def _read_grid(grid):
    title = " ".join(text.text for text in grid.iter(f"{SVG}text") if text.get("class") == "ink")
    panel = re.search(r"\[([\d:, ]*), :, :\]", title)
    rows, columns, cells = _labels(grid, "row", "y"), _labels(grid, "column", "x"), []
    for cell in grid.iterfind(f".//{SVG}g[@data-box]"):
        text = cell.find(f"{SVG}text")
        labels = [*(panel[1].split(", ") if panel else ()), rows.get(text.get("y")), columns.get(text.get("x"))]
        indices = [_span(label) for label in labels if label]
        cells.append(ReadCell(text.text, indices, cell.find(f"{SVG}rect").get("fill"), cell.get("data-box")))
    rank = grid.get("data-rank")
    return ReadGrid(title, rank and int(rank), cells)


def read_grids(svg):
    return [_read_grid(grid) for grid in ElementTree.fromstring(svg).iterfind(f".//{SVG}g[@class='grid']")]


def elements(cell):
    return itertools.product(*cell.indices)
