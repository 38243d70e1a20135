"""What a watched run found, and how much of it was checked."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from refshard.defects import Defect
from refshard_sim.ranks.sites import Frame, Site

BY_VALUE = ("op", "redistribute", "fsdp_gather", "fsdp_reduce", "save", "load")
"""The categories whose values are checked."""


@dataclass(frozen=True)
class Finding:
    """One place where a script goes wrong. notes/guides/run.md lists the kinds."""

    kind: str
    message: str
    site: Site
    ranks: tuple[int, ...]
    order: int = field(default=0, repr=False, compare=False)
    """How many records the rank had made by then, which tells the first finding from those that follow it."""
    op: str | None = None
    layouts: tuple[str, ...] = ()
    known: tuple[Defect, ...] = ()
    """The ledger's entries for this failure."""
    detail: str = ""
    """Tracebacks or stacks."""
    other: Site = field(default_factory=Site)
    """Of a race: the earlier work, which may still be running."""

    @property
    def file(self) -> str | None:
        return self.site.own_frame[0] if self.site.own_frame else None

    @property
    def line(self) -> int | None:
        return self.site.own_frame[1] if self.site.own_frame else None

    def to_json(self) -> dict[str, Any]:
        """The finding as plain data. Its `message` stands alone: it gives the place, and the ledger's ids."""
        forward, other = Site(self.site.forward).own_frame, self.other.own_frame
        known = "".join(f" Known torch defect: {defect.id}." for defect in self.known)
        return {
            "kind": self.kind,
            "message": f"{self.site}: {self.message}{known}" if self.file else self.message,
            "file": self.file,
            "line": self.line,
            "forward": forward and {"file": forward[0], "line": forward[1]},
            "other": other and {"file": other[0], "line": other[1]},
            "op": self.op,
            "layouts": list(self.layouts),
            "ranks": list(self.ranks),
            "known": [{"id": defect.id, "cause": defect.cause, "upstream": defect.upstream} for defect in self.known],
            "stack": [{"file": file, "line": line, "function": name} for file, line, name in self.site.frames],
            "detail": self.detail,
        }


@dataclass
class Report:
    """The findings, earliest first, and a count of what ranks did together, by category."""

    torch: str
    nproc: int
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False
    """Whether every rank ran the script to its end."""
    checked: Counter[str] = field(default_factory=Counter)
    unchecked: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Keyed by category and reason."""
    unchecked_lines: Counter[tuple[str, str, Frame | None]] = field(default_factory=Counter)
    """The same, by the script's line too."""
    device: str = "cpu"
    """What the ranks ran on: "stand-in" (the CPU, standing in for CUDA), "cpu" or "cuda"."""
    replaced: list[str] = field(default_factory=list)
    """The libraries' kernels that the stand-in replaced."""
    lacking: list[str] = field(default_factory=list)
    """The names in the stand-in's tables that this torch does not have."""
    met: list[Defect] = field(default_factory=list)
    """Silent defects of torch's parallel training that the script met. Only `compare` can show their harm."""

    def note_unchecked(self, category: str, reason: str, site: Site) -> None:
        """Count something that could not be checked."""
        self.unchecked[category, reason] += 1
        self.unchecked_lines[category, reason, site.own_frame] += 1

    @property
    def values_checked(self) -> int:
        """How many results were held against what they should be. Collectives and layouts are only matched."""
        return sum(self.checked[category] for category in BY_VALUE)

    def share_checked(self, category: str = "op") -> float:
        """The fraction of a category that was checked by value."""
        missed = sum(count for (kind, _), count in self.unchecked.items() if kind == category)
        return self.checked[category] / (self.checked[category] + missed) if missed else 1.0

    def to_json(self) -> dict[str, Any]:
        """The report as plain data."""
        unchecked: dict[str, dict[str, int]] = {}
        for (category, reason), count in self.unchecked.most_common():
            unchecked.setdefault(category, {})[reason] = count
        return {
            "torch": self.torch,
            "nproc": self.nproc,
            "finished": self.finished,
            "findings": [finding.to_json() for finding in self.findings],
            "checked": dict(self.checked),
            "unchecked": unchecked,
            "unchecked_lines": [
                {"category": category, "reason": reason, "file": at and at[0], "line": at and at[1], "count": count}
                for (category, reason, at), count in self.unchecked_lines.most_common()
            ],
            "values_checked": self.values_checked,
            "device": self.device,
            "replaced": self.replaced,
            "lacking": self.lacking,
            "met": [defect.id for defect in self.met],
        }
