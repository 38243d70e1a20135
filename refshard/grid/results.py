"""What the combinations of a grid showed."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from refshard.grid.settings import Acceptance, Combination, Grid, chosen
from refshard.training.comparison import Caution, Comparison, TrainingFinding

_OF_A_RUN_THAT_DIES = ("error", "exit", "crash", "hang")


class Status(Enum):
    PASS = "PASS"
    FAIL = "FAIL"
    NO_VERDICT = "NO VERDICT"
    ACCEPTED = "ACCEPTED"


class GridPart(NamedTuple):
    """Counted from 1."""

    number: int = 1
    total: int = 1


@dataclass(frozen=True)
class Trial:
    """One combination's comparison."""

    grid: Grid
    combination: Combination
    comparison: Comparison
    command: str
    """The shell line that repeats it."""
    seconds: float = 0.0

    @property
    def title(self) -> str:
        return self.grid.title(self.combination)

    @property
    def findings(self) -> list[TrainingFinding]:
        """Those that nobody has accepted."""
        return [
            finding
            for finding in self.comparison.findings
            if not any(acceptance.covers(self.combination, finding) for acceptance in self.grid.accepted)
        ]

    @property
    def acceptances(self) -> list[Acceptance]:
        return [
            acceptance
            for acceptance in self.grid.accepted
            if any(acceptance.covers(self.combination, finding) for finding in self.comparison.findings)
        ]

    @property
    def status(self) -> Status:
        if self.findings:
            return Status.FAIL
        if self.comparison.inconclusive:
            return Status.NO_VERDICT
        return Status.ACCEPTED if self.comparison.findings else Status.PASS

    @property
    def symptom(self) -> tuple[Status, bool, bool]:
        """Shrinking keeps this, so that it cannot slide from wrong numbers to a crash, and lose the first."""
        dies = any(finding.kind in _OF_A_RUN_THAT_DIES for finding in self.findings)
        return self.status, dies, self.grid.resumes(self.combination)

    def explains(self, other: "Trial") -> bool:
        """Whether `other` has these choices, and ends as they would make it end."""
        is_alike = self.symptom == other.symptom or (self.status, other.status) == (Status.FAIL, Status.NO_VERDICT)
        return is_alike and chosen(self.combination).items() <= chosen(other.combination).items()

    def to_json(self) -> dict[str, Any]:
        whole = self.comparison.to_json()
        return {
            "choices": self.grid.named(self.combination),
            "status": self.status.name.lower().replace("_", "-"),
            "findings": [finding.to_json() for finding in self.findings],
            "accepted": [finding.to_json() for finding in self.comparison.findings if finding not in self.findings],
            "reasons": [acceptance.reason for acceptance in self.acceptances],
            **{key: whole[key] for key in ("inconclusive", "warnings", "why_uncompared", "notes", "steps")},
            "command": self.command,
            "seconds": round(self.seconds, 2),
        }


@dataclass(frozen=True)
class Results:
    grid: Grid
    shard: GridPart
    planned: Sequence[Combination]
    """The combinations that this shard runs."""
    trials: Sequence[Trial]
    """The comparisons in the order in which they ran, with those for shrinking."""
    shrunk: Sequence[Trial]
    """Each set of choices that does not pass, and that has none to spare."""
    stale: Sequence[Acceptance]
    """The acceptances whose findings no longer occur."""
    unchecked_pairs: int
    """Pairs of choices that no passing combination has."""

    def with_status(self, status: Status) -> list[Trial]:
        return [trial for trial in self.shrunk if trial.status is status]

    def explanation_of(self, trial: Trial) -> Trial | None:
        return trial if trial in self.shrunk else next((one for one in self.shrunk if one.explains(trial)), None)

    @property
    def fails_for_stale(self) -> bool:
        return bool(self.stale and self.grid.options.get("strict"))

    @property
    def exit_status(self) -> int:
        if self.with_status(Status.FAIL) or self.fails_for_stale:
            return 1
        return 2 if self.with_status(Status.NO_VERDICT) else 0

    @property
    def warnings(self) -> list[tuple[Caution, list[Trial]]]:
        """One of each kind, with the trials that have that kind. It is that of the first, which has fewest choices."""
        by_kind: dict[str, tuple[Caution, list[Trial]]] = {}
        for trial in sorted(self.trials, key=lambda trial: len(chosen(trial.combination))):
            for kind, warning in {warning.kind: warning for warning in trial.comparison.warnings}.items():
                by_kind.setdefault(kind, (warning, []))[1].append(trial)
        return list(by_kind.values())

    def to_json(self) -> dict[str, Any]:
        groups = {"failures": Status.FAIL, "no_verdict": Status.NO_VERDICT, "accepted": Status.ACCEPTED}
        stale = [(number, entry) for number, entry in enumerate(self.grid.accepted, 1) if entry in self.stale]
        return {
            **{key: [trial.to_json() for trial in self.with_status(status)] for key, status in groups.items()},
            "stale": [{"entry": number, "reason": entry.reason} for number, entry in stale],
            "warnings": [
                warning._asdict() | {"choices": self.grid.named(trials[0].combination)}
                for warning, trials in self.warnings
            ],
            "combinations": [trial.to_json() | {"planned": trial.combination in self.planned} for trial in self.trials],
            "unchecked_pairs": self.unchecked_pairs,
            "axes": {axis.name: list(map(axis.label, range(len(axis.choices)))) for axis in self.grid.axes},
            "shard": list(self.shard),
        }
