"""Boxes as `(n, ndim)` arrays of offsets and sizes: which of them meet, and whether they tile a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refshard.dtypes import IntArray
from refshard.errors import InputError
from refshard.layout.segments import expand_ranges, run_starts

MAX_PAIRS = 50_000_000
MAX_CORNERS = 30_000_000
MAX_CUT_DIMS = 16


@dataclass(frozen=True)
class TilingFault:
    """A region that is not covered exactly once. `boxes` lists those that cover it: none, for a gap."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    boxes: tuple[int, ...]


def tiling_faults(shape: Sequence[int], offsets: IntArray, sizes: IntArray, limit: int = 10) -> list[TilingFault]:
    """The first `limit` gaps and overlaps inside `shape`, in row-major order. Empty boxes cover nothing.

    Differencing the coverage count along every dim leaves signed corners, which all cancel just when the boxes
    tile. The first corner left is the first wrong element, so the time is that of a sort, whatever the pattern.
    """
    extent = np.array(shape, np.int64)
    if not extent.all():
        return []
    if not len(extent):
        return [] if len(offsets) == 1 else [TilingFault((), (), tuple(range(len(offsets))))]
    lows, highs = np.clip(offsets, 0, extent), np.clip(offsets + sizes, 0, extent)
    solid = np.flatnonzero((highs > lows).all(axis=1))
    lows, highs = lows[solid], highs[solid]
    cut_dims = int(((lows > 0) | (highs < extent)).any(axis=0).sum())
    if cut_dims > MAX_CUT_DIMS:
        raise InputError(f"the chunks are cut along {cut_dims} dims, above the limit of {MAX_CUT_DIMS}.")
    weights = np.append(np.ones(len(solid), np.int64), -1)
    corners, weights = _corners(np.vstack([lows, extent * 0]), np.vstack([highs, extent]), weights, extent)
    faults: list[TilingFault] = []
    while len(corners) and len(faults) < limit:
        low = corners[0]
        covering = ((lows <= low) & (low < highs)).all(axis=1)
        high = _grow(low, np.vstack([highs[covering], extent]).min(axis=0), lows[~covering], highs[~covering])
        boxes = solid[covering[: len(solid)]]
        faults.append(TilingFault(tuple(low.tolist()), tuple((high - low).tolist()), tuple(boxes.tolist())))
        # Cancel the region, so that the next corner belongs to another fault.
        patch, signs = _corners(low[None], high[None], -weights[:1], extent)
        corners, weights = _cancel(np.vstack([corners, patch]), np.append(weights, signs))
        lows, highs = np.vstack([lows, low]), np.vstack([highs, high])
    return faults


def _cancel(rows: IntArray, weights: IntArray) -> tuple[IntArray, IntArray]:
    order = np.lexsort(rows.T[::-1])
    rows = rows[order]
    first = run_starts(*rows.T)
    totals = np.add.reduceat(weights[order], first)
    return rows[first[totals != 0]], totals[totals != 0]


def _corners(lows: IntArray, highs: IntArray, weights: IntArray, extent: IntArray) -> tuple[IntArray, IntArray]:
    ndim = len(extent)
    rows = np.hstack([lows, highs])
    for dim in reversed(range(ndim)):
        closes = rows[:, -1] < extent[dim]
        closing = rows[closes, :-1]
        closing[:, dim] = rows[closes, -1]
        if len(rows) + len(closing) > MAX_CORNERS:
            raise InputError(f"the chunks have more than the limit of {MAX_CORNERS:,} distinct corners.")
        rows, weights = _cancel(np.vstack([rows[:, :-1], closing]), np.append(weights, -weights[closes]))
    return rows, weights


def _grow(low: IntArray, ceiling: IntArray, lows: IntArray, highs: IntArray) -> IntArray:
    """The far corner of a box that starts at `low` and grows, last dim first, until it meets another."""
    high = low + 1
    for dim in reversed(range(len(low))):
        high[dim] = ceiling[dim]
        in_the_way = ((lows < high) & (low < highs)).all(axis=1)
        high[dim] = lows[in_the_way, dim].min(initial=ceiling[dim])
    return high


