"""What every place that holds a checkpoint offers: names, sizes, and stretches of files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

from refshard.errors import UnavailableError
from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, problem
from refshard.text import format_bytes, quoted

BLOCK_BYTES = 2**20
"""Data moves in blocks that stay in the processor's cache between the read, the checksum and the copy."""

MISSING = CheckpointFinding("missing-file", "the file is missing")

ReadInto: TypeAlias = Callable[[int, memoryview], None]
"""Fills a buffer from a position in an open file."""


class ChangedError(UnavailableError):
    """A file is no longer the one that was there when the checkpoint was opened."""

    def __str__(self) -> str:
        return (
            f"{quoted(self.args[0])} has changed or gone since the checkpoint was opened, which is no sign of damage. "
            "Old and new bytes are never mixed: wait until it has been written, and start again."
        )


class Span(NamedTuple):
    """A stretch of a file that is about to be read."""

    file: str
    start: int
    length: int


class Window:
    """A stretch of an open file."""

    def __init__(self, read_into: ReadInto, start: int, length: int) -> None:
        self._read_into, self._start, self.length = read_into, start, length

    def part(self, offset: int, count: int) -> "Window":
        self._check(offset, count)
        return Window(self._read_into, self._start + offset, count)

    def read(self, offset: int, count: int) -> bytes:
        self._check(offset, count)
        buffer = bytearray(count)
        self._read_into(self._start + offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._check(offset, len(buffer))
        self._read_into(self._start + offset, buffer)

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[memoryview]:
        """All its bytes in turn. Each block is overwritten by the next."""
        buffer = memoryview(bytearray(min(size, self.length)))
        for offset in range(0, self.length, size):
            block = buffer[: self.length - offset]
            self.read_into(offset, block)
            yield block

    def _check(self, offset: int, count: int) -> None:
        if not 0 <= offset <= offset + count <= self.length:
            raise problem("bad-record", "the record points outside itself")


class Source(ABC):
    """A folder, on a disk or at a URL. Names come from untrusted metadata, so none may lead out of it.

    What is wrong with a file is a `CheckpointError`. What keeps us from finding out, such as a refused login, is an
    `UnavailableError`. Each file is held to the version that was first seen: a read of another raises `ChangedError`.
    """

    most_listings = 2000
    """How many folders are worth listing in a search for checkpoints."""

    def __init__(self) -> None:
        self._sizes: dict[str, int | CheckpointFinding] = {}
        self._children: list[Source] = []

    @abstractmethod
    def listing(self, usual_names: Sequence[str] = ()) -> list[str]:
        """The names in it, with a slash after each folder's. Where nothing can be listed, the usual ones that exist."""

    @abstractmethod
    def _child(self, folder: str) -> "Source": ...

    @abstractmethod
    def _changed_among(self, names: Collection[str]) -> Iterable[str]:
        """Those of these examined files that a fresh look shows to be gone, or of another version."""

    @abstractmethod
    def _examine(self, name: str) -> int | CheckpointFinding:
        """A file's size, or why it has none."""

    @abstractmethod
    def _open(self, name: str) -> AbstractContextManager[ReadInto]: ...

    def child(self, folder: str) -> "Source":
        """A folder of the listing."""
        self._children.append(child := self._child(folder))
        return child

    def pin(self, names: Collection[str]) -> None:
        """Fix these files' versions now, so that they belong with the metadata that has been read."""
        examined = len(self._sizes)
        earlier = self._present()
        self.look_up(names)
        if len(self._sizes) > examined:
            self._refuse_changes(earlier)

    def confirm_unchanged(self) -> None:
        """Raise if any file has changed since it was first seen, whether it was read before that or not at all."""
        self._refuse_changes(self._present())
        for child in self._children:
            child.confirm_unchanged()

    def _present(self) -> list[str]:
        return [name for name, size in list(self._sizes.items()) if not isinstance(size, CheckpointFinding)]

    def _refuse_changes(self, names: Collection[str]) -> None:
        for name in self._changed_among(names):
            raise ChangedError(name)

    def look_up(self, names: Iterable[str]) -> None:  # noqa: B027
        """A hint that these files' sizes will be asked for."""

    def reading_ahead(self, spans: Iterable[Span]) -> AbstractContextManager[object]:
        """A hint that the block will read these spans, in this order. Inside another such block, it does nothing.

        It can be entered again, to go on where the last block stopped.
        """
        return nullcontext()

    @staticmethod
    def leads_out(name: str) -> bool:
        # Parsing a path is slow, and a checkpoint may have 100,000 files.
        return os.path.isabs(name) or (".." in name and ".." in PurePath(name).parts)

    def _size_or_why_not(self, name: str) -> int | CheckpointFinding:
        if name not in self._sizes:
            cause = "the path leads outside the checkpoint's folder, so it was not opened"
            self._sizes[name] = CheckpointFinding("unsafe-path", cause) if self.leads_out(name) else self._examine(name)
        return self._sizes[name]

    def size(self, name: str) -> int:
        size = self._size_or_why_not(name)
        if isinstance(size, CheckpointFinding):
            raise CheckpointError(size.at(file=name))
        return size

    def size_if_present(self, name: str) -> int:
        """A file's size, or -1 if it cannot be opened."""
        size = self._size_or_why_not(name)
        return -1 if isinstance(size, CheckpointFinding) else size

    def read(self, name: str, limit: int) -> bytes:
        """A whole file of at most `limit` bytes."""
        size = self.size(name)
        if size > limit:
            cause = f"it has {format_bytes(size)}, and we read at most {format_bytes(limit)}"
            raise CheckpointError(CheckpointFinding(UNSUPPORTED, cause, file=name))
        with self.reading_ahead([Span(name, 0, size)]), self.window(name, 0, size) as window:
            return window.read(0, size)

    @contextmanager
    def window(self, name: str, start: int, length: int) -> Iterator[Window]:
        """Open `length` bytes of a file, which must have them."""
        size = self.size(name)
        try:
            if start + length > size:
                raise problem("short-file", f"the file has {size:,} bytes, but this ends at byte {start + length:,}")
            with self._open(name) as read_into:
                yield Window(read_into, start, length)
        except CheckpointError as error:
            raise type(error)(error.finding.at(file=name)) from None
