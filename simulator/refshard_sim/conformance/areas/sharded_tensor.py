"""Area `sharded-tensor`: specs, their validation, and real scatters and gathers."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from refshard.cases.state import PlacedBox, ShardedCase, TensorCase
from refshard.defects.symptom import Replay
from refshard.layout import Layout, Mesh, Shard
from refshard.layout.meaning import owned_indices
from refshard.layout.specs import RemoteDevice, ShardMetadata, check_tensor, validate_non_overlapping_shards_metadata
from refshard.releases import Release
from refshard.sharded.sharded_array import region
from refshard.sharded.sharding_specs import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    get_chunk_sharding_params,
    infer_sharding_spec_from_shards_metadata,
)
from refshard.strategies import one_in, pick
from refshard_sim.conformance.replay.state import replay_sharded_tensor
from refshard_sim.conformance.state import drawing
from refshard_sim.conformance.state.area import Answers, StateArea, attempt
from refshard_sim.conformance.state.tensors import (
    described,
    described_boxes,
    expected,
    in_memory_order,
    recipe,
    show_array,
    whole_of,
)

_OWNERS = (
    "rank:1/",
    "",
    "rank:0",
    "rank:12/",
    "trainer/",
    "trainer",
    "rank:-1/",
    "/",
    "0",
    "a:b/",
    "rank:1:2/",
    "a/b/",
)
_DEVICES = ("cpu", "", "cuda:0", "cuda", "meta", "xpu:3", "cuda:-1", "cuda:01", "gpu", "cpu:0", "CPU")


def _spoilt(draw: st.DrawFn, boxes: tuple[PlacedBox, ...]) -> tuple[PlacedBox, ...]:
    """A tiling with one box dropped, repeated, moved or resized, or joined by an empty one."""
    turn, how = pick(draw, range(len(boxes))), pick(draw, ("keep", "drop", "repeat", "move", "resize", "empty"))
    offsets, sizes, rank = boxes[turn]
    step = np.eye(len(sizes), dtype=int)[pick(draw, range(len(sizes)))] * pick(draw, (1, -1))
    moved, resized = (tuple(np.maximum(numbers + step, 0).tolist()) for numbers in (offsets, sizes))
    changed = {
        "drop": [] if len(boxes) > 1 else [boxes[turn]],
        "repeat": [boxes[turn]] * 2,
        "move": [(moved, sizes, rank)],
        "resize": [(offsets, resized, rank)],
        "empty": [boxes[turn], (moved, tuple((sizes * (step == 0)).tolist()), rank)],
    }
    return tuple(draw(st.permutations([*boxes[:turn], *changed.get(how, [boxes[turn]]), *boxes[turn + 1 :]])))


@st.composite
def _cases(draw: st.DrawFn, world_size: int) -> ShardedCase:
    operation = pick(draw, ("shard", "shard", "gather", "gather", "metadata", "validate"))
    tensor, ranks = TensorCase(drawing.draw_shape(draw, 1), drawing.draw_dtype(draw)), tuple(range(world_size))
    if operation == "validate":
        boxes = _spoilt(draw, drawing.draw_tiling(draw, tensor.shape, world_size))
        return ShardedCase(world_size, operation, TensorCase(tensor.shape, boxes=boxes))
    if operation == "metadata":
        placements = tuple(pick(draw, _OWNERS) + pick(draw, _DEVICES) for _ in range(3))
        return ShardedCase(world_size, operation, drawing.draw_chunks(draw, tensor, ranks), placements=placements)
    if operation == "gather":
        tensor = drawing.draw_kind(draw, tensor, world_size, ("chunks", "boxes"))
        return ShardedCase(world_size, operation, tensor, pick(draw, ranks), names_dtype=not one_in(draw, 3))
    group = pick(draw, (ranks, ranks[-2:], ranks[-3:], ranks[::2]))
    tensor = replace(drawing.draw_chunks(draw, tensor, group), memory_order=drawing.draw_order(draw, len(tensor.shape)))
    is_default = group == ranks and max(tensor.owners) == ranks[-1] and one_in(draw, 3)
    return ShardedCase(world_size, operation, tensor, pick(draw, range(len(group))), None if is_default else group)


def _judged_by_counting(tensor: TensorCase) -> dict[str, Any]:
    """The checks' verdicts on shards that all hold something. On empty ones torch is free to choose."""
    if any(shard.is_empty for shard in tensor.shards):
        return {}
    times = np.zeros([length + 2 for length in tensor.shape], int)
    for shard in tensor.shards:
        region(times, shard)[...] += 1
    inside = region(times, ShardMetadata([0] * len(tensor.shape), tensor.shape))
    fits = times.sum() == inside.sum() == inside.size
    return {"overlap check": "refused" if times.max() > 1 else None, "tensor check": None if fits else "refused"}


