"""The real files with a run's changes on top.

The layer is a tree that mirrors the view's paths. All its state is on disk, so that the supervisors of several ranks
share it and a copy of it is a snapshot:

    a file or a link             what the run wrote
    a link to _REMOVED           the real entry of this name is hidden
    a link to _MOVED + path      a real file that the run has renamed, without a copy
    a folder with an _ORIGIN     the real folder that this link names shows through
    a folder without             only its own entries
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from refshard_sim.views.linux import SHARED_MEMORY, copy_file, failure
from refshard_sim.views.view import Change

_ORIGIN = ".refshard-origin"
_REMOVED, _MOVED = "\x01removed", "\x01moved:"
_MOST_LINKS = 40
# Torch's batches, semaphores, and NCCL's and CUDA's buffers, all under names that are drawn at random.
_SHARED_SEGMENT = re.compile(r"torch_\d+_\d+(_\d+)?|sem\..+|nccl-\w{6}|cuda\.shm\..+")
_LINK_TO_OPEN_FILE = re.compile(r"/proc/\d+(/task/\d+)?/(fd/\d+|cwd|root|exe)")


@dataclass(slots=True)
class PathNode:
    """What a path names in the view. The root's path is empty."""

    path: str
    parent: "PathNode | None"
    kind: int = 0
    """`stat.S_IFDIR` or its like, or 0 if there is nothing."""
    upper: str | None = None
    """Its entry in the layer, which may be one of the marks."""
    lower: str | None = None
    """The real file or folder that shows here."""
    is_shared: bool = False
    """Whether writes go to `lower` itself."""
    is_native: bool = False
    """Whether the kernel, left to look the path up by itself, would come to the same."""

    @property
    def real(self) -> str:
        """Where to read it. A folder that is in its place keeps its inode, which `rm -r` checks."""
        if self.kind == stat.S_IFDIR and self.upper and self.lower != self.path:
            return self.upper
        return (self.upper if self.lower is None else self.lower) or "/"

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR


