"""One rank of a pool: joins the group, then runs each call that it is sent."""

import os
import pickle
import sys
import threading
import traceback

import numpy as np
import torch
import torch.distributed as dist
from multiprocess.connection import Connection

from refshard_sim import standin
from refshard_sim.bridge import groups
from refshard_sim.bridge.cuda import take_gpu, visible_gpus
from refshard_sim.ranks.outcome import FailureKind, RankFailure
from refshard_sim.ranks.progress import Progress, is_lost_connection
from refshard_sim.ranks.reply import Reply
from refshard_sim.ranks.sharing import sharing_variables
from refshard_sim.ranks.shipping import pack_value, unpack_call

# Each group keeps threads and sockets until the process ends, so a rank that has gathered this many is replaced.
_MOST_GROUPS = 128
_retired, _hung_up = threading.Event(), threading.Event()


class _Worker:
    def __init__(self) -> None:
        self._rank = int(os.environ["RANK"])
        self._issued_before: dict[str, int] = {}
        self._modules = set(sys.modules)
        self._module_count = len(sys.modules)

    def call(self, packed: bytes) -> Reply:
        self._issued_before = _issued()
        world = dist.group.WORLD
        value = failure = None
        try:
            function, arguments = unpack_call(packed)
            value = pack_value(function(*arguments))
        except BaseException as error:
            failure = _describe(self._rank, error)
        progress = self.progress()
        reusable = dist.is_initialized() and world in (None, dist.group.WORLD) and len(progress.issued) < _MOST_GROUPS
        reusable = reusable and not _retired.is_set()
        return Reply(value, failure, progress, reusable, self._newly_imported(), _hung_up.is_set())

    def progress(self, position: int = 0) -> Progress:
        issued = {name: count - self._issued_before.get(name, 0) for name, count in _issued().items()}
        return Progress(issued, groups.groups_begun(), position)

    def answer_probes(self, side: Connection) -> None:
        """Say how far the main thread has got, whenever the pool asks."""
        main_thread = threading.main_thread().ident
        assert main_thread is not None
        while side.recv_bytes():
            stack = traceback.walk_stack(sys._current_frames()[main_thread])
            position = hash(tuple((id(frame), frame.f_lasti) for frame, _ in stack))
            side.send_bytes(pickle.dumps(self.progress(position)))

    def _newly_imported(self) -> list[str]:
        if len(sys.modules) == self._module_count:
            return []
        imported = [name for name in list(sys.modules) if name not in self._modules]
        self._modules.update(imported)
        self._module_count = len(sys.modules)
        return imported


def _issued() -> dict[str, int]:
    return {name: groups.operations_issued(group) for name, group in groups.process_groups().items()}


def _describe(rank: int, error: BaseException) -> RankFailure:
    kind: FailureKind = "stranded" if is_lost_connection(f"{error} {error.__cause__}") else "error"
    summary = traceback.TracebackException.from_exception(error)
    shown = [not frame.f_globals.get("__tracebackhide__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    summary.stack[:] = [frame for frame, is_shown in zip(summary.stack[1:], shown[1:]) if is_shown]
    return RankFailure(rank, kind, type(error).__name__, str(error), "".join(summary.format()), type(error).__module__)


def serve(connection: Connection, side: Connection) -> None:
    """Answer calls until killed."""
    worker = _Worker()
    threading.Thread(target=worker.answer_probes, args=(side,), daemon=True).start()
    while True:
        connection.send_bytes(pickle.dumps(worker.call(connection.recv_bytes())))


def retire() -> None:
    """Have the pool's ranks replaced after this call, which has left state that must not reach the next."""
    _retired.set()


def hang_up() -> None:
    """Have this rank ended once it has replied. Ranks that wait for its messages then fail at once."""
    retire()
    _hung_up.set()


def reseed() -> None:
    """Give this rank random numbers of its own. Forks would share theirs, and hide a missing seed."""
    torch.default_generator.seed()
    np.random.seed()


def join_group(store_file: str, device: str, backend: str) -> None:
    """Join the default process group. A file is the meeting point, so nothing listens beyond loopback."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    reseed()
    if device == "stand-in":
        standin.install_in_pool()
    if device == "cuda" or "nccl" in backend:
        if backend == "nccl" and device == "cuda" and world_size > len(visible_gpus()):
            os.environ.update(sharing_variables(rank))
        backend = take_gpu(rank, backend)
    dist.init_process_group(backend, store=dist.FileStore(store_file, world_size), rank=rank, world_size=world_size)


def roll_call(names: list[str]) -> None:
    """Meet the other members of the named groups. This ends only if no stray collective is outstanding."""
    for name, group in groups.process_groups().items():
        if name in names:
            dist.barrier(group)
