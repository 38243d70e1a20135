"""Overlapping range requests. Far from the data, a read costs the wait for each request, not the bytes."""

import itertools
import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from refshard.storage.sources.source import Span

T = TypeVar("T")

THREADS = 16
REQUEST_BYTES = 4 * 2**20
BATCH_BYTES = 8 * 2**20
BATCHES = 5
"""Batches held or under way at once, which bounds the memory."""
_BATCH_SPANS = 1024
_SPANS_IN_SIGHT = 4096


class Workers:
    """A pool of daemon threads. `ThreadPoolExecutor` would wait at exit for a request that never returns."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._jobs, self._threads, self._is_closed = queue.SimpleQueue(), 0, False

    def submit(self, function: Callable[..., T], *args: object) -> "Future[T]":
        future: Future[T] = Future()
        self._jobs.put((future, function, args))
        if self._threads < THREADS:
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def close(self) -> None:
        """Drop the jobs that have not started."""
        self._is_closed = True
        for _ in range(self._threads):
            self._jobs.put(None)

    def _work(self) -> None:
        # Commands die quietly of a closed pipe, as `| head` wants. A closed socket must raise instead, here and in
        # the threads that a client starts from here.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        while (job := self._jobs.get()) and not self._is_closed:
            self._run(*job)
            del job  # An idle thread must not keep its last result alive.

    @staticmethod
    def _run(future: "Future[T]", function: Callable[..., T], args: tuple[Any, ...]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)


class RangeRequest(NamedTuple):
    span: Span
    data: "Future[bytes]"


class ReadAhead:
    """Fetches spans before they are read, a batch at a time. Neighbours in one batch become one request.

    A read from one batch drops those before it. A read that was not announced is still served, by its own request.
    """

    def __init__(self, spans: Iterable[Span], start: Callable[[Span], "Future[bytes]"]) -> None:
        self._spans, self._start = itertools.chain.from_iterable(map(_cut, spans)), start
        self._in_sight: deque[Span] = deque()
        self._batches: deque[dict[str, list[RangeRequest]]] = deque()

    def request_for(self, wanted: Span) -> RangeRequest:
        """A request that holds the first byte of `wanted`."""
        self._advance(0)
        if (found := self._find(wanted)) is None and self._skip_to(wanted):
            found = self._find(wanted)
        if found is None:
            span = wanted._replace(length=min(wanted.length, BATCH_BYTES))
            return RangeRequest(span, self._start(span))
        return found

    def _find(self, wanted: Span) -> RangeRequest | None:
        for position, batch in enumerate(self._batches):
            for request in batch.get(wanted.file, ()):
                if _holds(request.span, wanted):
                    self._advance(position)
                    return request
        return None

    def _skip_to(self, wanted: Span) -> bool:
        """Catch up with a reader that has passed over some spans, as it does the rest of a damaged record."""
        passed = next((number for number, span in enumerate(self._in_sight) if _holds(span, wanted)), None)
        if passed is not None:
            self._in_sight = deque(itertools.islice(self._in_sight, passed, None))
            self._advance(len(self._batches))
        return passed is not None

    def _advance(self, finished: int) -> None:
        """Drop the first batches, and start others."""
        for _ in range(finished):
            for request in itertools.chain.from_iterable(self._batches.popleft().values()):
                request.data.cancel()
        while len(self._batches) < BATCHES and (spans := self._next_batch()):
            self._batches.append({})
            for span in _joined(spans):
                self._batches[-1].setdefault(span.file, []).append(RangeRequest(span, self._start(span)))

    def _next_batch(self) -> list[Span]:
        self._in_sight.extend(itertools.islice(self._spans, _SPANS_IN_SIGHT - len(self._in_sight)))
        spans: list[Span] = []
        room = BATCH_BYTES
        while self._in_sight and self._in_sight[0].length <= room and len(spans) < _BATCH_SPANS:
            spans.append(self._in_sight.popleft())
            room -= spans[-1].length
        return spans


def _holds(span: Span, wanted: Span) -> bool:
    return span.file == wanted.file and span.start <= wanted.start < span.start + span.length


def _cut(span: Span) -> Iterator[Span]:
    for offset in range(0, span.length, REQUEST_BYTES):
        yield Span(span.file, span.start + offset, min(REQUEST_BYTES, span.length - offset))


def _joined(spans: list[Span]) -> list[Span]:
    """Spans that touch or overlap, as one."""
    joined: list[Span] = []
    for span in sorted(spans):
        last = joined[-1] if joined else None
        if last and last.file == span.file and span.start <= last.start + last.length:
            joined[-1] = last._replace(length=max(last.length, span.start + span.length - last.start))
        else:
            joined.append(span)
    return joined
