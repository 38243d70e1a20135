"""NCCL process groups. Each is a Gloo group that answers to NCCL's name, and `collectives` gives it NCCL's ways."""

import inspect
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.patching import Table, Wrap, constant, under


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


def _new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    asked = str(call.arguments["backend"])
    device = call.arguments.get("device_id")
    if device is not None and device.type == "cuda":
        GPUS.checked(device.index)
        call.arguments["device_id"] = None  # Bound to a GPU, torch would split communicators that aren't there.
    if "nccl" not in asked and asked != dist.Backend.UNDEFINED:
        return original(*call.args, **call.kwargs)
    if "nccl" in asked:
        GPUS.start()
    call.arguments.update(backend="gloo", backend_options=None)
    group, store = original(*call.args, **call.kwargs)
    if group in c10d._world.pg_map:
        # With no backend named, a script may have been written for either kind of device.
        config = "cpu:gloo,cuda:nccl" if asked == dist.Backend.UNDEFINED else "cuda:nccl" if ":" not in asked else asked
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = config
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
    """On GPUs the save's collectives go over Gloo, and so cannot be mixed up with training's, which go over NCCL."""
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
    return original(group, *args, **kwargs)


class _Pending(dist.Work):
    """Work as NCCL gives it for a send or a receive. Gloo's can be waited for only once, and cannot be polled."""

    def __init__(self, finish: Callable[[], object]) -> None:
        super().__init__()
        self._finish = finish
        self._lock, self._is_polled = threading.Lock(), False
        _unfinished[self] = None

    def wait(self, timeout: object = None) -> bool:
        with self._lock:
            if self in _unfinished:
                self._finish()
                del _unfinished[self]
        return True

    def is_completed(self) -> bool:
        if not self._is_polled:
            self._is_polled = True
            threading.Thread(target=self.wait, daemon=True).start()
        return self not in _unfinished


# Gloo drops a message whose work is freed, and NCCL does not.
_unfinished: dict[_Pending, None] = {}
_sent_to_self: defaultdict[Any, deque[torch.Tensor]] = defaultdict(deque)
_before_coalescing: list[_Pending] = []


def _is_over_nccl(group: Any, tensors: list[torch.Tensor]) -> bool:
    return backends_of(group).get("cuda") == "nccl" and tensors[0].is_cuda


def _send(original: Any, group: Any, tensors: list[torch.Tensor], peer: int, tag: int) -> Any:
    if not _is_over_nccl(group, tensors):
        return original(group, tensors, peer, tag)
    # The copy is because a later write on the same stream would wait for the send.
    message = tensors[0].detach().clone(memory_format=torch.contiguous_format)
    if peer == group.rank():
        _sent_to_self[group].append(message)
        return _Pending(constant(None))
    return _Pending(original(group, [message], peer, 0).wait)  # NCCL ignores tags.


def _recv(original: Any, group: Any, tensors: list[torch.Tensor], peer: int, tag: int) -> Any:
    if not _is_over_nccl(group, tensors):
        return original(group, tensors, peer, tag)
    if peer == group.rank():
        return _Pending(lambda: tensors[0].detach().copy_(_sent_to_self[group].popleft()))
    return _Pending(original(group, tensors, peer, 0).wait)


def _start_coalescing(group: Any, device: Any) -> None:
    _before_coalescing[:] = _unfinished


def _end_coalescing(group: Any, device: Any) -> Any:
    batch = [work for work in list(_unfinished) if work not in _before_coalescing]
    return _Pending(lambda: [work.wait() for work in batch])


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
    "torch.distributed.ProcessGroup.send": Wrap(_send),
    "torch.distributed.ProcessGroup.recv": Wrap(_recv),
    "torch.distributed.ProcessGroup._start_coalescing": _start_coalescing,
    "torch.distributed.ProcessGroup._end_coalescing": _end_coalescing,
    f"{_SAVING_THREAD}.execute_save": Wrap(_save_in_a_thread),
}
