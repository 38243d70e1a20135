"""What the lanes have done to each piece of memory, and whether a new use is ordered after that.

The host's own uses are checked and not kept, since whatever it launches later comes after them.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refshard_sim.capture.races.trails import Trail, trail_here
from refshard_sim.standin.lanes import HOST_LANE, Lane, Mark

MOST_REGIONS = 4096
"""The most regions that are kept for one lane and one storage. The oldest go first."""

Region: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], int, bool]
"""A tensor's offset, shape, strides and size of element, and whether an index picks only some of its elements."""
WHOLE: Region = (0, (), (), 0, False)
"""All of a storage, which is what most tensors are."""


@dataclass(slots=True)
class Use:
    """One op's or one collective's turn on a lane."""

    name: str
    lane: Lane
    tick: int
    trail: Trail
    forward: Trail = ()
    """In a backward pass, the trail of the forward op whose gradient is being computed."""
    issued_on: Lane | None = None
    """For an asynchronous collective: the stream that it has waited for."""


class Freed(NamedTuple):
    """Memory that went back to its stream's pool before another stream was sure to be done with it."""

    use: Use
    is_write: bool
    home: Lane
    made: Trail
    freed: Trail


_freed: defaultdict[Lane, dict[Lane, Freed]] = defaultdict(dict)
"""Freed memory, by the stream that it was made on and the one that used it. Only the latest use is kept."""


class Memory:
    """The uses of one storage. It is kept on that storage, and so is released with it.

    Nearly every tensor is only used whole, on the stream that made it. Until that changes, its last read and its last
    write are all that is kept.
    """

    __slots__ = (
        "collective", "home", "is_lent", "last_read", "last_write", "location", "made", "recorded", "sole_lane",
        "tenants", "uses",
    )  # fmt: skip

    def __init__(self, location: int) -> None:
        self.location = location
        self.sole_lane: Lane | None = None
        """The one lane that has used it so far, always whole. That lane's next such use needs no check."""
        self.last_read: Use | None = None
        self.last_write: Use | None = None
        self.uses: dict[tuple[Lane, bool], dict[Region, Use]] = {}
        """Once it has no `sole_lane`: each lane's reads and writes, oldest first."""
        self.home: Lane | None = None
        """The stream that it was made on, if that was seen."""
        self.made: Trail = ()
        self.recorded: tuple[Lane, ...] = ()
        self.tenants: tuple[Freed, ...] = ()
        """Freed tensors whose memory this may be, and that another stream may still be using."""
        self.is_lent = False
        """Whether a numpy array shares it."""
        self.collective: tuple[Lane, Mark] | None = None
        """The latest asynchronous collective that writes to it."""

    def allocate(self, home: Lane, made: Trail) -> None:
        self.home, self.made = home, made
        if waiting := _freed.get(home):
            self.tenants = tuple(one for one in list(waiting.values()) if not home.follows(one.use.lane, one.use.tick))
            _freed[home] = {one.use.lane: one for one in self.tenants}
        if not self.tenants:
            self.sole_lane = home

    def __del__(self) -> None:
        """Note memory that is freed too soon. Its stream reuses it at once, after only the recorded streams' work."""
        if not (self.uses and (home := self.home)):
            return
        for (lane, is_write), uses in self.uses.items():
            if lane is not home and lane.kind == "stream":
                use = next(reversed(uses.values()))
                earlier = _freed[home].get(lane)
                is_safe = any(safe.follows(lane, use.tick) for safe in (home, *self.recorded))
                if not is_safe and (earlier is None or earlier.use.tick < use.tick):
                    _freed[home][lane] = Freed(use, is_write, home, self.made, trail_here())

    def unfinished_tenant(self, lane: Lane) -> Freed | None:
        """A freed tensor that may still be in use when `lane` first writes here. Only the first call answers."""
        tenants, self.tenants = self.tenants, ()
        return next((one for one in tenants if not lane.follows(one.use.lane, one.use.tick)), None)

    def conflict(self, lane: Lane, is_write: bool, region: Region) -> tuple[Use, bool] | None:
        """An earlier use of the same bytes that may still be running, and whether that one writes."""
        for (other, has_written), uses in self._every_use().items():
            if other is lane or not (is_write or has_written):
                continue
            for earlier, use in reversed(uses.items()):
                if lane.follows(other, use.tick):
                    break
                if overlap(earlier, region):
                    return use, has_written
        return None

    def note(self, use: Use, is_write: bool, region: Region) -> None:
        lane = use.lane
        if lane is HOST_LANE:
            return
        if not (self.sole_lane or self.uses or self.tenants) and self.home in (None, lane):
            self.sole_lane = lane
        if region is WHOLE and lane is self.sole_lane:
            self.last_read, self.last_write = (self.last_read, use) if is_write else (use, self.last_write)
        elif region is WHOLE:
            self._every_use()[lane, is_write] = {WHOLE: use}
        else:
            uses = self._every_use().setdefault((lane, is_write), {})
            uses.pop(region, None)  # So that they stay in order of time.
            uses[region] = use
            if len(uses) > MOST_REGIONS:
                del uses[next(iter(uses))]

    def _every_use(self) -> dict[tuple[Lane, bool], dict[Region, Use]]:
        """Move the sole lane's uses to where those of other lanes, and of parts, can be held against them."""
        if lane := self.sole_lane:
            latest = (True, self.last_write), (False, self.last_read)
            self.uses = {(lane, is_write): {WHOLE: use} for is_write, use in latest if use}
            self.sole_lane = self.last_read = self.last_write = None
        return self.uses


def overlap(first: Region, second: Region) -> bool:
    """Whether two regions share a byte. An indexed one counts only against a use of all that it could pick."""
    if first is WHOLE or second is WHOLE:
        return True
    for picked, other in itertools.permutations((first, second)):
        if picked[4]:
            (start, stop), (other_start, other_stop) = _span(picked), _span(other)
            is_covered = other_start <= start and stop <= other_stop and _as_array(other).nbytes >= stop - start
            return is_covered and not other[4]
    (start, stop), (other_start, other_stop) = _span(first), _span(second)
    return start < other_stop and other_start < stop and bool(np.shares_memory(_as_array(first), _as_array(second)))


def _span(region: Region) -> tuple[int, int]:
    offset, shape, strides, itemsize, _ = region
    return offset * itemsize, (offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides))) * itemsize


def _as_array(region: Region) -> Any:
    """The region as an array at a made-up address. It is never read: numpy finds overlaps from the strides."""
    offset, shape, strides, itemsize, _ = region
    layout = {"shape": tuple(shape), "strides": tuple(step * itemsize for step in strides), "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (4096 + offset * itemsize, True)}))
