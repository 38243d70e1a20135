"""Putting a process into a view."""

from collections.abc import Iterator, Sequence

from refshard.errors import UnavailableError
from refshard_sim.views import overlay
from refshard_sim.views.changes import Change
from refshard_sim.views.scratch import locked
from refshard_sim.views.view import View


def enter(view: View, shared: Sequence[str]) -> None:
    """From here on, this thread and all that it starts see the view. Paths in `shared` stay real."""
    with locked(view.folder / "entering.lock"):
        try:
            overlay.enter(view, shared)
        except OSError as error:
            raise UnavailableError(f"Cannot keep the script away from your files here: {error}") from None


def changes_of(view: View) -> Iterator[Change]:
    """What the run has done to the files."""
    yield from overlay.changes_of(view)
