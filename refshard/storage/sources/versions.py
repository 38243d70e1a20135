"""Telling from what a store says of a file, at two times, whether it is still the same file."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

# Under the names that fsspec's file systems and HTTP give them, in lower case.
_TAGS = "generation", "etag", "blob_id", "xet_hash", "sha", "crc"
_TIMES = "last-modified", "lastmodified", "last_modified", "mtime", "modify", "created"
_COARSEST_CLOCK = 2.0


class Version(NamedTuple):
    """What is not known is None, or absent from `tags`."""

    size: int | None
    tags: dict[str, str]
    modified: float | None

    @classmethod
    def of(cls, fields: Mapping[str, Any], size: int | None) -> "Version":
        """From an entry of a listing, or an answer's headers."""
        known = {name.lower(): value for name, value in fields.items() if value}
        tags = {name: str(known[name]).removeprefix("W/").strip('"') for name in _TAGS if name in known}
        modified = next((_seconds(known[name]) for name in _TIMES if name in known), None)
        return cls(size, {name: tag for name, tag in tags.items() if tag}, modified)

    def differs_from(self, other: "Version") -> bool:
        if None not in (self.size, other.size) and self.size != other.size:
            return True
        if tag := self._shared_tag(other):
            return self.tags[tag] != other.tags[tag]
        if self.modified is None or other.modified is None:
            return False
        is_in_whole_seconds = self.modified.is_integer() or other.modified.is_integer()
        return int(self.modified) != int(other.modified) if is_in_whole_seconds else self.modified != other.modified

    def vouches_for(self, other: "Version", asked_at: float) -> bool:
        """Whether a change of the bytes would have made the two differ. Two writes in one second share a time."""
        if self._shared_tag(other):
            return True
        return self.modified is not None and other.modified is not None and self.modified + _COARSEST_CLOCK < asked_at

    def _shared_tag(self, other: "Version") -> str | None:
        return next((name for name in self.tags if name in other.tags), None)


def _seconds(stamp: object) -> float | None:
    if isinstance(stamp, str):
        with suppress(ValueError):
            return parsedate_to_datetime(stamp).timestamp()
    if isinstance(stamp, datetime):
        return stamp.timestamp()
    return float(stamp) if isinstance(stamp, int | float) else None
