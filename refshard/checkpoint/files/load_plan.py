"""What each rank reads when torch loads a checkpoint into given placements."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from refshard.checkpoint.files.checkpoint import Checkpoint
from refshard.checkpoint.files.entries import Advance, StoredTensor, StoredValue, no_progress
from refshard.checkpoint.files.findings import CheckpointError
from refshard.checkpoint.files.store import NOT_STORED
from refshard.checkpoint.files.verify import layout_findings
from refshard.dtypes import IntArray
from refshard.errors import InputError, UnsupportedError
from refshard.layout import Layout
from refshard.layout.boxes import meeting_pairs
from refshard.layout.integers import check_byte_count
from refshard.layout.patterns import PlacementRules
from refshard.layout.segments import sum_by
from refshard.reads.chunks import read_items_between
from refshard.text import quoted


@dataclass
class LoadTotals:
    """Arrays indexed by rank.

    `bytes_read` counts the elements of each chunk that a read touches, since torch loads a record whole to take a
    part of it. `record_bytes` adds the records' headers and the plain values.
    """

    reads: IntArray
    bytes_needed: IntArray
    bytes_read: IntArray
    record_bytes: IntArray
    files_touched: IntArray


def box_layouts(checkpoint: Checkpoint, rules: PlacementRules) -> dict[str, Layout]:
    """Each tensor's layout under `rules`, which must give every rank one box of values, as torch's files need."""
    tensors = checkpoint.tensors
    rules.check_patterns_match(tensors)
    layouts = {key: rules.layout(key, tensor.shape) for key, tensor in tensors.items()}
    for key, layout in layouts.items():
        if layout.partials:
            raise UnsupportedError(f"{layout} is Partial, and a checkpoint holds values, not terms. Use R or a shard.")
        if not layout.is_box.all():
            raise UnsupportedError(
                f"{layout} gives rank {layout.is_box.argmin()} separate stretches of {quoted(key)}. Torch's "
                "checkpoints describe a shard as one box, so it would load wrong data. Use S(d), or a shard order "
                "such as S(0)[1],S(0)[0] for FSDP2 over tensor parallelism."
            )
    return layouts


def plan_load(checkpoint: Checkpoint, rules: PlacementRules, advance: Advance = no_progress) -> LoadTotals:
    """Every rank's totals, from the metadata alone. `advance` counts tensors."""
    _refuse_unplannable(checkpoint)
    check_byte_count(sum(tensor.nbytes for tensor in checkpoint.tensors.values()))
    world, file_count = rules.mesh.world_size, len(checkpoint.files)
    totals = LoadTotals(*(np.zeros(world, np.int64) for _ in range(5)))
    members = np.flatnonzero(rules.mesh.on_mesh)
    values = [entry for entry in checkpoint.entries.values() if isinstance(entry, StoredValue)]
    totals.reads[members] += len(values)
    totals.record_bytes[members] += sum(int(value.record_lengths[0]) for value in values)
    touched = (members[:, None] * file_count + np.unique([value.files[0] for value in values]).astype(np.int64)).ravel()
    for layout, tensors in _alike(checkpoint, rules):
        saved, itemsizes = tensors[0], sum(tensor.dtype.itemsize for tensor in tensors)
        wanted, chunks = meeting_pairs(
            layout.offsets[members], layout.local_shapes[members], saved.offsets, saved.sizes
        )
        ranks = members[wanted]
        totals.reads += np.bincount(ranks, minlength=world) * len(tensors)
        totals.bytes_needed += layout.local_numels * itemsizes
        totals.bytes_read += sum_by(ranks, saved.sizes.prod(axis=1)[chunks], world) * itemsizes
        totals.record_bytes += sum_by(ranks, np.sum([t.record_lengths for t in tensors], axis=0)[chunks], world)
        for files in {tensor.files.tobytes(): tensor.files for tensor in tensors}.values():
            touched = np.union1d(touched, ranks * file_count + files[chunks])
        advance(len(tensors))
    totals.files_touched = np.bincount(touched // max(file_count, 1), minlength=world)
    if not checkpoint.store.is_zipped:  # Torch slices a safetensors file, and so reads only what it needs.
        totals.bytes_read = totals.record_bytes = totals.bytes_needed
    return totals


def reads_of_rank(checkpoint: Checkpoint, rules: PlacementRules, rank: int) -> list[dict[str, object]]:
    """One rank's reads, key by key and in torch's order. A plain value's has no offsets or lengths."""
    if not 0 <= rank < rules.mesh.world_size:
        raise InputError(f"rank {rank} is not on the mesh. Use a rank from 0 to {rules.mesh.world_size - 1}.")
    _refuse_unplannable(checkpoint)
    layouts, reads = box_layouts(checkpoint, rules), []
    for key, entry in checkpoint.entries.items() if rules.mesh.on_mesh[rank] else ():
        wanted = (layouts[key].offsets[[rank]], layouts[key].local_shapes[[rank]]) if key in layouts else None
        items = read_items_between(key, entry.offsets, entry.sizes, *(wanted or (entry.offsets, entry.sizes)))
        for item, record in zip(items, entry.records[items.storage_chunks].tolist()):
            read: dict[str, object] = {"key": key, "file": checkpoint.store.name_of(record)}
            boxes = item.storage_index.offset, item.storage_offsets, item.dest_offsets, item.lengths
            read |= zip(
                ("chunk_offsets", "storage_offsets", "dest_offsets", "lengths"), boxes if wanted else [None] * 4
            )
            reads.append(read)
    return reads


def caveats(checkpoint: Checkpoint) -> list[str]:
    """Why a real load might not go as planned."""
    notes = []
    if missing := sum(checkpoint.store.size_of(file) < 0 for file in range(len(checkpoint.files))):
        notes.append(f"{missing:,} of the data files cannot be opened; the plan comes from the metadata alone.")
    if any(entry.source.endswith(".metadata") and entry.source != ".metadata" for entry in checkpoint.entries.values()):
        notes.append(
            "Each rank saved its own metadata, and torch gives a rank only that: it cannot load into other placements. "
            "This is the plan for the merged metadata, which `refshard ckpt reshard` writes."
        )
    return notes


def _refuse_unplannable(checkpoint: Checkpoint) -> None:
    for finding in layout_findings(checkpoint):
        raise CheckpointError(finding)
    for entry in checkpoint.entries.values():
        if entry.records.min(initial=0) < 0:
            raise CheckpointError(entry.locate(NOT_STORED, int(entry.records.argmin())))


def _alike(checkpoint: Checkpoint, rules: PlacementRules) -> list[tuple[Layout, list[StoredTensor]]]:
    """The tensors that were saved alike and are wanted alike. A model repeats a few such over all its layers."""
    groups: dict[tuple[Layout, bytes, bytes], list[StoredTensor]] = defaultdict(list)
    layouts = box_layouts(checkpoint, rules)
    for key, tensor in checkpoint.tensors.items():
        groups[layouts[key], tensor.offsets.tobytes(), tensor.sizes.tobytes()].append(tensor)
    return [(layout, tensors) for (layout, _, _), tensors in groups.items()]
