"""Where an op was issued. This is noted for every op and seldom read, so line numbers are worked out only then."""

import functools
import itertools
import os
import sys
from types import CodeType, FrameType
from typing import TypeAlias

import torch

from refshard_sim.ranks.sites import Frame, Site, is_hidden, is_installed, short_path, visible

Trail: TypeAlias = tuple[tuple[CodeType, int], ...]
"""Code and offsets, from the innermost call in a library out to the first in the user's own files."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGES = f"-packages{os.sep}"
# Torch's code that chooses streams and waits by itself.
_OVERLAPPING = ("distributed/fsdp", "distributed/pipelining", "distributed/algorithms", "nn/parallel")
_PLUMBING, _MODULE, _OVERLAP, _LIBRARY, _OWN = range(5)


@functools.cache
def _role_of(file: str) -> int:
    if file.removeprefix(_TORCH).startswith(_OVERLAPPING):
        return _OVERLAP
    if file.removeprefix(_TORCH).startswith("nn/modules"):
        return _MODULE
    if is_hidden(file) or (is_installed(file) and _PACKAGES not in file):  # The latter is Python's own.
        return _PLUMBING
    return _LIBRARY if is_installed(file) else _OWN


def trail_here(own_frames: int = 1) -> Trail:
    """The trail of the current call. A wrapper such as DDP is left out if it only calls the module that has the op."""
    trail, least = [], _OVERLAP
    frame: FrameType | None = sys._getframe(own_frames)
    while frame is not None:
        code = frame.f_code
        if (role := _role_of(code.co_filename)) >= least:
            trail.append((code, frame.f_lasti))
            if role == _OWN:
                break
        elif role == _MODULE:
            least = _LIBRARY
        frame = frame.f_back
    return tuple(trail)


def frames_of(trail: Trail) -> tuple[Frame, ...]:
    return tuple((code.co_filename, _line_at(code, offset), code.co_name) for code, offset in trail)


def _line_at(code: CodeType, offset: int) -> int:
    return next(itertools.islice(code.co_positions(), offset // 2, None))[0] or code.co_firstlineno


def site_of(trail: Trail, forward: Trail = ()) -> Site:
    return Site(visible(frames_of(trail)), visible(frames_of(forward)))


def describe_trail(trail: Trail, forward: Trail = ()) -> str:
    """`train.py:12`, with the library's line behind it and the forward op's, if it has those."""
    site, frames = site_of(trail, forward), frames_of(trail)
    inner = f"in {_short(frames[0][0])}:{frames[0][1]}" if frames and frames[0] != site.own_frame else ""
    within = ", ".join(filter(None, (inner, f"in the backward pass of {Site(site.forward)}" if site.forward else "")))
    return f"{site} ({within})" if within else str(site)


def list_trail(trail: Trail) -> list[str]:
    return [f"  {_short(file)}:{line} in {function}" for file, line, function in frames_of(trail)]


def _short(file: str) -> str:
    return short_path(file).rpartition(_PACKAGES)[2]
