"""What came of one call, and what the ledger says of that."""

import enum
from dataclasses import dataclass, field

from refshard.cases.aten import AtenCall
from refshard.defects import Defect, Failure, Observation, get_defect, matching
from refshard.releases import Release
from refshard_sim.conformance.check import Check, Mismatch, Side

_FAILURES = {"error": Failure.ERROR, "crash": Failure.CRASH, "hang": Failure.HANG}


class TorchError(Exception):
    """The op itself raised. Any other exception on a rank is a fault of ours, and no verdict."""


class Spinning(BaseException):
    """The op is in a loop that does not end. Torch would dress an `Exception` up as its own."""


class CallStatus(enum.StrEnum):
    AGREES = "agrees"
    UNSUPPORTED = "unsupported"
    """Torch has no rule for the op, or every rank refuses the call."""
    UNCHECKED = "unchecked"
    """The values cannot be judged, as when they are random."""
    FAILS = "fails"


@dataclass(frozen=True)
class CallTrial:
    """`kind` is that of a finding of `refshard run`, and `message` says what is wrong, or why nothing was judged."""

    call: AtenCall
    status: CallStatus
    kind: str = ""
    message: str = ""
    as_run: tuple[AtenCall, ...] = field(default=(), repr=False)
    """The call, with its operands as torch redistributed them. There are several where the record leaves it open."""
    observations: tuple[Observation, ...] = field(default=(), repr=False)
    known_elsewhere: tuple[str, ...] = ()
    """The entries of other areas that `refshard run` names for this failure."""
    shown_elsewhere: tuple[str, ...] = ()
    """Those of them whose symptom it is."""


Case = AtenCall | CallTrial
"""A call to check, or the trial of one that is known not to be checked."""


def _matched_defects(trial: CallTrial, release: Release) -> tuple[Defect, ...]:
    """The entries whose predicates hold for the call."""
    found = [entry for call in trial.as_run for entry in matching(call, release)]
    return tuple(dict.fromkeys([*found, *map(get_defect, trial.known_elsewhere)]))


def explaining_defects(trial: CallTrial, release: Release) -> tuple[Defect, ...]:
    """The entries whose symptom a failure is."""
    return tuple(entry for entry in _matched_defects(trial, release) if _explains(entry, trial))


def _explains(entry: Defect, trial: CallTrial) -> bool:
    if entry.id in trial.known_elsewhere:
        return entry.id in trial.shown_elsewhere
    return any(entry.applies_to(seen.case) and entry.explains(seen) for seen in trial.observations)


@dataclass(frozen=True)
class CallMismatch(Mismatch):
    finding: tuple[str, str] = ("", "")
    """The aten op, and the kind of finding."""
    explained_by: tuple[Defect, ...] = ()

    def is_symptom_of(self, defect: Defect) -> bool:
        return defect in self.explained_by


def enter(trial: CallTrial, check: Check) -> None:
    """Record a trial as one case of `refshard conform`. A call that torch does not support counts as refused."""
    check.defects = _matched_defects(trial, check.release)
    check.refused = trial.status is CallStatus.UNSUPPORTED
    if trial.status is CallStatus.UNCHECKED:
        check.unchecked.add(f"the values: {trial.message}")
    if trial.status is CallStatus.FAILS:
        failure, known = _FAILURES.get(trial.kind, Failure.WRONG_DATA), explaining_defects(trial, check.release)
        shown = [
            observation for observation in trial.observations if any(entry.explains(observation) for entry in known)
        ]
        seen = next(iter([*shown, *trial.observations]), None)
        finding = trial.call.family, trial.kind
        check.mismatches.append(CallMismatch(Side.TORCH, failure, trial.message, (), seen, finding, known))
