"""`refshard run`: where does my script first go wrong?"""

import sys
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from refshard.cli.options import (
    LineArgument,
    ModuleFlag,
    NnodesOption,
    NprocOption,
    NprocPerNodeOption,
    RankDeviceOption,
    ScriptArguments,
    TimeoutOption,
    count_ranks,
)
from refshard.cli.output import JsonFlag, print_json, print_table, reader_may_leave, require_simulator
from refshard.text import counted, printable

if TYPE_CHECKING:
    from refshard_sim.watch import Finding, Report

# Everything after the script's name is the script's, as with torchrun.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}

_CATEGORIES = {
    "op": "DTensor op",
    "redistribute": "redistribute",
    "from_local": "from_local call",
    "to_local": "to_local call",
    "fsdp_gather": "FSDP gather",
    "fsdp_reduce": "FSDP reduce-scatter",
    "save": "saved tensor",
    "load": "loaded tensor",
    "collective": "collective",
}
_MOST_LINES = 4


def command(
    script: LineArgument,
    args: ScriptArguments = None,
    nproc: NprocOption = None,
    nproc_per_node: NprocPerNodeOption = None,
    nnodes: NnodesOption = None,
    device: RankDeviceOption = None,
    module: ModuleFlag = False,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Run on past findings, and list them all.")] = False,
    timeout: TimeoutOption = 120,
    max_elements: Annotated[int, typer.Option(metavar="N", help="Skip the values of larger tensors.")] = 2**22,
    as_json: JsonFlag = False,
) -> None:
    """Run an unchanged torchrun script on local ranks, and report where it first goes wrong.

    Options go before SCRIPT, which may be a torchrun, accelerate launch, deepspeed or python line.
    With --json, the script's own output goes to standard error.
    """
    require_simulator("run")
    from refshard_sim.watch import Interrupted, run_script

    stopped_by = None
    try:
        report = run_script(
            script,
            args or (),
            nproc=count_ranks(nproc, nproc_per_node, nnodes),
            module=module,
            timeout=timeout,
            max_elements=max_elements,
            keep_going=keep_going,
            output=sys.stderr if as_json else None,
            nnodes=nnodes,
            device=device,
        )
    except Interrupted as interruption:
        report, stopped_by = interruption.report, interruption.signal
    with reader_may_leave():
        _print_report(report, as_json, device, stopped_by.name if stopped_by else None)
    raise typer.Exit(1 if report.findings else 128 + stopped_by if stopped_by else 0)


def _print_report(report: "Report", as_json: bool, asked_device: str | None, stopped_by: str | None) -> None:
    from refshard_sim.standin import NOTICE, ON_REAL_GPUS, describe_lacking, describe_replaced

    too_few = f"This host's GPUs cannot take {counted(report.nproc, 'rank')}. " if asked_device == "cuda" else ""
    notes = {
        "stand-in": [too_few + NOTICE, describe_replaced(report.replaced), describe_lacking(report.lacking)],
        "cuda": [ON_REAL_GPUS],
    }
    met = (
        f"The script met a silent defect of torch's; `refshard compare` shows the harm.\n  {defect}"
        for defect in report.met
    )
    note = "\n".join(filter(None, [*met, *notes.get(report.device, ())]))
    if as_json:
        print_json(report.to_json() | {"interrupted": stopped_by})
        if note:
            print(f"refshard: {note}", file=sys.stderr)
        return
    for finding in report.findings:
        print("\n" + "\n".join(map(printable, _describe(finding))))
    _print_counts(report)
    print(note and f"\n{note}")
    print(_verdict(report, stopped_by))


def _describe(finding: "Finding") -> list[str]:
    import linecache

    from refshard_sim.ranks.sites import short_path

    source = linecache.getline(finding.file or "", finding.line or 0).strip()
    callers = [frame for frame in finding.site.frames if frame != finding.site.own_frame]
    facts = {
        "op": [finding.op] if finding.op else [],
        "layouts": finding.layouts[:12],
        "ranks": [", ".join(map(str, finding.ranks))],
        "known": [f"{defect} {defect.upstream or ''}".strip() for defect in finding.known],
        "stack": [f"{short_path(file)}:{line} in {function}" for file, line, function in callers[:8]],
    }
    lines = [f"{finding.site}: {finding.kind}", *([f"    {source}"] if source else [])]
    lines += [f"  {line}" for line in finding.message.splitlines()]
    lines += [
        f"  {'' if at else name + ':':<9}{value}" for name, values in facts.items() for at, value in enumerate(values)
    ]
    return lines + (["", *textwrap.indent(finding.detail, "  ").splitlines()] if finding.detail else [])


def _print_counts(report: "Report") -> None:
    missed = dict.fromkeys(_CATEGORIES, 0)
    for (category, _), count in report.unchecked.items():
        missed[category] += count
    seen = [category for category in _CATEGORIES if report.checked[category] or missed[category]]
    if rows := [
        (f"{_CATEGORIES[category]}s", f"{report.checked[category]:,}", f"{missed[category]:,}") for category in seen
    ]:
        print()
        print_table(("", "checked", "not checked"), rows, right=("checked", "not checked"))
    if report.unchecked:
        print("\nNot checked:")
    for (category, reason), count in report.unchecked.most_common():
        print(printable(f"  {counted(count, _CATEGORIES[category])}: {reason}"))
        print(printable(f"    at {_lines_of(report, category, reason)}"))


def _lines_of(report: "Report", category: str, reason: str) -> str:
    from refshard_sim.ranks.sites import Site

    frames = [key[2] for key, _ in report.unchecked_lines.most_common() if key[:2] == (category, reason)]
    more = f" and {len(frames) - _MOST_LINES} more, which --json lists" if len(frames) > _MOST_LINES else ""
    return ", ".join(str(Site((frame,) if frame else ())) for frame in frames[:_MOST_LINES]) + more


def _verdict(report: "Report", stopped_by: str | None) -> str:
    """The last line. A pass says how much it covers."""
    found = counted(len(report.findings), "finding") if report.findings else "No findings"
    verdict = f"{found} on {counted(report.nproc, 'rank')}, with torch {report.torch}"
    if stopped_by:
        return f"Interrupted by {stopped_by}. Until then: {verdict[0].lower()}{verdict[1:]}."
    if report.findings:
        return f"{verdict}."
    collectives = counted(report.checked["collective"], "collective")
    if report.values_checked:
        missed = f", {report.unchecked.total():,} not checked" if report.unchecked else ""
        checked = f"{counted(report.values_checked, 'result')} checked by value{missed}, {collectives} matched"
        return f"{verdict}: {checked}. Plain tensors are not checked."
    if not report.checked and not report.unchecked:
        return f"Nothing was checked: the script ran no DTensor op and no collective. {verdict}."
    return f"{verdict}, but no value was checked: only {collectives} matched. `refshard compare` checks plain tensors."
