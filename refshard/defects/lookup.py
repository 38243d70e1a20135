"""Finding entries. Each module under this package that defines `ENTRIES` is part of the ledger."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from refshard.defects.entry import Defect, Reach, Severity
from refshard.defects.symptom import Failure
from refshard.errors import InputError
from refshard.releases import Release, get_release
from refshard.text import quoted, suggestion


@cache
def _entries() -> tuple[Defect, ...]:
    found = pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}.")
    modules = [importlib.import_module(name) for name in sorted(module.name for module in found)]
    entries = [entry for module in modules for entry in getattr(module, "ENTRIES", ())]
    return tuple(
        sorted(entries, key=lambda entry: (list(Severity).index(entry.severity), list(Reach).index(entry.reach)))
    )


def ledger(torch: str | Release | None = None) -> tuple[Defect, ...]:
    """The entries that affect one torch release, or all of them: silent ones first, and of those the public ones."""
    if torch is None:
        return _entries()
    name = get_release(torch).name
    return tuple(entry for entry in _entries() if name in entry.releases)


def get_defect(defect_id: str) -> Defect:
    """The entry with this id."""
    by_id = {entry.id: entry for entry in _entries()}
    if defect_id not in by_id:
        raise InputError(f"the ledger has no entry {quoted(defect_id)}. {suggestion(defect_id, by_id)}")
    return by_id[defect_id]


def behind_error(traceback: str, torch: str | Release) -> tuple[Defect, ...]:
    """The entries about parallel training whose error this is. Their patterns need no case to go with them."""
    return tuple(
        entry for entry in ledger(torch) if entry.area == "training" and entry.excuses(Failure.ERROR, traceback)
    )


def matching(case: object, torch: str | Release) -> tuple[Defect, ...]:
    """The entries for a release whose predicates hold for `case`."""
    return tuple(entry for entry in ledger(torch) if entry.applies_to(case))
