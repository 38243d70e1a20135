"""Working folders and open folders, where the kernel's own would show the real files."""

import contextlib
import errno
import itertools
import os
import struct
from pathlib import Path

from refshard_sim.views.intercept.layer import Layer, PathNode
from refshard_sim.views.intercept.seccomp import PausedCall
from refshard_sim.views.linux import failure

_ENTRY = struct.Struct("=QqHB")
# Positions from here on are ours. A file system's own are small counts, or hashes that are unlikely to meet them.
_END = 2**30


def status_field(thread: int, name: str) -> str:
    return _field(f"/proc/{thread}/status", name)


def _field(file: str, name: str) -> str:
    with open(file, "rb") as lines:
        return (b"\n" + lines.read()).partition(f"\n{name}:".encode())[2].split()[0].decode()


class WorkingFolders:
    """We cannot change another process's working folder, so one that is only in the view is noted here instead."""

    def __init__(self) -> None:
        self._of_process: dict[int, str | None] = {}

    def of(self, thread: int) -> str | None:
        """A thread's working folder in the view, or None if the kernel's is the right one."""
        return self._inherited(int(status_field(thread, "Tgid"))) if self._of_process else None

    def _inherited(self, process: int) -> str | None:
        if process not in self._of_process:
            parent = int(status_field(process, "PPid"))
            self._of_process[process] = None if parent in (0, 1, os.getpid()) else self._inherited(parent)
        return self._of_process[process]

    def change(self, thread: int, path: str | None) -> None:
        if path is None and self.of(thread) is None:
            return
        process = status_field(thread, "Tgid")
        for other in (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdecimal()):
            with contextlib.suppress(OSError):
                if other not in self._of_process and status_field(other, "PPid") == process:
                    self._inherited(other)  # A child keeps the folder that it was born in.
        self._of_process[int(process)] = path


class Listings:
    """Answers `getdents64` for folders that the run has changed.

    A listing is taken when reading starts. What is left of it is kept under a ticket, and the caller's descriptor is
    swapped for one whose position is that ticket. Closing and rewinding then need no attention.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._tickets = itertools.count(_END + 1)
        self._unread: dict[int, list[bytes]] = {}

    def read(self, request: PausedCall, folder: PathNode, descriptor: int, address: int, size: int) -> int | None:
        link, facts = (f"/proc/{request.thread}/{part}/{descriptor}" for part in ("fd", "fdinfo"))
        position = int(_field(facts, "pos"))
        if position == _END:
            return 0
        if position and position not in self._unread:  # The kernel began this listing, before the first change.
            return None
        records = self._unread.pop(position) if position else self._records(folder)
        data = bytearray()
        while records and len(data) + len(records[-1]) <= size:
            data += records.pop()
        if not data:
            raise failure(errno.EINVAL)
        ticket = next(self._tickets) if records else _END
        if records:
            self._unread[ticket] = records
        request.write(address, bytes(data))
        reopened = os.open(link, os.O_RDONLY | os.O_DIRECTORY)
        os.lseek(reopened, ticket, os.SEEK_SET)
        request.give(reopened, int(_field(facts, "flags"), 8), replacing=descriptor)
        return len(data)

    def _records(self, folder: PathNode) -> list[bytes]:
        """A folder's entries as `getdents64` gives them, last first."""
        dots = {".": folder, "..": folder.parent or folder}
        entries = {name: (os.stat(node.real).st_ino, node.kind) for name, node in dots.items()}
        records = []
        for at, (name, (inode, kind)) in enumerate((entries | self._layer.entries(folder)).items(), 1):
            encoded = os.fsencode(name)
            length = (_ENTRY.size + len(encoded) + 8) // 8 * 8
            records.append((_ENTRY.pack(inode, at, length, kind >> 12) + encoded).ljust(length, b"\0"))
        return records[::-1]
