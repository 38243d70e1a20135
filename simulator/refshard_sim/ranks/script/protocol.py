"""What the launcher and a rank tell each other."""

from typing import NamedTuple

from refshard_sim.ranks.script.job import Device
from refshard_sim.views import View

# The requests that a rank takes on its side connection.
STACK, RELEASE = b"stack", b"release"


class RankSetup(NamedTuple):
    """A rank's job, and the files that it uses."""

    job: bytes
    """Pickled, so that the fork server does not import the modules of the wrapper's options."""
    device: Device
    directory: str
    store_file: str
    errors_file: str
    ending_file: str
    view: View | None
    caches: list[str]
    """The folders that stay real in the view."""


class SnapshotRequest(NamedTuple):
    """A rank's message that it has paused, for its view to be kept under this name, if it has one."""

    name: str | None
