"""Telling a user who waits what is being done."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO

_QUIET_SECONDS = 5.0


class ProgressLines:
    """A line every few seconds, and none for a comparison that is over sooner."""

    def __init__(self, stream: TextIO | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock = stream, clock
        self._started = self._last_said = clock()
        self._lock = threading.Lock()

    def tick(self, doing: Callable[[], str]) -> None:
        """Print a line if one is due. Call this often, from any thread."""
        with self._lock:
            now = self._clock()
            if self._stream and now - self._last_said >= _QUIET_SECONDS:
                self._last_said = now
                print(f"refshard: {now - self._started:.0f} s: {doing()}", file=self._stream, flush=True)

    @contextlib.contextmanager
    def during(self, doing: str) -> Iterator[None]:
        """For work that cannot tick by itself."""
        is_over = threading.Event()

        def keep_ticking() -> None:
            while not is_over.wait(_QUIET_SECONDS / 5):
                self.tick(lambda: doing)

        threading.Thread(target=keep_ticking, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
