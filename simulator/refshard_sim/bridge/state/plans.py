"""Torch's side of the `save-plan` area."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from refshard_sim.bridge.private import private
from refshard_sim.bridge.state.tensors import build, describe, group_of


class RecordingSaver(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> Any:
        self.sent = super().create_local_plan()
        return self.sent


class RecordingLoader(dcp.DefaultLoadPlanner):
    def finish_plan(self, new_plan: Any) -> Any:
        self.plan = new_plan
        return new_plan


def describe_index(index: Any) -> Any:
    return index.fqn, None if index.offset is None else tuple(index.offset), index.index


def describe_writes(plan: Any) -> Any:
    sizes = [
        item.tensor_data and (tuple(item.tensor_data.chunk.sizes), tuple(item.tensor_data.size)) for item in plan.items
    ]
    return plan.usable and [(item.type.name, describe_index(item.index), size) for item, size in zip(plan.items, sizes)]


def describe_reads(plan: Any) -> Any:
    return [
        (item.type.name, describe_index(item.storage_index), describe_index(item.dest_index),
         tuple(item.storage_offsets), tuple(item.dest_offsets), tuple(item.lengths))
        for item in plan.items
    ]  # fmt: skip


def describe_metadata(metadata: Any) -> dict[str, Any]:
    tensors = {key: entry for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "chunks")}
    return {
        "saved dtypes": sorted(
            (key, str(entry.properties.dtype).removeprefix("torch.")) for key, entry in tensors.items()
        ),
        "chunks": {
            key: [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks]
            for key, entry in tensors.items()
        },
        "paths": metadata.planner_data,
    }


def on_first_ranks(count: int, work: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    group, seen, error = group_of(list(range(count))), {}, None
    try:
        seen = work(group) if dist.get_rank() < count else {}
    except dcp.CheckpointException as failure:
        error = "; ".join(sorted({repr(cause) for cause, _ in failure.failures.values()}))
    errors = [error]
    dist.broadcast_object_list(errors)
    if errors[0]:
        raise RuntimeError(f"the checkpoint failed: {errors[0]}")
    return seen


def save_and_load(call: SimpleNamespace, folder: str) -> dict[str, Any]:
    for name, cache in vars(dcp.SavePlanner).items():
        if name.startswith("_cached") and isinstance(cache, dict):
            cache.clear()
    states, wanted = build(call.saves), build(call.wanted)

    def save(group: Any) -> dict[str, Any]:
        for turn, state in enumerate(states):
            saver = RecordingSaver(dedup_save_to_lowest_rank=call.lowest_rank, enable_plan_caching=len(states) > 1)
            writer = dcp.FileSystemWriter(f"{folder}/{turn}", sync_files=False)
            metadata = dcp.save(state, storage_writer=writer, planner=saver, process_group=group)
        outline = private("checkpoint.planner_helpers:_create_default_metadata_only_plan")(saver.state_dict)
        return {
            "local plan": describe_writes(saver.sent),
            "final plan": describe_writes(saver.plan),
            "metadata-only plan": [
                write for write in describe_writes(outline) if write[1][0] in call.outlined[dist.get_rank()]
            ],
            **describe_metadata(metadata),
        }

    def load(group: Any) -> dict[str, Any]:
        loader, reader = (
            RecordingLoader(allow_partial_load=call.partial),
            dcp.FileSystemReader(f"{folder}/{len(states) - 1}"),
        )
        dcp.load(wanted, storage_reader=reader, planner=loader, process_group=group)
        return {"loaded": describe(wanted), "reads": describe_reads(loader.plan)}

    return on_first_ranks(call.savers, save) | on_first_ranks(call.loaders, load)
