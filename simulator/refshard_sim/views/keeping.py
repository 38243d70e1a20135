"""Saving a run's files and record for the user."""

import json
import os
import shutil
from pathlib import Path

from refshard.errors import FullDiskError, InputError, is_full_disk
from refshard.text import quoted
from refshard_sim.views.entering import changes_of
from refshard_sim.views.linux import copy_file
from refshard_sim.views.view import View

_VERSION = 1


def check_keep_folder(folder: Path) -> None:
    """Refuse before anything runs. The folder is made only at the end, so that no run sees it."""
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"Cannot keep the runs in {quoted(str(folder))}: it exists. Give a new or empty folder.")
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot keep the runs in {quoted(str(folder))}: {quoted(str(existing))} is not a folder that you can "
            "write to. Give another."
        )


def keep_run(view: View, folder: Path) -> None:
    """Save `record/`, what the run wrote under `files/`, and `changes.json`."""
    try:
        folder.mkdir(parents=True)
        if view.record_folder.exists():
            shutil.move(view.record_folder, folder / "record")
        changes = sorted(change for change in changes_of(view) if "/__pycache__/" not in change.path)
        written = [change for change in changes if change.kind == "written"]
        for change in written:
            copy = folder / "files" / change.path.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(change.source, copy, follow_symlinks=False)
            except OSError:  # It is on another file system.
                copy_file(change.source, str(copy))
        summary = {
            "version": _VERSION,
            "written": [change.path for change in written],
            "removed": [change.path for change in changes if change.kind == "removed"],
            "moved": {change.path: change.source for change in changes if change.kind == "moved"},
        }
        (folder / "changes.json").write_text(json.dumps(summary, indent=2) + "\n")
    except OSError as error:
        if is_full_disk(error):
            raise FullDiskError(folder.parent) from error
        raise
