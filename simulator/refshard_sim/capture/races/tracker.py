"""Holding each use of a tensor to the earlier ones, and reporting those that nothing orders."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

import torch

from refshard_sim.capture.races import wording
from refshard_sim.capture.races.memory import WHOLE, Memory, Region, Use
from refshard_sim.capture.races.records import Exchange, Hazard
from refshard_sim.capture.races.refills import Copy, Refills
from refshard_sim.capture.races.trails import Trail, frames_of, site_of, trail_here
from refshard_sim.ranks.sites import Site, stack_from
from refshard_sim.standin.lanes import HOST_LANE, Lane
from refshard_sim.standin.locations import HOST, storage_of
from refshard_sim.standin.streams import current_lane

MOST_HAZARDS = 64
"""The most that one rank reports, each for a different pair of lines."""
PLAIN = (torch.Tensor, torch.nn.Parameter)
Place: TypeAlias = tuple[Any, Memory]
"""The plain tensor that holds a tensor's values, and its memory."""
_REMEMBERED_NODES = 2**14
_DISPATCH_IS_OFF = functools.partial(torch._C._dispatch_tls_is_dispatch_key_excluded, torch._C.DispatchKey.Python)


class RaceListener(Protocol):
    def next_serial(self) -> int: ...
    def post(self, record: Hazard | Exchange, /) -> None: ...
    def is_our_own_work(self) -> bool: ...
    def fault(self, error: Exception, /) -> None: ...


