"""Each step's local work: pad, slice, trim and reorder. It is the same whichever transport moves the buffers."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from refshard.dtypes import Array, DType
from refshard.execution.transport import IN_PROCESS, Buffers, Pair, Transport, narrow, pad
from refshard.layout.placements import AnyShard, Partial, Shard, StridedShard
from refshard.layout.reductions import partition
from refshard.layout.splits import Split, chunk_length, local_length
from refshard.redistribute.exchange import Routing
from refshard.redistribute.steps import Collective, Step


def run_steps(steps: Iterable[Step], shards: Buffers, transport: Transport = IN_PROCESS) -> Buffers:
    """Carry out steps on the shards of the mesh's ranks that live in this process."""
    for step in steps:
        shards = run_step(step, shards, transport)
    return shards


def run_step(step: Step, shards: Buffers, transport: Transport = IN_PROCESS) -> Buffers:
    """Carry out one step, group by group."""
    if step.collective is Collective.EXCHANGE:
        return _exchange(Routing(step.src, step.dst), shards, step.dtype, transport)
    if step.group_size == 1 and not step.divides:
        return shards
    result = run_steps(step.unmerged, {rank: shards[rank] for rank in step.unmerged_ranks if rank in shards}, transport)
    run = _RUNNERS[step.collective]
    for group in step.src.mesh.groups(step.mesh_dims):
        held = {rank: shards[rank] for rank in group if rank in shards}
        if held and group[0] not in step.unmerged_ranks:
            result.update(run(step, group, held, transport))
    return result


def cut(buffers: Buffers, group: Sequence[int], placement: AnyShard) -> Buffers:
    """R to a shard: `[a b c] [a b c] [a b c]` becomes `[a] [b] [c]`, with nothing sent."""
    dim, parts = placement.dim, len(group)
    length, lead = next(iter(buffers.values())).shape[dim], (slice(None),) * dim
    if isinstance(placement, Shard):
        chunk = chunk_length(length, parts)
        return {
            rank: buffers[rank][(*lead, slice(index * chunk, (index + 1) * chunk))]
            for index, rank in enumerate(group)
            if rank in buffers
        }
    split = Split(0, parts, placement.split_factor)
    return {
        rank: buffers[rank].take(split.to_parent(length, index, np.arange(split.size(length, index))), dim)
        for index, rank in enumerate(group)
        if rank in buffers
    }


def _each(buffers: Buffers, work: Callable[[Array], Array]) -> Buffers:
    """Apply `work` on every rank. Ranks that share a buffer share the result."""
    done: dict[int, Array] = {}
    for buffer in buffers.values():
        if id(buffer) not in done:
            done[id(buffer)] = work(buffer)
    return {rank: done[id(buffer)] for rank, buffer in buffers.items()}


def _whole_length(step: Step, group: Sequence[int], dim: int) -> int:
    chain = step.whole.splits[dim]
    coordinate = step.whole.mesh.coordinate(group[0]) if chain else None
    length: int = local_length(step.whole.shape[dim], chain, coordinate or ())
    return length


def _padded(buffers: Buffers, dim: int, length: int) -> Buffers:
    return {
        rank: buffer if buffer.shape[dim] == length else pad(buffer, dim, length) for rank, buffer in buffers.items()
    }


def _trimmed(buffers: Buffers, dim: int, length: int) -> Buffers:
    if next(iter(buffers.values())).shape[dim] == length:
        return buffers
    return _each(buffers, lambda buffer: narrow(buffer, dim, 0, length))


def _trimmed_pieces(buffers: Buffers, group: Sequence[int], dim: int, length: int) -> Buffers:
    chunk = chunk_length(length, len(group))
    return {
        rank: narrow(buffers[rank], dim, 0, max(length - index * chunk, 0))
        for index, rank in enumerate(group)
        if rank in buffers
    }


def _zero_filled(buffers: Buffers, group: Sequence[int], dim: int, length: int) -> Buffers:
    """A shard to P(sum): `[a] [b] [c]` becomes `[a 0 0] [0 b 0] [0 0 c]`, with nothing sent."""
    terms = {rank: pad(narrow(buffer, dim, 0, 0), dim, length) for rank, buffer in buffers.items()}
    for rank, piece in cut(terms, group, Shard(dim)).items():
        piece[...] = buffers[rank]
    return terms


