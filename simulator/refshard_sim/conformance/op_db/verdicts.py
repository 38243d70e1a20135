"""Holding a trial to the ledger."""

from dataclasses import dataclass

from refshard.defects import Defect, Failure, get_defect, matching
from refshard.releases import Release
from refshard_sim.conformance.check import Check, Mismatch, Side
from refshard_sim.conformance.op_db.trial import Status, Trial

_FAILURES = {"error": Failure.ERROR, "crash": Failure.CRASH, "hang": Failure.HANG}


def matched_defects(trial: Trial, release: Release) -> tuple[Defect, ...]:
    """The entries whose predicates hold for the call."""
    found = [entry for call in trial.as_run for entry in matching(call, release)]
    return tuple(dict.fromkeys([*found, *map(get_defect, trial.known_elsewhere)]))


def explaining_defects(trial: Trial, release: Release) -> tuple[Defect, ...]:
    """The entries whose symptom a failure is."""
    return tuple(entry for entry in matched_defects(trial, release) if _explains(entry, trial))


def _explains(entry: Defect, trial: Trial) -> bool:
    if entry.id in trial.known_elsewhere:
        return entry.id in trial.shown_elsewhere
    return any(entry.applies_to(seen.case) and entry.explains(seen) for seen in trial.observations)


@dataclass(frozen=True)
class _Mismatch(Mismatch):
    explained_by: tuple[Defect, ...] = ()

    def is_symptom_of(self, defect: Defect) -> bool:
        return defect in self.explained_by


def enter(trial: Trial, check: Check) -> None:
    """Record a trial as one case of `refshard conform`. A call that torch does not support counts as refused."""
    check.defects = matched_defects(trial, check.release)
    check.refused = trial.status is Status.UNSUPPORTED
    if trial.status is Status.UNCHECKED:
        check.unchecked.add(f"the values: {trial.message}")
    if trial.status is Status.FAILS:
        failure, known = _FAILURES.get(trial.kind, Failure.WRONG_DATA), explaining_defects(trial, check.release)
        shown = [each for each in trial.observations if any(entry.explains(each) for entry in known)]
        seen = next(iter([*shown, *trial.observations]), None)
        check.mismatches.append(_Mismatch(Side.TORCH, failure, trial.message, seen=seen, explained_by=known))