class Tracker:
    """Follows the thread that made it. Its methods that take tensors are for use inside `own_work`."""

    def __init__(self, listener: RaceListener) -> None:
        self.listener = listener
        self.is_on = True
        self.is_muted = False
        """True inside an op, a collective or a future's callback, whose inner ops are not followed."""
        self.unfinished: dict[Lane, tuple[int, str]] = {}
        """The tick and the group of each collective over Gloo that no one has waited for, oldest first."""
        self.has_used_host_memory = False
        """Whether a collective or a queued copy has used host memory. Until then the host's ops can be in no race."""
        self.refills = Refills(self._report_refill)
        self._thread = threading.get_ident()
        self.reported: set[object] = set()
        self._forward_trails: list[tuple[int, Trail]] = [(-1, ())] * _REMEMBERED_NODES
        os.register_at_fork(after_in_child=self.stop)

    def stop(self) -> None:
        self.is_on = False

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def follows_ops(self) -> bool:
        is_script = threading.get_ident() == self._thread and not (self.is_muted or self.listener.is_our_own_work())
        return self.is_on and is_script

    @property
    def is_watching(self) -> bool:
        """As `follows_ops`, for patched calls. Those reach us even where dispatch is off, so that is checked too."""
        return self.follows_ops and not _DISPATCH_IS_OFF()

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        except Exception as error:
            self.listener.fault(error)
            raise

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` without following its ops."""
        if self.is_muted or not self.is_own_thread:
            return function(*args, **kwargs)
        self.is_muted = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_muted = False

    def use_of(self, name: str, lane: Lane, issued_on: Lane | None = None, own_frames: int = 1) -> Use:
        trail, node = trail_here(own_frames + 1), torch._C._current_autograd_node()
        number = torch._C._autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr()
        known, forward = self._forward_trails[number % _REMEMBERED_NODES]
        if node is None and known != number:
            self._forward_trails[number % _REMEMBERED_NODES] = number, trail
        forward = forward if node is not None and known == number else ()
        return Use(name, lane, lane.clock[lane], trail, forward, issued_on)

    def touch(self, tensor: Any, memory: Memory, use: Use, is_write: bool, is_indexed: bool = False) -> None:
        if not (size := tensor.nbytes):
            return
        is_whole = size == tensor.untyped_storage().nbytes() and not is_indexed
        region = WHOLE if is_whole else _region_of(tensor, is_indexed)
        if use.lane is not memory.sole_lane:
            self._check(tensor, memory, use, is_write, region)
        memory.note(use, is_write, region)

    def _check(self, tensor: Any, memory: Memory, use: Use, is_write: bool, region: Region) -> None:
        if is_write and memory.is_lent:
            self.refills.forget(memory)
        if is_write and memory.tenants and (freed := memory.unfinished_tenant(use.lane)):
            self._report_race(use, freed.use, functools.partial(wording.describe_reuse, use, freed), freed.made)
        if found := memory.conflict(use.lane, is_write, region):
            self._report_race(
                use, found[0], functools.partial(wording.describe_race, tensor, memory, use, is_write, *found)
            )

    def read_on_host(self, name: str, tensor: Any) -> None:
        """Note a read such as `tolist`. A GPU's tensor is copied on the current stream, which the host waits for."""
        if found := plain_memory(tensor):
            local, memory = found
            lane = lane_at(memory.location)
            self.touch(local, memory, self.use_of(name, lane), is_write=False)
            HOST_LANE.wait(lane.mark())

    def lend_to_numpy(self, tensor: Any, array: Any) -> None:
        """Note that `array` shares the tensor. Its reads are unseen, but all came too soon if it dies before a wait."""
        if not (found := plain_memory(tensor)) or found[1].location != HOST:
            return self.read_on_host("numpy", tensor)
        memory, use = found[1], self.use_of("numpy", HOST_LANE)
        memory.is_lent = True
        conflict = memory.conflict(HOST_LANE, False, _region_of(tensor)) if tensor.numel() else None

        def judge(earlier: Use, has_written: bool) -> None:
            if self.is_on and not HOST_LANE.follows(earlier.lane, earlier.tick):
                with self.own_work():
                    describe = functools.partial(
                        wording.describe_race, tensor, memory, use, False, earlier, has_written
                    )
                    self._report_race(use, earlier, describe, site=site_of(use.trail))

        if conflict:
            weakref.finalize(array, judge, *conflict)
        return None

    def report(self, kind: str, name: str, message: str) -> None:
        self.listener.post(Hazard(self.listener.next_serial(), kind, name, message, Site(stack_from(sys._getframe()))))

    def is_news(self, key: object) -> bool:
        is_new = key not in self.reported and len(self.reported) < MOST_HAZARDS
        if is_new:
            self.reported.add(key)
        return is_new

    def _report_refill(self, copy: Copy) -> None:
        if self.is_on:
            with self.own_work():
                use = self.use_of("numpy", HOST_LANE)
                describe = functools.partial(wording.describe_refill, copy.source, copy.memory, use, copy.use)
                self._report_race(use, copy.use, describe)

    def _report_race(
        self, later: Use, earlier: Use, describe: Callable[[], str], made: Trail | None = None, site: Site | None = None
    ) -> None:
        """Report a race once for each pair of lines. For freed memory the pair has the line that `made` it."""
        if self.is_news((frames_of(made or later.trail), frames_of(earlier.trail), made is None)):
            sites = site or Site(stack_from(sys._getframe())), site_of(earlier.trail)
            stacks = wording.list_stacks(later, earlier)
            self.listener.post(Hazard(self.listener.next_serial(), "race", later.name, describe(), *sites, stacks))


def _region_of(tensor: Any, is_indexed: bool = False) -> Region:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize, is_indexed


def lane_at(location: int) -> Lane:
    return HOST_LANE if location == HOST else current_lane(location)


def renew_memory(storage: Any, location: int) -> Memory:
    """Give a storage a new `Memory`, which frees any that it had before."""
    memory = storage._refshard_memory = Memory(location)
    return memory


def memory_of(storage: Any) -> Memory:
    """A storage's `Memory`, at the location that the stand-in gives it. Unknown memory is taken for the host's."""
    memory: Memory | None = getattr(storage, "_refshard_memory", None)
    location = getattr(storage, "_refshard_location", HOST if memory is None else memory.location)
    return memory if memory is not None and memory.location == location else renew_memory(storage, location)


def plain_memory(tensor: Any) -> Place | None:
    """The plain tensor inside a tensor, and its memory. None if it has none, as a meta tensor."""
    while type(tensor) not in PLAIN and isinstance(inner := _inner_of(tensor), torch.Tensor):
        tensor = inner
    storage = storage_of(tensor)
    return None if storage is None or tensor.is_nested else (tensor, memory_of(storage))


def record_on(tensor: Any, lane: Lane) -> None:
    """Note that `record_stream` protects the tensor's use on this lane."""
    if (found := plain_memory(tensor)) and lane not in found[1].recorded:
        found[1].recorded += (lane,)


def _inner_of(tensor: Any) -> Any:
    """The tensor inside a DTensor or an AsyncCollectiveTensor."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))
