"""Holding an assembled tensor to what a test expects, and assembling a ShardedTensor from its boxes."""

import numpy as np
import torch

from refshard.dtypes import DTYPES, Array
from refshard.errors import InputError, UnsupportedError
from refshard.layout.boxes import tiling_faults
from refshard.numerics.tolerance import Tolerance
from refshard.text import format_ranks, format_shape, quoted
from refshard_sim.bridge.convert import to_numpy
from refshard_sim.bridge.exchange import Box, RankShards
from refshard_sim.oracle.assembly import Discrepancy, first_index, group_ranks, is_padded, minority, show


def as_expected(expected: object, shape: tuple[int, ...], dtype: str) -> Array:
    """A test's expectation as an array. A tensor must have the right dtype; anything else, the right values."""
    if isinstance(expected, torch.Tensor):
        if type(expected).__name__ in ("DTensor", "ShardedTensor"):
            raise InputError(
                f"`expected` is a {type(expected).__name__}. Give the whole, plain tensor that it should be."
            )
        array = to_numpy(expected)
        if array.dtype != DTYPES[dtype]:
            raise Discrepancy("wrong-dtype", f"the dtype is {dtype}, where {array.dtype} is expected.", [])
    else:
        array = np.asarray(expected)
        if array.dtype.kind in "OSU":
            raise InputError(f"`expected` is {quoted(expected)}. Give a tensor, an array, or nested lists of numbers.")
    if array.shape != shape:
        message = f"the global shape is {format_shape(shape)}, where {format_shape(array.shape)} is expected."
        raise Discrepancy("wrong-shape", message, [])
    return array


def check_holdings(holdings: dict[int, RankShards], expected: object, tolerance: Tolerance) -> None:
    """Raise `Discrepancy` unless the ranks' shards tile one tensor, which is `expected` if that is given."""
    first = next(iter(holdings.values()))
    views = group_ranks({rank: _describe(holding) for rank, holding in holdings.items()})
    if len(views) > 1:
        told = "; ".join(f"{view} on {format_ranks(ranks)}" for view, ranks in views.items())
        raise Discrepancy("metadata-differs", f"ranks disagree on the metadata: {told}.", minority(views))
    _check_tiling(first)
    held = {
        box: (rank, _shard(rank, holding, at))
        for rank, holding in holdings.items()
        for at, (box, _) in enumerate(holding.shards)
    }
    for box in first.boxes:
        if all(box.sizes) and box not in held:
            raise Discrepancy("wrong-shape", f"no rank holds {_name(box)}.", [])
    if expected is not None:
        _check_values(held, as_expected(expected, first.shape, first.dtype), first.dtype, tolerance)


def _name(box: Box) -> str:
    return f"rank {box.rank}'s {format_shape(box.sizes)} shard at {list(box.offsets)}"


def _describe(holding: RankShards) -> str:
    return f"{holding.dtype} {format_shape(holding.shape)} in [{', '.join(map(_name, holding.boxes))}]"


def _region(box: Box) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(box.offsets, box.sizes))


def _check_tiling(holding: RankShards) -> None:
    for box in holding.boxes:
        ends = [offset + size for offset, size in zip(box.offsets, box.sizes)]
        if all(box.sizes) and any(end > length for end, length in zip(ends, holding.shape)):
            message = f"{_name(box)} reaches beyond the shape {format_shape(holding.shape)}."
            raise Discrepancy("wrong-shape", f"{message} Likely cause: padding left in.", [])
    table = np.array([(box.offsets, box.sizes) for box in holding.boxes], np.int64)
    table = table.reshape(len(holding.boxes), 2, len(holding.shape))
    for fault in tiling_faults(holding.shape, table[:, 0], table[:, 1], limit=1):
        covering = " and ".join(_name(holding.boxes[at]) for at in fault.boxes) or "no shard"
        raise Discrepancy("wrong-shape", f"global index {list(fault.offsets)} lies in {covering}.", [])


def _shard(rank: int, holding: RankShards, position: int) -> Array:
    box, snapshot = holding.shards[position]
    if snapshot.gap:
        raise UnsupportedError(f"The shard on rank {rank} cannot be read: it is {snapshot.gap}.")
    shard = np.frombuffer(snapshot.data, DTYPES[snapshot.dtype]).reshape(snapshot.shape)
    if box not in holding.boxes or box.rank not in (None, rank):
        raise Discrepancy("metadata-differs", f"rank {rank} holds {_name(box)}, against the metadata.", [rank])
    if (snapshot.shape, snapshot.dtype) != (box.sizes, holding.dtype):
        cause = " Likely cause: padding left in." if snapshot.shape != box.sizes and is_padded(shard, box.sizes) else ""
        message = f"rank {rank} holds {snapshot.dtype} {format_shape(snapshot.shape)} for {_name(box)}"
        raise Discrepancy("wrong-shape", f"{message}, of {holding.dtype}.{cause}", [rank])
    return shard


def _check_values(held: dict[Box, tuple[int, Array]], expected: Array, dtype: str, tolerance: Tolerance) -> None:
    def fits(shard: Array, box: Box) -> bool:
        return shard.shape == box.sizes and not tolerance.wrong_elements(shard, expected[_region(box)], dtype).any()

    for box, (rank, shard) in held.items():
        if shard.size and not fits(shard, box):
            local = first_index(tolerance.wrong_elements(shard, expected[_region(box)], dtype))
            index = tuple(offset + at for offset, at in zip(box.offsets, local))
            owner = next((other for other_shard, (other, _) in held.items() if fits(shard, other_shard)), None)
            cause = (
                "" if owner is None else f" Likely cause: ranks permuted: rank {rank} holds the shard of rank {owner}."
            )
            message = f"rank {rank} holds {show(shard[local])} at global index {list(index)}"
            raise Discrepancy("wrong-value", f"{message}, where {show(expected[index])} is right.{cause}", [rank])
