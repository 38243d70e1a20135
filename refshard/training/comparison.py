"""What comparing two training runs found, and how much it covers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from refshard.defects import Defect
from refshard.training.records.schema import START, Place


@dataclass(frozen=True)
class Parting:
    """The first place at which the two runs compute different things."""

    phase: str
    """`data`, `forward`, `backward`, `optimizer`, or `script` for an error or a save."""
    module: str | None
    place: Place | None
    lines: tuple[str, ...]
    is_explained: bool = False
    after: tuple[str, ...] = ()
    """In a forward pass: the modules that have put something out since the last tensor that agrees, that one's too."""
    cause: str = "unknown"
    """What is wrong at that place, as a finding names it."""


@dataclass(frozen=True)
class TrainingFinding:
    """One way in which the runs differ. notes/guides/compare.md lists the kinds and the causes."""

    kind: str
    name: str | None
    step: int
    ranks: tuple[int, ...]
    headline: str
    cause: str = "unknown"
    explanation: str = ""
    parting: Parting | None = None
    error: float | None = None
    """The 2-norm of the difference over that of the reference's tensor."""
    known: tuple[str, ...] = ()
    """The ids of the ledger's entries, if torch is at fault."""

    @property
    def lines(self) -> list[str]:
        texts = self.headline, self.explanation, *(self.parting.lines if self.parting else ())
        return [line for text in texts if text for line in text.split("\n")]

    @property
    def message(self) -> str:
        return "\n  ".join(self.lines)

    def with_defects(self, defects: Sequence[Defect], is_certain: bool) -> "TrainingFinding":
        words = "That is a known defect of torch's" if is_certain else "The ranks met a known defect of torch's"
        lines = [self.explanation, *(f"{words}: {defect}" for defect in defects)]
        known = (*self.known, *(defect.id for defect in defects))
        return replace(self, explanation="\n".join(filter(None, lines)), known=known)

    def to_json(self) -> dict[str, Any]:
        place = self.parting.place if self.parting else None
        return {
            "kind": self.kind,
            "message": self.message,
            "name": self.name,
            "step": self.step,
            "ranks": list(self.ranks),
            "cause": self.cause,
            "error": _finite(self.error),
            "phase": self.parting.phase if self.parting else None,
            "module": self.parting.module if self.parting else None,
            "file": place.file if place else None,
            "line": place.line if place else None,
            "known": list(self.known),
        }


class Caution(NamedTuple):
    """A warning: something that is probably unintended, and may be harmless."""

    kind: str
    message: str
    name: str | None = None
    """The first tensor that it is about."""


class Obstacle(NamedTuple):
    """Why there is no verdict, with a next step. The planner goes by `kind` to see whether another run would help."""

    kind: str
    message: str
    name: str | None = None


@dataclass(frozen=True)
class CheckOutcome:
    """What one check has to say of two runs whose steps agree."""

    faults: tuple[TrainingFinding, ...] = ()
    warnings: tuple[Caution, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Measurement:
    """How far one tensor is from the reference's, and how far rounding lets it be. Both are relative to its size."""

    kind: str
    name: str
    step: int
    error: float
    allowance: float

    @property
    def differs(self) -> bool:
        return self.error > self.allowance


class Resolution(NamedTuple):
    """The smallest relative error that would have been a finding."""

    kind: str
    typical: float
    worst: float
    worst_name: str
    unresolved: tuple[str, ...]
    """Tensors that are all rounding, such as the gradient of a bias that a softmax cancels."""


@dataclass(frozen=True)
class Comparison:
    """The report on a candidate run. `findings` are those of the first step that has any, first cause first."""

    nproc: int
    reference_nproc: int
    torch: str = ""
    steps: int = 0
    """How many optimizer steps were compared."""
    findings: list[TrainingFinding] = field(default_factory=list)
    warnings: list[Caution] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    uncompared: dict[str, str] = field(default_factory=dict)
    """Parameters that were not compared, and why."""
    uncompared_buffers: dict[str, str] = field(default_factory=dict)
    inconclusive: str | None = None
    """Why there is no verdict, and the way on."""
    agrees: list[str] = field(default_factory=list)
    """What still agrees, beside the findings."""
    notes: list[str] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    is_noise_measured: bool = False
    resumed_after: int | None = None
    """The step after which the candidate goes on from the reference's checkpoint."""

    @property
    def exit_status(self) -> int:
        return 1 if self.findings else 2 if self.inconclusive else 0

    def strictly(self) -> "Comparison":
        """With each warning as a finding too."""
        more = [
            TrainingFinding(kind, name, START, (), f"Warning ({kind}), a finding under --strict: {message}", "warning")
            for kind, message, name in self.warnings
        ]
        return replace(self, findings=[*self.findings, *more])

    @property
    def resolution(self) -> Resolution | None:
        kind = "gradient" if self.steps else "output"
        finest: dict[str, float] = {}
        for measurement in self.measurements:
            if measurement.kind == kind and measurement.allowance:
                finest[measurement.name] = min(measurement.allowance, finest.get(measurement.name, math.inf))
        resolved = {name: allowance for name, allowance in finest.items() if allowance < 1}
        if not resolved:
            return None
        worst = max(resolved, key=resolved.__getitem__)
        unresolved = tuple(name for name in finest if name not in resolved)
        return Resolution(kind, statistics.median(resolved.values()), resolved[worst], worst, unresolved)

    def to_json(self) -> dict[str, Any]:
        resolution = self.resolution
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "warnings": [warning._asdict() for warning in self.warnings],
            "compared": self.compared,
            "uncompared": list(self.uncompared),
            "why_uncompared": self.uncompared | self.uncompared_buffers,
            "inconclusive": self.inconclusive,
            "agrees": self.agrees,
            "notes": self.notes,
            "steps": self.steps,
            "nproc": self.nproc,
            "reference_nproc": self.reference_nproc,
            "resumed_after": self.resumed_after,
            "torch": self.torch,
            "noise": "measured" if self.is_noise_measured else "assumed",
            "resolution": resolution._asdict() if resolution else None,
            "measurements": [
                asdict(measurement) | {"error": _finite(measurement.error), "allowance": _finite(measurement.allowance)}
                for measurement in self.measurements
            ],
        }


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def relative(amount: float, size: float) -> float:
    return amount / size if size else math.inf if amount else 0.0
