"""Torch's side of the `fsdp` area."""

import warnings
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from refshard_sim.bridge.private import private
from refshard_sim.bridge.state.tensors import (
    build_distributed,
    build_plain,
    build_sharded,
    describe,
    describe_boxes,
    mesh_of,
)


def build_extension(name: str) -> Any:
    base = private("tensor.parallel.fsdp:DTensorExtensions")
    hooks = {
        "pre_flatten_transform": lambda _, tensor: (tensor.flip(0), "flipped" if name == "flipping" else None),
        "post_unflatten_transform": lambda _, tensor, value: tensor.flip(0),
    }
    return {"none": None, "tensor-parallel": base(torch.cpu)}.get(name, type("Flip", (base,), hooks)(torch.cpu))


def set_up(call: SimpleNamespace) -> tuple[Any, Any, Any]:
    warnings.filterwarnings("ignore", ".*deprecating ShardedTensor")
    mesh, extension = mesh_of(call.mesh), build_extension(call.extension)
    if call.tensor.kind == "plain":
        return mesh, extension, build_plain(call.tensor)
    row, column = mesh[mesh.mesh_dim_names[-1]], mesh.get_coordinate()[-1]
    if call.tensor.kind == "distributed":
        return mesh, extension, build_distributed(call.tensor, row, column)
    call.tensor.boxes = [(offsets, sizes, row.mesh.tolist()[at]) for offsets, sizes, at in call.tensor.boxes]
    return mesh, extension, build_sharded(call.tensor, row.get_group())


def flatten(call: SimpleNamespace) -> dict[str, Any]:
    hooks, (_, extension, tensor) = private("fsdp._fsdp_extensions"), set_up(call)
    hooks._set_fsdp_extensions(build_extension("flipping"))
    flat, value = hooks._ext_pre_flatten_transform(tensor, extension)
    back = hooks._ext_post_unflatten_transform(flat, value, extension)
    hooks._set_fsdp_extensions(None)
    return {"restored": describe(back), "flat": (describe(flat), value is None)}


def chunk_tensor(call: SimpleNamespace) -> dict[str, Any]:
    hooks, (mesh, extension, tensor) = private("fsdp._fsdp_extensions"), set_up(call)
    group = mesh.get_group(0)
    # CPU placements ignore the count, but a CUDA build of torch 2.7 needs a driver to ask for it.
    with mock.patch("torch.accelerator.device_count", lambda: 1):
        chunked = hooks._ext_chunk_tensor(tensor, dist.get_rank(group), group.size(), 1, group, extension)
    inner, shards = hooks._ext_pre_load_state_dict_transform(chunked, extension)
    outer = chunked.local_shards()[0].metadata.shard_offsets if inner is not chunked else [0] * tensor.ndim
    return {
        "held": [describe(shard.tensor) for shard in shards],
        "held at": [tuple(map(sum, zip(outer, shard.metadata.shard_offsets))) for shard in shards],
        "holder": [shard.metadata.placement.rank() for shard in shards],
        "outer boxes": [box[:2] for box in describe_boxes(chunked.metadata().shards_metadata)],
        "inner boxes": describe_boxes(inner.metadata().shards_metadata),
    }


def chunk_dtensor(call: SimpleNamespace) -> dict[str, Any]:
    hooks, (mesh, extension, tensor) = private("fsdp._fsdp_extensions"), set_up(call)
    given = mesh[mesh.mesh_dim_names[0]] if extension is not None and mesh.ndim > 1 else mesh
    chunked = hooks._ext_chunk_dtensor(tensor, dist.get_rank(), given, extension)
    return {
        "gathered": describe(hooks._ext_all_gather_dtensor(chunked, mesh, extension)),
        "shape": tuple(chunked.shape),
        "chunked": describe(chunked),
        "placements": [placement.dim if placement.is_shard() else None for placement in chunked.placements],
    }
