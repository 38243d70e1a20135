"""Real `DeviceMesh`es for the model's meshes, built on a rank without leaking a process group each time."""

import contextlib
import logging
import os
from collections.abc import Iterator
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from refshard.layout import Mesh
from refshard_sim.bridge.private import private

_groups: dict[tuple[object, ...], Any] = {}


@cache
def _gloo_device() -> Any:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    gloo = dist.ProcessGroupGloo
    return gloo.create_device(interface=interface) if interface else gloo.create_default_device()


def _on_one_gloo_device() -> contextlib.AbstractContextManager[Any]:
    """Make new groups share one Gloo device, since each device has a thread that wakes 100 times a second."""
    gloo = dist.ProcessGroupGloo

    class OnOneDevice(type):
        def __call__(cls, store: Any, rank: int, size: int, timeout: timedelta, **_: Any) -> Any:
            options = gloo._Options()
            options._devices, options._timeout = [_gloo_device()], timeout
            return gloo(store, rank, size, options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, gloo)

    return mock.patch.object(private("distributed_c10d"), "ProcessGroupGloo", OnOneDevice("Gloo", (), {}))


def _shared_group(ranks: list[int], **options: Any) -> Any:
    """A group of these ranks, made once. Each group keeps threads and sockets for good, so meshes share them."""
    key = tuple(ranks if options.get("sort_ranks") is False else sorted(ranks)), options.get("backend")
    if key not in _groups:
        with _on_one_gloo_device():
            _groups[key] = dist.new_group(ranks=ranks, **options)
    return _groups[key]


@lru_cache(maxsize=256)
def device_mesh(mesh: Mesh, device: str = "cpu", backend: str | None = None) -> Any:
    """Torch's mesh, flattened as `mesh` is. Every rank of the world must call this with the same arguments.

    Torch's caches take meshes that differ only in flattening to be equal, so unnamed ones get names that differ.
    """
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    suffix = "".join("_" + "".join(map(str, dims)) for dims in mesh.flattened)
    names = mesh.names or tuple(f"dim{dim}{suffix}" for dim in range(mesh.ndim))
    options = {"backend_override": ((backend, None),) * mesh.ndim} if backend else {}
    with mock.patch.object(private("device_mesh"), "new_group", _shared_group):
        built = DeviceMesh(device, torch.tensor(mesh.ranks.tolist()), mesh_dim_names=names, **options)
        for dims in mesh.flattened:
            _flatten(built, mesh, tuple(names[dim] for dim in dims), dims)
    return built


def _flatten(built: Any, mesh: Mesh, names: tuple[str, ...], dims: tuple[int, ...]) -> None:
    if built.get_coordinate() is not None:
        built[names]._flatten()
    elif mesh.group_array(dims).shape[1] < mesh.world_size:
        # A rank off the mesh cannot slice it, but must still take part in making each new group.
        for ranks in mesh.group_array(dims).tolist():
            _shared_group(ranks, backend=None)


@contextlib.contextmanager
def as_if_on(device_type: str, devices_per_host: int, mesh: Any) -> Iterator[None]:
    """Make torch price `mesh` for hosts of this size, and take the CUDA path of an all-to-all even on CPUs."""
    utilities = private("tensor._collective_utils")
    with contextlib.ExitStack() as stack:
        stack.callback(utilities.MeshTopoInfo.build_from_mesh.cache_clear)
        utilities.MeshTopoInfo.build_from_mesh.cache_clear()
        if device_type == "cuda" or devices_per_host != 1:
            resources = private("device_mesh:_mesh_resources")
            stack.enter_context(mock.patch.object(resources, "num_devices_per_host", lambda _: devices_per_host))
        if device_type != mesh.device_type:
            private("tensor._collective_utils:local_tensor_mode")
            stack.enter_context(mock.patch.object(utilities, "local_tensor_mode", lambda: True))
        yield
