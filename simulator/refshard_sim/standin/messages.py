"""NCCL's sends and receives, over Gloo. Each is posted at once: `oracle.order` finds those that NCCL would block."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from refshard_sim.standin.in_flight import Communicator, Flight, add_flight, finish, finish_users_of, in_flight
from refshard_sim.standin.memory_order import is_dense, raw_memory
from refshard_sim.standin.patching import Table, Wrap, do_nothing
from refshard_sim.standin.process_groups import backends_of, is_connected_eagerly


class _MessageWork(dist.Work):
    """Work as NCCL gives it for a send or a receive. Gloo's can be waited for only once, and cannot be polled."""

    def __init__(self, finish: Callable[[], object], earlier: Sequence[Flight] = ()) -> None:
        super().__init__()
        self._finish, self._earlier = finish, earlier
        self._lock, self._is_polled = threading.Lock(), False
        _unfinished[self] = None

    def wait(self, timeout: object = None) -> bool:
        self.complete()
        return True

    def complete(self) -> None:
        finish(flight for flight in self._earlier if not flight.is_done())
        with self._lock:
            if self in _unfinished:
                self._finish()
                self._finish, self._earlier = do_nothing, ()
                del _unfinished[self]

    def is_completed(self) -> bool:
        if not self._is_polled:
            self._is_polled = True
            threading.Thread(target=self.complete, daemon=True).start()
        return self not in _unfinished


# Gloo drops a message whose work is freed, and NCCL does not.
_unfinished: dict[_MessageWork, None] = {}
_sent_to_self: defaultdict[Any, deque[torch.Tensor]] = defaultdict(deque)
_batch_begun: list[list[_MessageWork]] = []
"""While a batch is open: the works that were unfinished before it."""


def _is_over_nccl(group: Any, tensors: list[torch.Tensor]) -> bool:
    return backends_of(group).get("cuda") == "nccl" and tensors[0].is_cuda


def _as_carried(tensor: torch.Tensor) -> torch.Tensor:
    """A view of what NCCL would carry. It takes a transposed tensor's memory as it lies."""
    if not is_dense(tensor):
        raise ValueError("Tensors for P2P must be non-overlapping and dense")
    return tensor.detach() if tensor.is_contiguous() else raw_memory(tensor.detach()).view(tensor.shape)


def _communicator(group: Any, peer: int) -> Communicator:
    return group, None if _batch_begun or is_connected_eagerly(group) else peer


def _send(original: Any, group: Any, tensors: list[torch.Tensor], peer: int, tag: int) -> Any:
    if not _is_over_nccl(group, tensors):
        return original(group, tensors, peer, tag)
    communicator = _communicator(group, peer)
    if not _batch_begun:  # A batch's own receives may be waiting for this send.
        finish_users_of(tensors[0], communicator)
    # The copy is because a later write on the same stream would wait for the send.
    message = _as_carried(tensors[0]).clone()
    if peer == group.rank():
        _sent_to_self[group].append(message)
        return _MessageWork(do_nothing)
    return _MessageWork(original(group, [message], peer, 0).wait, in_flight(communicator))  # NCCL ignores tags.


def _recv(original: Any, group: Any, tensors: list[torch.Tensor], peer: int, tag: int) -> Any:
    if not _is_over_nccl(group, tensors):
        return original(group, tensors, peer, tag)
    buffer, communicator = _as_carried(tensors[0]), _communicator(group, peer)
    if peer == group.rank():
        work = _MessageWork(lambda: buffer.copy_(_sent_to_self[group].popleft()))
    else:
        work = _MessageWork(original(group, [buffer], peer, 0).wait, in_flight(communicator))
    add_flight(communicator, Flight(work.complete, lambda: work not in _unfinished, [buffer], is_receive=True))
    return work


def _batch(original: Any, p2p_op_list: Any) -> Any:
    """NCCL gives one work for the whole batch."""
    first = p2p_op_list[0] if isinstance(p2p_op_list, list) and p2p_op_list else None
    if not (isinstance(first, dist.P2POp) and _is_over_nccl(group := first.group or dist.group.WORLD, [first.tensor])):
        return original(p2p_op_list)
    with c10d._coalescing_manager(group, first.tensor.device, async_ops=True) as manager:
        original(p2p_op_list)
    return manager.works


def _start_coalescing(original: Any, group: Any, device: Any) -> None:
    if torch.device(device).type != "cuda":
        original(group, device)
    else:
        _batch_begun[:] = [list(_unfinished)]


def _end_coalescing(original: Any, group: Any, device: Any) -> Any:
    if torch.device(device).type != "cuda":
        return original(group, device)
    earlier = set(_batch_begun.pop())
    batch = [work for work in list(_unfinished) if work not in earlier]
    return _MessageWork(lambda: list(map(_MessageWork.complete, batch)), in_flight((group, None)))


TABLE: Table = {
    "torch.distributed.batch_isend_irecv": Wrap(_batch),
    "torch.distributed.ProcessGroup.send": Wrap(_send),
    "torch.distributed.ProcessGroup.recv": Wrap(_recv),
    "torch.distributed.ProcessGroup._start_coalescing": Wrap(_start_coalescing),
    "torch.distributed.ProcessGroup._end_coalescing": Wrap(_end_coalescing),
}
