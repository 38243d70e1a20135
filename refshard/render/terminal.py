"""Draws a picture in characters. Colour only repeats what the labels and lines say."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from refshard.render.scene import CellGrid, Edge, Frame, rank_colour
from refshard.text import printable

_GUTTER = 2
_HORIZONTAL = {Edge.THIN: "─", Edge.HEAVY: "━"}
_VERTICAL = {Edge.NONE: "", Edge.THIN: "│", Edge.HEAVY: "┃"}
# A rule's left end, its crossing with a thin and a heavy line, and its right end.
_TOP, _BOTTOM = "┌┬┰┐", "└┴┸┘"
_RULES = {Edge.THIN: "├┼╂┤", Edge.HEAVY: "┝┿╋┥"}


def draw_frames(frames: Sequence[Frame], width: int) -> Text:
    """The frames one under another, in lines of at most `width` characters."""
    paragraphs = []
    for frame in frames:
        if frame.title:
            paragraphs.append([Text(line, style="bold") for line in _wrapped(frame.title, width)])
        for section in frame.sections:
            blocks = [_draw_grid(strip, width) for grid in section.grids for strip in _folded(grid, width)]
            paragraphs.append([*map(Text, _wrapped(section.caption, width)), *_flowed(blocks, width)])
    for line in itertools.chain(*paragraphs):
        line.rstrip()
    return Text("\n\n").join(Text("\n").join(lines) for lines in paragraphs)


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(printable(text), width, break_on_hyphens=False)


def _style(rank: int) -> str:
    return f"#000000 on {rank_colour(rank)}"


def _column_widths(grid: CellGrid) -> list[int]:
    return [length + 2 for length in grid.column_lengths()]


def _grid_width(grid: CellGrid) -> int:
    lines = sum(bool(tick.edge) for tick in grid.columns[1:]) + 2
    return max(map(len, grid.row_heads())) + sum(_column_widths(grid)) + lines


def _folded(grid: CellGrid, width: int) -> list[CellGrid]:
    """The grid in as few strips as fit the width."""
    strips = [grid]
    for columns in range(len(grid.columns), 0, -1):
        strips = list(grid.strips(len(grid.rows), columns))
        if max(map(_grid_width, strips)) <= width:
            break
    return strips


def _flowed(blocks: list[list[Text]], width: int) -> list[Text]:
    """Blocks of lines side by side, starting a new row when one is full."""
    rows: list[list[tuple[int, list[Text]]]] = []
    used = width
    for block in blocks:
        block_width = max(map(len, block)) + _GUTTER
        if used + block_width > width + _GUTTER:
            rows.append([])
            used = 0
        rows[-1].append((block_width, block))
        used += block_width
    lines = []
    for row in rows:
        for parts in itertools.zip_longest(*(block for _, block in row), fillvalue=Text()):
            lines.append(Text().join(part + " " * (size - len(part)) for (size, _), part in zip(row, parts)))
    return lines


def _draw_grid(grid: CellGrid, width: int) -> list[Text]:
    style = "" if grid.rank is None else _style(grid.rank)
    lines = [Text.assemble((line, style)) for line in _wrapped(grid.title, width)]
    if not grid.cells:
        return [*lines, Text("(empty)")]
    heads, widths = grid.row_heads(), _column_widths(grid)
    margin = max(map(len, heads))
    edges = [Edge.NONE, *(tick.edge for tick in grid.columns[1:])]

    def rule(corners: str, dash: str) -> Text:
        spans = ((corners[edge] if edge else "") + dash * width for edge, width in zip(edges, widths))
        return Text(" " * margin + corners[0] + "".join(spans) + corners[3])

    lines += [Text(" " * (margin + 1) + line) for line in _column_heads(grid, edges, widths)]
    lines.append(rule(_TOP, "─"))
    for place, (head, tick, cells) in enumerate(zip(heads, grid.rows, grid.cells)):
        if place and tick.edge:
            lines.append(rule(_RULES[tick.edge], _HORIZONTAL[tick.edge]))
        line = Text(f"{head:>{margin}}│")
        for edge, cell, cell_width in zip(edges, cells, widths):
            line.append(_VERTICAL[edge]).append(
                _fitted(cell.text, cell_width), _style(cell.ranks[0]) if cell.ranks else ""
            )
        lines.append(line.append("│"))
    return [*lines, rule(_BOTTOM, "─")]


def _column_heads(grid: CellGrid, edges: list[Edge], widths: list[int]) -> Iterator[str]:
    notes = ""
    for place, note in grid.column_notes().items():
        notes = notes.ljust(1 + sum(widths[:place]) + sum(map(bool, edges[: place + 1]))) + note
    if notes:
        yield notes
    for labels in grid.column_heads():
        yield "".join(
            (" " if edge else "") + _fitted(label, width) for edge, label, width in zip(edges, labels, widths)
        )


def _fitted(text: str, width: int) -> str:
    return f"{text:>{width - 1}} "
