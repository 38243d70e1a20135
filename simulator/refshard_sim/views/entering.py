"""Putting a process into a view, by the first means that works here."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence

from refshard.errors import UnavailableError, is_full_disk
from refshard_sim.views import outgoing
from refshard_sim.views.caches import share_new_entries
from refshard_sim.views.intercept import supervisor
from refshard_sim.views.intercept.layer import changes_in
from refshard_sim.views.overlay import namespace, parts
from refshard_sim.views.scratch import locked, remove_outside, remove_tree
from refshard_sim.views.view import Change, View

_NO_MEANS = (
    "Cannot keep the script away from your files here, so it was not run. That takes Linux, with seccomp or "
    "namespaces.{reasons}\nInstead, record each run with `refshard record`, in a copy of your folder, and "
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
    means: dict[str, Callable[[], None]] = {
        "overlay mounts": lambda: namespace.enter(view, shared),
        "seccomp": lambda: supervisor.enter(view, shared, forwarded),
        "a user namespace": lambda: namespace.enter_rootless(view, shared),
    }
    # The first process to enter decides for all, since each means keeps the changes in its own way.
    decision = view.layers[0] / "means"
    with locked(view.folder / "entering.lock"):
        if decision.exists():
            means[decision.read_text()]()
        else:
            decision.write_text(_first_that_works(view, means))
    outgoing.isolate(str(view.folder), str(view.stop_file))


def _first_that_works(view: View, means: dict[str, Callable[[], None]]) -> str:
    reasons = ""
    for name, attempt in means.items():
        try:
            attempt()
            return name
        except OSError as error:
            if is_full_disk(error):
                raise
            reasons += f"\n  {name}: {error.strerror}"
        for layer in view.layers:
            remove_tree(layer / "overlays")
    raise UnavailableError(_NO_MEANS.format(reasons=reasons))


def changes_of(view: View) -> Iterator[Change]:
    """What the run has done to the files."""
    for folder in view.layers:
        yield from parts.changes_in(folder)
    yield from changes_in(view.layers[0])


def tidy(view: View, caches: Sequence[str]) -> None:
    """Clean up after a job from outside its view, once its processes have ended."""
    remove_outside(view.folder)
    share_new_entries(changes_of(view), caches)
