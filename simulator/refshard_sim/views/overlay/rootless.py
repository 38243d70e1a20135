"""The view's root in a user namespace, for where a process may neither mount nor use seccomp.

The kernel allows less here. No overlay can cover a folder with a mount below it, so such a folder is rebuilt entry by
entry. An overlay cannot rename a real folder, or copy what has another owner or group. The real files are safe all
the same, since those calls fail.
"""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import signal
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from refshard_sim.views.linux import copy_file
from refshard_sim.views.overlay.mounts import BIND, RECURSIVE, Mount, mount
from refshard_sim.views.overlay.parts import MOST_COPIED_BYTES, mirror_folder, mount_overlay, upper_for
from refshard_sim.views.view import View

_READ_ONLY, _REMOUNT = 1, 0x20
_LOCKED_FLAGS = 2 | 4 | 8  # nosuid, nodev and noexec have the same bits in statvfs and in mount.
_OPTIONS = ("userxattr,volatile", "")
_LIMITS = (errno.EOVERFLOW, errno.EBUSY, errno.EROFS, errno.EXDEV)
_REPAIR = "That cannot be done in a private view of your files here. Give the script a new folder to write in."

_is_in_force = False


class _Builder:
    def __init__(self, view: View, mounts: Sequence[Mount], directory: str) -> None:
        self._view, self._mounts, self._directory = view, mounts, Path(directory)

    def cover(self, path: str) -> None:
        target = f"{self._view.folder}/root{path}"
        holder, prefix = _holder(self._mounts, path), os.path.join(path, "")
        below = [Path(other.path) for other in self._mounts if other.path.startswith(prefix) and other.path != path]
        if not holder.needs_cover or not (os.path.isdir(path) or os.path.isfile(path)):
            mount(path, target, flags=BIND | RECURSIVE)
            for inner in below:
                if os.path.exists(inner) and not any(other in inner.parents for other in below):
                    self.cover(str(inner))
        elif below or holder.kind == "autofs":
            self._rebuild(path, target, below, is_listed=holder.kind != "autofs")
        elif not (os.path.isdir(path) and self._overlay(path, target)):
            mount(path, target, flags=BIND)
            mount(path, target, flags=BIND | _REMOUNT | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS)

    def _overlay(self, path: str, target: str) -> bool:
        upper = upper_for(self._view, path)
        # The folders above the working one are often root's, which an overlay could not copy by itself.
        for folder in reversed((self._directory, *self._directory.parents)):
            if folder.is_relative_to(path):
                mirror_folder(str(folder), upper / folder.relative_to(path))
        for options in _OPTIONS:
            try:
                mount_overlay(path, upper, target, options)
                return True
            except OSError:
                if options == _OPTIONS[-1] and self._directory.is_relative_to(path):
                    raise
        return False

    def _rebuild(self, path: str, target: str, below: list[Path], is_listed: bool) -> None:
        upper = upper_for(self._view, path)
        is_new = not upper.exists()
        mirror_folder(path, upper)
        mount(str(upper), target, flags=BIND)
        known = [inner for inner in (*below, self._directory) if Path(path) in inner.parents]
        names = {inner.relative_to(path).parts[0] for inner in known}
        with contextlib.suppress(PermissionError):
            names.update(os.listdir(path) if is_listed else ())
        for name in sorted(names):
            inner = os.path.join(path, name)
            if is_new:
                with contextlib.suppress(FileNotFoundError, PermissionError):  # Nor could the script reach it.
                    _add_entry(inner, upper / name)
            if (upper / name).exists() and os.path.exists(inner) and _needs_mount(inner):
                self.cover(inner)


def _holder(mounts: Sequence[Mount], path: str) -> Mount:
    return next(found for found in reversed(mounts) if f"{path}/".startswith(os.path.join(found.path, "")))


def _needs_mount(path: str) -> bool:
    status = os.lstat(path)
    is_small = stat.S_ISREG(status.st_mode) and status.st_size <= MOST_COPIED_BYTES
    return not stat.S_ISLNK(status.st_mode) and not (is_small and os.access(path, os.R_OK | os.W_OK))


def _add_entry(path: str, upper: Path) -> None:
    """Put a copy of a small file in the layer, or else something empty to mount on."""
    if not _needs_mount(path):
        copy_file(path, str(upper))
    elif os.path.isdir(path):
        upper.mkdir()
    else:
        upper.touch()
        os.utime(upper, ns=(0, os.stat(path).st_mtime_ns))


def build_root(view: View, mounts: Sequence[Mount], directory: str) -> None:
    (view.folder / "root").mkdir(exist_ok=True)
    _Builder(view, mounts, directory).cover("/")


def watch_for_limits(view: View, mounts: Sequence[Mount]) -> None:
    """Rename by copying where an overlay cannot, and stop the run at a limit that the script might pass over."""
    global _is_in_force
    _is_in_force = True
    for name in ("rename", "replace"):
        setattr(os, name, _stopping(view, mounts, _copying(getattr(os, name))))
    for name in ("open", "mkdir", "remove", "unlink", "rmdir"):
        setattr(os, name, _stopping(view, mounts, getattr(os, name)))
    builtins.open = io.open = _stopping(view, mounts, io.open)


def limit_behind(error: BaseException) -> str | None:
    """What to say of a script's error, if it is down to this kind of view. Writers in C++ and Rust give only words."""
    is_limit = _is_in_force and any(os.strerror(number) in str(error) for number in _LIMITS)
    return f"{error}\n{_REPAIR}" if is_limit else None


def _copying(rename: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(rename)
    def rename_or_copy(src: Any, dst: Any, **folders: Any) -> None:
        try:
            rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(folders.values()):
                raise
            staging = f"{os.fsdecode(dst).rstrip('/')}.{os.getpid()}.unfinished"
            is_folder = os.path.isdir(src) and not os.path.islink(src)
            remove = shutil.rmtree if is_folder else os.unlink
            if is_folder:
                shutil.copytree(src, staging, symlinks=True)
            else:
                copy_file(os.fsdecode(src), staging)
            try:
                rename(staging, dst)
            except OSError:
                remove(staging)
                raise
            remove(src)

    return rename_or_copy


def _stopping(view: View, mounts: Sequence[Mount], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_or_stop(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if error.errno in _LIMITS and isinstance(error.filename, str | bytes | os.PathLike):
                path = os.path.realpath(os.fsdecode(error.filename))
                if _holder(mounts, path).is_writable:
                    view.stop(f"The script tried to change {path!r}: {error.strerror}. {_REPAIR}")
                    os.kill(os.getpid(), signal.SIGKILL)
            raise

    return call_or_stop
