"""The tallies of a conformance run."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from refshard_sim.conformance.check import Check, Mismatch
from refshard_sim.conformance.worlds import World

_NOT_RUN_PER_CASE, _LEAST_NOT_RUN = 3, 30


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
    """Cases per world size."""
    ran_on: dict[int, World] = field(default_factory=dict)
    """The backend and devices of each world size."""
    unchecked: Counter[str] = field(default_factory=Counter)
    not_run: Counter[str] = field(default_factory=Counter)
    """Per reason, the cases that could not run. They are no part of `cases`."""
    skipped: str | None = None
    divergences: list[Divergence] = field(default_factory=list)
    seconds: float = 0.0
    matched_but_right: Counter[str] = field(default_factory=Counter)
    """Per ledger id, the cases that it matched in which torch gave the right result. Many mean a wide predicate."""

    @property
    def cases(self) -> int:
        return self.agree + self.known + self.diverged

    @property
    def cases_by_world(self) -> Counter[World]:
        return Counter({self.ran_on[size]: count for size, count in sorted(self.worlds.items())})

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
        if not (check.mismatches or check.refused):
            self.matched_but_right.update(defect.id for defect in check.defects)

    def record_not_run(self, reason: str, wanted: int) -> None:
        """Count a case that could not run. Others take its place, until too many have failed to."""
        self.not_run[reason] += 1
        if self.not_run.total() > max(_NOT_RUN_PER_CASE * wanted, _LEAST_NOT_RUN):
            self.skipped = f"too few of its cases can run here: {self.not_run.most_common(1)[0][0]}"

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "ran_on"}
        fields["worlds"] = _worlds_json(self.cases_by_world)
        return {"cases": self.cases, **fields, "divergences": [divergence.to_json() for divergence in self.divergences]}


@dataclass
class ConformReport:
    """A whole run: the installed `torch`, the `release` record that it was held to, and each area's tallies."""

    torch: str
    release: str
    device: str
    seed: int
    areas: dict[str, AreaReport] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What limits the whole run's worth."""
    ended_early: str | None = None
    """Why, if a job lost a rank."""

    @property
    def cases_by_world(self) -> Counter[World]:
        return sum((area.cases_by_world for area in self.areas.values()), Counter())

    @property
    def exit_status(self) -> int:
        """1 for a divergence; else 2 if an area could not run, since that is no pass; else 0.

        A run that ended early gives 2 whatever it had found: its ranks can no longer agree on anything else.
        """
        if self.ended_early:
            return 2
        areas = self.areas.values()
        return 1 if any(area.diverged for area in areas) else 2 if any(area.skipped for area in areas) else 0

    def to_json(self) -> dict[str, Any]:
        areas = {name: area.to_json() for name, area in self.areas.items()}
        return {**vars(self), "areas": areas, "worlds": _worlds_json(self.cases_by_world)}


def _worlds_json(cases: Counter[World]) -> list[dict[str, Any]]:
    return [{**world._asdict(), "cases": count} for world, count in cases.items()]
