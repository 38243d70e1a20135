"""Reading and writing parts of a `DistArray`."""

from typing import Any

import numpy as np

from refshard.arrays.dispatch import PlacedOp, as_operands
from refshard.arrays.dist_array import DistArray
from refshard.arrays.graph import connect
from refshard.cases.op_names import Op
from refshard.dtypes import Array
from refshard.errors import InputError, UnsupportedError
from refshard.layout.placements import REPLICATE
from refshard.ops import DTensorSpec
from refshard.ops.rules.common import checked_dim
from refshard.ops.rules.indexing import OutOfRangeError, read_key
from refshard.text import format_shape, quoted

_NEUTRAL_TERMS = {"sum": 0, "bxor": 0, "product": 1}
"""For the reduce ops under which equal terms do not give their own value."""


def _replicated(array: DistArray) -> Array:
    """The value, by a redistribute that a trace shows."""
    return array.redistribute([REPLICATE] * array.mesh.ndim).local(array.mesh.members[0])


def item(array: DistArray) -> Any:
    if array.size != 1:
        raise InputError(f"{array!r} has {array.size:,} elements, not one. Reduce it first, or call .full().")
    return _replicated(array).item()


def get_item(array: DistArray, key: Any) -> Any:
    """Basic indexing, or one array of ids after any whole slices."""
    parts = key if isinstance(key, tuple) else (key,)
    leading = all(isinstance(part, slice) and part == slice(None) for part in parts[:-1])
    if parts and leading and isinstance(parts[-1], DistArray | np.ndarray | list):
        return take(array, parts[-1], len(parts) - 1)
    result = PlacedOp(Op.SLICE, [array], {"key": _basic(key, array)}).run(lambda shard: shard[local_key(key, array)])
    result.is_view = True
    return result


def _basic(key: Any, array: DistArray) -> Any:
    if any(isinstance(part, DistArray | np.ndarray | list) for part in (key if isinstance(key, tuple) else (key,))):
        raise UnsupportedError(
            f"{array!r} has no sharding rule for the index {quoted(key)}. Use ints and slices, np.take to read rows, "
            "or np.where for a mask."
        )
    return key


def local_key(key: Any, array: DistArray) -> tuple[Any, ...]:
    """Every dim that is cut is whole by now, and a slice of all of a dim is all of its shard."""
    return tuple(
        slice(part.start, None if part.stop < 0 else part.stop, part.step) if isinstance(part, range) and part else
        slice(0) if isinstance(part, range) else part
        for part in read_key(key, DTensorSpec.from_layout(array.layout))
    )  # fmt: skip


def take(a: Any, indices: Any, axis: int | None = None) -> DistArray:
    """An embedding lookup. The table, the ids or both may be sharded."""
    table, ids = as_operands([a, indices])
    if ids.dtype.kind not in "iu":
        raise InputError(f"ids must be integers, and {ids!r} is not. Cast them, or use np.where for a mask.")
    call = PlacedOp(Op.EMBEDDING, [table.ravel() if axis is None else table, ids], {"dim": axis or 0})
    (table, ids), dim = call.inputs, checked_dim(call.choice.op_schema, 0)
    length = table.shape[dim]

    def look_up(rank: int) -> Array:
        wanted, rows, owned = ids.local(rank).astype(np.int64), table.local(rank), table.layout.indices(rank)[dim]
        if wanted.size and call.choice.outputs[0].numel and not -length <= wanted.min() <= wanted.max() < length:
            raise OutOfRangeError(f"ids from {wanted.min()} to {wanted.max()} do not fit dim {dim} of {table!r}.")
        wanted = wanted % max(length, 1)
        zeros = np.zeros((*rows.shape[:dim], 1, *rows.shape[dim + 1 :]), rows.dtype)
        local = np.where(np.isin(wanted, owned), np.searchsorted(owned, wanted), len(owned))
        return np.asarray(np.concatenate([rows, zeros], dim).take(local, dim))

    return call.result(look_up)


def set_item(array: DistArray, key: Any, value: Any) -> None:
    """Each rank writes the part that it owns. Only a value that is itself distributed needs sending."""
    parts = read_key(_basic(key, array), DTensorSpec.from_layout(array.layout))
    shape = [1 if part is None else len(part) for part in parts if not isinstance(part, int)]
    spans = [range(part, part + 1) if isinstance(part, int) else part for part in parts if part is not None]
    given = np.asarray(_replicated(value) if isinstance(value, DistArray) else value).astype(array.dtype)
    try:
        block = np.broadcast_to(given, shape).reshape([len(span) for span in spans])
    except ValueError:
        raise InputError(
            f"cannot write shape {format_shape(given.shape)} to a part of {array!r} that has shape "
            f"{format_shape(shape)}. Give a value that broadcasts to it."
        ) from None
    shards = {rank: _written(array, rank, spans, block) for rank in array.mesh.members}
    written = DistArray(array.layout, shards, array.topology, array.torch)
    connect(Op.SETITEM, [array, value], {"key": key}, [written])
    array.assign(written)


def _written(array: DistArray, rank: int, spans: list[range], block: Array) -> Array:
    shard, coordinate = array.local(rank).copy(), array.mesh.coordinate(rank) or ()
    local, within = [], []
    for owned, span in zip(array.layout.indices(rank), spans):
        turn, rest = np.divmod(owned - span.start, span.step)
        local.append(np.flatnonzero((rest == 0) & (turn >= 0) & (turn < len(span))))
        within.append(turn[local[-1]])
    term = block[np.ix_(*within)]
    for mesh_dim, op in array.layout.partials.items():
        if coordinate[mesh_dim] and op in _NEUTRAL_TERMS:
            term = np.full_like(term, _NEUTRAL_TERMS[op])
    shard[np.ix_(*local)] = term
    return shard
