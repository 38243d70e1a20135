"""Torch's answers in the areas about state, with its known defects: for ShardedTensors, state dicts and loads."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard.cases.layouts import LayoutCase, RedistributeCase
from refshard.cases.state import SavePlanCase, ShardedCase, StateDictCase, TensorCase, by_key, paired, tensors_in
from refshard.defects.checkpoint import keys_asked
from refshard.defects.symptom import Replay
from refshard.dtypes import Array, as_dtype
from refshard.layout import Layout, Replicate
from refshard.layout.overlap import box_slices
from refshard.layout.specs import ShardMetadata
from refshard.releases import Release, until
from refshard.sharded.sharded_array import region
from refshard.state_dict.nesting import set_element
from refshard_sim.conformance.replay.boxes import replay_distribute, replay_load, replay_save, torch_boxes
from refshard_sim.conformance.replay.redistribute import replay_redistribute, resized
from refshard_sim.conformance.state.state_meaning import answer_of
from refshard_sim.conformance.state.tensors import expected, local_of, map_cases, show_array, whole_of


@dataclass(frozen=True)
class OneOf:
    """Any of these values."""

    choices: tuple[Any, ...]


@dataclass(frozen=True)
class Unwritten:
    """A tensor that was allocated and never filled, so that only the dtype and shape in `shown` are known."""

    shown: Any


def _without_values(shown: Any) -> Any:
    if isinstance(shown, tuple):
        return tuple(map(_without_values, shown))
    return shown.partition("] ")[0] if isinstance(shown, str) else shown


def fits(predicted: Any, actual: Any) -> bool:
    """Whether `actual` is as predicted. Unlike `==`, this tells 1 from True, and sees the type and order of a dict."""
    if isinstance(predicted, OneOf):
        return any(fits(choice, actual) for choice in predicted.choices)
    if isinstance(predicted, Unwritten):
        return bool(_without_values(predicted.shown) == _without_values(actual))
    if type(predicted) is not type(actual):
        return False
    if isinstance(predicted, dict):
        return fits(list(predicted.items()), list(actual.items()))
    if isinstance(predicted, list | tuple):
        return len(predicted) == len(actual) and all(map(fits, predicted, actual))
    return repr(predicted) == repr(actual)


def _scattered(tensor: TensorCase, shard: ShardMetadata) -> str:
    """The piece that torch's scatter delivers. One shorter than the first travels in the tensor's memory order."""
    piece = region(whole_of(tensor), shard)
    if tensor.memory_order and shard.shard_sizes != tensor.shards[0].shard_sizes:
        piece = piece.transpose(tensor.memory_order).reshape(piece.shape)
    return show_array(piece)


def _gathered_at_root(case: ShardedCase, release: Release) -> str:
    whole = whole_of(case.tensor)
    if release.name in until("2.7") and any(shard.is_empty and shard.rank == case.root for shard in case.tensor.shards):
        return show_array(np.zeros_like(whole))
    return show_array(whole if case.names_dtype else whole.astype(np.float32).astype(whole.dtype))


def replay_sharded_tensor(case: ShardedCase, release: Release) -> Replay:
    """Each rank's answers that a known defect can change."""
    tensor, ranks = case.tensor, range(case.world_size)
    if case.operation == "gather":
        return Replay([{"gathered": _gathered_at_root(case, release) if rank == case.root else None} for rank in ranks])
    held = [[shard for shard in tensor.shards if shard.rank == rank] for rank in ranks]
    return Replay(
        [{"local shards": [(shard.shard_offsets, _scattered(tensor, shard)) for shard in mine]} for mine in held]
    )


def gathering(tensor: TensorCase, layout: Layout) -> RedistributeCase:
    """The redistribute that gathers a DTensor."""
    return RedistributeCase(layout, Layout(layout.shape, layout.mesh, [Replicate()] * layout.mesh.ndim), tensor.dtype)


