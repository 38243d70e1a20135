"""What `layout`, `redistribute` and `reads` print alike: tables over ranks, warnings and parts of their JSON."""

import shutil
import textwrap
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from refshard.cli.output import print_table
from refshard.defects import Defect
from refshard.dtypes import IntArray
from refshard.layout import Mesh
from refshard.render.wording import Passage, defect_warnings, format_passages
from refshard.text import counted, printable

_MOST_ROWS = 16
_FIRST_ROWS, _LAST_ROWS = 6, 2


def _text_width() -> int:
    """Where to wrap prose."""
    return min(shutil.get_terminal_size().columns, 100)


def say(text: str, indent: str = "") -> None:
    """Print a paragraph, wrapped to the terminal."""
    print(textwrap.fill(printable(text), _text_width(), subsequent_indent=indent, break_on_hyphens=False))


def _shown_ranks(ranks: IntArray, notable: Sequence[IntArray]) -> list[int]:
    """All of a few ranks. Of many, the first, the last, and the extremes of each `notable` column."""
    if len(ranks) <= _MOST_ROWS:
        return [int(rank) for rank in ranks]
    extremes = [ranks[pick(column[ranks])] for column in notable for pick in (np.argmin, np.argmax)]
    return sorted({int(rank) for rank in (*ranks[:_FIRST_ROWS], *ranks[-_LAST_ROWS:], *extremes)})


def print_rank_table(
    headers: Sequence[str],
    row_of: Callable[[int], Sequence[object]],
    ranks: IntArray,
    *,
    notable: Sequence[IntArray],
    right: Sequence[str],
    total: Sequence[object] | None = None,
) -> None:
    """Print a row per rank, or for a telling few of many."""
    shown = _shown_ranks(ranks, notable)
    rows: list[Sequence[object]] = []
    expected = 0
    for rank, place in zip(shown, np.searchsorted(ranks, shown)):
        if place != expected:
            rows.append(["..."] + [""] * len(headers))
        rows.append([rank, *row_of(rank)])
        expected = place + 1
    if total is not None and len(ranks) > 1:
        rows.append(["all", *total])
    print_table(["rank", *headers], rows, right=["rank", *right])
    if len(shown) < len(ranks):
        say(f"{len(shown)} of {counted(len(ranks), 'rank')} shown, with the extremes. --rank R shows any other.")


def exact_total(counts: IntArray) -> int:
    """A sum over ranks that cannot overflow."""
    return (int((counts >> 32).sum()) << 32) + int((counts & 0xFFFFFFFF).sum())


def print_passages(passages: Iterable[Passage]) -> None:
    for passage in passages:
        print(f"\n{format_passages([passage], _text_width())}")


def warn_of_defects(defects: Iterable[Defect], release: str) -> None:
    """Say where real torch goes wrong on this very case."""
    print_passages(defect_warnings(defects, release))


def defects_json(defects: Iterable[Defect]) -> list[dict[str, object]]:
    return [{"id": defect.id, "cause": defect.cause, "upstream": defect.upstream} for defect in defects]


def mesh_json(mesh: Mesh) -> dict[str, object]:
    return {"shape": mesh.shape, "names": mesh.names, "ranks": mesh.ranks.ravel(), "flattened": mesh.flattened}
