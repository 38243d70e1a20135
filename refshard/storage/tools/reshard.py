"""Writing a checkpoint anew, as ranks with other placements would have saved it."""

import os
from collections import deque
from dataclasses import dataclass

import numpy as np

from refshard.dtypes import IntArray
from refshard.errors import InputError
from refshard.layout import Layout, Mesh
from refshard.layout.patterns import PlacementRules
from refshard.layout.segments import run_starts
from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import Advance, StoredTensor, StoredValue, no_progress
from refshard.storage.findings import brief
from refshard.storage.records.pickling import is_plain_data
from refshard.storage.tools.distcp_writer import DistcpWriter
from refshard.storage.tools.load_plan import box_layouts
from refshard.storage.tools.staging import refusing_damage, staged
from refshard.storage.tools.verify import refuse_damage
from refshard.text import counted

_FLATTENED_SHAPES = "mcore_data"
_OLD_SAVE_PLANS = "all_local_plans"
"""Megatron takes a match with these to mean that its next save can reuse the metadata, which would now be wrong."""


@dataclass(frozen=True)
class Resharded:
    tensors: int
    values: int
    chunks: int
    files: int
    bytes: int
    notes: list[str]
    left_out: list[str]
    """Values of a `torch.save` file that are not made of builtins alone, and so cannot be pickled anew."""


def reshard(
    source: Checkpoint, target: str | os.PathLike[str], rules: PlacementRules, advance: Advance = no_progress
) -> Resharded:
    """Write `source` in torch's format with one file for each rank, holding one tensor in memory at a time."""
    with refusing_damage(source):
        notes = refuse_damage(source)
        side_files = _side_files(source)
        entries = [entry for entry in source.entries.values() if entry.source not in side_files]
        tensors = {entry.key: entry for entry in entries if isinstance(entry, StoredTensor)}
        layouts, files = box_layouts(tensors, rules), source.store.source
        fields = _carried_fields(source, notes)
        if _FLATTENED_SHAPES in fields:
            entries = _keep_flattened(entries, layouts, notes)
        with staged(target, source, sum(tensor.nbytes for tensor in tensors.values())) as folder:
            writer = DistcpWriter(folder)
            with files.reading_ahead(span for entry in entries for span in entry.spans()):
                chunks, left_out = _write_entries(writer, entries, layouts, rules.mesh, advance)
            for name in side_files:
                with files.window(name, 0, files.size(name)) as window, (folder / name).open("xb") as copy:
                    copy.writelines(window.blocks())
            sizes = [file.stat().st_size for file in folder.iterdir()]
            writer.finish(fields)
    notes += [f"{' and '.join(side_files)} copied unchanged."] if side_files else []
    values = len(entries) - len(tensors) - len(left_out)
    return Resharded(len(tensors), values, chunks, len(sizes), sum(sizes), notes, left_out)


def _side_files(source: Checkpoint) -> list[str]:
    """The framework's own files to copy, so that it can load the result. With some keys left out, it could not."""
    names = () if source.is_subset else source.format_record.side_files
    for tensor in source.tensors.values():
        if tensor.source in names:
            deque(tensor.pieces(), 0)  # A copy would not notice a wrong CRC.
    return [name for name in names if source.store.source.size_if_present(name) >= 0]


def _carried_fields(source: Checkpoint, notes: list[str]) -> dict[str, object]:
    """What a framework added to torch's metadata and still holds for the copy. Anything else gets a note."""
    fields = {name: value for name, value in source.other_fields.items() if name != _OLD_SAVE_PLANS}
    if source.is_subset and source.format_record.side_files:
        if fields.pop(_FLATTENED_SHAPES, None) and any(t.stored is not t for t in source.tensors.values()):
            notes.append("Flattened tensors have their true shapes, as torch loads them.")
        notes.append(f"With some keys left out, this is for torch to load, and not for {source.framework}.")
    if not is_plain_data(fields.get(_FLATTENED_SHAPES)):
        raise InputError(
            f"{_FLATTENED_SHAPES} in the metadata holds objects that only Megatron can save anew, and Megatron needs "
            "it to load. Let Megatron reshard as it loads, or take the tensors alone with --key."
        )
    carried = {name: value for name, value in fields.items() if isinstance(name, str) and is_plain_data(value)}
    if lost := [brief(name) for name in fields if name not in carried]:
        notes.append(f"Left out of the metadata, since only their own classes can save them anew: {', '.join(lost)}.")
    return carried


def _keep_flattened(
    entries: list[StoredTensor | StoredValue], layouts: dict[str, Layout], notes: list[str]
) -> list[StoredTensor | StoredValue]:
    """Megatron loads a flattened tensor only in its stored shape, of which placements say nothing."""
    flattened = [entry.key for entry in entries if isinstance(entry, StoredTensor) and entry.stored is not entry]
    for key in flattened:
        del layouts[key]
    if flattened:
        count = counted(len(flattened), "flattened tensor")
        notes.append(f"{count} kept the saved ranges, spread over the ranks, since Megatron loads no other shape.")
    return [entry.stored if isinstance(entry, StoredTensor) else entry for entry in entries]


def _write_entries(
    writer: DistcpWriter,
    entries: list[StoredTensor | StoredValue],
    layouts: dict[str, Layout],
    mesh: Mesh,
    advance: Advance,
) -> tuple[int, list[str]]:
    """Returns the number of chunks written, and the keys of the values that could not be.

    A tensor with no layout keeps its chunks.
    """
    loads, chunks, left_out = np.zeros(mesh.world_size, np.int64), 0, []
    for entry in entries:
        if isinstance(entry, StoredValue):
            left_out += [] if writer.add_value(entry) else [entry.key]
            continue
        if entry.key in layouts:
            layout = layouts[entry.key]
            ranks = _writers(layout, loads)
            offsets, sizes = layout.offsets[ranks], layout.local_shapes[ranks]
        else:
            is_solid = entry.sizes.all(axis=1) | (not entry.size)
            offsets, sizes = entry.offsets[is_solid], entry.sizes[is_solid]
            members = np.flatnonzero(mesh.on_mesh)
            ranks = np.resize(members[np.argsort(loads[members], kind="stable")], len(offsets))
        np.add.at(loads, ranks, sizes.prod(axis=1) * entry.dtype.itemsize)
        writer.add_tensor(entry, entry.read(advance), offsets, sizes, ranks)
        chunks += len(ranks)
    return chunks, left_out


def _writers(layout: Layout, loads: IntArray) -> IntArray:
    """One rank for each distinct offset, as in torch: of those that hold it, the one that has written least."""
    members = np.flatnonzero(layout.mesh.on_mesh)
    members = members[np.lexsort((loads[members], *layout.offsets[members].T))]
    return np.sort(members[run_starts(np.zeros(len(members)), *layout.offsets[members].T)])
