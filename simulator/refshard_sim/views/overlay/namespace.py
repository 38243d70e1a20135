"""The first rank to arrive builds the view's root in a new mount namespace, and the others join it."""

import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Sequence
from pathlib import Path

from refshard_sim.views.linux import copy_file, libc
from refshard_sim.views.overlay import rootless
from refshard_sim.views.overlay.mounts import BIND, PRIVATE, RECURSIVE, mount, mount_table
from refshard_sim.views.overlay.parts import MOST_COPIED_BYTES, mount_overlay, upper_for
from refshard_sim.views.view import View

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_CAPABILITIES_VERSION = 0x20080522
# A renamed folder is not copied, and nothing is synced to the disk, which could take seconds.
_OPTIONS = "redirect_dir=on,metacopy=off,index=off,volatile"


def enter(view: View, shared: Sequence[str]) -> None:
    """Enter the view by overlay mounts, or raise and stay as before if that is not allowed. Hold the view's lock."""
    directory = os.getcwd()
    if not _join(view, ["mnt"]):
        with open("/proc/thread-self/ns/mnt") as outside:
            libc("unshare", _NEW_MOUNTS)
            try:
                _build_root(view)
            except OSError:
                libc("setns", outside.fileno(), _NEW_MOUNTS)
                os.chdir(directory)
                raise
    _move_in(view, shared, directory)


def enter_rootless(view: View, shared: Sequence[str]) -> None:
    """Enter the view through a user namespace, keeping the user's own ids. The process must have one thread."""
    directory, user, group = os.getcwd(), os.geteuid(), os.getegid()
    mounts = mount_table()
    if not _join(view, ["user", "mnt"]):
        libc("unshare", _NEW_USERS | _NEW_MOUNTS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
        mount("none", "/", flags=RECURSIVE | PRIVATE)
        rootless.build_root(view, mount_table(), directory)
        _keep_real(view, [*map(str, view.scratch), *_sockets()])
    _move_in(view, shared, directory)
    # The namespace's capabilities would let the script write to the user's read-only files.
    libc("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_VERSION, 0)), bytes(24))
    rootless.watch_for_limits(view, mounts)


def _join(view: View, kinds: Sequence[str]) -> bool:
    members = view.folder / "members"
    for line in members.read_text().splitlines() if members.exists() else ():
        pid, number = map(int, line.split())
        with contextlib.ExitStack() as files:
            try:
                namespaces = [files.enter_context(open(f"/proc/{pid}/ns/{kind}")) for kind in kinds]
            except OSError:  # That rank has ended.
                continue
            if os.fstat(namespaces[-1].fileno()).st_ino == number:
                for namespace in namespaces:
                    libc("setns", namespace.fileno(), 0)
                return True
    return False


def _move_in(view: View, shared: Sequence[str], directory: str) -> None:
    _keep_real(view, shared)
    with open(view.folder / "members", "a") as members:
        print(os.getpid(), os.stat("/proc/thread-self/ns/mnt").st_ino, file=members)
    os.chroot(view.folder / "root")
    os.chdir(directory if os.path.isdir(directory) else "/")


def _build_root(view: View) -> None:
    mount("none", "/", flags=RECURSIVE | PRIVATE)
    (view.folder / "root").mkdir(exist_ok=True)
    for found in mount_table():
        target = f"{view.folder}/root{found.path}"
        if found.kind == "autofs":
            raise OSError(errno.ENOTSUP, "file systems are mounted on demand")
        if found.needs_cover:
            _cover(view, found.path, target)
        else:
            mount(found.path, target, flags=BIND | (RECURSIVE if found.path in ("/proc", "/sys") else 0))
    _keep_real(view, [*map(str, view.scratch), *_sockets()])


def _cover(view: View, path: str, target: str) -> None:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        mount_overlay(path, upper_for(view, path), target, _OPTIONS)
    elif not stat.S_ISREG(status.st_mode):
        mount(path, target, flags=BIND)
    elif status.st_size > MOST_COPIED_BYTES:
        raise OSError(errno.EFBIG, "a large file is mounted by itself")
    else:
        if not (upper := upper_for(view, path)).exists():
            copy_file(path, str(upper))
        mount(str(upper), target, flags=BIND)


def _keep_real(view: View, paths: Sequence[str]) -> None:
    for path in filter(os.path.exists, paths):
        target = f"{view.folder}/root{path}"
        if os.path.realpath(target) != target:  # The run has put a link in its way.
            continue
        if os.path.isdir(path):
            os.makedirs(target, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A socket that the run or its server has removed.
            mount(path, target, flags=BIND)


def _sockets() -> list[str]:
    """The paths of servers' sockets. They stay real, since a socket does not answer through an overlay."""
    found = set()
    for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n"):
        path = line.split(None, 7)[-1] if line else ""
        with contextlib.suppress(OSError):
            if path.startswith("/") and stat.S_ISSOCK(os.stat(path).st_mode):
                found.add(os.path.realpath(path))
    return sorted(found)
