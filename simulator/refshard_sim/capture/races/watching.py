"""Putting the tracker in the way of ops, and of the other ways to a tensor's values."""

import functools
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

from refshard_sim import standin
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.training import keep_mode
from refshard_sim.capture.races.collectives import CollectiveLaunches
from refshard_sim.capture.races.ops import Ops, OrderMode
from refshard_sim.capture.races.tracker import PLAIN, RaceListener, Tracker, memory_of, record_on, renew_memory
from refshard_sim.capture.races.trails import trail_here
from refshard_sim.capture.races.waits import Waits
from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.locations import HOST
from refshard_sim.standin.streams import Stream, current_lane

_READ_ON_HOST = ("tolist", "numpy", "__repr__", "__reduce_ex__")


def watch_order(listener: RaceListener) -> Tracker:
    """Report this thread's races until the tracker is stopped."""
    tracker, ops = watch_order_in_a_mode(listener)
    if tracker.is_on:
        keep_mode(OrderMode(ops), True)
    return tracker


def watch_order_in_a_mode(listener: RaceListener) -> tuple[Tracker, Ops]:
    """As `watch_order`, for a caller that has a dispatch mode anyway and runs each op through the `Ops`."""
    tracker = Tracker(listener)
    collectives = CollectiveLaunches(tracker)
    if standin.is_installed() or not torch.cuda.is_available():
        _watch_memory(tracker)
        Waits(tracker, collectives).install()
    else:
        tracker.stop()  # Real streams are chosen and waited for in C++ too.
    return tracker, Ops(tracker, collectives)


def _watch_memory(tracker: Tracker) -> None:
    def read(name: str, original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        if (GPUS.is_started or tracker.unfinished) and tracker.is_watching and type(tensor) in PLAIN:
            with tracker.own_work():
                if name == "numpy":
                    tracker.lend_to_numpy(tensor, result)
                else:
                    tracker.read_on_host("pickling" if name == "__reduce_ex__" else name.strip("_"), tensor)
        return result

    def save(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Note a read of each tensor. Safetensors reads by address, so no op shows it."""
        result = original(tensors, *args, **kwargs)
        if (GPUS.is_started or tracker.unfinished) and tracker.is_watching:
            with tracker.own_work():
                for tensor in tensors.values():
                    tracker.read_on_host("saving", tensor)
        return result

    def resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
        """Note that a storage is freed or gets new memory, which is how FSDP frees and gathers a parameter."""
        is_moved, result = storage.nbytes() != size, original(storage, size)
        if is_moved and GPUS.is_started and tracker.is_watching:
            with tracker.own_work():
                memory = renew_memory(storage, location := memory_of(storage).location)
                if size and location != HOST:
                    memory.allocate(current_lane(location), trail_here())
        return result

    def record_stream(original: Callable[..., None], tensor: Any, stream: Any) -> None:
        original(tensor, stream)
        if isinstance(stream, Stream):
            with tracker.own_work():
                record_on(tensor, stream.lane)

    for name in _READ_ON_HOST:
        intercept(torch.Tensor, name, functools.partial(read, name))
    for name in ("save", "save_file"):
        intercept(safetensors.torch, name, save)
    intercept(torch.UntypedStorage, "resize_", resize)
    if standin.is_installed():
        intercept(torch.Tensor, "record_stream", record_stream)
