"""NCCL process groups. Each is a Gloo group that answers to NCCL's name, and `collectives` gives it NCCL's ways."""

import inspect
import os
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.in_flight import finish, in_flight
from refshard_sim.standin.patching import Constructor, Table, Wrap, constant, under


class NcclOptions:
    """`ProcessGroupNCCL.Options`. They tune NCCL and change no result, so any may be set and none is read."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()


class ProcessGroupNCCL:
    """Only a home for the options: groups are made by `init_process_group` and `new_group`."""

    Options = NcclOptions
    NCCLConfig = SimpleNamespace


def backends_of(group: Any) -> dict[str, str]:
    """The backend that a group has for each type of device, as the script asked for them."""
    config = c10d._world.pg_backend_config.get(group, "")
    backends = dict(pair.split(":") for pair in config.split(",") if pair)
    return backends | {"cuda": "nccl"} if GPUS.is_nccl_everywhere and backends.get("cuda") == "gloo" else backends


def is_nccl_only(group: Any) -> bool:
    """Whether a group takes no CPU tensors."""
    return backends_of(group) == {"cuda": "nccl"}


def _with_one_thread(original: Any, store: Any, rank: int, size: int, timeout: Any, **_: object) -> Any:
    """Make a Gloo group with one thread, which then runs its collectives in order, as NCCL does."""
    options, interface = original._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options._devices = [original.create_device(interface=interface) if interface else original.create_default_device()]
    options._threads, options._timeout = 1, timeout
    return original(store, rank, size, options)


_IN_ORDER = Constructor(_with_one_thread).around(c10d.ProcessGroupGloo)
_connected_eagerly: set[Any] = set()


def is_connected_eagerly(group: Any) -> bool:
    """Whether the group was given `device_id=`. If not, each pair that sends ungrouped gets its own communicator."""
    return group in _connected_eagerly


def _new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    asked = str(call.arguments["backend"])
    device = call.arguments.get("device_id")
    is_bound = device is not None and device.type == "cuda"
    if is_bound:
        GPUS.checked(call.arguments["device_id"].index)
        call.arguments["device_id"] = None  # Bound to a GPU, torch would split communicators that aren't there.
    if "nccl" not in asked and asked != dist.Backend.UNDEFINED:
        return original(*call.args, **call.kwargs)
    if "nccl" in asked:
        GPUS.start()
    call.arguments.update(backend="gloo", backend_options=None)
    with mock.patch.object(c10d, "ProcessGroupGloo", _IN_ORDER):
        group, store = original(*call.args, **call.kwargs)
    if group in c10d._world.pg_map:
        # With no backend named, a script may have been written for either kind of device.
        config = "cpu:gloo,cuda:nccl" if asked == dist.Backend.UNDEFINED else "cuda:nccl" if ":" not in asked else asked
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = config
        if is_bound or is_connected_eagerly(dist.group.WORLD):
            _connected_eagerly.add(group)
    return group, store


def _split_group(parent_pg: Any = None, split_ranks: Any = None, timeout: Any = None, *_: Any, **__: Any) -> Any:
    parent = parent_pg or dist.group.WORLD
    members, backend = dist.get_process_group_ranks(parent), dist.get_backend(parent)
    is_partial = len(members) < dist.get_world_size()  # Then some ranks do not make this call.
    groups = [
        dist.new_group([members[rank] for rank in ranks], timeout, backend, use_local_synchronization=is_partial)
        for ranks in split_ranks
    ]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)


def _device_for_objects(original: Any, group: Any = None) -> Any:
    return "cuda" if is_nccl_only(group or dist.group.WORLD) else original(group)


def _default_device(original: Any, group: Any = None) -> Any:
    return torch.device("cuda") if is_nccl_only(group or dist.group.WORLD) else original(group)


def _save_in_a_thread(original: Any, *args: Any, process_group: Any = None, **kwargs: Any) -> Any:
    """Give an asynchronous save a group of its own. On GPUs it uses Gloo, and so never mixes with training's NCCL."""
    group = process_group or dist.group.WORLD
    if group is None or backends_of(group).get("cuda") != "nccl":
        return original(*args, process_group=process_group, **kwargs)
    if is_nccl_only(group):
        raise AssertionError("An asynchronous save needs a CPU backend. Start the group with 'cpu:gloo,cuda:nccl'.")
    if group not in _for_saves:
        ranks = dist.get_process_group_ranks(group)
        is_partial = len(ranks) < dist.get_world_size()
        _for_saves[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=is_partial)
    return original(*args, process_group=_for_saves[group], **kwargs)


_for_saves: dict[Any, Any] = {}


def _barrier(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    options = kwargs.get("opts", args[0] if args else None)
    if isinstance(options, c10d.BarrierOptions):
        for index in options.device_ids:
            GPUS.checked(index)
        options.device, options.device_ids = torch.device("cpu"), []
    finish(flight for flight in in_flight((group, None)) if flight.is_receive)
    return original(group, *args, **kwargs)


_SAVING_THREAD = "torch.distributed.checkpoint._async_thread_executor._ThreadBasedAsyncCheckpointExecutor"
_NCCL_NAMES: Table = {"is_nccl_available": constant(True), "ProcessGroupNCCL": ProcessGroupNCCL}

TABLE: Table = {
    **under("torch.distributed", _NCCL_NAMES),
    **under("torch.distributed.distributed_c10d", _NCCL_NAMES),
    "torch.distributed.distributed_c10d.default_pg_nccl_timeout": c10d.default_pg_timeout,
    "torch.distributed.distributed_c10d._new_process_group_helper": Wrap(_new_group),
    "torch.distributed.ProcessGroup.barrier": Wrap(_barrier),
}

TABLE_ON_FIRST_USE: Table = {
    "torch.distributed.split_group": _split_group,
    "torch.distributed.distributed_c10d._get_object_coll_device": Wrap(_device_for_objects),
    "torch.distributed.distributed_c10d._get_pg_default_device": Wrap(_default_device),
    f"{_SAVING_THREAD}.execute_save": Wrap(_save_in_a_thread),
}
