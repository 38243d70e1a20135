"""The tallies of a conformance run."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from refshard_sim.conformance.check import Check, Mismatch


@dataclass
class Divergence:
    """A shrunk case that the ledger does not explain."""

    case: str
    mismatches: list[Mismatch]
    script: str
    """A reproducer that needs only torch."""
    script_path: str | None = None

    def to_json(self) -> dict[str, Any]:
        mismatches = [
            {
                "side": mismatch.side,
                "kind": mismatch.failure,
                "message": mismatch.message,
                "ranks": [dict(zip(("rank", "expected", "actual"), row)) for row in mismatch.rows],
            }
            for mismatch in self.mismatches
        ]
        return {"case": self.case, "mismatches": mismatches, "script": self.script, "script_path": self.script_path}


@dataclass
class AreaReport:
    """One area's verdicts. `refused` is a part of `agree`."""

    classes: dict[str, int]
    agree: int = 0
    known: int = 0
    diverged: int = 0
    refused: int = 0
    defects: dict[str, dict[str, int]] = field(default_factory=dict)
    """Per ledger id, the cases that its predicate `matched`, and those of them that torch `failed`."""
    worlds: Counter[int] = field(default_factory=Counter)
    unchecked: Counter[str] = field(default_factory=Counter)
    skipped: str | None = None
    divergences: list[Divergence] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def cases(self) -> int:
        return self.agree + self.known + self.diverged

    def record(self, check: Check, classes: Iterable[str]) -> None:
        """Count one case."""
        setattr(self, check.verdict, getattr(self, check.verdict) + 1)
        self.refused += check.refused and check.verdict == "agree"
        self.worlds[check.world_size] += 1
        self.unchecked.update(check.unchecked)
        for name in classes:
            self.classes[name] += 1
        failed = {defect.id for mismatch in check.mismatches for defect in check.excuses(mismatch)}
        for defect in check.defects:
            tally = self.defects.setdefault(defect.id, {"matched": 0, "failed": 0})
            tally["matched"] += 1
            tally["failed"] += defect.id in failed

    def to_json(self) -> dict[str, Any]:
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return {"cases": self.cases, **fields, "divergences": [each.to_json() for each in self.divergences]}


@dataclass
class Report:
    """A whole run: the installed `torch`, the `release` record that it was held to, and each area's tallies."""

    torch: str
    release: str
    device: str
    seed: int
    areas: dict[str, AreaReport] = field(default_factory=dict)

    @property
    def exit_status(self) -> int:
        """1 for a divergence; else 2 if an area could not run, since that is no pass; else 0."""
        areas = self.areas.values()
        return 1 if any(area.diverged for area in areas) else 2 if any(area.skipped for area in areas) else 0

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "areas": {name: area.to_json() for name, area in self.areas.items()}}
