"""`refshard defects`: where is torch known to be wrong?"""

import importlib.util
import itertools
import textwrap
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from refshard.cli.defects_op import installed_or, show_op
from refshard.cli.defects_report import bug_report
from refshard.cli.output import JsonFlag, print_json, print_table
from refshard.defects import Defect, Reach, Severity, get_defect, ledger
from refshard.defects.root_causes import root_cause
from refshard.errors import InputError, UnavailableError
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import counted


def _version_option(flag: str, help_text: str) -> Any:
    return typer.Option(flag, metavar="VERSION", help=help_text)


def command(
    defect_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show one entry in full.")] = None,
    torch: Annotated[str | None, _version_option("--torch", f"The torch release. Default: {DEFAULT_RELEASE}.")] = None,
    old: Annotated[str | None, _version_option("--from", "With --to: what an upgrade fixes and breaks.")] = None,
    new: Annotated[str | None, _version_option("--to", "The release that --from is compared with.")] = None,
    reproducer: Annotated[bool, typer.Option("--reproducer", help="Print the entry's torch-only script.")] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Print a bug report on the entry, to send upstream.")
    ] = False,
    op: Annotated[
        str | None, typer.Option(metavar="NAME", help="Is this op safe? Default: the installed torch.")
    ] = None,
    placements: Annotated[
        str | None, typer.Option(metavar="TEXT", help="With --op: only with these placements.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List where torch gives wrong data, hangs, or fails on valid input."""
    if (reproducer or report) and defect_id is None:
        flag = "--report" if report else "--reproducer"
        raise InputError(f"{flag} needs an entry. Run `refshard defects` to list them, and give one's id.")
    release = get_release(DEFAULT_RELEASE if torch is None else torch)
    if op is not None or placements is not None:
        if op is None or (defect_id, old, new) != (None, None, None):
            raise InputError("--op goes without an id, --from or --to. Write --op mse_loss --placements 'S(0)'.")
        show_op(op, placements, installed_or(release) if torch is None else release, as_json, _as_json)
    elif old is not None or new is not None:
        if old is None or new is None or torch is not None or defect_id is not None:
            raise InputError("--from and --to go together, without --torch or an id. Write --from 2.11 --to 2.16.")
        _show_upgrade(get_release(old), get_release(new), as_json)
    elif defect_id is not None:
        _show_entry(get_defect(defect_id.strip().lower()), release, reproducer, report, as_json)
    elif as_json:
        print_json({"torch": release.name, "defects": list(map(_as_json, ledger(release)))})
    else:
        _show_release(release)


def _show_release(release: Release) -> None:
    entries = ledger(release)
    silent = [entry for entry in entries if entry.severity is Severity.SILENT and entry.reach is Reach.PUBLIC]
    print(f"{counted(len(entries), 'known defect')} in torch {release.name}.")
    print(f"The first {len(silent)} give wrong results through the public API, with no error.")
    print(f"Those have {counted(len(set(map(root_cause, silent))), 'root cause')}.")
    print("`refshard defects ID` shows one in full.")
    _print_entries(entries)


def _show_upgrade(old: Release, new: Release, as_json: bool) -> None:
    before, after = ledger(old), ledger(new)
    groups = {
        "fixed": [entry for entry in before if entry not in after],
        "introduced": [entry for entry in after if entry not in before],
        "remaining": [entry for entry in after if entry in before],
    }
    if as_json:
        listed = {name: list(map(_as_json, entries)) for name, entries in groups.items()}
        print_json({"from": old.name, "to": new.name, **listed})
        return
    fixed, introduced, remaining = groups.values()
    print(
        f"From torch {old.name} to {new.name}: {counted(len(fixed), 'known defect')} fixed, "
        f"{len(introduced)} introduced, {len(remaining)} in both."
    )
    for title, entries in (f"Fixed, or refused outright, in {new.name}", fixed), (f"New in {new.name}", introduced):
        if entries:
            print(f"\n{title}:")
            _print_entries(entries)
    print(f"\n`refshard defects --torch {new.name}` lists all that are in {new.name}.")


def _show_entry(entry: Defect, release: Release, reproducer: bool, report: bool, as_json: bool) -> None:
    script = {"reproducer": _reproducer(entry, release)} if reproducer else {}
    script |= {"report": bug_report(entry, _reproducer(entry, release))} if report else {}
    if as_json:
        print_json({"torch": release.name, "defects": [_as_json(entry) | script]})
    elif script:
        print(script["report" if report else "reproducer"], end="")
    else:
        fields = _as_json(entry) | {"upstream": entry.upstream_text}
        if fields["root"] == entry.cause:
            del fields["root"]
        for key, value in fields.items():
            text = ", ".join(value) if isinstance(value, tuple) else value
            print(textwrap.fill(f"{key:<10}{text}", 80, subsequent_indent=" " * 10, break_on_hyphens=False))


def _print_entries(entries: Sequence[Defect]) -> None:
    """A table for each severity and reach, in the ledger's order."""
    for (severity, reach), group in itertools.groupby(entries, lambda each: (each.severity, each.reach)):
        print()
        print_table((f"{severity}, {reach} API", "cause"), [(each.id, each.cause) for each in group])


def _as_json(entry: Defect) -> dict[str, Any]:
    names = "id", "area", "cause", "releases", "failures", "upstream"
    added = {
        "pinned": repr(entry.pinned),
        "severity": entry.severity,
        "reach": entry.reach,
        "symptom": entry.symptom_text,
        "root": root_cause(entry),
    }
    return {name: getattr(entry, name) for name in names} | added


def _reproducer(entry: Defect, release: Release) -> str:
    """The script for `release`, or for the newest release that has the defect. Writing it needs no torch."""
    if missing := [name for name in ("hypothesis", "multiprocess") if importlib.util.find_spec(name) is None]:
        raise UnavailableError(f"the simulator writes reproducers. It needs: pip install {' '.join(missing)}")
    from refshard_sim.conformance.areas import get_area

    affected = release if release.name in entry.releases else get_release(entry.releases[-1])
    return get_area(entry.area).script(entry.pinned, affected)
