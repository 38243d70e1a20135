"""A rank's line to the process that launched it."""

import contextlib
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from multiprocess.connection import Connection

from refshard_sim.ranks.script.ending import Ending, ending_by_fault
from refshard_sim.ranks.script.job import Device
from refshard_sim.ranks.script.protocol import SnapshotRequest
from refshard_sim.ranks.sites import Site, stack_from

_HEARTBEAT_SECONDS = 0.2


class LauncherLink:
    """What a wrapper is given. Once either end has closed it, messages are dropped and the script runs on."""

    def __init__(self, connection: Connection, device: Device, end: Callable[[Ending], NoReturn]) -> None:
        self.device = device
        self._connection = connection
        self._end = end
        # Reentrant, since a signal handler of the script's may run in the middle of a send.
        self._sending = threading.RLock()
        self._last_sent = 0.0

    def send(self, message: object) -> None:
        """Send anything picklable but None. The memory of arrays and `PickleBuffer`s is written without a copy."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        with self._sending, contextlib.suppress(ConnectionError):
            self._last_sent = time.monotonic()
            self._connection.send_bytes(pickle.dumps((pickled, [buffer.raw().nbytes for buffer in buffers])))
            for buffer in buffers:
                rest = buffer.raw()
                while rest:
                    rest = rest[os.write(self._connection.fileno(), rest) :]

    def note_progress(self) -> None:
        """Say that this rank is busy, not hung. This is cheap enough to call for every op."""
        if time.monotonic() - self._last_sent > _HEARTBEAT_SECONDS:
            self.send(None)

    def wait_for_reply(self) -> None:
        """Wait until the launcher calls `reply` for this rank, which may be never."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.recv_bytes()

    def keep_view(self, name: str | None) -> None:
        """Pause until every running rank has called this, and the job's view has been kept as `view.snapshot(name)`.

        It holds what a kill at this moment would have left: nothing is flushed, and no other thread is waited for.
        With no name, this rank only waits, in case another gives one.
        """
        self.send(SnapshotRequest(name))
        self.wait_for_reply()

    def stop(self) -> NoReturn:
        """End this rank here. The wrapper exits, but no more of the script runs, not even its `finally` blocks."""
        self._end(Ending("stopped"))

    def fail(self, error: BaseException) -> NoReturn:
        """End this rank for an exception in the wrapper's own code, which the script must not see or be blamed for."""
        self._end(ending_by_fault(error, Site(stack_from(sys._getframe()))))

    def close(self) -> None:
        """End the stream of messages, though forks of the rank may hold its descriptor."""
        end = socket.socket(fileno=os.dup(self._connection.fileno()))
        with self._sending, end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def receive(connection: Connection) -> object:
    """The launcher's end of `LauncherLink.send`. Large buffers are read straight into the memory that they stay in."""
    pickled, sizes = pickle.loads(connection.recv_bytes())
    buffers = [bytearray(size) for size in sizes]
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            count = os.readv(connection.fileno(), [rest])
            if not count:
                raise EOFError
            rest = rest[count:]
    return pickle.loads(pickled, buffers=buffers)
