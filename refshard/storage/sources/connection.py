"""Asking a store: how long to wait, what to ask again, and how a failure is told."""

import random
import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import closing
from time import monotonic, sleep
from typing import Any, TypeVar

from refshard.errors import RefshardError, UnavailableError
from refshard.storage.sources.read_ahead import Workers
from refshard.text import shown_url, without_secrets

T = TypeVar("T")

PAUSES = 0.25, 0.5, 1.0, 2.0, 4.0, 8.0
"""The most seconds before each further try. Each is cut by up to half, so that requests do not return together."""

# By name, since each client has its own classes and any may be absent: aiohttp, httpx, requests, botocore, builtins.
_BROKEN_CONNECTIONS = {
    "ClientConnectionError", "ClientPayloadError", "TransportError", "ChunkedEncodingError", "HTTPClientError",
    "IncompleteReadError", "ConnectionError", "TimeoutError",
}  # fmt: skip
_NEVER_CONNECTED = {"ClientConnectorError", "ConnectError", "EndpointConnectionError", "ConnectionRefusedError"}
_TRANSIENT_S3_CODES = "RequestTimeout", "SlowDown"


class AnswerError(Exception):
    """An answer that is not the one asked for. Its text is for the user."""

    def __init__(self, cause: str, status: int = 0, headers: Any = None) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers


class CutShortError(AnswerError, ConnectionError):
    """Fewer bytes came than the range has."""


class _SilenceError(AnswerError, TimeoutError):
    """No answer came in time."""


class Connection:
    """An fsspec file system, and the seconds to wait for any one of its answers."""

    def __init__(self, url: str, timeout: float) -> None:
        self.files: Any = None
        self.url, self.timeout = url, timeout
        self.has_answered = False
        """Until it has, a host that cannot be reached is more likely misspelt than busy."""

    def ask(self, function: Callable[..., T], *args: object) -> T:
        """A request's result, after as many tries as it is worth. A failure tells nothing about the checkpoint."""
        deadline, tries = monotonic() + self.timeout, 0
        while True:
            tries += 1
            try:
                result = self._try_once(function, args)
            except RefshardError:
                raise
            except Exception as error:
                pause, cause = self._pause_after(error, tries, deadline), _describe(error)
            else:
                self.has_answered |= self.files is not None
                return result
            if pause is None:  # Raised out here, so that no traceback shows the client's error with its whole URL.
                raise self.failure(cause if tries == 1 else f"{cause} (tried {tries} times)")
            sleep(pause)

    def failure(self, cause: str, kind: type[UnavailableError] = UnavailableError) -> UnavailableError:
        return kind(f"{shown_url(self.url)!r} could not be read, which is no sign of damage: {self._safe(cause)}")

    def _safe(self, cause: str) -> str:
        safe = without_secrets(cause, [self.url])
        return safe if len(safe) <= 400 else f"{safe[:400]}..."

    def _try_once(self, function: Callable[..., T], args: tuple[object, ...]) -> T:
        with closing(Workers()) as workers:
            request = workers.submit(function, *args)
            if not wait([request], self.timeout).done:
                raise _SilenceError(
                    f"no answer came in {self.timeout:g} seconds. Try again, or allow more with --timeout"
                )
            return request.result()

    def _pause_after(self, error: Exception, tries: int, deadline: float) -> float | None:
        """The seconds to wait before the next try, or None if there is to be none."""
        if tries > len(PAUSES) or not self._is_transient(error):
            return None
        # Most clients try again by themselves, so the time that has passed limits our tries as well as their count.
        if tries > 1 and monotonic() > deadline:
            return None
        pause = max(PAUSES[tries - 1] * random.uniform(0.5, 1), _retry_after(error))
        return min(pause, self.timeout)

    def _is_transient(self, error: Exception) -> bool:
        """What S3, Google Cloud Storage and the Hub say to try again: 408, 429, 5xx, timeouts and disconnects."""
        if status := status_of(error):
            is_busy = status in (408, 429) or (status >= 500 and status not in (501, 505))
            return is_busy or any(_s3_code(link) in _TRANSIENT_S3_CODES for link in _chain(error))
        if any(isinstance(link, ssl.SSLCertVerificationError) for link in _chain(error)):
            return False
        kinds = {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}
        return self.has_answered if kinds & _NEVER_CONNECTED else bool(kinds & _BROKEN_CONNECTIONS)


def status_of(error: BaseException) -> int:
    """The HTTP status behind any client's error, or 0."""
    for link in _chain(error):
        response = getattr(link, "response", None)
        of_s3 = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        for status in (of_s3, getattr(response, "status_code", None), vars(link).get("status"), vars(link).get("code")):
            if isinstance(status, int) and status >= 300:
                return status
    return 0


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _s3_code(error: BaseException) -> object:
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _retry_after(error: Exception) -> float:
    for link in _chain(error):
        headers = getattr(link, "headers", None) or getattr(getattr(link, "response", None), "headers", None) or {}
        if (seconds := headers.get("Retry-After", "")).isdecimal():
            return float(seconds)
    return 0.0


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, AnswerError) else f"{type(error).__name__}: {error}"
