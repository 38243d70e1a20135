"""A folder on a disk."""

import functools
import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from refshard.errors import RefshardError, UnavailableError
from refshard.storage.findings import CheckpointError, CheckpointFinding, problem
from refshard.storage.sources.source import MISSING, ChangedError, ReadInto, Source


def read_file_into(file: Any, position: int, buffer: memoryview) -> None:
    """The `ReadInto` of an open binary file."""
    try:
        file.seek(position)
        while len(buffer) and (count := file.readinto(buffer)):  # One system call moves at most 2 GiB.
            buffer = buffer[count:]
    except OSError as error:
        raise _unreadable(error) from error
    if len(buffer):
        raise problem("short-file", "the file ends early")


def _unreadable(error: OSError) -> RefshardError:
    if isinstance(error, PermissionError | TimeoutError):
        return UnavailableError(f"a file cannot be read from here, which is no sign of damage: {error}")
    return problem("unreadable-file", f"the file cannot be read: {error.strerror}")


def _version(status: os.stat_result) -> tuple[int, ...]:
    """A writer can set the time of modification back, as `cp -p` does, but not the time of change."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class LocalFolder(Source):
    """Links must stay inside the folder, but for the one `typed` by the user."""

    def __init__(self, path: Path, typed: Path | None = None) -> None:
        super().__init__()
        self.path = Path(os.path.realpath(path))
        self._real_paths: dict[str, str] = {}
        self._versions: dict[str, tuple[int, ...]] = {}
        # A snapshot in Hugging Face's cache is all links into its repository's `blobs`.
        snapshots = [parent for parent in self.path.parents if parent.name == "snapshots"]
        self._allowed = [self.path, *(parent.with_name("blobs") for parent in snapshots[:1])]
        self._allowed += [typed.resolve()] if typed else []

    def listing(self, usual_names: Sequence[str] = ()) -> list[str]:
        return sorted(name + ("/" if os.path.isdir(self.path / name) else "") for name in os.listdir(self.path))

    def _child(self, folder: str) -> "LocalFolder":
        return LocalFolder(self.path / folder)

    def look_up(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(UnavailableError):  # Whoever needs that file is told.
                self.size_if_present(name)

    def _changed_among(self, names: Collection[str]) -> Iterator[str]:
        for name in names:
            try:
                if _version(os.stat(self._real_paths[name])) != self._versions[name]:
                    yield name
            except (FileNotFoundError, NotADirectoryError):
                yield name

    def _examine(self, name: str) -> int | CheckpointFinding:
        plain = os.path.join(self.path, name)
        try:
            # Resolving links is most of the cost of opening thousands of files.
            if os.path.basename(name) == name and stat.S_ISREG((status := os.lstat(plain)).st_mode):
                return self._remember(name, plain, status)
            path = Path(os.path.realpath(self.path / name, strict=True))
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return MISSING
        except (PermissionError, TimeoutError) as error:
            raise _unreadable(error) from error
        except (OSError, ValueError, RecursionError) as error:
            return CheckpointFinding(
                "missing-file", f"the file cannot be found: {getattr(error, 'strerror', None) or error}"
            )
        if not any(path.is_relative_to(root) for root in self._allowed):
            return CheckpointFinding(
                "unsafe-path", "it is a link to outside the folder. If you trust it, copy it with `cp -rL`"
            )
        if not stat.S_ISREG(status.st_mode):
            return CheckpointFinding("missing-file", "it is not a regular file")
        return self._remember(name, str(path), status)

    def _remember(self, name: str, path: str, status: os.stat_result) -> int:
        self._real_paths[name], self._versions[name] = path, _version(status)
        return status.st_size

    @contextmanager
    def _open(self, name: str) -> Iterator[ReadInto]:
        try:
            file = FileIO(self._real_paths[name])
        except (FileNotFoundError, NotADirectoryError):
            raise ChangedError(name) from None
        except OSError as error:
            raise _unreadable(error) from error
        with file:
            yield functools.partial(self._read_into, name, file)

    def _read_into(self, name: str, file: FileIO, position: int, buffer: memoryview) -> None:
        try:
            read_file_into(file, position, buffer)
        except CheckpointError:
            self._refuse_changes([name])
            raise
        if _version(os.fstat(file.fileno())) != self._versions[name]:
            raise ChangedError(name)
