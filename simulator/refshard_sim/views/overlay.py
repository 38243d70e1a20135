"""A view made by the kernel: a mount namespace with an overlay on each file system that can be written to.

The first rank to arrive builds a second root out of overlays, and the others join its namespace.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from refshard_sim.views.changes import Change
from refshard_sim.views.linux import SHARED_MEMORY, libc
from refshard_sim.views.view import View

_NEW_MOUNTS = 0x20000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
# What these hold is the kernel's state, and nobody's files.
_KERNELS = frozenset({"devtmpfs", "devpts", "mqueue", "hugetlbfs", "nsfs", "rpc_pipefs", "cgroup", "cgroup2", "bpf"})
_MOST_MOUNTED_FILE_BYTES = 2**20
# A renamed folder is not copied, and nothing is synced to the disk, which could take seconds.
_OPTIONS = "redirect_dir=on,metacopy=off,index=off,volatile"


class _Mount(NamedTuple):
    path: str
    kind: str
    is_writable: bool


def enter(view: View, shared: Sequence[str]) -> None:
    """Move this thread into the view. The caller holds the view's lock. If it cannot mount, it stays where it was."""
    directory, members = os.getcwd(), view.folder / "members"
    with open("/proc/thread-self/ns/mnt") as outside:
        if not _join(members):
            libc("unshare", _NEW_MOUNTS)
            try:
                _mount("none", "/", flags=_RECURSIVE | _SLAVE)
                _build_root(view)
            except OSError:
                libc("setns", outside.fileno(), _NEW_MOUNTS)
                os.chdir(directory)
                raise
    _keep_real(view, shared)
    with members.open("a") as file:
        print(os.getpid(), os.stat("/proc/thread-self/ns/mnt").st_ino, file=file)
    os.chroot(view.folder / "root")
    os.chdir(directory if os.path.isdir(directory) else "/")


def _join(members: Path) -> bool:
    for line in members.read_text().splitlines() if members.exists() else ():
        pid, number = map(int, line.split())
        with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/ns/mnt") as namespace:
            if os.fstat(namespace.fileno()).st_ino == number:
                libc("unshare", _NEW_MOUNTS)  # Threads share their root until this, and then cannot join.
                libc("setns", namespace.fileno(), _NEW_MOUNTS)
                return True
    return False


def _build_root(view: View) -> None:
    root = view.folder / "root"
    root.mkdir(exist_ok=True)
    for mount in _mounts():
        target = f"{root}{mount.path}"
        if mount.path in ("/proc", "/sys"):
            _mount(mount.path, target, flags=_BIND | _RECURSIVE)
        elif mount.kind == "autofs":
            raise OSError(errno.ENOTSUP, "file systems are mounted on demand", mount.path)
        elif not mount.is_writable or mount.kind in _KERNELS or mount.path == "/dev":
            _mount(mount.path, target, flags=_BIND)
        else:
            _cover(view, mount.path, target)
    _keep_real(view, [*map(str, view.scratch), *_sockets()])


def _keep_real(view: View, paths: Sequence[str]) -> None:
    for path in filter(os.path.exists, paths):
        target = f"{view.folder}/root{path}"
        if os.path.realpath(target) != target:  # The run has put a link in its way.
            continue
        if os.path.isdir(path):
            os.makedirs(target, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A socket that the run or its server has removed.
            _mount(path, target, flags=_BIND)


def _mounts() -> list[_Mount]:
    """Those that can be reached, each after the one that it lies in."""
    found = {}
    for line in os.fsdecode(Path("/proc/thread-self/mountinfo").read_bytes()).splitlines():
        fields = line.split(" ")
        path = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[4])
        if not path.startswith(("/proc/", "/sys/")) and _mount_number(path) == fields[0]:
            found[path] = _Mount(path, fields[fields.index("-") + 1], "rw" in fields[5].split(","))
    if "/" not in found:
        raise OSError(errno.ENOTSUP, "the root is not a mount")
    if SHARED_MEMORY not in found and os.path.isdir(SHARED_MEMORY):
        found[SHARED_MEMORY] = _Mount(SHARED_MEMORY, "tmpfs", is_writable=True)
    return sorted(found.values())


