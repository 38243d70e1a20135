"""Stretches of one tensor dim, found from both ends so that a picture never lists more than it shows."""

import bisect
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from refshard.layout.layout import Layout
from refshard.layout.mesh import MAX_MESH_DIMS
from refshard.layout.splits import Chain, local_length, locate, to_global
from refshard.render.scene import Edge

_T = TypeVar("_T")


class BandKind(enum.Enum):
    DATA = enum.auto()
    PADDING = enum.auto()
    GAP = enum.auto()
    """Stands for the bands that are left out."""


class Band(NamedTuple):
    """Consecutive global indices, or that much padding."""

    start: int
    stop: int
    kind: BandKind = BandKind.DATA
    edge: Edge = Edge.THIN
    sender: int | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start


GAP = Band(0, 0, BandKind.GAP)


def _ends(most: int) -> tuple[int, int]:
    """How many to keep before and after a gap. The last ones matter, since they are the short ones."""
    tail = max((most - 1) // 3, 1)
    return max(most - 1 - tail, 1), tail


def shortened(items: Sequence[_T], most: int, gap: _T) -> list[_T]:
    """`items`, with `gap` in place of the middle ones if there are more than `most`."""
    head, tail = _ends(most)
    return list(items) if len(items) <= max(most, 3) else [*items[:head], gap, *items[-tail:]]


def coordinate_of(chain: Chain, piece: int) -> list[int]:
    """Where a piece is on the mesh dims of its chain, indexed by mesh dim."""
    coordinate = [0] * MAX_MESH_DIMS
    for split in reversed(chain):
        piece, coordinate[split.mesh_dim] = divmod(piece, split.parts)
    return coordinate


def run_around(length: int, chain: Chain, index: int) -> range:
    """The longest stretch round a global index that one piece holds."""
    piece, local = locate(length, chain, index)

    def in_run(other: int) -> bool:
        return locate(length, chain, other) == (piece, local + other - index)

    # Most pieces are one run, which two probes can tell.
    start = index - local
    stop = start + local_length(length, chain, coordinate_of(chain, piece))
    if in_run(start) and in_run(stop - 1):
        return range(start, stop)
    start = bisect.bisect_left(range(index), True, key=in_run)
    return range(start, bisect.bisect_left(range(length), True, lo=index, key=lambda other: not in_run(other)))


def _walk(count: int, band_at: Callable[[int], Band], most: int) -> list[Band]:
    """The bands that cover positions 0 to `count`, shortened."""
    front: list[Band] = []
    position = 0
    while position < count and len(front) < max(most, 3):
        front.append(band_at(position))
        position += front[-1].size
    if position == count:
        return front
    head, tail = _ends(most)
    back: list[Band] = []
    while len(back) < tail:
        back.append(band_at(count - 1))
        count -= back[-1].size
    return [*front[:head], GAP, *reversed(back)]


def global_bands(length: int, chain: Chain, most: int, over: Chain = ()) -> list[Band]:
    """The stretches of a dim with one owner in `chain` and one in `over`, whose cuts are drawn heavy."""

    def band_at(index: int) -> Band:
        run = run_around(length, chain, index)
        upper = run_around(length, over, index) if over else range(length)
        edge = Edge.HEAVY if upper.start >= run.start else Edge.THIN
        return Band(max(run.start, upper.start), min(run.stop, upper.stop), edge=edge)

    return _walk(length, band_at, most)


def held_bands(layout: Layout, rank: int, dim: int, most: int) -> list[Band]:
    """The runs that a rank of the mesh holds, in local order."""
    length, chain, coordinate = layout.shape[dim], layout.splits[dim], layout.mesh.coordinate(rank) or ()

    def band_at(local: int) -> Band:
        run = run_around(length, chain, to_global(length, chain, coordinate, local))
        return Band(run.start, run.stop)

    return _walk(layout.local_shape(rank)[dim], band_at, most)


def single_indices(bands: Sequence[Band], most: int) -> list[Band]:
    """One band per index, shortened. Even a tiny tensor may be padded to the size of a huge mesh."""
    singles = []
    for band in bands:
        for index in [None] if band.kind is BandKind.GAP else shortened(range(band.start, band.stop), most, None):
            edge = band.edge if index == band.start else Edge.NONE
            singles.append(GAP if index is None else band._replace(start=index, stop=index + 1, edge=edge))
    return shortened(singles, most, GAP)
