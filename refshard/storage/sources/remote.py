"""A folder in any file system of fsspec, read by range requests."""

import functools
import hashlib
import posixpath
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, Self, TypeAlias

from refshard.storage.findings import CheckpointFinding
from refshard.storage.sources.connection import Connection, CutShortError, status_of
from refshard.storage.sources.ranges import Fetched
from refshard.storage.sources.read_ahead import ReadAhead, Workers
from refshard.storage.sources.source import MISSING, ChangedError, ReadInto, Source, Span
from refshard.storage.sources.versions import Version
from refshard.text import quoted

Entry: TypeAlias = dict[str, Any]
"""What fsspec says of a file."""


class _ReadingAhead:
    """Inside its blocks, a thread's reads go through its `ReadAhead`. Its workers end when it is dropped."""

    def __init__(self, by_thread: dict[int, ReadAhead], spans: Iterable[Span], fetch: Callable[[Span], bytes]) -> None:
        workers = Workers()
        weakref.finalize(self, workers.close)
        self._by_thread, self._own = by_thread, ReadAhead(spans, functools.partial(workers.submit, fetch))

    def __enter__(self) -> ReadAhead:
        self._thread = threading.get_ident()
        return self._by_thread.setdefault(self._thread, self._own)

    def __exit__(self, *_: object) -> None:
        if self._by_thread.get(self._thread) is self._own:
            del self._by_thread[self._thread]


class RemoteFolder(Source):
    """Sizes and versions come from one listing for each folder, so no file costs a request before it is read."""

    most_listings = 100

    def __init__(self, connection: Connection, root: str) -> None:
        super().__init__()
        self._connection, self._root = connection, root.rstrip("/")
        self._listings: dict[str, dict[str, Entry]] = {}
        self._entries: dict[str, Entry] = {}
        """Each file as it was first seen."""
        self._digests: dict[Span, bytes] = {}
        """Of the ranges for which the store named no version."""
        self._read_aheads: dict[int, ReadAhead] = {}
        """By thread, so that several can read one checkpoint."""

    @classmethod
    def open(cls, connection: Connection, path: str) -> tuple["RemoteFolder", str | None] | None:
        """The folder at `path`, or the folder and name of the file there. None if there is neither."""
        found = connection.ask(_unless_absent, connection.files.info, path.rstrip("/"))
        if found is None or found["type"] == "directory":
            return found and (cls(connection, path), None)
        parent, name = posixpath.split(path.rstrip("/"))
        folder = cls(connection, parent)
        folder._entries[name], folder._sizes[name] = found, found["size"]
        return folder, name

    def listing(self, usual_names: Sequence[str] = ()) -> list[str]:
        return sorted(self._list(""))

    def _child(self, folder: str) -> Self:
        child = type(self)(self._connection, self._path(folder))
        child._listings[""] = self._list(folder.rstrip("/"))
        return child

    def reading_ahead(self, spans: Iterable[Span]) -> "_ReadingAhead":
        return _ReadingAhead(self._read_aheads, spans, self._fetch)

    def pin(self, names: Collection[str]) -> None:
        for name in names:  # The listing that gives their versions is older than the read of the metadata.
            self.size_if_present(name)

    def confirm_unchanged(self) -> None:
        """Ranges that came with no version are fetched again, since nothing else shows that they are of one file."""
        super().confirm_unchanged()
        with closing(Workers()) as workers:
            for request in [workers.submit(self._fetch_again, span) for span in list(self._digests)]:
                request.result()

    def _changed_among(self, names: Collection[str]) -> Iterable[str]:
        self._connection.files.invalidate_cache()
        fresh = type(self)(self._connection, self._root)
        for name in names:
            if posixpath.dirname(posixpath.normpath(name)) in self._listings:
                fresh._examine(name)
            elif found := self._connection.ask(_unless_absent, self._connection.files.info, self._path(name)):
                fresh._entries[name] = found
        return self._differing(names, fresh)

    def _differing(self, names: Collection[str], fresh: "RemoteFolder") -> list[str]:
        return [
            name
            for name in names
            if name not in fresh._entries or self._version(name).differs_from(fresh._version(name))
        ]

    def _version(self, name: str) -> Version:
        return Version.of(self._entries[name], self._entries[name]["size"])

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _list(self, folder: str) -> dict[str, Entry]:
        if folder not in self._listings:
            path = self._path(folder)
            found = self._connection.ask(
                _unless_absent, functools.partial(self._connection.files.ls, detail=True), path
            )
            self._listings[folder] = {
                posixpath.basename(entry["name"].rstrip("/")) + ("/" if entry["type"] == "directory" else ""): dict(
                    entry
                )
                for entry in found or ()
                if entry["name"].rstrip("/") != path
            }
        return self._listings[folder]

    def _examine(self, name: str) -> int | CheckpointFinding:
        folder, base = posixpath.split(posixpath.normpath(name))
        entry = self._list(folder).get(base)
        return MISSING if entry is None else int(self._entries.setdefault(name, entry)["size"])

    def _open(self, name: str) -> AbstractContextManager[ReadInto]:
        return nullcontext(functools.partial(self._read_into, name))

    def _read_into(self, name: str, position: int, buffer: memoryview) -> None:
        with self.reading_ahead([Span(name, position, len(buffer))]) as ahead:
            while len(buffer):
                request = ahead.request_for(Span(name, position, len(buffer)))
                data = memoryview(request.data.result())[position - request.span.start :][: len(buffer)]
                buffer[: len(data)] = data
                buffer, position = buffer[len(data) :], position + len(data)

    def _fetch_again(self, span: Span) -> None:
        self._fetch(span)  # Its bytes are dropped here, so that the finished requests hold none.

    def _fetch(self, span: Span) -> bytes:
        asked_at = time.time()
        data, version = self._connection.ask(self._get_pinned_range, span)
        if span in self._digests or not self._version(span.file).vouches_for(version, asked_at):
            digest = hashlib.sha256(data).digest()
            if self._digests.setdefault(span, digest) != digest:
                raise ChangedError(span.file)
        return data

    def _get_pinned_range(self, span: Span) -> Fetched:
        try:
            fetched = self._get_range(span)
        except Exception as error:
            # It is gone, or now ends before the range starts.
            if not isinstance(error, FileNotFoundError) and status_of(error) not in (404, 410, 416):
                raise
            fetched = None
        if fetched is None or self._version(span.file).differs_from(fetched.version):
            raise ChangedError(span.file)
        if len(fetched.data) != span.length:
            cause = f"{len(fetched.data):,} bytes of {quoted(span.file)} came for a range of {span.length:,}"
            raise CutShortError(f"{cause}, so the answer was cut short")
        return fetched

    def _get_range(self, span: Span) -> Fetched:
        """fsspec does not say which version it read, so that is asked afterwards."""
        files, path = self._connection.files, self._path(posixpath.normpath(span.file))
        # The others open a buffered file, which would read on past the range.
        options = {} if files.async_impl else {"cache_type": "none"}
        data = files.cat_file(path, start=span.start, end=span.start + span.length, **options)
        files.invalidate_cache()
        entry = files.info(path)
        return Fetched(data, Version.of(entry, entry["size"]))


def _unless_absent(function: Callable[[str], Any], path: str) -> Any:
    try:
        return function(path)
    except FileNotFoundError:
        return None
