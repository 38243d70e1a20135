"""A folder on a web server, which may list its files wholly, in part or not at all."""

import posixpath
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from refshard.errors import UnavailableError
from refshard.storage.findings import CheckpointFinding
from refshard.storage.sources.connection import Connection, status_of
from refshard.storage.sources.ranges import Fetched, checked_range, range_headers, web_page_cause
from refshard.storage.sources.read_ahead import Workers
from refshard.storage.sources.remote import RemoteFolder
from refshard.storage.sources.source import MISSING, Source, Span
from refshard.text import quoted

_NO_INDEX_PAGE = {*range(400, 500), 501} - {408, 429}


class _RefusedError(UnavailableError):
    """The server will not show a file. Many say the same of one that is not there."""


class WebFolder(RemoteFolder):
    """Each size costs a request. The query of the folder's URL, such as a signature, goes with every request."""

    def __init__(self, connection: Connection, root: str) -> None:
        super().__init__(connection, root)
        self._url = urlsplit(root)

    @classmethod
    def open(cls, connection: Connection, path: str) -> tuple[Self, str | None]:
        url = urlsplit(path)
        parent, name = posixpath.split(url.path)
        folder, name = cls(connection, urlunsplit(url._replace(path=parent))), unquote(name)
        if not name:
            return folder, None
        try:
            is_file = folder.size_if_present(name) >= 0
        except _RefusedError:
            is_file = False
        return (folder, name) if is_file else (cls(connection, path), None)

    def listing(self, usual_names: Sequence[str] = ()) -> list[str]:
        names, refusal = set(self._connection.ask(self._links)), None
        self.look_up(usual_names)
        for name in usual_names:
            try:
                if self.size_if_present(name) >= 0:
                    names.add("".join(name.partition("/")[:2]))
            except _RefusedError as error:
                refusal = refusal or error
        if refusal and not names:
            raise refusal
        return sorted(names)

    def _child(self, folder: str) -> Self:
        return type(self)(self._connection, self._path(folder))

    def look_up(self, names: Iterable[str]) -> None:
        asked = [name for name in names if name not in self._sizes and not self.leads_out(name)]
        with closing(Workers()) as workers:
            for name, request in [(name, workers.submit(self._examine, name)) for name in asked]:
                with suppress(_RefusedError):
                    self._sizes[name] = request.result()

    def pin(self, names: Collection[str]) -> None:
        Source.pin(self, names)  # No listing gives the versions.

    def _changed_among(self, names: Collection[str]) -> Iterable[str]:
        fresh = type(self)(self._connection, self._root)
        fresh.look_up(names)
        for name in names:
            fresh.size_if_present(name)  # A refusal is no change, and is raised as what it is.
        return self._differing(names, fresh)

    def _path(self, name: str) -> str:
        return urlunsplit(self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(name, errors='replace')}"))

    def _links(self) -> list[str]:
        """The names on the folder's index page, if it has one."""
        root = self._path("").partition("?")[0]
        try:
            links = self._connection.files.ls(self._path(""), detail=False)
        except Exception as error:
            if isinstance(error, FileNotFoundError) or status_of(error) in _NO_INDEX_PAGE:
                return []
            raise
        names = [unquote(link.removeprefix(root)) for link in links if link.startswith(root) and "?" not in link]
        return [name for name in names if name.strip("./") and "/" not in name[:-1]]

    def _examine(self, name: str) -> int | CheckpointFinding:
        return self._connection.ask(self._head, name)

    def _head(self, name: str) -> int | CheckpointFinding:
        try:
            found = self._connection.files.info(self._path(name))
        except FileNotFoundError as wrapped:  # fsspec wraps every failure in this, a refused connection too.
            error, status = wrapped.__cause__, status_of(wrapped)
            if error is None or status in (404, 410):
                return MISSING
            if status in (401, 403):
                raise self._refusal(f"the server answers {status} for {quoted(name)}") from None
            raise error from error.__cause__
        if found.get("mimetype") == "text/html":
            raise self._refusal(web_page_cause(name))
        if found["size"] is None:
            raise self._connection.failure(f"the server does not give the size of {quoted(name)}")
        return int(self._entries.setdefault(name, found)["size"])

    def _refusal(self, cause: str) -> UnavailableError:
        return self._connection.failure(cause, _RefusedError)

    def _get_range(self, span: Span) -> Fetched:
        from fsspec.asyn import sync

        answer = sync(self._connection.files.loop, self._request_range, span)
        return checked_range(span, self.size(span.file), *answer)

    async def _request_range(self, span: Span) -> tuple[int, Any, bytes]:
        """An answer's status, headers and body. fsspec's own reads give the body alone, whatever it is."""
        files = self._connection.files
        options = files.kwargs | {"headers": {**files.kwargs.get("headers", {}), **range_headers(span)}}
        session = await files.set_session()
        async with session.get(files.encode_url(self._path(span.file)), **options) as answer:
            parts, room = [], span.length + 1  # A server that ignores ranges would send the whole file.
            while room and (part := await answer.content.read(room)):
                parts.append(part)
                room -= len(part)
            return answer.status, answer.headers, b"".join(parts)
