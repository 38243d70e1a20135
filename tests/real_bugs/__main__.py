"""`python -m tests.real_bugs FOLDER [NAME ...]`: score `refshard compare` on reported bugs of released libraries."""

import argparse
import sys
from pathlib import Path

from tests.real_bugs.bug import Bug, collect
from tests.real_bugs.running import CHECKOUT, STAGES, Trial
from tests.real_bugs.scoring import Outcome, Result, Row, is_confirmed, render, score

PAGE = CHECKOUT / "notes/reference/real-bugs.md"
HEADING = "## Results\n\n"
"""The page is rewritten from here on."""


def results(name: str, bug: Bug, stage: str, options: argparse.Namespace) -> list[Result]:
    """On the faulty release and, if there is one, on the fixed one."""
    releases = filter(None, (bug.faulty, bug.fixed))
    trials = [Trial(options.folder.resolve(), name, bug, stage, release) for release in releases]
    for trial in trials:
        if options.only in (None, stage) and (stage in options.redo or not trial.saved()):
            print(f"{name}: {stage} on {bug.package} {trial.release}", file=sys.stderr, flush=True)
            trial.run()
    return [trial.saved() for trial in trials]


def try_bug(name: str, bug: Bug, options: argparse.Namespace) -> Row:
    if not is_confirmed(bug, *results(name, bug, "confirm", options)):
        return Row(name, bug, Outcome.NOT_CONFIRMED)
    return score(name, bug, *results(name, bug, "score", options))


def main() -> int:
    bugs = collect("BUGS")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the releases and the results are, or are to be put")
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(bugs)}")
    parser.add_argument("--only", choices=[*STAGES, "table"], help="run just one stage, or neither")
    parser.add_argument("--redo", choices=STAGES, action="append", default=[], help="do not use its saved results")
    parser.add_argument("--page", action="store_true", help=f"write the table to {PAGE.relative_to(CHECKOUT)}")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in bugs]:
        parser.error(f"no bug is called {', '.join(unknown)}; --help lists the names")
    if options.page and options.names:
        parser.error("the page has every bug, so --page takes no names")
    rows = [try_bug(name, bugs[name], options) for name in options.names or bugs]
    table = render(rows, {} if options.names else collect("LEADS"))
    print(table, end="")
    if options.page:
        PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + HEADING + table, encoding="utf-8")
    if surprises := [row.name for row in rows if not row.is_as_expected]:
        print(f"Not as its entry says: {', '.join(surprises)}. See {options.folder / 'results'}.", file=sys.stderr)
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
