"""From the results on a bug's two releases to its row of the table."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tests.real_bugs.bug import Bug

Result = Mapping[str, Any] | None


class Outcome(StrEnum):
    FOUND = "found"
    FOUND_UNFIXED = "failed with a true cause"
    NO_TRUE_CAUSE = "failed without a true cause"
    FIXED_NOT_PASSED = "the fixed release did not pass"
    WARNED = "warned"
    MISSED = "missed"
    NO_VERDICT = "no verdict"
    NOT_SCORED = "not scored"
    NOT_CONFIRMED = "not confirmed"


@dataclass(frozen=True)
class Row:
    name: str
    bug: Bug
    outcome: Outcome
    on_faulty: str = ""
    on_fixed: str = ""

    @property
    def is_as_expected(self) -> bool:
        """A bug is confirmed, and has a reason for its miss just if it is not found."""
        if self.outcome in (Outcome.NOT_CONFIRMED, Outcome.NOT_SCORED):
            return False
        return (self.outcome in (Outcome.FOUND, Outcome.FOUND_UNFIXED)) != bool(self.bug.miss)


def is_confirmed(bug: Bug, faulty: Result, fixed: Result = None) -> bool:
    """The bug is silent, so both releases must run to the end."""
    results = (faulty, fixed) if bug.fixed else (faulty,)
    ran = all(result and result["status"] == 0 and result["shown"] for result in results)
    return ran and bug.symptom(faulty["shown"], fixed["shown"] if fixed else {})


def score(name: str, bug: Bug, faulty: Result, fixed: Result = None) -> Row:
    if not faulty or (bug.fixed and not fixed):
        return Row(name, bug, Outcome.NOT_SCORED)
    is_fix_clean = not fixed or _verdict(fixed) == "PASS"
    if _verdict(faulty) == "FAIL":
        found = Outcome.FOUND if fixed else Outcome.FOUND_UNFIXED
        outcome = found if _first_cause(faulty) in bug.causes else Outcome.NO_TRUE_CAUSE
        if not is_fix_clean:
            outcome = Outcome.FIXED_NOT_PASSED
    elif fixed and _warnings(faulty) - _warnings(fixed) and is_fix_clean:
        outcome = Outcome.WARNED
    else:
        outcome = Outcome.MISSED if _verdict(faulty) == "PASS" else Outcome.NO_VERDICT
    return Row(name, bug, outcome, _describe(faulty), _describe(fixed) if fixed else "")


def _verdict(result: Result) -> str:
    # Python's own exit status for a crash is 1 too, but then there is no report.
    return {0: "PASS", 1: "FAIL"}.get(result["status"], "NO VERDICT") if result["report"] else "NO VERDICT"


def _first_cause(result: Result) -> str:
    first = result["report"]["findings"][0]
    return first["cause"] or first["kind"]


def _warnings(result: Result) -> set[str]:
    return {warning["kind"] for warning in result["report"]["warnings"]} if result["report"] else set()


def _describe(result: Result) -> str:
    verdict = _verdict(result)
    text = f"FAIL, `{_first_cause(result)}`" if verdict == "FAIL" else verdict
    return "; ".join([text, *(f"warns `{kind}`" for kind in sorted(_warnings(result)))])


def summary(rows: list[Row]) -> str:
    confirmed = [row for row in rows if row.outcome is not Outcome.NOT_CONFIRMED]
    scored, unfixed = ([row for row in confirmed if bool(row.bug.fixed) == has_fix] for has_fix in (True, False))
    counts = Counter(row.outcome for row in scored)
    libraries = len({row.bug.package for row in scored})
    text = f"**Found: {counts.pop(Outcome.FOUND, 0)} of {len(scored)}** confirmed bugs, in {libraries} libraries."
    if others := "; ".join(f"{outcome}, {counts[outcome]}" for outcome in Outcome if counts[outcome]):
        text += f" The others: {others}."
    if unfixed:
        failing = sum(row.outcome is Outcome.FOUND_UNFIXED for row in unfixed)
        text += f" Of {len(unfixed)} more that have no released fix, {failing} failed with a true cause."
    return text


def render(rows: list[Row], leads: Mapping[str, str]) -> str:
    """Markdown, from the score to the reports that do not count."""
    lines = [summary(rows), "", "| Bug | Fault | Faulty, fixed | Compared | On the faulty | On the fixed | Result |"]
    lines.append("|---" * 7 + "|")
    for row in rows:
        bug = row.bug
        plan = f"{bug.nproc}, resumed" if bug.resume_args else f"{bug.nproc} against {bug.reference_nproc}"
        if bug.reference_args is not None:
            plan += f", with `{bug.reference_args}`" if bug.reference_args else ", with no arguments"
        releases = f"{bug.package} {bug.faulty}, {bug.fixed or 'none'}"
        cells = [f"[{row.name}]({bug.report})", bug.fault, releases, plan, row.on_faulty, row.on_fixed, row.outcome]
        lines.append(f"| {' | '.join(cells)} |")
    if misses := [f"- **{row.name}.** {row.bug.miss}" for row in rows if row.bug.miss]:
        lines += ["", "## Why the others are not found", "", *misses]
    if leads:
        lines += ["", "## Reports that were not confirmed", "", *(f"- <{url}>: {why}" for url, why in leads.items())]
    return "\n".join(lines) + "\n"
