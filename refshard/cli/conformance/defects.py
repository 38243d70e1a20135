"""`refshard defects`: where is torch known to be wrong?"""

import dataclasses
import importlib.metadata
import importlib.util
import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from refshard.cli.output import JsonFlag, print_json, print_table
from refshard.defects import Defect, Reach, Severity, get_defect, ledger
from refshard.defects.aten.entry import AtenDefect
from refshard.defects.aten.verdicts import OpVerdict, kind_of, op_safety, placement_kinds
from refshard.defects.root_causes import root_cause
from refshard.errors import InputError, UnavailableError
from refshard.layout.layout import read_placements
from refshard.releases import DEFAULT_RELEASE, RELEASES, Release, get_release, nearest_release
from refshard.text import counted, printable

_LONGEST_VALUE = 200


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
        _show_op(op, placements, _installed_or(release) if torch is None else release, as_json, _as_json)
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
    script |= {"report": _bug_report(entry, _reproducer(entry, release))} if report else {}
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
    for (severity, reach), group in itertools.groupby(entries, lambda entry: (entry.severity, entry.reach)):
        print()
        print_table((f"{severity}, {reach} API", "cause"), [(entry.id, entry.cause) for entry in group])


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


def _installed_or(default: Release) -> Release:
    """The record nearest to the installed torch, if there is one."""
    return nearest_release(importlib.metadata.version("torch")) if importlib.util.find_spec("torch") else default


def _show_op(
    name: str, placements: str | None, release: Release, as_json: bool, entry_json: Callable[[Defect], dict[str, Any]]
) -> None:
    verdicts, entries = op_safety(name, release)
    if placements is not None:
        kinds = set(map(kind_of, read_placements(placements)[0]))
        entries = [
            entry
            for entry in entries
            if kinds & {*placement_kinds(entry)} or (not placement_kinds(entry) and kinds != {"R"})
        ]
    if as_json:
        swept = [
            dataclasses.asdict(verdict) | {"cases": verdict.cases, "verdict": verdict.verdict} for verdict in verdicts
        ]
        print_json({"torch": release.name, "op": name, "sweep": swept, "defects": list(map(entry_json, entries))})
        return
    subject = printable(name) + (f" with {printable(placements)}" if placements else "")
    print(
        f"{subject} on torch {release.name}: {counted(len(entries), 'known defect') if entries else 'no known defect'}."
    )
    for entry in entries:
        meets = f", with {', '.join(placement_kinds(entry))}" if placement_kinds(entry) else ""
        print(f"\n{entry.id} ({entry.severity}{meets})\n{_indented(entry.cause)}")
    print(
        "\nThe sweep of torch's op database, over all placements:"
        if verdicts
        else "\nNo sweep of this release has run it."
    )
    for verdict in verdicts:
        print(_indented(f"{verdict.name}: {_tallies(verdict)}"))


def _indented(text: str) -> str:
    return textwrap.fill(text, 80, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _tallies(verdict: OpVerdict) -> str:
    if not verdict.cases:
        return f"not checked, since {verdict.reason}."
    names = {"agree": "agreed", "known": "met a known defect", "unexplained": "diverged", "unsupported": "refused"}
    counts = [f"{count} {text}" for name, text in names.items() if (count := getattr(verdict, name))]
    if verdict.unchecked:
        counts.append(f"{verdict.unchecked} not checked ({verdict.reason})")
    no_rule = f" Torch supported no call of {', '.join(verdict.no_rule)}." if verdict.no_rule else ""
    return f"of {counted(verdict.cases, 'case')}, {', '.join(counts)}.{no_rule}"


def _bug_report(entry: Defect, script: str) -> str:
    """Where the installed torch has the defect, its pinned case is run, so that the report has real values."""
    unaffected = [name for name in RELEASES if name not in entry.releases]
    sections = {
        "Describe the bug": entry.cause + (" No error is raised." if entry.severity is Severity.SILENT else ""),
        "To reproduce": f"It needs only torch, and runs on CPUs.\n\n```python\n{script}```",
        "Expected": "The same values, shape and dtype on every rank as whole tensors on one device give.",
        "Actual": "\n\n".join([f"{entry.symptom_text[:1].upper()}{entry.symptom_text[1:]}.", *_observed(entry)]),
        "Releases affected": ", ".join(entry.releases)
        + "."
        + (f" Not seen on {', '.join(unaffected)}." if unaffected else ""),
        "Rule at fault": _rule(entry),
        "Existing reports": entry.upstream or f"{entry.upstream_text.capitalize()}.",
    }
    title = entry.cause.removesuffix(".")
    return f"# {title}\n" + "".join(f"\n## {heading}\n\n{text}\n" for heading, text in sections.items())


def _rule(entry: Defect) -> str:
    if not isinstance(entry, AtenDefect):
        return f"Not traced to one function. {entry.cause}"
    return f"torch/distributed/tensor/{entry.rule}.\n\nIt affects {', '.join(f'`aten.{op}`' for op in entry.ops)}."


def _observed(entry: Defect) -> list[str]:
    if importlib.util.find_spec("torch") is None:
        return []
    version = importlib.metadata.version("torch")
    release = nearest_release(version)
    if release.name not in entry.releases:
        return []
    from refshard_sim.conformance.area import run_case
    from refshard_sim.conformance.areas import get_area
    from refshard_sim.conformance.worlds import Worlds

    with Worlds() as worlds:
        check = run_case(get_area(entry.area), entry.pinned, worlds, release)
    lines = []
    for mismatch in filter(lambda found: found.is_symptom_of(entry), check.mismatches):
        lines.append(mismatch.message.partition("\n")[0])
        lines += [
            f"rank {rank}: expected {wanted[:_LONGEST_VALUE]}, got {found[:_LONGEST_VALUE]}"
            for rank, wanted, found in mismatch.rows
        ]
    return [f"On torch {version}:", "\n".join(["```", *lines, "```"])] if lines else []
