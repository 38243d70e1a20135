"""The benchmark's entries and its rules. Nothing is installed or launched."""

import re
from dataclasses import replace

import pytest

from tests.real_bugs.__main__ import PAGE
from tests.real_bugs.bug import (
    DRIVERS,
    Bug,
    collect,
    differs,
    is_scaled,
    ranks_coincide,
    ranks_part,
    second_launch_parts,
)
from tests.real_bugs.running import CHECKOUT, read_shown
from tests.real_bugs.scoring import Outcome, Row, is_confirmed, score, summary

BUG = Bug("https://example.org/1", "A fault", "library", "1.0", "1.1", "train.py", ranks_part("weights"), ("factor",))


def said(status, *causes, warnings=()):
    findings = [{"kind": "gradient", "cause": cause} for cause in causes]
    return {"status": status, "report": {"findings": findings, "warnings": [{"kind": kind} for kind in warnings]}}


def test_entries_are_whole():
    guide = "".join((CHECKOUT / f"notes/guides/{page}.md").read_text("utf-8") for page in ("compare", "resume"))
    for name, bug in collect("BUGS").items():
        assert bug.report.startswith("https://") and bug.faulty != bug.fixed, name
        assert (DRIVERS / bug.driver).is_file(), name
        assert bug.causes and "unknown" not in bug.causes, name
        assert all(f"`{cause}`" in guide for cause in bug.causes), name
        assert all("==" in pin and not pin.startswith("torch==") for pin in bug.companions), name


def test_drivers_know_nothing_of_us():
    assert [path.name for path in DRIVERS.glob("*.py") if "refshard" in path.read_text(encoding="utf-8")] == []


def test_the_page_agrees_with_the_entries():
    page, bugs = PAGE.read_text(encoding="utf-8"), collect("BUGS")
    listed = re.findall(r"^\| \[([\w-]+)\].* \| ([a-z ]+) \|$", page, re.MULTILINE)
    rows = [Row(name, bugs[name], Outcome(outcome)) for name, outcome in listed]
    assert summary(rows) in page
    assert [row.name for row in rows if not row.is_as_expected] == []


@pytest.mark.parametrize(
    ("faulty", "fixed", "outcome"),
    [
        (said(1, "factor", "unknown"), said(0), Outcome.FOUND),
        (said(1, "unknown", "factor"), said(0), Outcome.NO_TRUE_CAUSE),
        (said(1, "factor"), said(1, "scaled"), Outcome.FIXED_NOT_PASSED),
        (said(1, "factor"), said(2), Outcome.FIXED_NOT_PASSED),
        (said(0, warnings=["same-order"]), said(0), Outcome.WARNED),
        (said(0, warnings=["same-order"]), said(0, warnings=["same-order"]), Outcome.MISSED),
        (said(2), said(0), Outcome.NO_VERDICT),
        ({"status": 1, "report": None}, said(0), Outcome.NO_VERDICT),
        (said(1, "factor"), None, Outcome.NOT_SCORED),
    ],
)
def test_only_a_true_cause_and_a_pass_count(faulty, fixed, outcome):
    assert score("name", BUG, faulty, fixed).outcome is outcome


def test_a_miss_needs_a_reason_and_a_find_has_none():
    explained = replace(BUG, miss="One rank has it too.")
    rows = [Row("name", bug, outcome) for bug in (BUG, explained) for outcome in (Outcome.FOUND, Outcome.MISSED)]
    assert [row.is_as_expected for row in rows] == [True, False, False, True]
    assert summary([*rows, Row("name", BUG, Outcome.NOT_CONFIRMED)]).startswith("**Found: 2 of 4**")


def test_a_bug_with_no_fix_is_confirmed_by_a_second_launch_and_is_not_in_the_score():
    unfixed = replace(BUG, fixed=None, symptom=second_launch_parts("rates"))
    shown = [{"rates": [[3, 2, 1]], "second rates": [second]} for second in ([2, 1], [3, 2])]
    assert [is_confirmed(unfixed, {"status": 0, "shown": own}) for own in shown] == [False, True]
    text = summary([score("name", unfixed, said(1, "factor")), score("name", BUG, said(0), said(0))])
    assert text.startswith("**Found: 0 of 1**") and text.endswith("1 failed with a true cause.")


def test_confirming_needs_the_symptom_and_two_runs_that_end():
    parted = read_shown("rank 1 weights: 2 -4e-01\nloss: 3\nrank 0 weights: 2\nrank 0 weights: 0.5\n")
    assert parted == {"weights": [[2, 0.5], [2, -0.4]]}
    equal, doubled = {"weights": [[2, 0.5]] * 2}, {"weights": [[4, 1]] * 2}
    faulty, fixed = ({"status": 0, "shown": shown} for shown in (parted, equal))
    assert is_confirmed(BUG, faulty, fixed)
    assert not is_confirmed(BUG, fixed, fixed) and not is_confirmed(BUG, faulty | {"status": 1}, fixed)
    symptoms = [is_scaled("weights", 2), is_scaled("weights", 3), differs("weights"), ranks_coincide("weights")]
    assert [symptom(doubled, equal) for symptom in symptoms] == [True, False, True, False]
    assert not any(symptom(equal, equal) for symptom in symptoms)
