"""The ledger: where torch gives wrong data, hangs, or fails on valid input. It needs no torch."""

from refshard.cases.layouts import LayoutCase, ReadsCase, RedistributeCase
from refshard.defects.entry import Defect, Reach, Severity
from refshard.defects.lookup import get_defect, ledger, matching
from refshard.defects.symptom import Failure, Observation, Symptom

__all__ = [
    "Defect",
    "Failure",
    "LayoutCase",
    "Observation",
    "Reach",
    "ReadsCase",
    "RedistributeCase",
    "Severity",
    "Symptom",
    "get_defect",
    "ledger",
    "matching",
]
