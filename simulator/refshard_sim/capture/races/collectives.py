"""The lanes of collectives, sends and receives.

Over NCCL, a communicator's calls run in order, each after the stream that was current, and a wait holds back only the
stream that waits. Over Gloo each call runs by itself, and a wait holds back the host.
"""

import os
import re
import sys
import threading
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from refshard.text import format_shape
from refshard_sim.bridge.op_facts import leaves
from refshard_sim.bridge.private import private
from refshard_sim.capture.races.records import Exchange, Transfer
from refshard_sim.capture.races.tracker import Place, Tracker, lane_at, plain_memory
from refshard_sim.capture.races.trails import frames_of, trail_here
from refshard_sim.ranks.sites import Site, stack_from
from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.lanes import HOST_LANE, Lane, Mark
from refshard_sim.standin.locations import HOST, location_of
from refshard_sim.standin.memory_order import is_in_order, order_of_dims
from refshard_sim.standin.process_groups import backends_of, is_connected_eagerly

MOST_UNFINISHED = 256
"""Of collectives over Gloo. Past that, the oldest that no one has waited for is taken to be done."""

Ticket: TypeAlias = tuple[Lane, Mark]
"""The point on a lane at which one call is done. Waiting for the call means waiting for this."""

_KINDS = {
    "all_?reduce": "all_reduce",
    "all_?gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_?to_?all": "all_to_all",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "send", "recv", "barrier")},
}


def kind_of(name: str) -> str | None:
    """The kind of collective that a process group's method, or an op, performs. None if it is no collective."""
    return next((kind for pattern, kind in _KINDS.items() if re.match(f"_?{pattern}", name)), None)


class _Callback(threading.local):
    tickets: list[Ticket] | None = None
    """While this thread runs a future's callback, the tickets of that future."""


