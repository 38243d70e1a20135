"""What each rank reads when torch loads a checkpoint into given placements."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from refshard.dtypes import IntArray
from refshard.errors import InputError, UnsupportedError
from refshard.layout import Layout, Mesh
from refshard.layout.integers import check_byte_count
from refshard.layout.patterns import PlacementRules
from refshard.layout.segments import distinct_rows
from refshard.reads.chunks import read_items_between
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import Advance, StoredTensor, StoredValue, no_progress
from refshard.storage.findings import CheckpointError
from refshard.storage.store import NOT_STORED
from refshard.storage.tools.chunk_overlaps import GridOverlaps, PairOverlaps, overlaps
from refshard.storage.tools.verify import layout_findings
from refshard.text import quoted


class LoadTotals:
    """Arrays indexed by rank, but for `bytes_served`, which splits `bytes_read` by the checkpoint's `files`.

    `bytes_read` counts the elements of each chunk that a read touches, since torch loads a record whole to take a
    part of it. `record_bytes` adds the records' headers and the plain values.
    """

    def __init__(self, checkpoint: Checkpoint, mesh: Mesh) -> None:
        self.reads, self.bytes_needed, self.bytes_read, self.record_bytes = np.zeros((4, mesh.world_size), np.int64)
        self.bytes_served = np.zeros(len(checkpoint.files), np.int64)
        self._members = np.flatnonzero(mesh.on_mesh)
        self._loads_whole_records = checkpoint.format_record.loads_whole_records
        self._parts: list[tuple[PairOverlaps | GridOverlaps, list[StoredTensor], IntArray]] = []
        self._values = [entry for entry in checkpoint.entries.values() if isinstance(entry, StoredValue)]
        self.reads[self._members] = len(self._values)
        self.record_bytes[self._members] = sum(int(value.record_lengths[0]) for value in self._values)

    def add(self, layout: Layout, tensors: list[StoredTensor], torch: str) -> None:
        """Count tensors that have the same chunks, and are all wanted as `layout`."""
        members, itemsizes = layout.mesh.ranks.ravel(), sum(tensor.dtype.itemsize for tensor in tensors)
        # A stage or an expert has few of the world's ranks, so its arrays go by position on its own mesh.
        layout = Layout.from_splits(layout.shape, Mesh(layout.mesh.shape), layout.placements, layout.splits)
        parts = overlaps(tensors[0], layout.reported_offsets(torch), layout.local_shapes)
        elements, needed = tensors[0].sizes.prod(axis=1), layout.local_numels * itemsizes
        self._parts += [(part, tensors, members) for part in parts]
        self.bytes_needed[members] += needed
        for part in parts:
            self.reads[members] += part.sum_per_box(np.ones_like(elements)) * len(tensors)
        if self._loads_whole_records:
            lengths = np.sum([tensor.record_lengths for tensor in tensors], axis=0)
            for part in parts:
                self.bytes_read[members] += part.sum_per_box(elements) * itemsizes
                self.record_bytes[members] += part.sum_per_box(lengths)
            served = elements * sum(part.count_per_chunk() for part in parts)
        else:  # Torch slices a safetensors file, and so reads only what it needs.
            self.bytes_read[members] += needed
            self.record_bytes[members] += needed
            served = elements * (len(members) // layout.num_shards)
        for tensor in tensors:
            np.add.at(self.bytes_served, tensor.files, served * tensor.dtype.itemsize)

    @functools.cached_property
    def files_touched(self) -> IntArray:
        """How many files each rank opens. Unlike the sums, this takes a step for each distinct set of them."""
        by_all = np.zeros(len(self.bytes_served), bool)
        by_all[[value.files[0] for value in self._values]] = True
        choices, file_sets = [np.zeros(len(self._members), np.int64)], []
        for part, tensors, members in self._parts:
            files, (choice, chunk_sets) = np.unique([tensor.files for tensor in tensors], axis=0), part.chunk_sets()
            if len(chunk_sets) == 1 and len(members) == len(self._members):
                by_all[files[:, chunk_sets[0]]] = True
            else:
                choices.append(np.full(len(self._members), len(chunk_sets)))  # The last set is empty, for other ranks.
                choices[-1][np.searchsorted(self._members, members)] = choice
                file_sets.append([*(files[:, chunks].ravel() for chunks in chunk_sets), files[0, :0]])
        extras = [[set(files[~by_all[files]].tolist()) for files in sets] for sets in file_sets]
        firsts, inverse = distinct_rows(table := np.column_stack(choices))
        counts = [len(set().union(*map(list.__getitem__, extras, row[1:]))) for row in table[firsts].tolist()]
        touched = np.zeros_like(self.reads)
        touched[self._members] = by_all.sum() + np.array(counts)[inverse]
        return touched


def box_layouts(tensors: Mapping[str, StoredTensor], rules: PlacementRules) -> dict[str, Layout]:
    """Each tensor's layout under `rules`, which must give every rank one box of values, as torch's files need."""
    rules.check_patterns_match(tensors)
    layouts = {key: rules.layout(key, tensor.shape) for key, tensor in tensors.items()}
    for key, layout in layouts.items():
        if layout.partials:
            raise UnsupportedError(f"{layout} is Partial, and a checkpoint holds values, not terms. Use R or a shard.")
        if layout.is_strided and not layout.is_box.all():
            raise UnsupportedError(
                f"{layout} gives rank {layout.is_box.argmin()} separate stretches of {quoted(key)}. Torch's "
                "checkpoints describe a shard as one box, so it would load wrong data. Use S(d), or a shard order "
                "such as S(0)[1],S(0)[0] for FSDP2 over tensor parallelism."
            )
    return layouts


def plan_load(
    checkpoint: Checkpoint, rules: PlacementRules, advance: Advance = no_progress, *, torch: str = DEFAULT_RELEASE
) -> LoadTotals:
    """Every rank's totals, from the metadata alone. `advance` counts tensors."""
    get_release(torch)
    _refuse_unplannable(checkpoint)
    check_byte_count(sum(tensor.nbytes for tensor in checkpoint.tensors.values()))
    totals = LoadTotals(checkpoint, rules.mesh)
    for layout, tensors in _alike(checkpoint, rules):
        totals.add(layout, tensors, torch)
        advance(len(tensors))
    return totals