def _mount_number(path: str) -> str | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), _opened(path) as link:
        return Path(link.replace("/fd/", "/fdinfo/")).read_text().partition("mnt_id:")[2].split()[0]
    return None


def _sockets() -> list[str]:
    """A server's socket does not answer through an overlay."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    paths = {fields[7] for line in lines if len(fields := line.split(None, 7)) == 8 and fields[7].startswith("/")}
    return [os.path.realpath(path) for path in paths if Path(path).is_socket()]


def _cover(view: View, path: str, target: str) -> None:
    status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
        _mount(path, target, flags=_BIND)
        return
    layer = view.layers[-1 if path == SHARED_MEMORY else 0]
    part = layer / "overlays" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    upper = part / "upper"
    if not upper.exists():
        _start_upper(path, status, upper)
    if upper.is_file():
        _mount(str(upper), target, flags=_BIND)
        return
    # Descriptors stand for the paths, in which a comma or a colon would be read as a separator.
    work = tempfile.mkdtemp(prefix="work-", dir=layer.parent)
    with _opened(path) as lower_link, _opened(str(upper)) as upper_link, _opened(work) as work_link:
        options = f"lowerdir={lower_link},upperdir={upper_link},workdir={work_link},{_OPTIONS}"
        _mount("overlay", target, "overlay", options=options)


def _start_upper(path: str, status: os.stat_result, upper: Path) -> None:
    upper.parent.mkdir(parents=True, exist_ok=True)
    upper.with_name("path").write_bytes(os.fsencode(path))
    if stat.S_ISDIR(status.st_mode):
        upper.mkdir()
    elif status.st_size <= _MOST_MOUNTED_FILE_BYTES:  # Such as a container's /etc/hosts.
        shutil.copyfile(path, upper)
    else:
        raise OSError(errno.EFBIG, "a large file is mounted by itself", path)
    upper.chmod(stat.S_IMODE(status.st_mode))
    os.utime(upper, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextlib.contextmanager
def _opened(path: str) -> Iterator[str]:
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _mount(source: str, target: str, kind: str | None = None, flags: int = 0, options: str | None = None) -> None:
    libc("mount", source, target, kind, flags, options)


def changes_of(view: View) -> Iterator[Change]:
    for note in (note for layer in view.layers for note in layer.glob("overlays/*/path")):
        path, upper = os.fsdecode(note.read_bytes()), note.with_name("upper")
        if upper.is_dir():
            yield from _changes_in(str(upper), path, path, path)
        elif upper.exists() and upper.stat().st_mtime_ns != os.stat(path).st_mtime_ns:
            yield Change("written", path, str(upper))


def _changes_in(upper: str, path: str, origin: str, mount: str) -> Iterator[Change]:
    """`origin` is the real folder that shows through at `path`."""
    for entry in list(os.scandir(upper)):
        inner, real = os.path.join(path, entry.name), os.path.join(origin, entry.name)
        if entry.is_dir(follow_symlinks=False):
            attributes = os.listxattr(entry)
            if "trusted.overlay.opaque" in attributes and os.path.lexists(real):
                yield Change("removed", inner)
            if "trusted.overlay.redirect" in attributes:
                former = os.fsdecode(os.getxattr(entry, "trusted.overlay.redirect"))
                real = os.path.join(mount if former.startswith("/") else origin, former.lstrip("/"))
                yield Change("moved", inner, real)
            yield from _changes_in(entry.path, inner, real, mount)
        elif entry.is_symlink() or entry.is_file():
            yield Change("written", inner, entry.path)
        elif stat.S_ISCHR(entry.stat().st_mode):
            yield Change("removed", inner)