class Layer:
    """Looks paths up in a view, and changes it. Errors are those of the system call."""

    def __init__(self, folder: Path, shared: Iterable[str]) -> None:
        self._folder, self._root = folder, str(folder / "tree")
        self.shared = {"/proc", "/sys", "/dev", *shared}
        self.opened_as: dict[str, str] = {}
        """The view's path for each real file that was last opened under another name."""
        self._real_folders: set[str] = set()
        os.makedirs(self._root, exist_ok=True)

    def in_view(self, real: str) -> str:
        """The view's name for the real path of an open file."""
        return real[len(self._root) :] if real.startswith(self._root + "/") else real

    def find(self, path: str, follow: bool, thread: int) -> PathNode:
        """Look up an absolute path for a thread. Only its last part may be missing."""
        node = root = PathNode("", None, stat.S_IFDIR, self._root, "", is_native=True)
        names, links, is_native = [name for name in reversed(path.split("/")) if name], 0, True
        while names:
            if not node.is_folder:
                raise failure(errno.ENOTDIR if node.kind else errno.ENOENT)
            name = names.pop()
            if name in (".", ".."):
                node = node if name == "." else node.parent or root
                continue
            parent, node = node, self._child(node, name, thread)
            is_native &= node.upper is None or node.lower == node.path
            if node.kind == stat.S_IFLNK and (names or follow) and (target := self._target(node)) is not None:
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                is_native &= target == self.in_view(target) or not node.is_shared
                names += [name for name in reversed(self.in_view(target).split("/")) if name]
                node = root if target.startswith("/") else parent
        node.is_native = is_native
        return node

    def _child(self, parent: PathNode, name: str, thread: int) -> PathNode:
        node = PathNode(f"{parent.path}/{name}", parent)
        if parent.upper and self._read_upper(node, f"{parent.upper}/{name}"):
            node.is_shared = node.lower == node.path and node.path in self.shared
        elif parent.lower is not None:
            is_own_process = parent.path == "/proc" and name in ("self", "thread-self")
            node.lower = f"{parent.lower}/{thread if is_own_process else name}"
            node.is_shared = (
                (parent.is_shared and node.path != SHARED_MEMORY)
                or node.lower in self.shared
                or (parent.lower == SHARED_MEMORY and bool(_SHARED_SEGMENT.fullmatch(name)))
            )
            node.kind = stat.S_IFDIR if node.lower in self._real_folders else _kind(node.lower)
            if node.is_folder and not node.is_shared:
                self._real_folders.add(node.lower)
        return node

    def _read_upper(self, node: PathNode, upper: str) -> bool:
        node.kind = _kind(upper)
        if not node.kind:
            return False
        node.upper = upper
        if node.is_folder:
            node.lower = _origin(upper)
        elif node.kind == stat.S_IFLNK:
            target = os.readlink(upper)
            if target == _REMOVED:
                node.kind = 0
            elif target.startswith(_MOVED):
                node.lower = target.removeprefix(_MOVED)
                node.kind = _kind(node.lower)
        return True

    def _target(self, link: PathNode) -> str | None:
        """Where a link points.

        None for one in /proc to a pipe, a deleted file, or one that is open for writing already.
        """
        target = os.readlink(link.real)
        if link.is_shared and _LINK_TO_OPEN_FILE.fullmatch(link.real):
            is_written = "/fd/" in link.real and os.lstat(link.real).st_mode & stat.S_IWUSR
            if is_written or not target.startswith("/") or not os.path.lexists(target):
                return None
        return target

    def entries(self, folder: PathNode) -> dict[str, tuple[int, int]]:
        """Each name's inode and kind, with the real ones in their real order."""
        found = {} if folder.lower is None else _entries(folder.lower or "/")
        for name, (inode, _) in _entries(folder.upper).items() if folder.upper else ():
            child = self._child(folder, name, 0)
            if child.kind and name != _ORIGIN:
                found[name] = found.get(name, (inode,))[0] if child.is_folder else inode, child.kind
            else:
                found.pop(name, None)
        return found

    def writable(self, node: PathNode, with_data: bool = True) -> str:
        """The real path at which to change something that exists, which is copied into the layer if need be."""
        if node.is_shared:
            return node.real
        if node.upper and (node.is_folder or node.lower is None):
            return node.upper
        assert node.parent
        assert node.lower
        self._mirror(node.parent)
        upper = self._root + node.path
        if node.is_folder:
            return self._mirror(node)
        with tempfile.TemporaryDirectory(dir=self._folder.parent) as staging:
            copy_file(node.lower, f"{staging}/copy", with_data)
            os.rename(f"{staging}/copy", upper)
        node.upper, node.lower = upper, None
        return upper

    def _mirror(self, folder: PathNode) -> str:
        if folder.upper is None:
            assert folder.parent
            assert folder.lower
            self._mirror(folder.parent)
            staging, status = tempfile.mkdtemp(dir=self._folder.parent), os.stat(folder.lower)
            os.symlink(folder.lower, f"{staging}/{_ORIGIN}")
            os.chmod(staging, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
            os.utime(staging, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.rename(staging, self._root + folder.path)
            folder.upper = self._root + folder.path
        return folder.upper

    @contextlib.contextmanager
    def creating(self, node: PathNode) -> Iterator[str]:
        """The real path at which to make something new."""
        if node.kind:
            raise failure(errno.EEXIST)
        if node.is_shared:
            yield node.real
            return
        upper = self._entry_for(node)
        if node.upper:
            os.unlink(upper)
        try:
            yield upper
        finally:
            self._hide_real(node)

    def _entry_for(self, node: PathNode) -> str:
        """Where the layer has the node, or would. The user must be free to change the real folder."""
        if node.parent is None:
            raise failure(errno.EBUSY)
        if node.parent.lower is not None:
            require_writable(node.parent.lower or "/")
        self._mirror(node.parent)
        return self._root + node.path

    def _hide_real(self, node: PathNode) -> None:
        folder, upper = node.parent and node.parent.lower, self._root + node.path
        if folder is not None and not _kind(upper) and _kind(f"{folder}/{os.path.basename(upper)}"):
            os.symlink(_REMOVED, upper)

    def remove(self, node: PathNode, is_folder: bool) -> None:
        if node.is_shared:
            (os.rmdir if is_folder else os.unlink)(node.real)
            return
        self._require_removable(node, is_folder)
        upper = self._entry_for(node)
        if node.upper:
            _remove_entry(upper)
        self._hide_real(node)

    def _require_removable(self, node: PathNode, is_folder: bool) -> None:
        if not node.kind:
            raise failure(errno.ENOENT)
        if node.is_folder != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.entries(node):
            raise failure(errno.ENOTEMPTY)

    def rename(self, source: PathNode, target: PathNode) -> None:
        if not source.kind:
            raise failure(errno.ENOENT)
        if source.is_shared != target.is_shared:
            raise failure(errno.EXDEV)
        if source.is_shared:
            os.rename(source.real, target.real)
        elif source.path != target.path:
            if target.path.startswith(source.path + "/"):
                raise failure(errno.EINVAL)
            if source.path.startswith(target.path + "/"):
                raise failure(errno.ENOTEMPTY)
            if target.kind:
                self._require_removable(target, source.is_folder)
            self._move(source, target)

    def _move(self, source: PathNode, target: PathNode) -> None:
        old = self._entry_for(source)
        # The two were looked up apart, so the target has not heard of the folders that were mirrored just now.
        target = self.find(target.path, follow=False, thread=0)
        new = self._entry_for(target)
        if source.is_folder:
            self._mirror(source)
            if target.upper:
                _remove_entry(new)
        elif source.upper is None:
            os.symlink(f"{_MOVED}{source.lower}", old)
        try:
            os.rename(old, new)
        finally:
            self._hide_real(source)
            self._hide_real(target)


def require_writable(real: str) -> None:
    if not os.access(real, os.W_OK):
        raise failure(errno.EROFS if os.statvfs(real).f_flag & os.ST_RDONLY else errno.EACCES)


def _kind(real: str) -> int:
    try:
        return stat.S_IFMT(os.lstat(real).st_mode)
    except FileNotFoundError:
        return 0


def _origin(upper: str) -> str | None:
    try:
        return os.readlink(f"{upper}/{_ORIGIN}")
    except (FileNotFoundError, PermissionError):
        return None


def _entries(folder: str) -> dict[str, tuple[int, int]]:
    def kind(entry: os.DirEntry[str]) -> int:
        if entry.is_file(follow_symlinks=False):
            return stat.S_IFREG
        return stat.S_IFDIR if entry.is_dir(follow_symlinks=False) else _kind(entry.path)

    with os.scandir(folder) as entries:
        return {entry.name: (entry.inode(), kind(entry)) for entry in entries}


def _remove_entry(upper: str) -> None:
    """Remove an entry of the layer. A folder that is empty in the view may still hold marks there."""
    if _kind(upper) == stat.S_IFDIR:
        os.chmod(upper, stat.S_IRWXU)
        shutil.rmtree(upper)
    else:
        os.unlink(upper)


def changes_in(folder: Path) -> Iterator[Change]:
    if (folder / "tree").exists():
        yield from _changes(str(folder / "tree"), "", "")


def _changes(upper: str, path: str, origin: str | None) -> Iterator[Change]:
    for entry in [entry for entry in os.scandir(upper) if entry.name != _ORIGIN]:
        inner, real = f"{path}/{entry.name}", None if origin is None else f"{origin}/{entry.name}"
        target = os.readlink(entry) if entry.is_symlink() else ""
        if entry.is_dir(follow_symlinks=False):
            shown = _origin(entry.path)
            if shown is not None and shown != real:
                yield Change("moved", inner, shown)
            elif shown is None and real and os.path.lexists(real):
                yield Change("removed", inner)
            yield from _changes(entry.path, inner, shown)
        elif target == _REMOVED:
            yield Change("removed", inner)
        elif target.startswith(_MOVED):
            yield Change("moved", inner, target.removeprefix(_MOVED))
        elif target or entry.is_file():
            yield Change("written", inner, entry.path)
