"""Where in the user's code something happened."""

import importlib.util
import itertools
import os
import site
import sysconfig
import zlib
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

Frame: TypeAlias = tuple[str, int, str]
"""A file, a line and a function."""


class Site(NamedTuple):
    """A call stack, innermost first, without torch's frames or ours."""

    frames: tuple[Frame, ...] = ()
    forward: tuple[Frame, ...] = ()
    """In a backward pass: the stack of the op whose gradient is being computed."""

    @classmethod
    def of(cls, stack: Sequence[FrameSummary]) -> "Site":
        """The site of a stack as `traceback` gives it, outermost first."""
        return cls(visible((frame.filename, frame.lineno or 0, frame.name) for frame in reversed(stack)))

    @property
    def own_frame(self) -> Frame | None:
        """The innermost frame outside installed packages, or else the innermost."""
        return next((frame for frame in self.frames if not is_installed(frame[0])), next(iter(self.frames), None))

    def __str__(self) -> str:
        if self.own_frame is None:
            return "an unknown line"
        file, line, _ = self.own_frame
        return f"{short_path(file)}:{line}"


def short_path(file: str) -> str:
    """A path from the working directory, if the file lies under it."""
    return file.removeprefix(os.getcwd() + os.sep)


def visible(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """The frames that are neither torch's nor ours."""
    return tuple(frame for frame in frames if not is_hidden(frame[0]))


def stack_from(frame: FrameType | None) -> tuple[Frame, ...]:
    """The visible frames from `frame` outwards. This runs for every op, so it skips `traceback`'s conveniences."""
    frames = []
    while frame is not None:
        code = frame.f_code
        if not is_hidden(code.co_filename):
            frames.append((code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return tuple(frames)


def position_of(frame: FrameType) -> str:
    """A frame's line and column, which tell two calls on one line apart. The offset moves as Python warms up."""
    return _position(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> str:
    return ":".join(map(str, next(itertools.islice(code.co_positions(), offset // 2, None), ())))


@cache
def fingerprint(frames: tuple[Frame, ...]) -> int:
    """A hash of a stack that is the same in every process."""
    return zlib.crc32(ascii(frames).encode())


@cache
def is_hidden(file: str) -> bool:
    """Whether a file belongs to torch or to the machinery that runs the script."""
    return file.startswith(_hidden_prefixes())


@cache
def _hidden_prefixes() -> tuple[str, ...]:
    specs = [importlib.util.find_spec(name) for name in ("torch", "multiprocess", "refshard_sim")]
    return ("<frozen", "<string>", *(f"{Path(spec.origin).parent}{os.sep}" for spec in specs if spec and spec.origin))


@cache
def is_installed(file: str) -> bool:
    roots = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(Path(file).is_relative_to(root) for root in roots)