def _local(step: Step, group: Sequence[int], buffers: Buffers, transport: Transport) -> Buffers:
    before, after = step.before, step.after
    if isinstance(after, Partial) and isinstance(before, Shard):
        return _zero_filled(buffers, group, before.dim, _whole_length(step, group, before.dim))
    if step.first_rank_keeps:
        return {rank: buffer if rank == group[0] else np.zeros_like(buffer) for rank, buffer in buffers.items()}
    if isinstance(after, Partial):
        return _each(buffers, lambda buffer: partition(buffer, after.reduce_op, len(group)))
    return cut(buffers, group, after) if isinstance(after, AnyShard) else buffers


def _all_reduce(step: Step, group: Sequence[int], buffers: Buffers, transport: Transport) -> Buffers:
    reduced = transport.all_reduce(group, buffers, *step.src.pending_reduction(step.mesh_dims))
    return _local(step, group, reduced, transport)


def _reduce_scatter(step: Step, group: Sequence[int], buffers: Buffers, transport: Transport) -> Buffers:
    assert isinstance(step.after, Shard)
    dim, length = step.after.dim, _whole_length(step, group, step.after.dim)
    padded = _padded(buffers, dim, chunk_length(length, len(group)) * len(group))
    reduced = transport.reduce_scatter(group, padded, dim, *step.src.pending_reduction(step.mesh_dims))
    return _trimmed_pieces(reduced, group, dim, length)


def _all_gather(step: Step, group: Sequence[int], buffers: Buffers, transport: Transport) -> Buffers:
    before = step.before
    assert isinstance(before, AnyShard)
    if isinstance(before, Shard) and isinstance(step.after, Shard):
        return _change_dim(step, group, buffers, transport)
    dim, length = before.dim, _whole_length(step, group, before.dim)
    split = Split(0, len(group), before.split_factor if isinstance(before, StridedShard) else 1)
    longest = split.size(length, 0)
    gathered = transport.all_gather(group, _padded(buffers, dim, longest), dim)
    if split.blocks == 1 or not length:
        return _local(step, group, _trimmed(gathered, dim, length), transport)
    senders, local = split.locate(length, np.arange(length))
    return _local(step, group, _each(gathered, lambda buffer: buffer.take(senders * longest + local, dim)), transport)


def _change_dim(step: Step, group: Sequence[int], buffers: Buffers, transport: Transport) -> Buffers:
    assert isinstance(step.before, Shard) and isinstance(step.after, Shard)
    old, new, parts = step.before.dim, step.after.dim, len(group)
    old_length, new_length = _whole_length(step, group, old), _whole_length(step, group, new)
    padded = _padded(
        _padded(buffers, old, chunk_length(old_length, parts)), new, chunk_length(new_length, parts) * parts
    )
    if step.collective is Collective.ALL_GATHER:
        gathered = transport.all_gather(group, padded, old)
        return cut(_trimmed(_trimmed(gathered, old, old_length), new, new_length), group, step.after)
    moved = transport.all_to_all(group, padded, old, new)
    return _trimmed_pieces(_trimmed(moved, old, old_length), group, new, new_length)


_RUNNERS = {
    Collective.NONE: _local,
    Collective.ALL_GATHER: _all_gather,
    Collective.ALL_REDUCE: _all_reduce,
    Collective.REDUCE_SCATTER: _reduce_scatter,
    Collective.ALL_TO_ALL: _change_dim,
}


def _exchange(exchange: Routing, shards: Buffers, dtype: DType, transport: Transport) -> Buffers:
    result: Buffers = {}
    outbox: dict[Pair, Array] = {}
    awaited = {}
    for rank in exchange.dst.mesh.members:
        if transport.holds(rank):
            result[rank] = np.empty(exchange.dst.local_shape(rank), dtype)
        for parcel in exchange.parcels(rank):
            if parcel.sender != rank and rank in result:
                awaited[parcel.sender, rank] = parcel
            if parcel.sender == rank and rank in result:
                result[rank][parcel.target_index] = shards[rank][parcel.source_index]
            elif parcel.sender in shards:
                outbox[parcel.sender, rank] = shards[parcel.sender][parcel.source_index]
    inbox = transport.deliver(outbox, {pair: parcel.shape for pair, parcel in awaited.items()}, dtype)
    for (sender, rank), parcel in awaited.items():
        result[rank][parcel.target_index] = inbox[sender, rank]
    return result
