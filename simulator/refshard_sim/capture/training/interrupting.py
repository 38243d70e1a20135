"""Keeping a run's files as they stand once it has saved, as if it had been killed there. The run itself goes on.

That is done just before the next optimizer step. By then a checkpoint's files are all written and renamed, and it is a
place that every rank reaches without waiting for another to pass it.
"""

from collections.abc import Callable
from typing import TypeAlias

from refshard_sim.capture.training.channels.saved import Saves
from refshard_sim.capture.training.journal import Journal

KeepFiles: TypeAlias = Callable[[str, bool], bool]
"""`(name, is_wanted)` waits for all ranks, keeps the files if any rank wants that, and says whether one did."""
REACH = 100
"""A script must save within this many steps."""
_MOST_BYTES = 2**33
"""The most that all the ranks' records may take together."""
_MOST_SNAPSHOTS = 4


class Interruption:
    """Keeps the files after a save, and again after one from another line: the first may be of the weights alone."""

    def __init__(self, journal: Journal, keep_files: KeepFiles) -> None:
        self._journal, self._keep_files, self._saves = journal, keep_files, Saves(journal)
        self._known_sites: set[str] = set()
        self._snapshots = 0

    def install(self) -> None:
        self._saves.install()
        self._journal.steps_asked = REACH
        self._journal.before_update.append(self._before_update)

    def _before_update(self) -> None:
        journal = self._journal
        if self._snapshots < _MOST_SNAPSHOTS:
            self._saves.wait()
            sites = set(self._saves.sites)
            if self._keep_files(str(journal.number - 1), not sites <= self._known_sites):
                self._known_sites, self._snapshots = sites, self._snapshots + 1
                journal.steps_asked = journal.taken + journal.recording.steps + 1  # One more shows a skipped step.
        if journal.writer.bytes_stored * journal.world_size > _MOST_BYTES:
            journal.steps_asked = min(journal.steps_asked, journal.taken + 1)
