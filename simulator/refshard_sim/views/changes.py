"""What a run did to the files."""

from typing import Literal, NamedTuple


class Change(NamedTuple):
    """One path that differs between a view and the disk."""

    kind: Literal["written", "removed", "moved"]
    path: str
    """As the run knew it."""
    source: str = ""
    """The file in the layer that holds what was written, or the real path that was moved."""
