"""Finding a rank's tensor inside a whole one, by its values."""

import itertools
from collections import defaultdict

import numpy as np

from refshard.dtypes import Array
from refshard.training.regions import Region

_MOST_ANCHORS = 4096
_MOST_SORTED = 2**22


def locate(part: Array, whole: Array) -> Region | None:
    """The region of `whole` that has the values of `part`, which may end in padding."""
    if not part.size or not whole.size:
        return None
    if part.shape == whole.shape and np.array_equal(part, whole, equal_nan=True):
        return Region.everything(whole.shape)
    anchors = np.flatnonzero(whole == part.flat[0])
    if not anchors.size:
        return None
    found = None
    if part.ndim == whole.ndim:
        found = _block(part, whole, anchors) or _slices(part, whole)
    return found or _flat_run(part, whole, anchors) or _elements(part, whole)


def _block(part: Array, whole: Array, anchors: Array) -> Region | None:
    """Find the part as one box. Its far corner is tried before the rest, since a narrow float's values repeat often."""
    corners = np.stack(np.unravel_index(anchors, whole.shape), -1)
    corners = corners[(corners + part.shape <= whole.shape).all(-1)]
    corners = corners[whole[tuple((corners + part.shape - 1).T)] == part.flat[-1]]
    for corner in corners[:_MOST_ANCHORS].tolist():
        region = Region(whole.shape, tuple(range(at, at + length) for at, length in zip(corner, part.shape)))
        if np.array_equal(region.take(whole), part):
            return region
    return None


def _slices(part: Array, whole: Array) -> Region | None:
    """Find the part as any choice of rows or of columns, as in a shard of a fused QKV weight."""
    differing = [dim for dim in range(part.ndim) if part.shape[dim] != whole.shape[dim]]
    for dim in (differing or range(part.ndim)) if len(differing) < 2 else ():
        ours, theirs = np.moveaxis(part, dim, 0), np.moveaxis(whole, dim, 0)
        if not (theirs.reshape(len(theirs), -1)[:, 0] == ours.flat[0]).any():
            continue
        places: dict[int, list[int]] = defaultdict(list)
        for index, row in enumerate(theirs):
            places[hash(row.tobytes())].append(index)
        indices = _in_turn([places[hash(row.tobytes())] for row in ours])
        is_padding = len(indices) < len(ours) and (len(theirs) - 1 in indices or not ours[len(indices) :].any())
        if indices and (len(indices) == len(ours) or is_padding):
            return Region.along(whole.shape, dim, np.array(indices))
    return None


def _in_turn(choices: list[list[int]]) -> list[int]:
    """One unused index from each list, up to the first that has none. Equal rows are taken to keep their order."""
    indices: list[int] = []
    used: set[int] = set()
    for options, following in itertools.zip_longest(choices, choices[1:], fillvalue=()):
        free = [index for index in options if index not in used]
        if not free:
            break
        continuing = [index for index in free if indices and index == indices[-1] + 1]
        indices.append((continuing or [index for index in free if index + 1 in following] or free)[0])
        used.add(indices[-1])
    return indices


def _flat_run(part: Array, whole: Array, anchors: Array) -> Region | None:
    """Find the part as a stretch of the flattened tensor, padded with zeros if it reaches the end."""
    ours, theirs = part.reshape(-1), whole.reshape(-1)
    for start in anchors[:_MOST_ANCHORS].tolist():
        length = min(len(ours), len(theirs) - start)
        ends_alike = ours[length - 1] == theirs[start + length - 1] and not ours[length:].any()
        if ends_alike and np.array_equal(ours[:length], theirs[start : start + length]):
            return Region.flat(whole.shape, range(start, start + length))
    return None


def _elements(part: Array, whole: Array) -> Region | None:
    """Find the part element by element, as for a transpose. Each value must occur just once."""
    if whole.size > _MOST_SORTED or whole.dtype.kind == "c" or not np.isin(part.flat[:8], whole).all():
        return None
    order = np.argsort(whole, axis=None)
    ascending = whole.reshape(-1)[order]
    first, past = (np.searchsorted(ascending, part.reshape(-1), side) for side in ("left", "right"))
    return Region.flat(whole.shape, order[first]) if np.all(past - first == 1) else None
