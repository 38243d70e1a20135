"""The mount table, and mounting."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from refshard_sim.views.linux import SHARED_MEMORY, libc

BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
# What these hold is the kernel's state, and nobody's files.
_KERNELS = frozenset({"devtmpfs", "devpts", "mqueue", "hugetlbfs", "nsfs", "rpc_pipefs", "cgroup", "cgroup2", "bpf"})


class Mount(NamedTuple):
    path: str
    kind: str
    is_writable: bool

    @property
    def needs_cover(self) -> bool:
        return self.is_writable and self.kind not in _KERNELS and self.path not in ("/proc", "/sys", "/dev")


def mount_table() -> list[Mount]:
    """The visible mounts, but for those inside /proc and /sys. Each comes after the one that it lies in."""
    found = {}
    for line in os.fsdecode(Path("/proc/thread-self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        path = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[4])
        if not path.startswith(("/proc/", "/sys/")) and not _is_hidden(path, fields[0]):
            found[path] = Mount(path, fields[fields.index("-") + 1], "rw" in fields[5].split(","))
    if "/" not in found:
        raise OSError(errno.ENOTSUP, "the root is not a mount")
    if SHARED_MEMORY not in found and os.path.isdir(SHARED_MEMORY):
        found[SHARED_MEMORY] = Mount(SHARED_MEMORY, "tmpfs", is_writable=True)
    return sorted(found.values())


def _is_hidden(path: str, number: str) -> bool:
    try:
        with opened(path) as link:
            facts = Path(link.replace("/fd/", "/fdinfo/")).read_text()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return facts.partition("mnt_id:")[2].split()[:1] not in ([number], [])


@contextlib.contextmanager
def opened(path: str) -> Iterator[str]:
    """Another name for a path, with no comma or colon that a mount's options would take for a separator."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def mount(source: str, target: str, kind: str | None = None, flags: int = 0, options: str | None = None) -> None:
    libc("mount", source, target, kind, flags, options)
