"""Following the calls of process groups, and each way to wait for them: by work, by future and by result."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from refshard_sim.bridge.op_facts import leaves
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.snapshots import ASYNC_TENSOR
from refshard_sim.capture.races.collectives import CollectiveLaunches, Ticket, kind_of
from refshard_sim.capture.races.tracker import Tracker, lane_at, record_on
from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.locations import HOST


class Waits:
    """Follows works and futures. Each has tickets, and a wait on it waits for all of them."""

    def __init__(self, tracker: Tracker, collectives: CollectiveLaunches) -> None:
        self._tracker, self._collectives = tracker, collectives
        self._tickets: weakref.WeakKeyDictionary[Any, list[Ticket]] = weakref.WeakKeyDictionary()
        self._classes: set[type] = set()
        self._handed_out: list[Ticket] | None = None
        """While one of DDP's hooks runs, the tickets of the futures that it has asked for."""

    def install(self) -> None:
        for name in filter(kind_of, dir(dist.ProcessGroup)):
            intercept(dist.ProcessGroup, name, functools.partial(self._launch, name))
        intercept(dist.ProcessGroup, "_start_coalescing", self._begin_batch)
        intercept(dist.ProcessGroup, "_end_coalescing", self._end_batch)
        intercept(dist, "_register_comm_hook", self._register_hook)
        intercept(dist, "_broadcast_coalesced", self._broadcast_coalesced)
        intercept(ASYNC_TENSOR, "trigger_wait", self._wait_for_result)
        intercept(torch._C, "_collect_all", self._collect)
        of_futures: dict[str, Callable[..., Any]] = {
            "wait": self._wait_for_future,
            "done": self._is_future_done,
            "then": self._then,
            "add_done_callback": self._add_callback,
            "set_result": self._set_result,
        }
        for name, wrapper in of_futures.items():
            intercept(torch._C.Future, name, wrapper)

    def _launch(self, method: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        tracker = self._tracker
        if not tracker.is_watching:
            return original(group, *args, **kwargs)
        work = tracker.unwatched(original, group, *args, **kwargs)
        with tracker.own_work():
            self._follow(work, self._collectives.launch(method, group, [*args, *kwargs.values()]))
        return work

    def _begin_batch(self, original: Callable[..., None], group: Any, device: Any) -> None:
        original(group, device)
        if self._tracker.is_watching:
            self._collectives.begin_batch()

    def _end_batch(self, original: Callable[..., Any], group: Any, device: Any) -> Any:
        work = original(group, device)
        if self._tracker.is_watching:
            with self._tracker.own_work():
                self._follow(work, self._collectives.end_batch(group))
        return work

    def _broadcast_coalesced(self, original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
        """DDP's broadcast of a model. Its copies out of the buffer are queued right behind it, and count as a part.

        Lightning does this on a stream that nothing waits for, and relies on the barrier that follows.
        """
        original(group, *args, **kwargs)
        if GPUS.is_started and self._tracker.is_watching:
            self._collectives.communicator(group).wait(lane_at(GPUS.current).mark())

    def _follow(self, work: Any, ticket: Ticket) -> None:
        if work is None:
            self._collectives.wait(ticket)
            return
        self._tickets[work] = [ticket]
        if (kind := type(work)) not in self._classes:  # The stand-in has a class of its own for messages.
            self._classes.add(kind)
            wrappers = dict.fromkeys(("wait", "synchronize", "block_current_stream"), self._wait_for_work)
            for name, wrapper in (wrappers | {"is_completed": self._poll, "get_future": self._future_of}).items():
                if hasattr(kind, name):
                    intercept(kind, name, wrapper)

    def _redeem(self, tickets: list[Ticket], blocks_host: bool = False) -> None:
        for ticket in tickets:
            self._collectives.wait(ticket, blocks_host)

    def _wait_for_work(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        """Note a wait on a work. With a time limit, NCCL's holds back the host too. Gloo's may run ops of its own."""
        result = self._tracker.unwatched(original, work, *args, **kwargs)
        self._redeem(self._tickets.get(work, []), blocks_host=any((*args, *kwargs.values())))
        return result

    def _wait_for_result(self, original: Callable[..., Any], pending: Any) -> Any:
        """Note the wait for a functional collective. It happens inside the first op on the result, below every mode."""
        result = original(pending)
        with self._tracker.own_work():
            self._collectives.wait_for_tensor(pending)
        return result

    def _poll(self, original: Callable[..., bool], work: Any) -> bool:
        if is_done := original(work):
            self._redeem(self._tickets.get(work, []), blocks_host=True)
        return is_done

    def _future_of(self, original: Callable[..., Any], work: Any) -> Any:
        future = original(work)
        self._tickets[future] = self._tickets.get(work, [])
        if self._handed_out is not None and self._tracker.is_own_thread:
            self._handed_out += self._tickets[future]
        return future

    def _tickets_of(self, future: Any) -> list[Ticket]:
        return self._tickets.get(future, [self._collectives.unseen] if self._collectives.unseen else [])

    def _wait_for_future(self, original: Callable[..., Any], future: Any) -> Any:
        """Note a wait on a future, which also records its tensors on the stream that waits."""
        value = original(future)
        self._redeem(self._tickets_of(future))
        if GPUS.is_started and self._tracker.is_watching:
            with self._tracker.own_work():
                for tensor in (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)):
                    record_on(tensor, lane_at(GPUS.current))
        return value

    def _is_future_done(self, original: Callable[..., bool], future: Any) -> bool:
        """Note a `done()` that is true.

        It orders nothing over NCCL, whose futures are done as soon as they are queued.
        """
        if is_done := original(future):
            self._redeem([ticket for ticket in self._tickets_of(future) if ticket[0].kind == "gloo"])
        return is_done

    def _then(self, original: Callable[..., Any], future: Any, callback: Callable[[Any], Any]) -> Any:
        tickets = self._tickets_of(future)
        self._tickets[later := original(future, self._unwatched(callback, tickets))] = tickets
        return later

    def _add_callback(self, original: Callable[..., None], future: Any, callback: Callable[[Any], Any]) -> None:
        """Count a callback as a wait, since how it tells the script cannot be seen."""
        original(future, self._unwatched(callback, tickets := self._tickets_of(future)))
        self._redeem(tickets)

    def _unwatched(self, callback: Callable[[Any], Any], tickets: list[Ticket]) -> Callable[[Any], Any]:
        def call(done: Any) -> Any:
            state = self._collectives.callback
            outer, state.tickets = state.tickets, tickets
            try:
                return self._tracker.unwatched(callback, done)
            finally:
                state.tickets = outer

        return call

    def _set_result(self, original: Callable[..., None], future: Any, value: Any) -> None:
        tickets, lane = self._collectives.callback.tickets, lane_at(GPUS.current if GPUS.is_started else HOST)
        self._tickets[future] = [(lane, lane.mark())] if tickets is None else tickets
        original(future, value)

    def _collect(self, original: Callable[..., Any], futures: list[Any]) -> Any:
        self._tickets[joint := original(futures)] = [
            ticket for future in futures for ticket in self._tickets_of(future)
        ]
        return joint

    def _register_hook(self, original: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
        """Wrap a DDP hook so that its future counts as waited for. DDP does so in C++ before it touches the bucket."""

        @functools.wraps(hook)
        def waited_hook(*args: Any) -> Any:
            self._handed_out = []
            future = hook(*args)
            tickets, self._handed_out = self._handed_out, None
            self._redeem([*tickets, *self._tickets.get(future, [])])
            return future

        original(reducer, state, waited_hook)
