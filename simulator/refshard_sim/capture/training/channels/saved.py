"""Recording what a script saves with `torch.save`, safetensors or `torch.distributed.checkpoint`, as it saves it."""

import concurrent.futures
import contextlib
import itertools
import os
import socket
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from refshard.errors import UnavailableError
from refshard.text import format_bytes
from refshard.training.records.saves import RENAMES, SAVES, FileRename, Save, SavedTensor
from refshard.training.records.schema import START, Place, rank_folder
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.saving import on_async_save, on_distributed_save
from refshard_sim.capture.training.channels.saved_contents import Content, contents_of_checkpoint, contents_of_object
from refshard_sim.capture.training.journal import Journal
from refshard_sim.capture.training.randomness import generator_states
from refshard_sim.ranks.sites import Site, fingerprint, short_path, stack_from

MOST_BYTES, MOST_BYTES_OF_A_REAL_JOB = 2**31, 2**28
"""The most that one rank records of what it saves."""
MOST_BYTES_OF_A_LINE = 2**26
"""Once a line has saved this much, what it saves in later steps is left out."""
_MOST_ENTRIES, _MOST_KEYS = 4096, 2**16
_PATIENCE_SECONDS, _AFTERMATH_SECONDS = 60, 2
_SEED_BYTES = 32
"""The start of a generator's state, which has its seed and how far it has come."""


def record_saved(journal: Journal) -> None:
    if journal.recording.jitter is None:
        Saves(journal).install()


