"""From one list of bands per tensor dim to grids. Dims before the last two become panels."""

import itertools
import math
from collections.abc import Callable, Sequence

from refshard.render.bands import Band, BandKind
from refshard.render.scene import Cell, CellGrid, Edge, Room, Tick

CellMaker = Callable[[tuple[Band, ...]], Cell]


def shows_elements(shape: Sequence[int], most: int, room: Room) -> bool:
    """Whether a tensor is small enough to draw element by element."""
    *leading, rows, columns = (1, 1, *shape)
    fits = rows <= room.element_rows and columns <= room.element_columns and math.prod(leading) <= room.panels
    return fits and 0 < math.prod(shape) <= most


def _label(band: Band, elements: bool) -> str:
    if band.kind is BandKind.GAP:
        return "…"
    if band.kind is BandKind.PADDING:
        return "" if elements else f"pad {band.size}"
    return str(band.start) if elements else f"{band.start}:{band.stop}"


def _ticks(bands: Sequence[Band], elements: bool) -> list[Tick]:
    ticks = []
    for previous, band in zip([None, *bands], bands):
        is_new_sender = band.sender is not None and (previous is None or previous.sender != band.sender)
        edge = Edge.THIN if previous and previous.kind is BandKind.GAP else Edge.NONE
        note = f"from {band.sender}" if is_new_sender else ""
        ticks.append(Tick(_label(band, elements), max(band.edge, edge), note, 0 if elements else band.size))
    return ticks


def _cell(bands: tuple[Band, ...], cell_of: CellMaker, elements: bool) -> Cell:
    kinds = {band.kind for band in bands}
    if BandKind.GAP in kinds:
        return Cell("…")
    if BandKind.PADDING in kinds:
        return Cell("·" if elements else "pad", tip="padding", is_padding=True)
    cell = cell_of(bands)
    where = ", ".join(_label(band, elements) for band in bands)
    return cell._replace(
        box=",".join(f"{band.start}:{band.stop}" for band in bands) or "()", tip=f"[{where}] {cell.tip}"
    )


def tensor_grids(
    title: str, dims: Sequence[Sequence[Band]], cell_of: CellMaker, *, elements: bool, panels: int
) -> list[CellGrid]:
    """At most `panels` grids, with a cell for each choice of one band per dim. A vector is one row."""
    if not all(dims):
        return [CellGrid(title)]
    leading = [[band for band in bands if band.kind is not BandKind.GAP] for bands in dims[:-2]]
    count = math.prod(map(len, leading))
    chosen = list(itertools.islice(itertools.product(*leading), panels))
    if count > panels:
        chosen[-1] = tuple(bands[-1] for bands in leading)
    is_cut_short = count > panels or any(len(kept) < len(bands) for kept, bands in zip(leading, dims))
    row_bands: list[tuple[Band, ...]] = [(band,) for band in dims[-2]] if len(dims) > 1 else [()]
    column_bands: list[tuple[Band, ...]] = [(band,) for band in dims[-1]] if dims else [()]
    rows = _ticks(dims[-2], elements) if len(dims) > 1 else [Tick("")]
    columns = _ticks(dims[-1], elements) if dims else [Tick("")]
    grids = []
    for panel in chosen:
        cells = [[_cell((*panel, *row, *column), cell_of, elements) for column in column_bands] for row in row_bands]
        skipped = " (some panels left out)" if is_cut_short and panel is chosen[-1] else ""
        grids.append(CellGrid(f"{title} {_panel_name(panel, elements)}{skipped}".strip(), rows, columns, cells))
    return grids


def _panel_name(panel: tuple[Band, ...], elements: bool) -> str:
    senders = "".join(f" from {band.sender}" for band in panel if band.sender is not None)
    return f"[{', '.join(_label(band, elements) or 'pad' for band in panel)}, :, :]{senders}" if panel else ""
