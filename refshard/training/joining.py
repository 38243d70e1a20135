"""One batch from several ranks' batches, padded as the script itself pads."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array

IGNORED_LABEL = -100


class Padding(NamedTuple):
    value: float = 0
    is_on_the_left: bool = False
    is_known: bool = False
    """Whether the script was seen to pad so."""


def padding_in(batches: Iterable[Array]) -> Padding:
    """The one value in which the rows of a batch of sequences end, or else begin, more often than chance allows."""
    ends: list[Counter[float]] = [Counter(), Counter()]
    rows = 0
    for batch in (batch for batch in batches if batch.ndim > 1 and batch.shape[1] > 1 and batch.size):
        flat = batch.reshape(*batch.shape[:2], -1)
        rows += len(flat)
        for side, pair in zip(ends, (flat[:, -2:], flat[:, :2])):
            values = pair.reshape(len(flat), -1)
            side.update(values[(values == values[:, :1]).all(axis=1), 0].tolist())
    # A mask has ones at the end that is not padded, and a prompt's labels are ignored at its start.
    right, left = (
        Counter({value: count for value, count in side.items() if value != 1 or len(side) > 1}) for side in ends
    )
    for side, is_on_the_left in ((right, False), (left, True)):
        for value in (IGNORED_LABEL, 0, *(value for value, _ in side.most_common(1))):
            if side[value] * 8 > rows:
                return Padding(value, is_on_the_left, is_known=True)
    ones = ends[0][1]
    return Padding(1, is_known=True) if rows < ones * 8 < rows * 8 else Padding()


def can_join(arrays: Sequence[Array]) -> bool:
    return all(array.ndim == arrays[0].ndim > 0 for array in arrays)


def join(arrays: Sequence[Array], seen: Iterable[Array], dim: int) -> tuple[Array, bool]:
    """`seen` are batches that show how the script pads. Also returns whether a padding had to be made up."""
    arrays = [array.swapaxes(0, dim) for array in arrays]
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays).swapaxes(0, dim), False
    value, is_on_the_left, is_known = padding_in(array.swapaxes(0, dim) for array in seen if array.ndim > dim)
    longest = np.max([array.shape for array in arrays], axis=0)
    padded = []
    for array in arrays:
        lacking = [(0, most - own) for own, most in zip(array.shape[1:], longest[1:])]
        widths = [(0, 0), *(width[::-1] if is_on_the_left else width for width in lacking)]
        padded.append(np.pad(array, widths, constant_values=value))
    return np.concatenate(padded).swapaxes(0, dim), not is_known
