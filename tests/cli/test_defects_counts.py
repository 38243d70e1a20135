"""What the manual says of the ledger as a whole."""

from pathlib import Path

from refshard.defects import Reach, Severity, ledger
from refshard.defects.root_causes import SHARED, root_cause
from refshard.releases import ALL_RELEASES

ROOT = Path(__file__).parents[2]


def silent(release=None):
    return [entry for entry in ledger(release) if entry.severity is Severity.SILENT and entry.reach is Reach.PUBLIC]


def test_every_silent_public_entry_is_linked_or_was_searched_for():
    assert [entry.id for entry in silent() if bool(entry.upstream) == entry.was_searched_for] == []


def test_a_report_claims_no_search_that_was_not_made(cli):
    unsearched = next(entry for entry in ledger() if not (entry.upstream or entry.was_searched_for))
    assert "upstream  not searched for" in cli("defects", unsearched.id).stdout


def test_a_shared_cause_lists_silent_entries_that_no_other_lists():
    listed = [id_ for ids in SHARED.values() for id_ in ids]
    assert len(listed) == len(set(listed)) and set(listed) <= {entry.id for entry in silent()}


def test_the_manual_has_the_ledgers_counts():
    counts = {
        "Silently wrong through the public API": lambda release: len(silent(release)),
        "Their root causes": lambda release: len(set(map(root_cause, silent(release)))),
        "Those entries with a report or a fix upstream": lambda release: sum(bool(e.upstream) for e in silent(release)),
        "All, with hangs, errors and private helpers": lambda release: len(ledger(release)),
    }
    figures = (ROOT / "notes/figures.md").read_text()
    for title, count in counts.items():
        assert f"| {title} | {' | '.join(str(count(release)) for release in ALL_RELEASES)} |" in figures
    readme = (ROOT / "README.md").read_text()
    assert f"has {len(silent('2.13'))} defects of torch 2.13" in readme
    assert f"have {counts['Their root causes']('2.13')} root causes" in readme
