"""Where a rank's records go: down a pipe to a live checker, or into a file for a later one."""

import _thread
import contextlib
import itertools
import os
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Protocol

import torch

from refshard.errors import CheckerError, InputError
from refshard.text import quoted
from refshard_sim.bridge import collective_calls, snapshots
from refshard_sim.capture import records
from refshard_sim.capture.races import records as race_records
from refshard_sim.capture.records import End, Record
from refshard_sim.ranks import sites

_BATCH_BYTES = 2**18
_BATCH_RECORDS = 256
_FLUSH_SECONDS = 0.2
_FILE_HEADER = b"refshard op records 1\n"


class Sink(Protocol):
    """Takes lists of records. A launched rank's `LauncherLink` is the sink for a pipe, and `FileSink` for a file."""

    def send(self, message: list[Record], /) -> None: ...

    def wait_for_reply(self) -> None:
        """Wait until the collective that was sent last may be issued."""

    def fail(self, error: BaseException) -> None:
        """Give up, since capturing has itself raised."""


class RecordBuffer:
    """Sends records in batches. A thread sends what is left while the script is busy elsewhere, or stuck."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._records: deque[Record] = deque()
        self._bytes = self._sent = 0
        self._is_closed = False
        # Reentrant, since a signal handler of the script's may issue a collective.
        self._sending = threading.RLock()
        self._waiting = threading.RLock()
        self.next_serial: Callable[[], int] = itertools.count(1).__next__
        self.active = False
        """Set by every tensor op, so that a long computation can be told from a hang."""
        _thread.start_new_thread(self._keep_flushing, ())
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_closed", True))

    def post(self, record: Record) -> None:
        """Queue a record. This takes no lock, so a finalizer may call it."""
        self._records.append(record)

    def send(self, record: Record, size: int) -> None:
        """Queue a record of about `size` bytes, and send the batch if it is full."""
        self._records.append(record)
        self._bytes += size
        if self._bytes > _BATCH_BYTES or len(self._records) > _BATCH_RECORDS:
            self._flush()

    def send_and_wait(self, record: Record) -> None:
        """Send a record, and wait until the sink lets this rank go on, which may be never."""
        with self._waiting:
            self.post(record)
            self._flush()
            self._sink.wait_for_reply()

    def fail(self, error: BaseException) -> None:
        """Tell the sink of a fault in capturing."""
        self._sink.fail(error)

    def close(self, end: End) -> None:
        """Send what is queued, and then `end` with the count of all that went before. Later records are dropped."""
        with self._sending:
            self._flush()
            self._is_closed = True
            self._sink.send([end._replace(records=self._sent)])

    def _flush(self) -> None:
        if self._is_closed:  # In a fork, the lock may be held by a thread that is not there.
            self._records.clear()
            return
        with self._sending:
            batch = [self._records.popleft() for _ in range(len(self._records))]
            self._bytes, self.active = 0, False
            if not self._is_closed:
                self._sent += len(batch)
                self._sink.send(batch)

    def _keep_flushing(self) -> None:
        try:
            while not self._is_closed:
                time.sleep(_FLUSH_SECONDS)
                if self._records or self.active:
                    self._flush()
        except Exception as error:
            self.fail(error)


class FileSink:
    """Writes one rank's records to a binary file, and holds no collective back."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.write(_FILE_HEADER)

    def send(self, message: list[Record]) -> None:
        if message:
            self._file.write(pickle.dumps(message, protocol=5))
            self._file.flush()

    def wait_for_reply(self) -> None:
        pass

    def fail(self, error: BaseException) -> None:
        raise CheckerError("while recording", "".join(traceback.format_exception(error))) from None


class _OpRecordUnpickler(pickle.Unpickler):
    """Builds records and torch's dtypes, devices and the like, and calls nothing else."""

    _MODULES = (records, race_records, snapshots, collective_calls, sites)
    _OTHERS = frozenset(
        {
            ("builtins", "complex"),
            ("torch", "device"),
            ("torch.serialization", "_get_layout"),
            (snapshots.__name__, "_itself"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._OTHERS:
            return super().find_class(module, name)
        found = next((vars(allowed).get(name) for allowed in self._MODULES if allowed.__name__ == module), None)
        if isinstance(found, type) and issubclass(found, tuple):
            return found
        if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise InputError(f"A file of records may not name {quoted(f'{module}.{name}')}.")


def read_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """What a `FileSink` wrote. Of a file that was cut short, that is the whole batches, and so no `End`."""
    with open(path, "rb") as file:
        if file.readline(len(_FILE_HEADER)) != _FILE_HEADER:
            raise InputError(f"{quoted(os.fspath(path))} is not a file of records that this version can read.")
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield from _OpRecordUnpickler(file).load()
