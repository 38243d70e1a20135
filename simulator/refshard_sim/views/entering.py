"""Putting a process into a view, by the first means that works here."""

import sys
from collections.abc import Collection, Iterator, Sequence

from refshard.errors import UnavailableError, is_full_disk
from refshard_sim.views import outgoing, overlay
from refshard_sim.views.caches import share_new_entries
from refshard_sim.views.changes import Change
from refshard_sim.views.intercept import supervisor
from refshard_sim.views.intercept.layer import changes_in
from refshard_sim.views.scratch import locked, remove_outside
from refshard_sim.views.view import View

_NO_MEANS = (
    "Cannot keep the script away from your files here, so it was not run. That takes Linux 5.9 or later, with seccomp "
    "or the right to mount.{reasons}\nInstead, record each run with `refshard record`, in a copy of your folder, and "
    "compare the two records."
)


def require_linux() -> None:
    if sys.platform != "linux":
        raise UnavailableError(_NO_MEANS.format(reasons=""))


def enter(view: View, shared: Sequence[str], forwarded: Collection[int]) -> None:
    """From here on, this thread and all that it starts see the view. The folders in `shared` stay real.

    It may return in a child, while this process stays as its `Guardian` and passes on the signals in `forwarded`.
    """
    require_linux()
    no_overlay = _enter_overlay(view, shared)
    if no_overlay:
        try:
            supervisor.enter(view, shared, forwarded)
        except OSError as error:
            if is_full_disk(error):
                raise
            reasons = f"\n  overlay mounts: {no_overlay}\n  seccomp: {error.strerror}"
            raise UnavailableError(_NO_MEANS.format(reasons=reasons)) from None
    outgoing.isolate(str(view.folder), str(view.stop_file))


def _enter_overlay(view: View, shared: Sequence[str]) -> str | None:
    """Returns why not. The first process to enter decides for all, since the two means keep changes differently."""
    decision = view.layers[0] / "no-overlay"
    with locked(view.folder / "entering.lock"):
        is_first = not decision.exists()
        reason = "" if is_first else decision.read_text()
        try:
            if not reason:
                overlay.enter(view, shared)
        except OSError as error:
            if not is_first or is_full_disk(error):
                raise
            reason = error.strerror or str(error)
        if is_first:
            decision.write_text(reason)
    return reason or None


def changes_of(view: View) -> Iterator[Change]:
    """What the run has done to the files."""
    yield from overlay.changes_of(view)
    yield from changes_in(view.layers[0])


def tidy(view: View, caches: Sequence[str]) -> None:
    """From outside, once a job's processes have ended."""
    remove_outside(view.folder)
    share_new_entries(changes_of(view), caches)
