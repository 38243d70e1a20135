"""Holding a rank's tensors against a checkpoint's files, which our own reader opens, just after a save or load."""

import numpy as np
import torch
import torch.distributed as dist

from refshard.dtypes import DTYPES, Array
from refshard.numerics.rounding import unequal
from refshard.storage import CheckpointError, StoredTensor, open_checkpoint
from refshard.storage.findings import UNSUPPORTED
from refshard.storage.sources.source import ChangedError
from refshard.text import format_shape
from refshard_sim.bridge.checkpoint_taps import SHARDED_TENSOR, CheckpointCall
from refshard_sim.bridge.snapshots import Form, Snapshot, layout_for, take_snapshot, view_as_numpy, view_as_torch
from refshard_sim.capture.records import ShardComparison

_CHANGED = ShardComparison(gap="a checkpoint that changed while it was read")


def compare_with_files(call: CheckpointCall, rank: int) -> dict[str, ShardComparison]:
    """For each of the call's tensors, whether this rank holds what the files have at its place in the layout."""
    if call.gap:
        return dict.fromkeys(call.tensors or [""], ShardComparison(gap=call.gap))
    try:
        stored = open_checkpoint(call.folder).tensors
    except CheckpointError as error:
        return dict.fromkeys(call.tensors, _unreadable(error, None))
    except ChangedError:
        return dict.fromkeys(call.tensors, _CHANGED)
    return {key: _compare(tensor, stored.get(key), rank, call.direction) for key, tensor in call.tensors.items()}


def own_rank() -> int:
    """This process's rank, which is 0 while there is no process group."""
    return int(dist.get_rank()) if dist.is_initialized() else 0


def _compare(tensor: torch.Tensor, stored: StoredTensor | None, rank: int, direction: str) -> ShardComparison:
    if isinstance(tensor, SHARDED_TENSOR):
        return ShardComparison(gap="a ShardedTensor")
    snapshot = take_snapshot(tensor)
    form = snapshot.form
    if form.ranks and rank not in form.ranks:
        return ShardComparison()
    if stored is None and direction == "save":
        return ShardComparison(form, "the checkpoint lacks it")
    if snapshot.gap or stored is None:
        return ShardComparison(gap=snapshot.gap or "a key that the checkpoint lacks")
    if stored.shape != form.shape:
        if not form.ranks:
            return ShardComparison(gap="a tensor that declares its own chunks")
        return ShardComparison(form, f"the checkpoint has it as {format_shape(stored.shape)}")
    try:
        return ShardComparison(form, _difference(snapshot, stored, rank))
    except CheckpointError as error:
        return _unreadable(error, form)
    except ChangedError:
        return _CHANGED


def _unreadable(error: CheckpointError, form: Form | None) -> ShardComparison:
    if error.finding.kind == UNSUPPORTED:
        return ShardComparison(gap=error.finding.cause)
    return ShardComparison(form, f"the checkpoint is damaged: {error.finding.message}", is_damaged=True)


def _difference(snapshot: Snapshot, stored: StoredTensor, rank: int) -> str | None:
    form = snapshot.form
    if form.ranks and any(form.mesh_shape[dim] > 1 for dim in layout_for(form).partials):
        return "it is a Partial, and one rank's term is taken for its value"
    indices = layout_for(form).indices(rank) if form.ranks else tuple(map(np.arange, form.shape))
    held = np.frombuffer(snapshot.data, DTYPES[snapshot.dtype]).reshape(snapshot.shape)
    if held.shape != tuple(map(len, indices)):
        return f"rank {rank} holds a shard of shape {format_shape(held.shape)}, which does not fit the layout"
    if not held.size:
        return None
    expected = _read(stored, indices, snapshot.dtype)
    differing = unequal(held, expected)
    if not differing.any():
        return None
    local = np.unravel_index(np.argmax(differing), held.shape)
    index = [int(index[at]) for index, at in zip(indices, local)]
    return (
        f"rank {rank} holds {held[local]} at global index {index}, where the checkpoint has {expected[local]} "
        f"({differing.sum():,} of the shard's {held.size:,} elements differ)"
    )


def _read(stored: StoredTensor, indices: tuple[Array, ...], dtype: str) -> Array:
    """Read only the box around these indices, and cast it to the tensor's dtype as a load does."""
    box = np.asarray(stored[tuple(slice(int(index.min()), int(index.max()) + 1) for index in indices)])
    values = box[np.ix_(*(index - index.min() for index in indices))] if indices else box
    return values if values.dtype == DTYPES[dtype] else view_as_numpy(view_as_torch(values).to(getattr(torch, dtype)))