class _Level:
    """One side of a join at one dim: the distinct intervals within each group of boxes that agree so far."""

    def __init__(self, groups: IntArray, starts: IntArray, ends: IntArray, width: int) -> None:
        keys = groups * width + starts
        self.order = np.lexsort((ends, keys))
        self.first = run_starts(keys[self.order], ends[self.order])
        heads = self.order[self.first]
        self.keys, self.starts, self.ends, self.width = keys[heads], starts[heads], ends[heads], width
        self.counts = np.diff(self.first, append=len(groups))
        self.groups = np.empty_like(groups)
        self.groups[self.order] = np.repeat(np.arange(len(heads)), self.counts)

    def starting_within(self, groups: IntArray, low: IntArray | int, high: IntArray | int) -> tuple[IntArray, IntArray]:
        first = np.searchsorted(self.keys, groups * self.width + low)
        return _expand(first, np.maximum(np.searchsorted(self.keys, groups * self.width + high) - first, 0))

    def pair_with(self, other: "_Level", ours: IntArray, theirs: IntArray, skip: int) -> tuple[IntArray, IntArray]:
        """Our intervals, each with those of `other` that start inside it, at least `skip` past its start."""
        pair, mine = self.starting_within(ours, 0, self.width)
        which, found = other.starting_within(theirs[pair], self.starts[mine] + skip, self.ends[mine])
        meets = other.ends[found] > self.starts[mine[which]]
        return mine[which[meets]], found[meets]


def _expand(starts: IntArray, counts: IntArray) -> tuple[IntArray, IntArray]:
    if counts.sum() > MAX_PAIRS:
        raise InputError(f"the chunks meet in more than the limit of {MAX_PAIRS:,} pairs. Ask about fewer at a time.")
    return expand_ranges(starts, counts)


def overlapping_pairs(
    offsets: IntArray, sizes: IntArray, other_offsets: IntArray, other_sizes: IntArray
) -> tuple[IntArray, IntArray]:
    """The index pairs, in no set order, of boxes that meet. As in torch, an empty box strictly inside another does.

    Boxes that share an interval are handled as one, dim by dim, so grids cost about as much as their answer.
    """
    count, other_count = len(offsets), len(other_offsets)
    if not (count and other_count and offsets.shape[1]):
        return _expand(np.zeros(count, np.int64), np.full(count, other_count))
    groups, other_groups = np.zeros(count, np.int64), np.zeros(other_count, np.int64)
    ours = theirs = np.zeros(1, np.int64)
    # One row per dim, since numpy reduces along a short last axis slowly.
    starts = np.ascontiguousarray(np.vstack([offsets, other_offsets]).T)
    ends = starts + np.vstack([sizes, other_sizes]).T
    total = count + other_count
    for dim in _most_selective_first(starts, ends, count):
        edges = np.concatenate([starts[dim], ends[dim]])
        if edges.min() < 0 or edges.max() >= 2**32:
            edges = np.unique(edges, return_inverse=True)[1]  # keeps the group-and-start keys within int64
        low, high, width = edges[:total], edges[total:], int(edges.max()) + 2
        left = _Level(groups, low[:count], high[:count], width)
        right = _Level(other_groups, low[count:], high[count:], width)
        forward, backward = left.pair_with(right, ours, theirs, 0), right.pair_with(left, theirs, ours, 1)
        ours, theirs = np.concatenate([forward[0], backward[1]]), np.concatenate([forward[1], backward[0]])
        groups, other_groups = left.groups, right.groups
    pair, boxes = _expand(left.first[ours], left.counts[ours])
    which, other_boxes = _expand(right.first[theirs[pair]], right.counts[theirs[pair]])
    return left.order[boxes[which]], right.order[other_boxes]


def _most_selective_first(starts: IntArray, ends: IntArray, count: int) -> list[int]:
    """The dims by how narrow their intervals are. One that every box spans alike rules nothing out, and is dropped."""
    first, last = starts.min(axis=1), ends.max(axis=1)
    cut = (starts.max(axis=1) != first) | (ends.min(axis=1) != last) | (first >= last)
    lengths = ends - starts
    widths = (lengths[:, :count].mean(axis=1) + lengths[:, count:].mean(axis=1)) / (last - first + 1)
    return [dim for dim in np.argsort(widths).tolist() if cut[dim]] or [0]
