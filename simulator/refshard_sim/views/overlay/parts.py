"""A layer has a part for each path that is covered: `path` names it, and `upper` holds what the run has changed."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from refshard_sim.views.linux import SHARED_MEMORY
from refshard_sim.views.overlay.mounts import mount, opened
from refshard_sim.views.view import Change, View

MOST_COPIED_BYTES = 2**20
"""A file that no overlay can cover, such as a container's /etc/hosts, is copied if it is no larger."""


def upper_for(view: View, path: str) -> Path:
    """Where a covered path's changes go. That exists only if the view was entered before, or began from a snapshot."""
    part = view.layers[-1 if path == SHARED_MEMORY else 0] / "overlays"
    part /= hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    part.mkdir(parents=True, exist_ok=True)
    (part / "path").write_bytes(os.fsencode(path))
    return part / "upper"


def mirror_folder(path: str, upper: Path) -> None:
    if not os.path.lexists(upper):
        status = os.stat(path)
        upper.mkdir()
        upper.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.utime(upper, ns=(status.st_atime_ns, status.st_mtime_ns))


def mount_overlay(path: str, upper: Path, target: str, options: str) -> None:
    mirror_folder(path, upper)
    work = tempfile.mkdtemp(prefix="work-", dir=upper.parents[3])  # Beside the layer. A volatile one serves only once.
    with opened(path) as lower_link, opened(str(upper)) as upper_link, opened(work) as work_link:
        layers = f"lowerdir={lower_link},upperdir={upper_link},workdir={work_link}"
        mount("overlay", target, "overlay", options=",".join(filter(None, (layers, options))))


def changes_in(layer: Path) -> Iterator[Change]:
    for note in layer.glob("overlays/*/path"):
        path, upper = os.fsdecode(note.read_bytes()), note.with_name("upper")
        if upper.is_dir():
            yield from _changes(str(upper), path, path, path)
        elif upper.exists() and not _is_untouched(str(upper), path):
            yield Change("written", path, str(upper))


def _changes(upper: str, path: str, origin: str, top: str) -> Iterator[Change]:
    """`origin` is the real folder that shows through at `path`, and `top` the one that the overlay covers."""
    for entry in list(os.scandir(upper)):
        inner, real = os.path.join(path, entry.name), os.path.join(origin, entry.name)
        if entry.is_dir(follow_symlinks=False):
            attributes = os.listxattr(entry)
            if {"trusted.overlay.opaque", "user.overlay.opaque"} & set(attributes) and os.path.lexists(real):
                yield Change("removed", inner)
            if "trusted.overlay.redirect" in attributes:
                former = os.fsdecode(os.getxattr(entry, "trusted.overlay.redirect"))
                real = os.path.join(top if former.startswith("/") else origin, former.lstrip("/"))
                yield Change("moved", inner, real)
            yield from _changes(entry.path, inner, real, top)
        elif entry.is_symlink() or entry.is_file():
            if not _is_untouched(entry.path, real):
                yield Change("written", inner, entry.path)
        elif stat.S_ISCHR(entry.stat().st_mode):
            yield Change("removed", inner)


def _is_untouched(copy: str, real: str) -> bool:
    """Whether the run has left a copy alone. A copy keeps its original's time until it is written to."""
    try:
        ours, theirs = os.lstat(copy), os.lstat(real)
    except OSError:
        return False
    return ours.st_mtime_ns == theirs.st_mtime_ns and ours.st_size in (0, theirs.st_size)
