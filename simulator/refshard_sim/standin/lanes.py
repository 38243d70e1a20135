"""Which work is ordered before which, whatever the timing. Importing this imports no torch.

A lane runs its work in order: a stream, an NCCL communicator, a collective over Gloo, or the host. Its clock says how
much of each other lane's work is sure to be done before its own next piece starts.

    copies:   copy ──▶ mark()
                         │
    default:  ─────▶ wait(mark) ──▶ forward      the forward pass follows the copy
"""

from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

Mark: TypeAlias = Mapping["Lane", int]
"""A point in a lane's work, as an event records it."""


class Lane:
    __slots__ = ("clock", "kind", "name")

    def __init__(self, kind: Literal["stream", "nccl", "gloo", "host"], name: str) -> None:
        self.kind, self.name = kind, name
        self.clock: Mark = {self: 1}
        """Replaced and never changed, so that a mark needs no copy."""
        if kind in ("stream", "nccl"):
            _ON_GPUS.append(self)

    def mark(self) -> Mark:
        """All the work that has been put on this lane so far, and all that it has waited for."""
        mark = self.clock
        self.clock = {**mark, self: mark[self] + 1}
        return mark

    def wait(self, mark: Mark) -> None:
        clock = self.clock
        self.clock = {**clock, **{lane: tick for lane, tick in mark.items() if tick > clock.get(lane, 0)}}

    def follows(self, lane: "Lane", tick: int) -> bool:
        """Whether work that the host puts on this lane now is sure to start after `lane`'s work at `tick`."""
        return self.clock.get(lane, 0) >= tick or HOST_LANE.clock.get(lane, 0) >= tick


class _HostLane(Lane):
    before_wait: Callable[[], None] | None = None

    def wait(self, mark: Mark) -> None:
        if self.before_wait:
            self.before_wait()
        super().wait(mark)


_ON_GPUS: list[Lane] = []
HOST_LANE = _HostLane("host", "the host")
DEFAULT_LANE = Lane("stream", "the default stream")
"""The default stream. All GPUs share one lane, since torch orders them at each copy from one to another."""


def wait_for_gpus() -> None:
    for lane in list(_ON_GPUS):
        HOST_LANE.wait(lane.mark())