class CollectiveLaunches:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._communicators: dict[tuple[str, int | None], Lane] = {}
        self._spare_lanes: list[Lane] = []
        self._batch: list[Transfer] | None = None
        self.callback = _Callback()
        self.unseen: Ticket | None = None
        """The latest collective that C++ has issued, for waits on a future that it made."""

    def launch(self, method: str, group: Any, arguments: list[Any]) -> Ticket:
        """Note a call of a process group's method, which has just returned."""
        kind = kind_of(method)
        assert kind is not None
        if kind == "barrier":
            return self._barrier(group)
        options = next(
            (argument for argument in arguments if hasattr(argument, "asyncOp") or hasattr(argument, "rootRank")), None
        )
        first, second = map(places_in_collective, [*arguments, None][:2])
        is_nccl = _is_over_nccl(group, [*first, *second])
        peer = arguments[1] if kind in ("send", "recv") and is_nccl else None
        is_paired = peer is not None and self._batch is None and not is_connected_eagerly(group)
        if peer is not None:
            self._note_transfer(group, kind, peer, first[0][0], is_paired)
        elif is_nccl and kind == "reduce_scatter" and method != "reduce_scatter":  # That one copies its lists.
            self._check_order(kind, [*first, *second])
        is_written = _writes_first(kind, group, is_nccl, getattr(options, "rootRank", [*arguments, None][1]))
        touched = [*((place, False) for place in second), *((place, is_written) for place in first)]
        return self._issue(kind, group, touched, getattr(options, "asyncOp", True), peer if is_paired else None)

    def note_op(self, family: str, args: Any, given: list[tuple[Place, bool]], made: list[Place]) -> None:
        """Note a functional collective, or one that torch's C++ issues and waits for by itself, as DDP does."""
        kind, tracker = kind_of(family), self._tracker
        stream = lane_at(max((place[1].location for place, _ in given), default=HOST))
        use = tracker.use_of(kind or family, stream)
        for _, memory in made:
            if memory.location != HOST:
                memory.allocate(stream, use.trail)
        group = args[-1] if args else None
        group = private("distributed_c10d:_resolve_process_group")(group) if isinstance(group, str) else group
        is_functional = kind not in (None, "send", "recv") and isinstance(group, dist.ProcessGroup)
        # Out of place, these work on a copy of their input.
        is_read_at_once = not is_functional or (bool(made) and kind in ("all_reduce", "broadcast"))
        for (tensor, memory), _ in given if is_read_at_once else ():
            tracker.touch(tensor, memory, use, is_write=False)
        if kind and is_functional:
            self._issue(kind, group, [*([] if is_read_at_once else given), *((place, True) for place in made)], True)
        else:
            self.unseen = stream, stream.mark()

    def _issue(
        self, kind: str, group: Any, touched: list[tuple[Place, bool]], is_async: bool, peer: int | None = None
    ) -> Ticket:
        places = [place for place, _ in touched]
        stream = lane_at(max((memory.location for _, memory in places), default=HOST))
        lane = self.communicator(group, peer) if _is_over_nccl(group, places) else self._gloo_lane(group)
        if lane.kind == "nccl" and not is_async:
            stream.wait(lane.mark())
            use = self._tracker.use_of(kind, stream)
        else:
            lane.wait(stream.mark())
            use = self._tracker.use_of(kind, lane, stream)
        for (tensor, memory), is_write in touched:
            self._tracker.touch(tensor, memory, use, is_write)
        lane.wait(stream.mark())
        ticket = lane, lane.mark()
        for (_, memory), is_write in touched:
            memory.collective = ticket if is_write else memory.collective
        return ticket

    def communicator(self, group: Any, peer: int | None = None) -> Lane:
        key = group.group_name, peer
        if key not in self._communicators:
            self._communicators[key] = Lane("nccl", "NCCL's stream")
        return self._communicators[key]

    def _gloo_lane(self, group: Any) -> Lane:
        """A lane for one call over Gloo. Lanes of finished calls are reused, since each takes room in every clock."""
        unfinished, self._tracker.has_used_host_memory = self._tracker.unfinished, True
        if len(unfinished) >= MOST_UNFINISHED:
            self.wait((oldest := next(iter(unfinished)), oldest.mark()))
        lane = self._spare_lanes.pop() if self._spare_lanes else Lane("gloo", "Gloo's thread")
        unfinished[lane] = lane.clock[lane], group.group_name
        return lane

    def _barrier(self, group: Any) -> Ticket:
        """Note a barrier. Waiting for it holds back the host until the group's earlier calls are done."""
        lane = self._gloo_lane(group)
        for earlier, (_, name) in list(self._tracker.unfinished.items()):
            if name == group.group_name and earlier is not lane:
                lane.wait(earlier.mark())
        if backends_of(group).get("cuda") == "nccl" and GPUS.is_started:
            lane.wait(lane_at(GPUS.current).mark())
            lane.wait(self.communicator(group).mark())
        return lane, lane.mark()

    def wait(self, ticket: Ticket | None, blocks_host: bool = False) -> None:
        """Wait for one call. A wait inside a callback orders nothing, since over Gloo any thread may run that."""
        if ticket is None or self.callback.tickets is not None:
            return
        lane, mark = ticket
        is_blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1" and lane.kind == "nccl"
        waiter = HOST_LANE if blocks_host or is_blocking or lane.kind in ("gloo", "host") else lane_at(GPUS.current)
        waiter.wait(mark)
        unfinished = self._tracker.unfinished
        for other, (tick, _) in list(unfinished.items()):
            if HOST_LANE.follows(other, tick) and unfinished.pop(other, None) is not None:
                self._spare_lanes.append(other)

    def wait_for_tensor(self, tensor: Any) -> None:
        if found := plain_memory(tensor):
            self.wait(found[1].collective)

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self, group: Any) -> Ticket:
        transfers, self._batch = self._batch, None
        if transfers:
            self._post(group, transfers, is_paired=False)
        lane = self.communicator(group)
        return lane, lane.mark()

    def _note_transfer(self, group: Any, kind: str, peer: int, tensor: Any, is_paired: bool) -> None:
        shape, global_peer = tuple(tensor.shape), dist.get_global_rank(group, peer)
        transfer = Transfer(kind == "send", global_peer, shape, tensor.nbytes, order_of_dims(tensor))
        if self._batch is None:
            self._post(group, [transfer], is_paired)
        else:
            self._batch.append(transfer)

    def _post(self, group: Any, transfers: list[Transfer], is_paired: bool) -> None:
        listener, site = self._tracker.listener, Site(stack_from(sys._getframe()))
        listener.post(Exchange(listener.next_serial(), site, group.group_name, tuple(transfers), is_paired))

    def _check_order(self, kind: str, places: list[Place]) -> None:
        """Report a tensor that is not contiguous. Torch checks that itself for the other collectives."""
        tensor = next((tensor for tensor, _ in places if not is_in_order(tensor)), None)
        if tensor is not None and self._tracker.is_news(frames_of(trail_here())):
            message = (
                f"{kind} is given a tensor {format_shape(tuple(tensor.shape))} with the strides {tensor.stride()}. "
                "NCCL takes its memory as it lies, and so sums the wrong elements. Call contiguous() on it first."
            )
            self._tracker.report("not-contiguous", kind, message)


def places_in_collective(value: Any) -> list[Place]:
    """The memory of each tensor in `value`. Its location is the stand-in's, since that chooses the backend."""
    places = [place for leaf in leaves(value) if isinstance(leaf, torch.Tensor) and (place := plain_memory(leaf))]
    for tensor, memory in places:
        if GPUS.is_started and (location := location_of(tensor)) is not None:
            memory.location = location
    return places


def _is_over_nccl(group: Any, places: list[Place]) -> bool:
    return backends_of(group).get("cuda") == "nccl" and any(memory.location != HOST for _, memory in places)


def _writes_first(kind: str, group: Any, is_nccl: bool, root: object) -> bool:
    if kind in ("all_reduce", "broadcast", "reduce") and group.size() == 1:
        return False
    if kind == "broadcast":
        return bool(root != group.rank())
    return kind != "send" and not (kind == "reduce" and is_nccl and root != group.rank())
