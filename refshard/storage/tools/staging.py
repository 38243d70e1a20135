"""Writing a file or a folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from refshard.errors import InputError, UnavailableError
from refshard.storage.checkpoint import Checkpoint
from refshard.storage.findings import UNSUPPORTED, CheckpointError
from refshard.storage.sources.local import LocalFolder
from refshard.storage.sources.opening import is_url
from refshard.text import format_bytes, shown_url


@contextmanager
def staged(target: str | os.PathLike[str], source: Checkpoint, least_bytes: int) -> Iterator[Path]:
    """A path to create, which becomes `target` if the block ends well. It lies in a hidden folder near `target`."""
    if is_url(os.fspath(target)):
        shown = shown_url(os.fspath(target))
        raise InputError(f"{shown!r} is a URL, and only local paths are written. Write here, then upload.")
    typed = Path(os.path.expanduser(target))
    # Resolved first, so that `a/b/../../c` makes no `a/b`. Folders that it does need are made last.
    final = Path(os.path.realpath(typed.parent), typed.name) if typed.name != ".." else typed.resolve()
    _check_target(final, source)
    missing = [parent for parent in final.parents if not parent.exists()]
    existing = final.parents[len(missing)]
    if not existing.is_dir():
        raise InputError(f"{str(existing)!r} is a file, so nothing can be written under it. Choose another path.")
    free = shutil.disk_usage(existing).free
    if free < least_bytes:
        raise UnavailableError(f"{str(final)!r} needs {format_bytes(least_bytes)}, but {format_bytes(free)} is free.")
    with tempfile.TemporaryDirectory(".unfinished", ".refshard-", existing) as folder:
        work = Path(folder, "unfinished")
        try:
            yield work
            source.store.source.confirm_unchanged()
            for path in work.iterdir() if work.is_dir() else [work]:
                _flush_to_disk(path)
            _check_target(final, source)
            final.parent.mkdir(parents=True, exist_ok=True)
            work.rename(final)
        except OSError as error:
            for parent in missing:
                with suppress(OSError):
                    parent.rmdir()
            raise UnavailableError(f"{str(final)!r} was not written: {error}") from error


@contextmanager
def refusing_damage(source: Checkpoint) -> Iterator[None]:
    """Tell whoever meets damage while writing that nothing was written, and what to do next."""
    try:
        yield
    except CheckpointError as error:
        source.store.source.confirm_unchanged()  # A save that is under way looks like damage.
        found, shown = error.finding, shown_url(source.path)
        advice = "" if found.kind == UNSUPPORTED else f"; `refshard ckpt verify` lists all the damage in {shown!r}"
        cause = f"{found.cause}. Nothing was written{advice}"
        raise CheckpointError(replace(found, cause=cause)) from None


def _check_target(target: Path, source: Checkpoint) -> None:
    if os.path.lexists(target):
        raise InputError(f"{str(target)!r} exists, and is never overwritten. Choose another name, or remove it first.")
    folder = source.store.source
    if isinstance(folder, LocalFolder) and not source.is_one_file and target.is_relative_to(folder.path):
        raise InputError(f"{str(target)!r} is inside the source, which is never changed. Choose a path outside it.")


def _flush_to_disk(path: Path) -> None:
    """Without this, a crash could leave the new name on data that never reached the disk."""
    with path.open("rb+") as file:
        os.fsync(file)