def reads_of_rank(
    checkpoint: Checkpoint, rules: PlacementRules, rank: int, *, torch: str = DEFAULT_RELEASE
) -> list[dict[str, object]]:
    """One rank's reads, key by key and in torch's order. A plain value's has no offsets or lengths."""
    if not 0 <= rank < rules.mesh.world_size:
        raise InputError(f"rank {rank} is not on the mesh. Use a rank from 0 to {rules.mesh.world_size - 1}.")
    _refuse_unplannable(checkpoint)
    layouts, reads = box_layouts(_as_stored(checkpoint), rules), []
    for key, entry in (checkpoint.entries | _as_stored(checkpoint)).items() if rules.mesh.on_mesh[rank] else ():
        layout = layouts.get(key)
        if layout and layout.mesh.coordinate(rank) is None:
            continue
        wanted = (layout.reported_offsets(torch)[[rank]], layout.local_shapes[[rank]]) if layout else None
        items = read_items_between(key, entry.offsets, entry.sizes, *(wanted or (entry.offsets, entry.sizes)), torch)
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
    if missing := int((checkpoint.store.file_sizes(range(len(checkpoint.files))) < 0).sum()):
        notes.append(f"{missing:,} of the data files cannot be opened; the plan comes from the metadata alone.")
    if any(entry.is_per_rank for entry in checkpoint.entries.values()):
        notes.append(
            "Each rank saved its own metadata, and torch gives a rank only that: it cannot load into other placements. "
            "This is the plan for the merged metadata, which `refshard ckpt reshard` writes."
        )
    if any(tensor.stored is not tensor for tensor in checkpoint.tensors.values()):
        notes.append(
            "Megatron's flattened tensors are planned in their stored shapes, which are those that torch sees."
        )
    return notes


def _as_stored(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    return {key: tensor.stored for key, tensor in checkpoint.tensors.items()}


def _refuse_unplannable(checkpoint: Checkpoint) -> None:
    for finding in layout_findings(checkpoint):
        raise CheckpointError(finding)
    for entry in checkpoint.entries.values():
        if entry.records.min(initial=0) < 0:
            raise CheckpointError(entry.locate(NOT_STORED, int(entry.records.argmin())))


def _alike(checkpoint: Checkpoint, rules: PlacementRules) -> list[tuple[Layout, list[StoredTensor]]]:
    """The tensors that were saved alike and are wanted alike. A model repeats a few such over all its layers."""
    groups: dict[tuple[Layout, bytes, bytes], list[StoredTensor]] = defaultdict(list)
    tensors = _as_stored(checkpoint)
    layouts = box_layouts(tensors, rules)
    for key, tensor in tensors.items():
        groups[layouts[key], tensor.offsets.tobytes(), tensor.sizes.tobytes()].append(tensor)
    return [(layout, tensors) for (layout, _, _), tensors in groups.items()]
