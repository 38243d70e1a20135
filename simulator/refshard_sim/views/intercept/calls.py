"""The answer to each paused call: a result, or None where the kernel may safely make the call itself."""

import ctypes
import errno
import os
import socket
import stat
import struct
import tempfile
from pathlib import Path
from typing import Any

from refshard.errors import UnavailableError
from refshard_sim.views.intercept.directories import Listings, WorkingFolders, status_field
from refshard_sim.views.intercept.layer import Layer, PathNode, require_writable
from refshard_sim.views.intercept.seccomp import EMPTY_PATH, PausedCall
from refshard_sim.views.intercept.table import Syscall
from refshard_sim.views.linux import SHARED_MEMORY, failure, libc
from refshard_sim.views.scratch import note_outside

_WORKING_FOLDER = -100
_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW = 0x100, 0x200, 0x400
_NO_REPLACE = 1
_RESTART = 0x10000000
_MOST_BUFFER_BYTES = 2**16


class SystemCall:
    """A request, with its arguments read as the table describes them."""

    def __init__(self, request: PausedCall, syscall: Syscall, layer: Layer, folders: WorkingFolders) -> None:
        self.request, self.syscall = request, syscall
        self._layer, self._folders = layer, folders
        self._words = list(zip(syscall.arguments, request.arguments))
        self.numbers = [value for word, value in self._words if word == "int"]
        self._flags = next((value for word, value in self._words if word == "flags"), 0)
        self.path = ""
        """The last path that was looked up."""
        self.is_on_descriptor = self.is_absolute = False

    def node(self, which: int = 0, follow: bool | None = None) -> PathNode:
        """What the call's first or second path names."""
        at = [at for at, (word, _) in enumerate(self._words) if word in ("path", "lpath", "fd")][which]
        word, value = self._words[at]
        has_base = at > 0 and self._words[at - 1][0] == "at"
        base = _int32(self._words[at - 1][1]) if has_base else _WORKING_FOLDER
        if word == "fd" or (has_base and not value):
            return self.open_file(_int32(value) if word == "fd" else base)
        path = self.request.text(value)
        if not path and not self._flags & EMPTY_PATH:
            raise failure(errno.ENOENT)
        if not path:
            return self.open_file(base)
        if follow is None:
            follow = word == "path" and not self._flags & _NO_FOLLOW
        return self.look_up(path, follow, base)

    def look_up(self, path: str, follow: bool, base: int = _WORKING_FOLDER) -> PathNode:
        self.is_absolute = path.startswith("/")
        start, is_native = ("", True) if self.is_absolute else self.start(base)
        self.path, wants_folder = os.path.join(start, path), path.endswith("/")
        follow |= wants_folder and self.syscall.action in ("inspect", "open", "alter")
        node = self._layer.find(self.path, follow, self.request.thread)
        if wants_folder and node.kind and not node.is_folder and self.syscall.action != "make_folder":
            raise failure(errno.ENOTDIR)
        node.is_native &= is_native
        return node

    def start(self, base: int = _WORKING_FOLDER) -> tuple[str, bool]:
        """The folder in which a relative path starts, and whether the kernel has the same."""
        if base == _WORKING_FOLDER and (noted := self._folders.of(self.request.thread)):
            return noted, False
        real = self._real_path(base)
        if not real.startswith("/") or (base != _WORKING_FOLDER and os.path.isfile(real)):
            raise failure(errno.ENOTDIR)
        return self._layer.in_view(real), self._layer.in_view(real) == real

    def open_file(self, descriptor: int) -> PathNode:
        self.is_on_descriptor = True
        real = self._real_path(descriptor)
        self.path = self._layer.in_view(real)
        if not real.startswith("/") or (real.endswith(" (deleted)") and not os.path.lexists(real)):
            return PathNode(real, None, stat.S_IFREG, lower=real, is_shared=True, is_native=True)
        node = self._layer.find(self._layer.opened_as.get(real, self.path), False, self.request.thread)
        node.is_native = node.real == real
        return node

    def _real_path(self, descriptor: int) -> str:
        link = "cwd" if descriptor == _WORKING_FOLDER else f"fd/{descriptor}"
        try:
            return os.readlink(f"/proc/{self.request.thread}/{link}")
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def masked(self, mode: int) -> int:
        return mode & 0xFFFF & ~int(status_field(self.request.thread, "Umask"), 8)

    def repeat_on(self, real: str) -> int:
        """Make the same call here, on another file."""
        descriptor = os.open(real, os.O_RDONLY | os.O_NONBLOCK) if self.syscall.arguments[0] == "fd" else -1
        try:
            values = [self._argument(at, real, descriptor) for at in range(len(self._words))]
            result = libc("syscall", self.request.number, *values)
        finally:
            if descriptor >= 0:
                os.close(descriptor)
        for (word, address), value in zip(self._words, values):
            if word.startswith("out:") and value is not None and len(value):
                self.request.write(address, value.raw[:result] if word == "out:?" else value.raw)
        return result

    def _argument(self, at: int, real: str, descriptor: int) -> Any:
        word, value = self._words[at]
        direction, _, size = word.partition(":")
        if not size:
            replaced = {"at": _WORKING_FOLDER, "path": real, "lpath": real, "fd": descriptor}
            return self.request.text(value) if word == "text" else replaced.get(word, value)
        if size == "?":
            size = str(min(self._words[at + 1][1] & 0xFFFFFFFF, _MOST_BUFFER_BYTES))
            self._words[at + 1] = "int", int(size)
        if not value:
            return None
        return self.request.read(value, int(size)) if direction == "in" else ctypes.create_string_buffer(int(size))


