"""How a script ended on one rank."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Literal, NamedTuple

import refshard_sim
from refshard.errors import FullDiskError, UnavailableError, is_full_disk
from refshard_sim import standin
from refshard_sim.ranks.progress import is_lost_connection
from refshard_sim.ranks.sites import Site, is_hidden, visible
from refshard_sim.views.overlay.rootless import limit_behind

EndingKind = Literal[
    "finished", "stopped", "error", "exit", "crash", "lost", "hang", "stranded", "interrupted", "unavailable", "fault",
    "spawns",
]  # fmt: skip

_NEEDS_A_GPU = re.compile(
    "not compiled with CUDA|doesn't have NCCL built in|No CUDA GPUs are available|no NVIDIA driver|no GPUs found"
)


class Ending(NamedTuple):
    """A rank's end, and the script's stack there.

    finished      the script ran to its end, or exited with status 0
    stopped       the wrapper called `link.stop()`
    error         it raised
    exit          it exited with another status
    crash         the process died
    lost          the process exited with status 0 behind the wrapper's back, so messages may be missing
    hang          it was still running at the time limit
    stranded      it was left waiting, or lost its connection, when another rank ended
    interrupted   it was still running when the launcher got a signal
    unavailable   it needs something that is not here; the launcher raises `UnavailableError`
    fault         refshard itself raised; the launcher raises `CheckerError`
    spawns        it would start ranks of its own; the launcher raises `SpawnsError`
    """

    kind: EndingKind
    message: str = ""
    site: Site = Site()
    traceback: str = ""
    replaced: tuple[str, ...] = ()
    """The libraries' kernels that the stand-in has replaced."""
    lacking: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the rank got as far as it was meant to."""
        return self.kind in ("finished", "stopped")


def ending_by_exit(code: object, site: Site) -> Ending:
    """The ending for `sys.exit(code)`."""
    if code in (0, None):
        return Ending("finished")
    return Ending("exit", f"status {code}" if isinstance(code, int) else str(code), site)


def ending_by_exception(error: BaseException) -> Ending:
    """The ending for an exception that left the script."""
    if unmet := _unmet_need(error):
        return unmet
    if isinstance(error, SystemExit):
        return ending_by_exit(error.code, _site_of(error))
    kind: EndingKind = "stranded" if is_lost_connection(str(error)) else "error"
    return Ending(kind, f"{type(error).__name__}: {error}", _site_of(error), _traceback_of(error))


def _traceback_of(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    stack = summary.stack
    first_own = next((at for at, frame in enumerate(stack) if not is_hidden(frame.filename)), len(stack))
    ours = os.path.dirname(refshard_sim.__file__) + os.sep
    stack[:] = [frame for frame in stack[first_own:] if not frame.filename.startswith(ours)]
    return "".join(summary.format())


def _unmet_need(error: BaseException) -> Ending | None:
    """An ending for trouble with the command line or the machine, which says nothing about the script."""
    site = _site_of(error)
    if isinstance(error, SystemExit) and error.code in (0, None):
        return None
    if standin.is_installed() and (missing := standin.missing_stand_in(error)):
        return Ending("unavailable", f"{missing}\n{_traceback_of(error).rstrip()}", site)
    causes = (cause for cause in _chain(error) if not isinstance(cause, standin.NoStandInError))
    if cause := next((cause for cause in causes if isinstance(cause, UnavailableError)), None):
        return Ending("unavailable", str(cause), _site_of(cause) if _site_of(cause).frames else site)
    if is_full_disk(error):
        return _ending_by_full_disk(error, site)
    if limit := next(filter(None, map(limit_behind, _chain(error))), None):
        return Ending("unavailable", limit, site)
    if isinstance(error, SystemExit) and site.frames and site.frames[0][0] == argparse.__file__:
        return Ending("unavailable", "the script refused its arguments, and has said why above.", site)
    if isinstance(error, ModuleNotFoundError):
        return Ending("unavailable", f"{error}. The script needs it, and {sys.executable} cannot import it.", site)
    if isinstance(error, RuntimeError | AssertionError | ValueError) and _NEEDS_A_GPU.search(str(error)):
        return Ending("unavailable", f"this needs a GPU, which the ranks do not have: {error}", site)
    if "Cannot re-initialize CUDA" in str(error):
        from refshard_sim.bridge.cuda import is_spoilt_by_fork

        # Ranks start with modules that spoil CUDA only where there is no GPU.
        if is_spoilt_by_fork():
            return Ending("unavailable", "this needs a GPU, which the ranks do not have.", site)
    return None


def ending_by_fault(error: BaseException, site: Site) -> Ending:
    """The ending for an exception in refshard's own code."""
    if isinstance(error, UnavailableError):
        return Ending("unavailable", str(error), site)
    if is_full_disk(error):
        return _ending_by_full_disk(error, site)
    return Ending("fault", f"{type(error).__name__}: {error}", site, "".join(traceback.format_exception(error)))


def _ending_by_full_disk(error: BaseException, site: Site) -> Ending:
    return Ending("unavailable", f"{FullDiskError()}\n{type(error).__name__}: {error}", site)


def _site_of(error: BaseException) -> Site:
    stack = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames = visible((code.co_filename, line, code.co_name) for code, line in reversed(stack))
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames = ((error.filename, error.lineno, "<module>"), *frames)
    return Site(frames)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