def _gathered(tensor: TensorCase, world_size: int, release: Release) -> Replay:
    """What torch's gather gives. Of a ShardedTensor it takes each rank's first shard, padded to one chunk of rows."""
    whole = whole_of(tensor)
    if tensor.layout:
        shards = {rank: local_of(tensor, whole, rank) for rank in tensor.layout.mesh.members}
        return replay_redistribute(gathering(tensor, tensor.layout), shards, release)
    if tensor.is_plain or not whole.size:
        return Replay([whole] * world_size)
    chunk = -(-len(whole) // world_size) * whole[0].size
    first = {shard.rank: region(whole, shard).ravel() for shard in reversed(tensor.shards)}
    if any(len(shard) > chunk for shard in first.values()):
        return Replay(buffers_differ=True)
    joined = np.concatenate([resized(first.get(rank, whole.ravel()[:0]), 0, chunk) for rank in range(world_size)])
    return Replay([joined[: whole.size].reshape(whole.shape)] * world_size)


def _gather(case: StateDictCase, release: Release) -> Replay:
    replays = {tensor: _gathered(tensor, case.world_size, release) for tensor in tensors_in(case.state)}
    if not all(replay.values for replay in replays.values()):
        return Replay(buffers_differ=any(replay.buffers_differ for replay in replays.values()))

    def result(rank: int) -> Any:
        shown = {tensor: show_array(replay.values[rank]) for tensor, replay in replays.items()}
        return map_cases(case.state, shown.__getitem__, plain=True) if rank in (case.ranks_only or [rank]) else {}

    return Replay([{"result": result(rank)} for rank in range(case.world_size)])


def _broadcast(full: TensorCase, target: TensorCase | Any, rank: int, release: Release) -> Any:
    """What torch's broadcast gives a rank. All but the first read it as row-major, and a DTensor gets its box."""
    whole = whole_of(full)
    if rank and full.memory_order:
        whole = whole.transpose(full.memory_order).reshape(whole.shape)
    if not (isinstance(target, TensorCase) and target.layout):
        return show_array(whole)
    shard: Array = np.empty(0, whole.dtype)
    if target.layout.mesh.on_mesh[rank]:
        shard = whole[box_slices(*torch_boxes(target.layout, release)[rank])]
    if target.device != "meta":
        with contextlib.suppress(ValueError):  # A box that does not broadcast makes torch raise.
            shard = np.broadcast_to(shard, target.layout.local_shape(rank)).astype(as_dtype(target.dtype))
    return "distributed", target.shape, show_array(shard)


def _filled(case: StateDictCase, rank: int, release: Release) -> dict[str, Any]:
    result = answer_of(case, rank)["result"]
    for key, full in case.state.items():
        target = (case.other or {}).get(key)
        if not (isinstance(full, TensorCase) and full.shape) or target is None:
            continue
        if case.operation == "broadcast":
            result[key] = _broadcast(full, target, rank, release)
        elif isinstance(target, TensorCase) and target.layout:
            shard = replay_distribute(LayoutCase(target.layout, scatter=True), whole_of(full))[rank]
            result[key] = "distributed", target.shape, show_array(shard)
    return {"result": result}


def _overwritten(case: StateDictCase, rank: int) -> dict[str, Any]:
    """What the check may leave in its second argument: each tensor as it was, or as its counterpart."""
    other = map_cases(case.other, lambda tensor: TensorCase(**vars(tensor)))  # One object for each place.
    sources = {id(new): old for old, new in paired(case.state, other) if isinstance(old, TensorCase)}

    def choices(tensor: TensorCase) -> OneOf:
        source = sources.get(id(tensor), tensor)
        copied = whole_of(source if source.shape == tensor.shape else tensor).astype(as_dtype(tensor.dtype))
        return OneOf((expected(tensor, rank), expected(tensor, rank, copied)))

    return {"second argument": map_cases(other, choices)}


def replay_state_dict(case: StateDictCase, release: Release) -> Replay:
    """Each rank's answers that a known defect can change."""
    ranks = range(case.world_size)
    if case.operation == "gather":
        return _gather(case, release)
    if case.operation == "similar":
        return Replay([_overwritten(case, rank) for rank in ranks])
    return Replay(
        [_filled(case, rank, release) for rank in ranks] if case.operation in ("broadcast", "distribute") else ()
    )


def _prepared(tree: Any) -> Any:
    """A copy with one object for each tensor, in which values of unknown types have become None."""
    if isinstance(tree, dict):
        return type(tree)((key, _prepared(value)) for key, value in tree.items())
    if isinstance(tree, list | tuple):
        return type(tree)(map(_prepared, tree))
    return TensorCase(**vars(tree)) if isinstance(tree, TensorCase) else None if isinstance(tree, set) else tree


def _loaded(saved: TensorCase, wanted: TensorCase, rank: int, release: Release) -> Any:
    whole = whole_of(saved)
    if saved.layout:
        shards = {member: local_of(saved, whole, member) for member in saved.layout.mesh.members}
        whole = replay_save(shards, saved.layout, release)
    whole = whole.astype(as_dtype(wanted.dtype))
    if not wanted.layout:
        return expected(wanted, rank, whole)
    shard = replay_load(whole, local_of(wanted, whole_of(wanted), rank), saved.layout, wanted.layout, rank, release)
    shown = "distributed", wanted.shape, show_array(shard)
    # Where its box is smaller than a shard that was on the meta device, the rest stays as it was allocated.
    is_full = not wanted.layout.mesh.on_mesh[rank] or torch_boxes(wanted.layout, release)[rank][1] == shard.shape
    return shown if is_full or wanted.device != "meta" else Unwritten(shown)


def replay_checkpoint_load(case: SavePlanCase, rank: int, release: Release) -> Any:
    """What a rank's state dict holds after the load."""
    state, saved = _prepared(case.wanted), by_key(case.saved)
    asked, _ = keys_asked(case.saved, state, rank)
    loaded = {}
    for key in filter(saved.__contains__, asked):
        (path, wanted), value = asked[key], saved[key][1]
        if not isinstance(value, TensorCase):
            set_element(state, path, value)
        elif isinstance(wanted, TensorCase):
            loaded[id(wanted)] = _loaded(value, wanted, rank, release)

    def shown(tensor: TensorCase) -> Any:
        stale = expected(tensor, rank, whole_of(tensor))
        return loaded.get(id(tensor), Unwritten(stale) if tensor.device == "meta" else stale)

    return map_cases(state, shown)
