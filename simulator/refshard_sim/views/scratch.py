"""Temporary folders that a later run clears if their owner was killed."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "refshard-"
_LOCK = "refshard-scratch.lock"
_REMOVAL_TRIES = 3


class Scratch:
    """A folder that is in use while some process holds the lock in it. The kernel unlocks it when they all die.

    With a `name`, processes that give the same one share the folder, and the last to leave removes it.
    """

    def __init__(self, parent: str | None = None, name: str | None = None) -> None:
        folder = Path(parent or tempfile.gettempdir()).resolve()
        _clear_stale(folder)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
        # Locked before it has its name, so that no one finds it unlocked.
        self._lock = open(self.path / "new.lock", "w+b")  # noqa: SIM115 - held until `remove`
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        os.rename(self.path / "new.lock", self.path / _LOCK)
        self._is_shared = name is not None
        if name is not None:
            self._share(folder / f"{_PREFIX}{name}")

    def _share(self, path: Path) -> None:
        try:
            os.rename(self.path, path)
        except OSError:
            self._lock.close()
            remove_tree(self.path)
            if path.lstat().st_uid != os.geteuid():
                raise
            self._lock = open(path / _LOCK, "r+b")  # noqa: SIM115 - held until `remove`
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        self.path = path

    def remove(self) -> None:
        self._lock.close()
        if self._is_shared:
            _remove_if_unused(self.path)
        else:
            remove_tree(self.path)


def _clear_stale(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It is in use, is gone, or is no scratch folder.
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
            with open(folder / _LOCK, "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(folder)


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
        yield
