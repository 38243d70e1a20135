"""The scratch space that holds the views of some runs."""

import contextlib
import itertools
import os
import re
import signal
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Self

from refshard.errors import FullDiskError, StoppedError, is_full_disk
from refshard_sim.views.keeping import check_keep_folder, keep_run
from refshard_sim.views.scratch import remove_tree, view_scratch
from refshard_sim.views.view import View, ViewSnapshot

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class _Signalled(BaseException):
    """Unwinds to the workspace, past any handler of errors."""


class Workspace:
    """Views and their files, from entering this context to leaving it, which SIGTERM and SIGHUP also do.

    With `keep`, each run's files and record are saved in that folder on leaving. Any thread may use a workspace.
    """

    def __init__(self, keep: str | os.PathLike[str] | None = None) -> None:
        self._keep = None if keep is None else Path(keep).absolute()
        self._views: dict[str, View] = {}
        self._scratch: tuple[Path, ...] = ()
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._stopped: str | None = None
        self._is_leaving = False

    def __enter__(self) -> Self:
        if self._keep:
            check_keep_folder(self._keep)
        with self._cleanup:
            for number in _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) == signal.SIG_DFL:
                    self._cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))
            for scratch in view_scratch():
                self._cleanup.callback(scratch.remove)
                self._scratch += (scratch.path,)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_leaving = True
        with self._cleanup:
            for view in self._views.values():
                if self._keep:
                    keep_run(view, self._keep / view.name)
        if self._stopped:
            raise StoppedError(self._stopped) from None
        if isinstance(error, OSError) and is_full_disk(error):
            raise FullDiskError(self.folder.parent, is_temporary=True) from error

    @property
    def folder(self) -> Path:
        """For the caller's own temporary files. Every run sees them."""
        return self._scratch[0]

    def new_view(self, name: str, start_from: ViewSnapshot | None = None) -> View:
        """The user's files as they are, or as a snapshot has them. A name that is taken gets a number."""
        if self._stopped:
            raise StoppedError(self._stopped)
        plain = re.sub(r"[^\w-]+", "-", name)[:60] or "run"
        names = itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2)))
        with self._lock:
            view = View(next(free for free in names if free not in self._views), self._scratch)
            self._views[view.name] = view
        view.create(start_from)
        return view

    def discard(self, view: View) -> None:
        """Free a finished run's files and record, unless they are to be kept. Its snapshots stay."""
        for folder in () if self._keep else view.folders:
            remove_tree(folder)

    def clear(self, but: Collection[View]) -> None:
        """Free every snapshot, and all views but some. No run may be going on."""
        for view in self._views.values():
            if view not in but:
                self.discard(view)
        for scratch in self._scratch:
            remove_tree(scratch / "snapshots")

    def _on_signal(self, number: int, _: object) -> None:
        is_first = self._stopped is None
        self._stopped = self._stopped or f"Stopped by {signal.Signals(number).name}, with no verdict."
        if is_first and not self._is_leaving:
            for view in list(self._views.values()):  # This ends the jobs of other threads.
                view.stop(self._stopped)
            raise _Signalled
