"""A view, and where its parts lie."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

from refshard.errors import FullDiskError, InputError, UnavailableError
from refshard.text import quoted
from refshard_sim.views.linux import copy_file

# A write that fails leaves a few blocks free, and more on a file system that reserves them ahead.
_LEAST_FREE_BYTES = 2**18


class Change(NamedTuple):
    """One path that differs between a view and the disk."""

    kind: Literal["written", "removed", "moved"]
    path: str
    """As the run knew it."""
    source: str = ""
    """The file in the layer that holds what was written, or the real path that was moved."""


@dataclass(frozen=True)
class ViewSnapshot:
    """A view's files as they stood at one moment. It lasts as long as its workspace."""

    layers: tuple[Path, ...]


@dataclass(frozen=True)
class View:
    """The user's files with one run's changes on top. `Workspace.new_view` makes one, and a `Job` runs in it."""

    name: str
    scratch: tuple[Path, ...]
    """The workspace's folders, which all runs see as they really are: one on disk, then any in shared memory."""

    @property
    def folders(self) -> tuple[Path, ...]:
        return tuple(scratch / "views" / self.name for scratch in self.scratch)

    @property
    def folder(self) -> Path:
        return self.folders[0]

    @property
    def layers(self) -> tuple[Path, ...]:
        """Where the run's changes are."""
        return tuple(folder / "layer" for folder in self.folders)

    @property
    def record_folder(self) -> Path:
        """For the run's record. It does not exist yet, and every run can read it."""
        return self.folder / "record"

    @property
    def stop_file(self) -> Path:
        """Any process of the run may write here why the run must end with no verdict."""
        return self.folder / "stopped"

    def create(self, start_from: ViewSnapshot | None = None) -> None:
        for layer in self.layers:
            layer.mkdir(parents=True, exist_ok=True)
        self.stop_file.touch()
        for source, layer in zip(start_from.layers if start_from else (), self.layers):
            _copy_layer(source, layer)

    def stop(self, reason: str) -> None:
        # If this fails, the folder is gone or the disk is full, and the checks say that instead.
        with contextlib.suppress(OSError), self.stop_file.open("ab") as file:
            file.write(os.fsencode(reason) + b"\0")

    def check(self) -> None:
        """Raise if the run was stopped."""
        try:
            reason = self.stop_file.read_bytes().partition(b"\0")[0]
        except FileNotFoundError:
            raise UnavailableError(f"The files of the run {quoted(self.name)} have been removed.") from None
        if reason:
            raise UnavailableError(reason.decode(errors="replace"))

    def check_space(self) -> None:
        """Raise if the run's writes may have failed for lack of room. Many writers do not say so themselves."""
        if is_full(self.scratch[0]):
            raise FullDiskError(self.scratch[0].parent, is_temporary=True)

    def take_snapshot(self, name: str) -> ViewSnapshot:
        """Keep the files as they stand, while nothing writes to them. A rank calls `LauncherLink.keep_view`."""
        snapshot = self._snapshot(name)
        if snapshot.layers[0].exists():
            raise InputError(f"The run {quoted(self.name)} has a snapshot {quoted(name)} already. Give another name.")
        for layer, copy in zip(self.layers, snapshot.layers):
            copy.mkdir(parents=True)
            _copy_layer(layer, copy)
        return snapshot

    def snapshot(self, name: str) -> ViewSnapshot | None:
        """The snapshot that was kept under this name, if the run got that far."""
        snapshot = self._snapshot(name)
        return snapshot if snapshot.layers[0].exists() else None

    def _snapshot(self, name: str) -> ViewSnapshot:
        return ViewSnapshot(
            tuple(folder / "snapshots" / self.name / f"at-{quote(name, '')}" for folder in self.scratch)
        )


def is_full(folder: Path) -> bool:
    space = os.statvfs(folder)
    has_no_inodes = space.f_files > 0 and space.f_favail == 0
    return has_no_inodes or (space.f_blocks > 0 and space.f_bavail * space.f_frsize < _LEAST_FREE_BYTES)


def _copy_layer(source: Path, target: Path) -> None:
    """Copy a layer with its times, modes and attributes, and the devices by which an overlay marks a deletion."""
    for entry in os.scandir(source):
        copy = target / entry.name
        with contextlib.suppress(FileNotFoundError):  # A writer in the background has removed it since.
            if entry.is_dir(follow_symlinks=False):
                copy.mkdir()
                _copy_layer(Path(entry), copy)
                shutil.copystat(entry, copy)
            else:
                copy_file(entry.path, str(copy))
