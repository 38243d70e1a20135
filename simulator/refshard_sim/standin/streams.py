"""Streams and events. Work on a CPU is done when its call returns, so a wait only goes into the lanes' clocks."""

import bisect
import itertools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.in_flight import finish_all
from refshard_sim.standin.lanes import DEFAULT_LANE, HOST_LANE, Lane, Mark, wait_for_gpus
from refshard_sim.standin.locations import HOST, gpu_named, location_named
from refshard_sim.standin.patching import Constructor, Table, constant, do_nothing, under

_POOL_SIZE = 32
"""Torch has this many streams of each priority, and hands them out in turn."""
_MOST_SWITCHES = 2**16


class Event:
    """`torch.cuda.Event`. It times by the host's clock."""

    def __init__(self, *args: object, **options: object) -> None:
        self.device = None
        self.mark: Mark = {}
        self._recorded_at: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self.mark, self._recorded_at = (stream or current_stream()).lane.mark(), time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        HOST_LANE.wait(self.mark)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000


class Stream:
    """`torch.cuda.Stream`."""

    device_type = 1  # CUDA's number in c10.
    _ids = itertools.count()

    def __init__(self, device: Any = None, priority: int = 0, *, lane: Lane | None = None, **options: object) -> None:
        self.device_index = gpu_named(device)
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority
        self.stream_id = self.cuda_stream = next(self._ids)
        self.lane = lane or _lane_from_pool(self.device_index, priority)

    def __enter__(self) -> Self:
        THREAD.outer.append(current_stream(self.device_index))
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(THREAD.outer.pop())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        self.lane.wait(event.mark)

    def wait_stream(self, stream: "Stream") -> None:
        self.lane.wait(stream.lane.mark())

    def synchronize(self) -> None:
        HOST_LANE.wait(self.lane.mark())

    def query(self) -> bool:
        self.synchronize()
        return True

    is_capturing = constant(False)
    priority_range = staticmethod(constant((0, -3)))


_pools: defaultdict[tuple[int, int], list[Lane]] = defaultdict(list)
_default_streams: dict[int, Stream] = {}


def _lane_from_pool(gpu: int, priority: int) -> Lane:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    name = f"the stream made at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    pool = _pools[gpu, priority]
    pool.append(pool.pop(0) if len(pool) == _POOL_SIZE else Lane("stream", name))
    pool[-1].name = name
    return pool[-1]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}
        self.outer: list[Stream] = []
        self.switches: list[tuple[int, Stream]] = []
        """Each stream that became current, with the number of the next autograd node. A default one came first."""
        self.catch_up: Callable[[], bool] | None = None
        """In a backward pass on several streams: switches to the running node's stream, and says whether one is
        running.
        """


THREAD = _Thread()


def default_stream(device: Any = None) -> Stream:
    index = gpu_named(device)
    return _default_streams.get(index) or _default_streams.setdefault(index, Stream(index, lane=DEFAULT_LANE))


def current_stream(device: Any = None) -> Stream:
    if THREAD.catch_up:
        THREAD.catch_up()
    return THREAD.current.get(gpu_named(device)) or default_stream(device)


def current_lane(gpu: int) -> Lane:
    """The lane of a GPU's current stream. This runs for every op."""
    thread = THREAD
    if thread.catch_up:
        thread.catch_up()
    stream = thread.current.get(gpu)
    return stream.lane if stream else DEFAULT_LANE


def set_stream(stream: Stream | None) -> None:
    if stream is None:
        return
    if THREAD.catch_up:
        THREAD.catch_up()
    THREAD.current[stream.device_index] = stream
    switches, next_node = THREAD.switches, torch._C._autograd._get_sequence_nr()
    if switches and switches[-1][0] == next_node:
        switches.pop()
    if stream.lane is not (switches[-1][1].lane if switches else DEFAULT_LANE):
        switches.append((next_node, stream))
        del switches[:-_MOST_SWITCHES]


def stream_of_node(number: int) -> Stream:
    """The stream that was current when autograd made the node with this sequence number."""
    at = bisect.bisect_right(THREAD.switches, number, key=lambda switch: switch[0])
    return THREAD.switches[at - 1][1] if at else default_stream()


def _synchronize(device: Any = None) -> None:
    finish_all()
    wait_for_gpus()


def _stream_context(stream: Stream | None) -> AbstractContextManager[object]:
    return stream or nullcontext()


def _for_any_device(on_gpu: type) -> Constructor:
    """`torch.Stream` and `torch.Event`, which are for the accelerator unless they are given another device."""

    def make(original: Any, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        is_on_gpu = GPUS.is_used if device is None else location_named(device) not in (None, HOST)
        return (on_gpu if is_on_gpu else original)(*args, **kwargs)

    return Constructor(make, lambda value: isinstance(value, on_gpu))


_BOTH_MODULES: Table = {
    "current_stream": current_stream,
    "set_stream": set_stream,
    "synchronize": _synchronize,
}

TABLE: Table = {
    **under("torch.cuda", _BOTH_MODULES),
    **under("torch.accelerator", _BOTH_MODULES),
    "torch.Stream": _for_any_device(Stream),
    "torch.Event": _for_any_device(Event),
    "torch.Tensor.record_stream": do_nothing,
    "torch.cuda.Stream": Stream,
    "torch.cuda.Event": Event,
    "torch.cuda.default_stream": default_stream,
    "torch.cuda.stream": _stream_context,
    "torch.cuda.StreamContext": _stream_context,
    "torch.cuda.is_current_stream_capturing": constant(False),
}
