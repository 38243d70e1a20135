"""What an answer to a range request must look like before its bytes are taken for the file's."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from refshard.storage.sources.connection import AnswerError
from refshard.storage.sources.source import Span
from refshard.storage.sources.versions import Version
from refshard.text import quoted

_PAGE_STARTS = b"<!doctyp", b"<html", b"<?xml"


class Fetched(NamedTuple):
    """A range's bytes, and the version of the file that they came from."""

    data: bytes
    version: Version


def range_headers(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span.start}-{span.start + span.length - 1}", "Accept-Encoding": "identity"}


def web_page_cause(name: str) -> str:
    return f"the server sends a web page for {quoted(name)}, as it would to ask for a login"


def checked_range(span: Span, size: int, status: int, headers: Mapping[str, str], body: bytes) -> Fetched:
    """The bytes of `span` in an HTTP answer, for a file of `size` bytes. `body` need go no further than the span."""
    if status not in (200, 206):
        raise AnswerError(f"the server answers {status} for {quoted(span.file)}", status, headers)
    sent = re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+|\*)", headers.get("Content-Range", "").strip())
    is_page = headers.get("Content-Type", "").lower().startswith(("text/html", "application/xhtml"))
    if is_page or (not sent and body[:256].lstrip().lower().startswith(_PAGE_STARTS)):
        raise AnswerError(web_page_cause(span.file))
    if sent and int(sent[1]) == span.start:
        return Fetched(body[: span.length], Version.of(headers, None if sent[2] == "*" else int(sent[2])))
    if not sent and span.start == 0 and headers.get("Content-Length") == str(size):
        return Fetched(body[: span.length], Version.of(headers, size))
    raise AnswerError(
        f"the server sends something other than the range of {quoted(span.file)} that was asked for. "
        "It wants a login, or does not answer range requests"
    )
