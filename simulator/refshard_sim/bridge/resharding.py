"""Torch's side of the `reads` area. Each function runs on every rank."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from refshard.cases.layouts import Box, ReadsCase
from refshard.dtypes import Array
from refshard_sim.bridge.convert import to_numpy
from refshard_sim.bridge.dtensors import from_shards


class _RecordingPlanner(dcp.DefaultLoadPlanner):
    def finish_plan(self, new_plan: Any) -> Any:
        self.items = new_plan.items
        return super().finish_plan(new_plan)


def _plain_items(items: Iterable[Any]) -> list[tuple[Any, ...]]:
    return [
        (
            item.storage_index.index,
            item.dest_index.index,
            *map(tuple, (item.storage_offsets, item.dest_offsets, item.lengths)),
        )
        for item in items
    ]


def _chunks(boxes: Iterable[Box]) -> list[Any]:
    return [ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes in boxes]


def read_items_between(saved: Iterable[Box], wanted: Iterable[Box]) -> list[tuple[Any, ...]]:
    """`create_read_items_for_chunk_list`, as plain tuples."""
    metadata = TensorStorageMetadata(TensorProperties(), torch.Size(), _chunks(saved))
    return _plain_items(create_read_items_for_chunk_list("w", metadata, _chunks(wanted)))


def save_and_load(
    case: ReadsCase, shards: Mapping[int, Array], blanks: Mapping[int, Array], folder: str, device: str
) -> dict[str, Any]:
    """Save `shards` to real files, and load them over `blanks`."""
    saved, wanted = from_shards(shards, case.saved, device), from_shards(blanks, case.wanted, device)
    # The default choice among replicas follows the order of a Python set, which is ascending only up to 8 ranks.
    saver = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=dist.get_world_size() > 8)
    metadata = dcp.save({"w": saved}, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), planner=saver)
    loader = _RecordingPlanner()
    dcp.load({"w": wanted}, storage_reader=dcp.FileSystemReader(folder), planner=loader)
    return {
        "shard": to_numpy(wanted.to_local()),
        "reads": _plain_items(loader.items),
        "chunks": [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in metadata.state_dict_metadata["w"].chunks],
        "listed_reads": read_items_between(*case.chunk_lists) if dist.get_rank() == 0 else None,
    }