class Saves:
    """Records saves. Only the script's thread writes the record, so what other threads read is queued for it."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._thread, self._host = journal, threading.current_thread(), socket.gethostname()
        self._most_bytes = MOST_BYTES_OF_A_REAL_JOB if journal.recording.may_be_killed else MOST_BYTES
        self._bytes, self._first_steps = Counter[str](), dict[str, int]()
        self._entries = Counter[str]()
        self._begun: dict[str, deque[Save | None]] = defaultdict(deque)
        self._futures: list[concurrent.futures.Future[Any]] = []
        self._writers: set[threading.Thread] = set()
        self._writing: list[None] = []
        """An entry for each file that is being written."""
        self.sites: list[str] = []
        self._waiting: deque[tuple[Save, list[tuple[Content, Any]]]] = deque()

    def install(self) -> None:
        intercept(torch, "save", self._torch_save)
        torch.serialization.save = torch.save  # Pickle looks it up there.
        # Programs import `save_file` by name, and it looks this one up at each call.
        intercept(safetensors.torch, "serialize_file", self._safetensors_save)
        on_distributed_save(self._distributed_save)
        on_async_save(self._begin_async_save, self._futures.append)
        for name in ("rename", "replace"):
            intercept(os, name, self._rename)
            getattr(os, name).__module__ = "os"
        self._journal.before_complete.append(self._finish)

    def _is_wanted(self, channel: str) -> bool:
        journal = self._journal
        is_open = journal.is_own_process and not journal.is_complete and self._entries[channel] < _MOST_ENTRIES
        return is_open and journal.last_update > START

    def _new_save(self, path: str | None) -> Save | None:
        if not self._is_wanted(SAVES):
            return None
        self._entries[SAVES] += 1
        site = Site(stack_from(sys._getframe()))
        # A library may take another way to the same save on several ranks, so only the script's frames count.
        files = {frame[0] for frame in (site.own_frame, *site.frames[-1:]) if frame}
        own = [frame for frame in site.frames if frame[0] in files]
        stack = fingerprint(tuple((os.path.basename(file), line, "") for file, line, _ in own))
        named = self._named(path) if path else (f"{self._journal.rank}#{self._entries[SAVES]}", "a buffer in memory")
        place = Place(*own[0][:2]) if own else None
        self.sites.append(f"{stack:x}")
        self._writers |= {threading.current_thread()} - {self._thread}
        is_resumed_later = self._journal.recording.leg is not None
        states = [state[:_SEED_BYTES].hex() for state in generator_states()] if is_resumed_later else []
        return Save(self._journal.last_update, place, self.sites[-1], *named, time.time_ns(), generators=tuple(states))

    def _named(self, path: Any) -> tuple[str, str]:
        absolute = os.path.abspath(os.fsdecode(path))
        return f"{self._host}:{absolute}", short_path(absolute)

    @contextlib.contextmanager
    def _writing_a_file(self) -> Iterator[None]:
        self._writing.append(None)
        try:
            yield
        finally:
            self._writing.pop()

    def wait(self) -> None:
        """Wait for saves in other threads, and then briefly for what those do next, such as a rename."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._writing or not all(future.done() for future in self._futures):
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"a save in another thread is not done after {_PATIENCE_SECONDS} s, so there is nothing whole to "
                    "resume from. Make the model smaller, or the save synchronous."
                )
            self._journal.host.note_progress()
            time.sleep(0.01)
        while self._writers:
            self._writers.pop().join(_AFTERMATH_SECONDS)

    def _torch_save(self, original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        save = None if _is_called_by_torch() else self._new_save(_path_of(f))
        with self._writing_a_file():
            original(obj, f, *args, **kwargs)
        if save:
            self._take(save, lambda: contents_of_object(obj))

    def _safetensors_save(self, original: Callable[..., None], tensors: Any, filename: Any, **kwargs: Any) -> None:
        """Record a save from a second copy of the file, since another rank may be writing to the same path."""
        save = self._new_save(filename)
        with self._writing_a_file():
            original(tensors, filename, **kwargs)
        copy = rank_folder(self._journal.recording.folder, self._journal.rank) / "saving.safetensors"

        def contents() -> Iterable[Content]:
            original(tensors, copy, **kwargs)
            return contents_of_checkpoint(copy)

        if save and (why := self._why_left_out(save, _size_of(filename))):
            self._keep(replace(save, unread=dict.fromkeys(tensors, why)))
        elif save:
            self._take(save, contents)
            copy.unlink(missing_ok=True)

    def _begin_async_save(self, folder: str, is_in_this_process: bool) -> None:
        save = self._new_save(folder)
        if is_in_this_process:
            self._begun[self._named(folder)[0]].append(save)
        elif save:
            self._keep(replace(save, unread={"": "another process writes it"}))

    def _distributed_save(self, folder: str, is_whole: bool) -> None:
        begun = self._begun.get(self._named(folder)[0])
        is_async = bool(begun) and threading.current_thread() is not self._thread
        save = begun.popleft() if begun and is_async else self._new_save(folder)
        if save and not (is_whole and os.path.isdir(folder)):
            why = "it is not in a local folder" if is_whole else "each rank writes metadata of its own"
            self._keep(replace(save, unread={"": why}))
        elif save:
            self._take(replace(save, is_collective=True), lambda: contents_of_checkpoint(Path(folder)), is_async)

    def _rename(self, original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        original(src, dst, **kwargs)
        journal = self._journal
        if self._is_wanted(RENAMES) and threading.current_thread() is self._thread:
            old_path, folder = self._named(src)[0], self._named(journal.recording.folder)[0]
            if not old_path.startswith(folder + os.sep):
                self._entries[RENAMES] += 1
                with journal.guard():
                    rename = FileRename(journal.last_update, old_path, *self._named(dst), time.time_ns())
                    journal.writer.append(RENAMES, rename)

    def _why_left_out(self, save: Save, size: int, is_step_known: bool = False) -> str | None:
        if not is_step_known and threading.current_thread() is not self._thread:
            return "a thread of its own saves it, so its step is not known"
        is_first = self._first_steps.setdefault(save.site, save.step) == save.step
        if not is_first and self._bytes[save.site] + size > MOST_BYTES_OF_A_LINE:
            return f"after a line's first save, only {format_bytes(MOST_BYTES_OF_A_LINE)} of what it saves is recorded"
        if self._bytes.total() + size > self._most_bytes:
            return f"a rank records at most {format_bytes(self._most_bytes)} of what it saves"
        return None

    def _take(self, save: Save, listed: Callable[[], Iterable[Content]], is_step_known: bool = False) -> None:
        try:
            contents = list(itertools.islice(listed(), _MOST_KEYS + 1))
            if len(contents) > _MOST_KEYS:
                raise ValueError(f"it has more than {_MOST_KEYS:,} entries")
        except Exception as error:  # The script's own classes are walked, and its files may be gone.
            self._keep(replace(save, unread={"": f"it cannot be read: {error}"}))
            return
        size = sum(content.nbytes for content in contents)
        if why := self._why_left_out(save, size, is_step_known):
            self._keep(replace(save, unread={content.key: why for content in contents}))
            return
        self._bytes[save.site] += size
        unread, copies = {}, []
        for content in contents:
            try:
                copies.append((content, content.read()))
            except Exception as error:  # A tensor of any subclass may be among them.
                unread[content.key] = str(error)
        self._keep(replace(save, unread=unread), copies)

    def _keep(self, save: Save, copies: list[tuple[Content, Any]] | None = None) -> None:
        self._waiting.append((save, copies or []))
        if threading.current_thread() is self._thread:
            with self._journal.guard():
                self._write()

    def _write(self) -> None:
        writer = self._journal.writer
        while self._waiting:
            save, copies = self._waiting.popleft()
            tensors = (SavedTensor(one.key, writer.store(*copy), one.offsets, one.whole_shape) for one, copy in copies)
            writer.append(SAVES, replace(save, tensors=tuple(tensors)))

    def _finish(self) -> None:
        """Wait for asynchronous saves. Every rank does, since none may be ended while the others need it for one."""
        concurrent.futures.wait(self._futures, _PATIENCE_SECONDS)
        self._write()


def _is_called_by_torch() -> bool:
    """Whether torch itself is saving, as it does to pickle a storage and for each record of a checkpoint."""
    top = sys._getframe()
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(top))
    return next((package for package in packages if package != "refshard_sim"), None) == "torch"


def _path_of(file: Any) -> str | None:
    """The path of a file or a file object. None for a buffer in memory, a pipe or the like."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    if isinstance(name, int):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/self/fd/{name}")
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else None


def _size_of(path: Any) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