def _judged(shards: list[ShardMetadata], shape: tuple[int, ...], release: Release) -> dict[str, Any]:
    overlap = attempt(lambda: validate_non_overlapping_shards_metadata(shards, torch=release.name))
    fit, shown = attempt(lambda: check_tensor(shards, shape)), None
    if not (overlap or fit):
        spec = infer_sharding_spec_from_shards_metadata(shards, torch=release.name)
        shown = (
            ("chunks", spec.dim, list(map(str, spec.placements)))
            if isinstance(spec, ChunkShardingSpec)
            else "enumerable"
        )
    return {"overlap check": overlap, "tensor check": fit, "inferred spec": shown}


def _parsed(text: str) -> tuple[object, ...]:
    device = RemoteDevice(text)
    return device.rank(), device.worker_name(), device.device(), str(device)


def _chunk_spec(tensor: TensorCase) -> ChunkShardingSpec:
    return ChunkShardingSpec(tensor.dim, [f"rank:{rank}/cpu" for rank in tensor.owners])


def _metadata(case: ShardedCase, release: Release) -> dict[str, Any]:
    tensor, spec = case.tensor, _chunk_spec(case.tensor)
    shards, length = spec.build_metadata(tensor.shape).shards_metadata, tensor.shape[tensor.dim]
    return {
        "shard sizes": [shard.shard_sizes for shard in shards],
        "shards": described_boxes(shards),
        "chunk params": [get_chunk_sharding_params(length, len(shards), spec, rank) for rank in tensor.owners],
        "devices": [attempt(lambda: _parsed(text)) for text in case.placements],  # noqa: B023
        **_judged(shards, tensor.shape, release),
    }


class ShardedTensorArea(StateArea[ShardedCase]):
    name = "sharded-tensor"
    classes = ("uneven", "empty", "permuted", "several", "transposed", "negative-dim", "enumerable", "subgroup")
    metadata_names = frozenset({"shard sizes", "overlap check", "tensor check"})
    refusal_pattern = "overlap"

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[ShardedCase]:
        return _cases(world_size)

    def world_size(self, case: ShardedCase) -> int:
        return case.world_size

    def classify(self, case: ShardedCase) -> set[str]:
        holds = {
            "negative-dim": case.tensor.dim < 0,
            "enumerable": case.tensor.boxes,
            "subgroup": case.group and len(case.group) < case.world_size,
        }
        return (drawing.state_classes(case.tensor) | {name for name, held in holds.items() if held}) & set(self.classes)

    def meaning(self, case: ShardedCase) -> Answers:
        tensor, ranks = case.tensor, range(case.world_size)
        if case.operation == "validate":
            return [_judged_by_counting(tensor)] * case.world_size
        if case.operation == "metadata":
            cut = Layout(tensor.shape, Mesh(len(tensor.owners)), [Shard(tensor.dim)])
            sizes = [tuple(map(len, owned_indices(cut, turn))) for turn in cut.mesh.members]
            return [{"shard sizes": sizes}] * case.world_size
        if case.operation == "shard":
            return [{"local shards": expected(tensor, rank)[2]} for rank in ranks]
        return [{"gathered": show_array(whole_of(tensor)) if rank == case.root else None} for rank in ranks]

    def replay(self, case: ShardedCase, release: Release) -> Replay:
        return replay_sharded_tensor(case, release)

    def model(self, case: ShardedCase, release: Release) -> Answers:
        tensor, ranks = case.tensor, range(case.world_size)
        if case.operation == "validate":
            return [_judged(tensor.shards, tensor.shape, release)] * case.world_size
        if case.operation == "metadata":
            return [_metadata(case, release)] * case.world_size
        spec = _chunk_spec(tensor) if tensor.owners else EnumerableShardingSpec(tensor.shards, torch=release.name)
        whole = in_memory_order(whole_of(tensor), tensor.memory_order)
        if case.operation == "gather":
            gathered = show_array(spec.shard(whole, 0, ranks).gather(case.root))
            return [{"gathered": gathered if rank == case.root else None} for rank in ranks]
        sharded = spec.shard(whole, case.root, case.group)
        boxes = described_boxes(sharded.metadata().shards_metadata)
        return [
            {"local shards": described(sharded, rank)[2], "shards": boxes if rank in sharded.process_group else None}
            for rank in ranks
        ]

    def call(self, case: ShardedCase) -> tuple[str, SimpleNamespace]:
        tensor = case.tensor
        call = SimpleNamespace(
            tensor=recipe(tensor), root=case.root, names_dtype=case.names_dtype, placements=case.placements
        )
        call.group = case.group and list(case.group)
        if case.operation != "gather":
            del call.tensor.pieces
        if case.operation == "shard":
            call.whole = recipe(replace(tensor, owners=()))
        return f"sharded:{case.operation}", call


AREA = ShardedTensorArea()
