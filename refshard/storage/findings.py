"""What can be wrong with a checkpoint, as data and as errors."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from refshard.errors import RefshardError
from refshard.text import printable, without_secrets

UNSUPPORTED = "unsupported"
"""The one kind of finding that is no damage: the checkpoint uses a feature that we cannot read."""
_LONGEST_TEXT = 2**14


@dataclass(frozen=True)
class CheckpointFinding:
    """One defect, and as much of its place as is known."""

    kind: str
    cause: str
    key: str | None = None
    region: str | None = None
    file: str | None = None

    @property
    def message(self) -> str:
        """The place and the cause, safe to print."""
        subject = f"{self.key or ''}{self.region or ''}"
        place = " in ".join(part for part in (subject, self.file) if part)
        return printable(f"{place}: {self.cause}" if place else self.cause)

    def at(self, *, key: str | None = None, region: str | None = None, file: str | None = None) -> "CheckpointFinding":
        """This finding, with the parts of its place that it lacked."""
        return replace(self, key=self.key or key, region=self.region or region, file=self.file or file)

    def to_json(self) -> dict[str, str | None]:
        return {"kind": self.kind, "message": self.message, "key": self.key, "region": self.region, "file": self.file}


class CheckpointError(RefshardError):
    """A checkpoint is damaged, or uses a feature that we cannot read. `finding` says which, and where."""

    def __init__(self, finding: CheckpointFinding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return self.finding.message


def problem(kind: str, cause: str) -> CheckpointError:
    """An error from code that does not know the key or the file. Its callers add them."""
    return CheckpointError(CheckpointFinding(kind, cause))


def format_region(offsets: Iterable[int], sizes: Iterable[int]) -> str:
    """A box as an index: `[2:4, 0:7]`. A 0-d tensor has none."""
    spans = ", ".join(f"{offset}:{offset + size}" for offset, size in zip(offsets, sizes))
    return f"[{spans}]" if spans else ""


class _BriefRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 80, 80

    def repr_ndarray(self, x: Any, level: int) -> str:
        # Numpy shortens only long dims, so it would print every element of an array with many short ones.
        return self.repr_instance(x, level) if x.ndim <= 4 or x.size <= 1000 else f"<an array of shape {x.shape}>"

    def repr_str(self, x: str, level: int) -> str:
        # A run's saved arguments often hold a URL. Its secrets go first, since a cut could hide what they are.
        return super().repr_str(without_secrets(x[:_LONGEST_TEXT]), level)

    def repr_bytes(self, x: bytes, level: int) -> str:
        return self.repr_instance(without_secrets(x[:_LONGEST_TEXT].decode("latin1")).encode("latin1"), level)

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 256 else f"<an integer of {x.bit_length()} bits>"


def brief(value: object) -> str:
    """A short form of a value from a file. Plain `repr` can take forever on one whose parts are shared."""
    return printable(_BriefRepr().repr(value))
