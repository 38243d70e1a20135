"""Draws a picture as SVG. Text is monospaced, so its width is known and labels are given room that they fit."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from rich.cells import cell_len

from refshard.render.scene import Cell, CellGrid, Edge, Frame, Picture, Section, Tick, rank_colour
from refshard.text import printable

# In pixels. No common monospaced font is wider than _CHAR at 12px.
_CHAR, _LINE, _CELL, _MARGIN, _GUTTER, _STRIPE = 7.4, 16, 22, 16, 22, 5
_LEAST_WIDTH, _USUAL_WIDTH, _MOST_WIDTH = 230, 840, 1900
_MOST_ROWS = 64
_FEW_BLOCKS = 8
_INK = "#1f2328"

# The picture brings its own background, so it reads on a page of either kind. Rules are scoped for notebooks.
_STYLE = (
    ".refshard{font:12px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;--paper:#fff;--ink:#1f2328;"
    "--soft:#59636e}"
    "@media(prefers-color-scheme:dark){.refshard{--paper:#0d1117;--ink:#e6edf3;--soft:#9ba5b0}}"
    ".refshard .paper{fill:var(--paper)}.refshard .ink{fill:var(--ink)}.refshard .soft{fill:var(--soft)}"
    ".refshard .rule{stroke:var(--soft)}.refshard text{white-space:pre}"
)


class _Block(NamedTuple):
    """Markup with its top left corner at the origin."""

    width: float
    height: float
    markup: str


def _text_width(text: str) -> float:
    return cell_len(text) * _CHAR


def _text(x: float, y: float, text: str, attributes: str) -> str:
    """One line, centred on `y`."""
    return f'<text x="{x:g}" y="{y + 4:g}" {attributes}>{escape(text)}</text>' if text else ""


def _box(x: float, y: float, width: float, height: float, attributes: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" {attributes}/>'


def _placed(block: _Block, x: float, y: float) -> str:
    return f'<g transform="translate({x:g},{y:g})">{block.markup}</g>\n'


def _paragraph(text: str, width: float, attributes: str = 'class="ink"') -> _Block:
    lines = textwrap.wrap(printable(text), int(width / _CHAR), break_on_hyphens=False)
    markup = "".join(_text(0, (place + 0.5) * _LINE, line, attributes) for place, line in enumerate(lines))
    return _Block(max(map(_text_width, lines), default=0), len(lines) * _LINE, markup)


def _stacked(blocks: Sequence[_Block], gap: int) -> _Block:
    kept = [block for block in blocks if block.height]
    tops = [0, *itertools.accumulate(block.height + gap for block in kept)]
    markup = "".join(_placed(block, 0, top) for block, top in zip(kept, tops))
    return _Block(max((block.width for block in kept), default=0), max(tops[-1] - gap, 0), markup)


def _flowed(blocks: Sequence[_Block], width: float, gutter: int = _GUTTER) -> _Block:
    """Blocks side by side, starting a new row when one is full."""
    rows: list[_Block] = []
    for block in blocks:
        if rows and rows[-1].width + gutter + block.width <= width:
            row = rows.pop()
            left = math.ceil(row.width) + gutter
            rows.append(_Block(left + block.width, max(row.height, block.height), row.markup + _placed(block, left, 0)))
        else:
            rows.append(block)
    return _stacked(rows, gutter // 2)


def _stops(start: int, least: Sequence[int], ticks: Sequence[Tick], stretch: int) -> list[int]:
    """Where each row or column begins and the last ends. Of a few blocks, the longer are drawn longer."""
    longest = max(tick.size for tick in ticks)
    extras = [stretch * tick.size // longest if longest and len(ticks) <= _FEW_BLOCKS else 0 for tick in ticks]
    return list(itertools.accumulate((size + extra for size, extra in zip(least, extras)), initial=start))


def _column_widths(grid: CellGrid) -> list[int]:
    longest = max(len(cell.text) for row in grid.cells for cell in row)
    return [max(math.ceil(max(length, longest) * _CHAR) + 8, _CELL) for length in grid.column_lengths()]


def _cell(cell: Cell, x: int, y: int, width: int, height: int) -> str:
    parts = [f"<title>{escape(cell.tip.strip())}</title>"] if cell.tip else []
    if cell.ranks:
        parts.append(_box(x, y, width, height, f'fill="{rank_colour(cell.ranks[0])}"'))
    for place, rank in enumerate(cell.ranks[1:]):
        stripe = width / (len(cell.ranks) - 1)
        parts.append(_box(x + place * stripe, y + height - _STRIPE, stripe, _STRIPE, f'fill="{rank_colour(rank)}"'))
    if cell.is_padding:
        parts.append(_box(x, y, width, height, 'fill="#8c959f" opacity=".25"'))
    parts.append(_text(x + width / 2, y + height / 2, cell.text, f'fill="{_INK}"' if cell.ranks else 'class="soft"'))
    role = f' data-box="{cell.box}"' if cell.box else ' class="padding"' if cell.is_padding else ""
    return f"<g{role}>{''.join(parts)}</g>"


def _rules(grid: CellGrid, xs: list[int], ys: list[int]) -> Iterator[str]:
    looks = {
        Edge.NONE: 'stroke="#6e7781" opacity=".3"',
        Edge.THIN: 'stroke="#57606a" stroke-width="1.2"',
        Edge.HEAVY: 'stroke="#32383f" stroke-width="4"',
    }
    for edge, look in looks.items():
        across = [f"M{xs[0]} {y}H{xs[-1]}" for y, tick in zip(ys[1:], grid.rows[1:]) if tick.edge is edge]
        down = [f"M{x} {ys[0]}V{ys[-1]}" for x, tick in zip(xs[1:], grid.columns[1:]) if tick.edge is edge]
        if across or down:
            yield f'<path d="{"".join(across + down)}" {look} pointer-events="none"/>'
    yield _outline(xs[0], ys[0], xs[-1] - xs[0], ys[-1] - ys[0], dashed=grid.is_partial)


def _outline(x: int, y: int, width: int, height: int, *, dashed: bool) -> str:
    look = 'fill="none" class="rule" stroke="#59636e" stroke-width="1.5"' + (
        ' stroke-dasharray="4 3"' if dashed else ""
    )
    return _box(x, y, width, height, look)


def _table(grid: CellGrid) -> _Block:
    if not grid.cells:
        label = _text(32, _CELL / 2, "empty", 'class="soft" text-anchor="middle"')
        return _Block(64, _CELL, _outline(0, 0, 64, _CELL, dashed=True) + label)
    heads, lines, notes = grid.row_heads(), grid.column_heads(), grid.column_notes()
    left = math.ceil(max(map(_text_width, heads))) + 6 * any(heads)
    xs = _stops(left, _column_widths(grid), grid.columns, 36)
    ys = _stops((len(lines) + bool(notes)) * _LINE, [_CELL] * len(heads), grid.rows, 16)
    columns, rows = list(itertools.pairwise(xs)), list(itertools.pairwise(ys))
    parts = [
        _text(left - 6, sum(row) / 2, head, 'class="soft row" text-anchor="end"') for head, row in zip(heads, rows)
    ]
    parts += [
        _text(xs[place] + 3, _LINE / 2, note, 'class="soft" text-anchor="start"') for place, note in notes.items()
    ]
    for place, labels in enumerate(lines, bool(notes)):
        y = (place + 0.5) * _LINE - 1
        parts += [_text(sum(column) / 2, y, label, 'class="soft column"') for label, column in zip(labels, columns)]
    for (top, bottom), cells in zip(rows, grid.cells):
        parts += [_cell(cell, x, top, right - x, bottom - top) for (x, right), cell in zip(columns, cells)]
    return _Block(xs[-1], ys[-1], f'<g text-anchor="middle">{"".join([*parts, *_rules(grid, xs, ys)])}</g>')


def _grid(grid: CellGrid) -> _Block:
    title = _paragraph(grid.title, _USUAL_WIDTH)
    if grid.rank is not None:
        swatch = f'<rect y="3" width="10" height="10" rx="2" fill="{rank_colour(grid.rank)}"/>'
        title = _Block(title.width + 15, title.height, swatch + _placed(title, 15, 0))
    block = _stacked([title, _table(grid)], 2)
    rank = "" if grid.rank is None else f' data-rank="{grid.rank}"'
    return block._replace(markup=f'<g class="grid"{rank}>{block.markup}</g>')


def _section(section: Section) -> _Block:
    blocks = []
    is_long = any(len(grid.rows) > _MOST_ROWS for grid in section.grids)
    for grid in section.grids:
        most_columns = _MOST_WIDTH // max(_column_widths(grid)) if grid.cells else 1
        blocks += [_grid(strip) for strip in grid.strips(_MOST_ROWS, max(most_columns, 1))]
    width = max([_MOST_WIDTH if is_long else _USUAL_WIDTH, *(block.width for block in blocks)])
    grids = _flowed(blocks, width)
    caption = _paragraph(section.caption, min(max(grids.width, _LEAST_WIDTH, 2 * len(section.caption)), _USUAL_WIDTH))
    return _stacked([caption, grids], 8)


def _heading(text: str) -> _Block:
    return _paragraph(text, _USUAL_WIDTH, 'class="ink" font-weight="bold"')


def _frame(frame: Frame) -> _Block:
    return _stacked([_heading(frame.title), _flowed([*map(_section, frame.sections)], _USUAL_WIDTH, 2 * _GUTTER)], 12)


def _document(label: str, body: _Block) -> str:
    width, height = math.ceil(body.width) + 2 * _MARGIN, math.ceil(body.height) + 2 * _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="refshard" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" role="img" '
        f'aria-label="{escape(printable(label))}">\n<style>{_STYLE}</style>\n'
        f'<rect class="paper" width="{width}" height="{height}" rx="6" fill="#fff"/>\n'
        f"{_placed(body, _MARGIN, _MARGIN)}</svg>\n"
    )


def draw_picture(picture: Picture) -> str:
    """Every frame, one under another."""
    return _document(picture.title, _stacked([_heading(picture.title), *map(_frame, picture.frames)], 20))


def draw_frame(frame: Frame) -> str:
    """One frame, for the web page."""
    return _document(frame.title or "picture", _frame(frame))
