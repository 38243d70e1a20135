"""Torch's side of the `layout`, `redistribute` and `cost` areas. Each function runs on every rank."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from refshard.cases.layouts import LayoutCase, RedistributeCase
from refshard.dtypes import Array
from refshard.layout import Layout
from refshard.layout.shard_order import encode_order
from refshard.redistribute import Topology
from refshard_sim.bridge.collective_log import CollectiveLog
from refshard_sim.bridge.convert import from_torch_placement, to_numpy, to_torch, to_torch_placements, torch_dtype
from refshard_sim.bridge.meshes import as_if_on, device_mesh
from refshard_sim.bridge.private import RELEASE, private


def dense_strides(shape: tuple[int, ...], memory_order: tuple[int, ...] | None = None) -> tuple[int, ...]:
    order = tuple(range(len(shape))) if memory_order is None else memory_order
    strides: tuple[int, ...] = torch.empty_permuted(shape, order, device="meta").stride()
    return strides


def _shard_order(layout: Layout) -> tuple[Any, ...]:
    entry = private("tensor._dtensor_spec:ShardOrderEntry")
    return tuple(entry(dim, order) for dim, order in enumerate(layout.shard_order) if order)


def strided_placements(layout: Layout, mesh: Any) -> tuple[Any, ...]:
    """Torch's placements for `layout`, with a shard order encoded by torch itself where it can."""
    if layout.has_default_order or not RELEASE.has_shard_order:
        return to_torch_placements(encode_order(layout).placements)
    encode = private("tensor._dtensor_spec:DTensorSpec._convert_shard_order_to_StridedShard")
    return tuple(encode(_shard_order(layout), to_torch_placements(layout.placements), mesh))


def spec_of(
    layout: Layout, dtype: str, mesh: Any, as_strided: bool, memory_order: tuple[int, ...] | None = None
) -> Any:
    """Torch's `DTensorSpec`, with a shard order as strided placements or as the spec's own field."""
    spec, meta = private("tensor._dtensor_spec:DTensorSpec"), private("tensor._dtensor_spec:TensorMeta")
    tensor_meta = meta(torch.Size(layout.shape), dense_strides(layout.shape, memory_order), torch_dtype(dtype))
    if as_strided or layout.has_default_order:
        return spec(mesh, strided_placements(layout, mesh), tensor_meta)
    return spec(mesh, to_torch_placements(layout.placements), tensor_meta, shard_order=_shard_order(layout))


def from_shards(shards: Mapping[int, Array], layout: Layout, device: str) -> Any:
    """The DTensor whose local tensor on each rank of the mesh is that rank's entry in `shards`."""
    mesh = device_mesh(layout.mesh, device)
    local = to_torch(shards.get(dist.get_rank(), next(iter(shards.values()))), device)
    placements, stride = strided_placements(layout, mesh), dense_strides(layout.shape)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(layout.shape), stride=stride)


def describe_layout(case: LayoutCase, device: str) -> dict[str, Any]:
    """This rank's shape, offset and strides, as torch computes them."""
    layout, mesh = case.layout, device_mesh(case.layout.mesh, device)
    compute = private("tensor._utils:compute_local_shape_and_global_offset")
    placements = strided_placements(layout, mesh)
    shape, offset = compute(layout.shape, mesh, placements)
    global_stride, stride = dense_strides(layout.shape, case.memory_order), None
    if mesh.get_coordinate() is not None:
        given = (shape,) if RELEASE.strides_follow_shape else (mesh, placements)
        stride = tuple(private("tensor._utils:compute_local_stride")(global_stride, *given))
    return {"shape": tuple(shape), "offset": tuple(offset), "global_stride": global_stride, "stride": stride}


def quotient_dtype(dtype: str) -> str:
    """The dtype of a dense tensor of this dtype, divided by 2."""
    return str((torch.ones(1, dtype=torch_dtype(dtype)) / 2).dtype).removeprefix("torch.")


def distribute(case: LayoutCase, array: Array, device: str) -> Array:
    """This rank's shard after `distribute_tensor`."""
    mesh, source = device_mesh(case.layout.mesh, device), to_torch(array, device)
    tensor = source.new_empty_strided(array.shape, dense_strides(array.shape, case.memory_order)).copy_(source)
    placements = strided_placements(case.layout, mesh)
    local = distribute_tensor(tensor, mesh, placements, src_data_rank=0 if case.scatter else None).to_local()
    assert local.device == tensor.device, f"the shard is on {local.device}, and the tensor on {tensor.device}"
    return to_numpy(local)


@contextlib.contextmanager
def planning(case: RedistributeCase, mesh: Any) -> Iterator[None]:
    """Plan as the case asks. Torch's plan caches are cleared, since they see neither the topology nor the search."""
    topology = Topology(case.device_type, case.devices_per_host)
    private("tensor._redistribute:_gen_transform_infos").cache_clear()
    if RELEASE.has_shard_order:
        private("tensor._redistribute:clear_redistribute_planner_cache")()
    search = (
        private("tensor._redistribute:use_min_cost_redistribution_plan") if case.min_cost else contextlib.nullcontext
    )
    with as_if_on(topology.device_type, topology.devices_per_host, mesh), search():
        yield


def redistribute(case: RedistributeCase, shards: Mapping[int, Array], public: bool, device: str) -> dict[str, Any]:
    """This rank's shard and collectives, through the public method or the function that ops call."""
    source = from_shards(shards, case.src, device)
    mesh = source.device_mesh
    target = spec_of(case.dst, case.dtype, mesh, case.as_strided)
    with planning(case, mesh), CollectiveLog() as log:
        if public:
            result = source.redistribute(mesh, target.placements)
            local, labelled = result.to_local(), (result.placements, result.shape) == (target.placements, source.shape)
        else:
            current = spec_of(case.src, case.dtype, mesh, case.as_strided)
            move = private("tensor._redistribute:redistribute_local_tensor")
            # As ops do, leave alone what is already in place.
            local, labelled = source.to_local() if current == target else move(source.to_local(), current, target), True
    labelled = labelled and local.device == source.to_local().device
    return {"shard": to_numpy(local), "labelled": labelled, "collectives": log.issued}


def price(case: RedistributeCase, device: str) -> dict[str, Any] | None:
    """Torch's cost and moves, from the mesh's first rank; neither depends on the rank."""
    mesh = device_mesh(case.src.mesh, device)
    if dist.get_rank() != case.src.mesh.members[0]:
        return None
    src, dst = (spec_of(layout, case.dtype, mesh, case.as_strided) for layout in (case.src, case.dst))
    with planning(case, mesh):
        cost = private("tensor._collective_utils:redistribute_cost")(src, dst)
        return {"cost": float(cost), "moves": _moves(src, dst)}


def _moves(src: Any, dst: Any) -> list[tuple[Any, ...]] | None:
    """Torch's moves, without any that change nothing. None where its planner refuses strided placements."""
    try:
        infos = private("tensor._redistribute:_gen_transform_infos")(src, dst)
    except ValueError as error:
        if "unable to be interpreted into a" not in str(error):
            raise
        return None if src != dst else []
    pairs = [(info.mesh_dim, *info.src_dst_placements) for info in infos]
    return [(at, from_torch_placement(old), from_torch_placement(new)) for at, old, new in pairs if old != new]
