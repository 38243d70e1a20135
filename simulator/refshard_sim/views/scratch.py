"""Temporary folders that a later run clears if their owner was killed."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from refshard_sim.views.linux import SHARED_MEMORY

_PREFIX = "refshard-"
_LOCK = "refshard-scratch.lock"
_OUTSIDE = "outside"
_REMOVAL_TRIES = 3


class Scratch:
    """A folder that is in use while some process holds the lock in it. The kernel unlocks it when they all die.

    With a `name`, processes that give the same one share the folder, and the last to leave removes it.
    """

    def __init__(self, parent: str | None = None, name: str | None = None) -> None:
        folder = Path(parent or tempfile.gettempdir()).resolve()
        _clear_stale(folder)
        self._is_shared = name is not None
        self._create(folder)
        while name is not None and not self._share(folder / f"{_PREFIX}{name}"):
            self._create(folder)

    def _create(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # Locked before it has its name, so that no one finds it unlocked.
        self._lock = open(self.path / "new.lock", "w+b")  # noqa: SIM115 - held until `remove`
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        os.rename(self.path / "new.lock", self.path / _LOCK)

    def _share(self, path: Path) -> bool:
        """Give our folder that path, or join the one that has it. False if that was being removed just then."""
        own, self.path = self.path, path
        try:
            os.rename(own, path)
            return True
        except OSError as error:
            self._lock.close()
            remove_tree(own)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid != os.geteuid():
                raise PermissionError(errno.EACCES, "Another user owns it", str(path))
            self._lock = open(path / _LOCK, "a+b")  # noqa: SIM115 - held until `remove`
            fcntl.flock(self._lock, fcntl.LOCK_SH)
            if os.fstat(self._lock.fileno()).st_nlink:
                return True
        return False

    def leave(self) -> None:
        """In a fork: leave the folder to the parent."""
        self._lock.close()

    def remove(self) -> None:
        self._lock.close()
        if self._is_shared:
            _remove_if_unused(self.path)
        else:
            _remove_scratch(self.path)


def view_scratch(name: str | None = None) -> list[Scratch]:
    """A view's `scratch`. What a run puts in shared memory stays in memory, since GPUs cannot pin a disk's pages."""
    folders = [Scratch(name=name)]
    if not folders[0].path.is_relative_to(SHARED_MEMORY):
        with contextlib.suppress(OSError):  # Then the run cannot write there either.
            folders.append(Scratch(SHARED_MEMORY, name))
    return folders


def _clear_stale(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It is in use, is gone, or is no scratch folder.
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
            with open(folder / _LOCK, "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_scratch(folder)


def _remove_scratch(folder: Path) -> None:
    for notes in folder.glob(f"views/*/{_OUTSIDE}"):
        remove_outside(notes.parent)
    # The lock goes last, so that a later run finishes a removal that is cut short.
    for name in ("views", "snapshots"):
        remove_tree(folder / name)
    remove_tree(folder)


def note_outside(view_folder: Path, path: str) -> None:
    """Note a link, a socket or a segment of shared memory that a run is about to make outside its layer."""
    with open(view_folder / _OUTSIDE, "ab") as notes:
        notes.write(os.fsencode(path) + b"\0")


def remove_outside(view_folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        for path in map(Path, os.fsdecode((view_folder / _OUTSIDE).read_bytes()).split("\0")[:-1]):
            is_ours = path.is_socket() or (path.is_file() and str(path.parent) == SHARED_MEMORY)
            if path.readlink().is_relative_to(view_folder) if path.is_symlink() else is_ours:
                path.unlink(missing_ok=True)
        (view_folder / _OUTSIDE).unlink()


def remove_tree(folder: Path) -> None:
    """Remove a folder of ours, though a script has made parts of it read-only, or its last process is still dying."""
    for _ in range(_REMOVAL_TRIES):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.lexists(folder):
            return
        for parent, names, _files in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    with contextlib.suppress(OSError):
                        os.chmod(path, stat.S_IRWXU)


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """Keep other processes out of the block."""
    with open(file, "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if a fork has the file open too.
