"""Timing torch's collectives and redistributes. Each function runs on every rank."""

import functools
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from refshard.layout import Mesh
from refshard.redistribute import Collective
from refshard_sim.bridge.convert import to_torch_placements
from refshard_sim.bridge.meshes import device_mesh
from refshard_sim.bridge.private import private


def devices_per_host(device: str) -> int:
    """The host size by which torch prices a mesh."""
    return int(private("device_mesh:_mesh_resources.num_devices_per_host")(device))


def _collective(mesh: Any, device: str, collective: Collective, mesh_dim: int, elements: int) -> Callable[[], Any]:
    """The call that a redistribute makes. `elements` is the size of the gathered, unscattered or exchanged buffer."""
    ranks, group = mesh.size(mesh_dim), mesh.get_group(mesh_dim).group_name
    operators = torch.ops._c10d_functional
    buffer = torch.ones(1 if collective is Collective.ALL_GATHER else ranks, elements // ranks, device=device)
    if collective is Collective.ALL_TO_ALL:
        return functools.partial(private("tensor._collective_utils:shard_dim_alltoall"), buffer, 1, 0, mesh, mesh_dim)
    issue: Callable[[], Any] = {
        Collective.ALL_GATHER: lambda: operators.all_gather_into_tensor(buffer, ranks, group),
        Collective.REDUCE_SCATTER: lambda: operators.reduce_scatter_tensor(buffer, "sum", ranks, group),
        Collective.ALL_REDUCE: lambda: operators.all_reduce(buffer, "sum", group),
    }[collective]
    return lambda: operators.wait_tensor(issue())


def _redistribute(
    mesh: Any, device: str, shape: tuple[int, int], src: Sequence[Any], dst: Sequence[Any]
) -> Callable[[], Any]:
    before, after = to_torch_placements(src), to_torch_placements(dst)
    local_shape, _ = private("tensor._utils:compute_local_shape_and_global_offset")(shape, mesh, before)
    local = torch.ones(local_shape, device=device)
    source = DTensor.from_local(local, mesh, before, shape=torch.Size(shape), stride=(shape[1], 1))
    return lambda: source.redistribute(mesh, after)


def time_each(mesh: Mesh, operations: Sequence[Any], device: str) -> list[float]:
    """This rank's microseconds for each probe or trial, from a barrier until its result is there."""
    built, times = device_mesh(mesh, device), []
    settle = torch.cuda.synchronize if device == "cuda" else lambda: None
    gc.disable()
    try:
        for operation in operations:
            prepare: Any = _collective if isinstance(operation[0], Collective) else _redistribute
            run = prepare(built, device, *operation)
            dist.barrier()
            settle()
            started = time.perf_counter()
            result = run()
            settle()
            times.append((time.perf_counter() - started) * 1e6)
            # A rank that is done must not compete, by making its next tensor, with one that is still being timed.
            dist.barrier()
            del result, run
    finally:
        gc.enable()
    return times
