"""What a picture is made of, before a medium draws it. The terminal, SVG and the web page all draw these."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

# Pale enough for black text, so they read on any background. Their number is prime, so that ranks a power of two
# apart, which a mesh makes neighbours, differ.
_PALETTE = (
    "#9ecbff", "#ffc680", "#a5e3a5", "#ffadad", "#d4bbff", "#f2e782",
    "#8fe3dc", "#ffb8e6", "#d9c2a3", "#c9e87d", "#c2cbe0",
)  # fmt: skip
_MOST_ONE_LINE_HEADS = 6


def rank_colour(rank: int) -> str:
    """The colour that a rank has in every picture."""
    return _PALETTE[rank % len(_PALETTE)]


class Edge(enum.IntEnum):
    """The line before a row or column."""

    NONE = 0
    THIN = 1
    HEAVY = 2


class Tick(NamedTuple):
    """The head of a row or column."""

    label: str
    edge: Edge = Edge.NONE
    note: str = ""
    size: int = 0
    """How many indices a block stands for; 0 where all are drawn alike."""


class Cell(NamedTuple):
    """An element, a block of them, or an entry of a matrix."""

    text: str
    ranks: tuple[int, ...] = ()
    """Whose it is. The first gives the colour."""
    box: str = ""
    """The global indices that it shows, as `4:5,2:3`."""
    tip: str = ""
    is_padding: bool = False


@dataclass(frozen=True)
class CellGrid:
    """A labelled table of cells. With no cells it is drawn as an empty shard."""

    title: str
    rows: Sequence[Tick] = ()
    columns: Sequence[Tick] = ()
    cells: Sequence[Sequence[Cell]] = ()
    rank: int | None = None
    """The rank whose buffer this is."""
    is_partial: bool = False

    def row_heads(self) -> list[str]:
        """The text left of each row."""
        width = max(len(tick.label) for tick in self.rows)
        return [f"({tick.note}) {tick.label:>{width}}" if tick.note else tick.label for tick in self.rows]

    def column_heads(self) -> list[list[str]]:
        """The lines of labels above the columns. Many ranges take two lines each, to keep their columns narrow."""
        labels = [tick.label for tick in self.columns]
        if len(labels) <= _MOST_ONE_LINE_HEADS or max(map(len, labels)) <= 5:
            return [labels] if any(labels) else []
        parts = [label.rpartition(":") for label in labels]
        return [[start + colon for start, colon, _ in parts], [stop for _, _, stop in parts]]

    def column_notes(self) -> dict[int, str]:
        """Text that starts above a column, and runs on over the next ones."""
        return {place: tick.note for place, tick in enumerate(self.columns) if tick.note}

    def column_lengths(self) -> list[int]:
        """How many characters each column needs, given at least one between columns."""
        lines = [*self.column_heads(), *([cell.text for cell in row] for row in self.cells)]
        lengths, notes = [max(map(len, column)) for column in zip(*lines)], self.column_notes()
        for start, stop in itertools.pairwise([*notes, len(lengths)]):
            lengths[stop - 1] += max(len(notes[start]) - sum(lengths[start:stop]) - (stop - start - 1), 0)
        return lengths

    def strips(self, most_rows: int, most_columns: int) -> Iterator["CellGrid"]:
        """This grid folded into parts of at most that size."""
        if not self.cells:
            yield self
        for top in range(0, len(self.rows), most_rows):
            for left in range(0, len(self.columns), most_columns):
                rows, columns = slice(top, top + most_rows), slice(left, left + most_columns)
                yield replace(
                    self,
                    title="(continued)" if top or left else self.title,
                    rows=self.rows[rows],
                    columns=self.columns[columns],
                    cells=[row[columns] for row in self.cells[rows]],
                )


class Section(NamedTuple):
    """Grids that stand side by side under a caption."""

    caption: str
    grids: Sequence[CellGrid] = ()


class Frame(NamedTuple):
    """What the web page shows at one time: one step of a plan."""

    title: str
    sections: Sequence[Section]


class Picture(NamedTuple):
    title: str
    frames: Sequence[Frame]


class Room(NamedTuple):
    """How much a medium can show. Past these counts, elements become blocks and the middle blocks are left out."""

    map_elements: int
    buffer_elements: int
    element_rows: int
    element_columns: int
    map_blocks: int
    map_cells: int
    buffer_blocks: int
    panels: int
    ranks: int
    is_brief: bool
    """Whether to leave out what the command's tables already say."""


TERMINAL = Room(
    map_elements=192, buffer_elements=48, element_rows=16, element_columns=16,
    map_blocks=8, map_cells=128, buffer_blocks=6, panels=4, ranks=8, is_brief=True,
)  # fmt: skip
PAGE = Room(
    map_elements=512, buffer_elements=512, element_rows=32, element_columns=32,
    map_blocks=1024, map_cells=4096, buffer_blocks=10, panels=8, ranks=16, is_brief=False,
)  # fmt: skip