class Calls:
    """A method for each action in the table. An `UnavailableError` stops the run."""

    def __init__(self, layer: Layer, view_folder: Path) -> None:
        self._layer, self._view_folder = layer, view_folder
        self.folders, self._listings = WorkingFolders(), Listings(layer)
        self._temporary = {os.path.realpath(tempfile.gettempdir()), "/tmp", SHARED_MEMORY}

    def inspect(self, call: SystemCall) -> int | None:
        node = call.node()
        return None if node.is_native else call.repeat_on(self._readable(node))

    def _readable(self, node: PathNode) -> str:
        """The real path to read.

        A folder that has moved is opened in the layer, where its descriptor tells its path.
        """
        _require(node)
        return self._layer.writable(node) if node.is_folder and node.lower != node.path else node.real

    def create(self, call: SystemCall) -> int | None:
        call.numbers.insert(0, os.O_CREAT | os.O_WRONLY | os.O_TRUNC)
        return self.open(call)

    def open(self, call: SystemCall) -> int | None:
        flags, mode = _int32(call.numbers[0]), call.numbers[1]
        if flags & os.O_PATH:  # Such a descriptor cannot be handed over, but one for reading does as well.
            flags &= os.O_CLOEXEC | os.O_DIRECTORY | os.O_NOFOLLOW
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        node = call.node(follow=not (flags & os.O_NOFOLLOW or is_exclusive))
        is_new = bool(flags & os.O_CREAT and not node.kind)
        is_unnamed = flags & os.O_TMPFILE == os.O_TMPFILE
        is_changed = is_unnamed or (node.kind == stat.S_IFREG and flags & (os.O_ACCMODE | os.O_TRUNC))
        if node.is_native and (node.is_shared or not (is_new or is_changed)):
            self._layer.opened_as.pop(node.path, None)
            if is_new and os.path.dirname(node.path) == SHARED_MEMORY:  # A rank that is killed would leave it there.
                note_outside(self._view_folder, node.path)
            return None
        if is_new and call.path.endswith("/"):
            raise failure(errno.EISDIR)
        if is_new or is_exclusive:
            with self._layer.creating(node) as real:
                return call.request.give(os.open(real, flags, call.masked(mode)), flags)
        if node.kind == stat.S_IFIFO and flags & (os.O_ACCMODE | os.O_NONBLOCK) in (os.O_RDONLY, os.O_WRONLY):
            self._expose(node, "open the named pipe", call)
            return None
        real = self._for_writing(node, not flags & os.O_TRUNC) if is_changed else self._readable(node)
        if real == node.lower and not node.is_folder:
            self._layer.opened_as[real] = node.path
        return call.request.give(os.open(real, flags, call.masked(mode) if is_unnamed else 0), flags)

    def _for_writing(self, node: PathNode, with_data: bool) -> str:
        require_writable(_require(node).real)
        return self._layer.writable(node, with_data)

    def truncate(self, call: SystemCall) -> int | None:
        return call.repeat_on(self._for_writing(call.node(), with_data=call.numbers[0] > 0))

    def alter(self, call: SystemCall) -> int | None:
        node = _require(call.node())
        if node.is_native and (node.is_shared or node.real == node.upper):
            return None
        if node.is_shared:
            return call.repeat_on(node.real)
        if node.is_folder and node.lower == node.path:  # It is always read where it really is.
            return 0
        return call.repeat_on(self._layer.writable(node))

    def make_folder(self, call: SystemCall) -> int:
        with self._layer.creating(call.node()) as real:
            os.mkdir(real, call.masked(call.numbers[0]))
        return 0

    def make_node(self, call: SystemCall) -> int:
        with self._layer.creating(call.node()) as real:
            os.mknod(real, call.masked(call.numbers[0]), call.numbers[1] & 0xFFFFFFFF)
        return 0

    def make_symlink(self, call: SystemCall) -> int:
        with self._layer.creating(call.node()) as real:
            os.symlink(call.request.text(call.request.arguments[0]), real)
        return 0

    def link(self, call: SystemCall) -> int:
        follow = bool(call.numbers and call.numbers[0] & _FOLLOW)
        source = _require(call.node(0, follow))
        if call.node(1).kind:
            raise failure(errno.EEXIST)
        if source.is_shared != call.node(1).is_shared and not source.real.startswith("/proc/"):
            raise failure(errno.EXDEV)
        existing = self._layer.writable(source)
        with self._layer.creating(call.node(1)) as real:
            libc("linkat", _WORKING_FOLDER, existing, _WORKING_FOLDER, real, _FOLLOW if follow else 0)
        return 0

    def rename(self, call: SystemCall) -> int:
        source, target, flags = call.node(0), call.node(1), _int32(call.numbers[0]) if call.numbers else 0
        if flags & ~_NO_REPLACE:  # As on a file system that cannot swap two names.
            raise failure(errno.EINVAL)
        if flags and source.kind and target.kind:
            raise failure(errno.EEXIST)
        self._layer.rename(source, target)
        return 0

    def remove(self, call: SystemCall) -> int:
        self._layer.remove(call.node(), is_folder=bool(call.numbers and call.numbers[0] & _REMOVE_FOLDER))
        return 0

    def remove_folder(self, call: SystemCall) -> int:
        self._layer.remove(call.node(), is_folder=True)
        return 0

    def list_folder(self, call: SystemCall) -> int | None:
        descriptor, address, size = call.numbers
        folder = call.open_file(_int32(descriptor))
        if not folder.kind:
            return 0
        if not folder.is_folder or folder.upper is None:
            return None
        return self._listings.read(call.request, folder, _int32(descriptor), address, size & 0xFFFFFFFF)

    def change_folder(self, call: SystemCall) -> int | None:
        node = _require(call.node())
        if not node.is_folder:
            raise failure(errno.ENOTDIR)
        is_native = node.is_native or call.is_on_descriptor
        self.folders.change(call.request.thread, None if is_native else node.path or "/")
        return None if is_native else 0

    def name_folder(self, call: SystemCall) -> int | None:
        path, is_native = call.start()
        if is_native:
            return None
        name = os.fsencode(path) + b"\0"
        if len(name) > call.numbers[1]:
            raise failure(errno.ERANGE)
        call.request.write(call.numbers[0], name)
        return len(name)

    def execute(self, call: SystemCall) -> None:
        node = _require(call.node())
        if not node.is_native and not call.is_on_descriptor:
            if node.is_folder or not os.access(node.real, os.X_OK):
                raise failure(errno.EACCES)
            self._expose(node, "run the program", call)

    def bind(self, call: SystemCall) -> None:
        address = call.request.read(call.request.arguments[1], min(call.numbers[1] & 0xFFFFFFFF, 128))
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if not path or struct.unpack_from("H", address)[0] != socket.AF_UNIX:
            return
        node = call.look_up(path, follow=False)
        if node.kind:
            raise failure(errno.EADDRINUSE)
        if node.is_native and not node.is_shared and os.path.dirname(node.path) in self._temporary:
            note_outside(self._view_folder, node.path)
            self._layer.shared.add(node.path)
        elif not (node.is_native and node.is_shared):
            self._expose(node, "listen at", call)

    def _expose(self, node: PathNode, verb: str, call: SystemCall) -> None:
        """Let the kernel reach a path in the layer, for a call that only the kernel can make.

        That is harmless inside a folder from `mkdtemp`: no one else has its name, so a real link can stand for it.
        """
        top = node
        while top.parent and top.parent.lower is None:
            top = top.parent
        if call.is_absolute and top.upper and top.is_folder and os.path.dirname(top.path) in self._temporary:
            if not os.path.lexists(top.path) and stat.S_IMODE(os.stat(top.upper).st_mode) == stat.S_IRWXU:
                note_outside(self._view_folder, top.path)
                os.symlink(top.upper, top.path)
            if os.path.realpath(call.path) == top.upper + node.path.removeprefix(top.path):
                return
        raise UnavailableError(
            f"The script tried to {verb} {node.path!r}, which cannot be done in a private view of your files "
            "without the right to mount. The run was stopped, and your files are as they were. Have the script do "
            "that by an absolute path in a folder from tempfile.mkdtemp(), or run refshard as root with CAP_SYS_ADMIN."
        )

    def keep_waiting(self, call: SystemCall) -> None:
        """Add SA_RESTART to a handler of SIGCHLD, which DataLoaders set, so that no paused call fails with EINTR."""
        if action := call.numbers[1]:
            (flags,) = struct.unpack("Q", call.request.read(action + 8, 8))
            call.request.write(action + 8, struct.pack("Q", flags | _RESTART))


def _require(node: PathNode) -> PathNode:
    if not node.kind:
        raise failure(errno.ENOENT)
    return node


def _int32(value: int) -> int:
    """The int in a register, whose upper half may hold anything."""
    return ctypes.c_int32(value).value
