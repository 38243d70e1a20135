"""`refshard conform`: does the installed torch agree with the model?"""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refshard.cli.options import SeedOption
from refshard.cli.output import JsonFlag, print_json, print_table, progress, require_simulator
from refshard.layout.notation import parse_integers
from refshard.text import counted, printable

if TYPE_CHECKING:
    from refshard_sim.conformance.report import ConformReport, Divergence

_FAULTS = {
    "model": "the model breaks the meaning",
    "torch": "torch breaks the meaning",
    "behaviour": "torch does not do what the model expects",
}
_LONGEST_CELL = 400


def command(
    area: Annotated[
        list[str] | None, typer.Option("--area", metavar="AREA", help="Run only this area. Repeatable.")
    ] = None,
    op: Annotated[
        list[str] | None, typer.Option("--op", metavar="GLOB", help="Run the area op-db on only these ops. Repeatable.")
    ] = None,
    cases: Annotated[int, typer.Option(metavar="N", help="Cases per area.")] = 100,
    seed: SeedOption = 0,
    world: Annotated[
        list[str] | None,
        typer.Option("--world", metavar="W", help="Ranks, up to 64. Repeatable. Default: 4, 6 and 8, or the job's."),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="cpu|cuda|stand-in", help="stand-in runs the cases of cuda without a GPU.")
    ] = "cpu",
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write reproducers.")] = Path("refshard-repro"),
    scratch: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to save checkpoints. Every node of a job must see it.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check real torch.distributed, on local processes, against the model.

    On a cluster: torchrun --nnodes N --nproc-per-node K -m refshard_sim conform
    """
    require_simulator("conform")
    from refshard_sim.conformance.areas import OP_DB, case_counts
    from refshard_sim.conformance.runner import conform
    from refshard_sim.conformance.worlds import open_worlds

    areas = [name for listed in area or () for name in listed.split(",")]
    sizes = [size for listed in world or () for size in parse_integers(listed, "world", "4")]
    with _no_hypothesis_litter(), open_worlds(device, scratch) as worlds, progress() as bar:
        asked = areas or ([OP_DB] if op else None)
        task = bar.add_task("starting ranks", total=sum(case_counts(asked, cases, worlds.device).values()))
        report = conform(
            asked, cases=cases, seed=seed, world_sizes=sizes, worlds=worlds,
            ops=[glob for listed in op or () for glob in listed.split(",")],
            on_case=lambda name: bar.update(task, advance=1, description=name),
        )  # fmt: skip
    try:
        write_reproducers(report, out)
    finally:
        if as_json:
            print_json(report.to_json())
        else:
            print_report(report)
    raise typer.Exit(report.exit_status)


@contextlib.contextmanager
def _no_hypothesis_litter() -> Iterator[None]:
    """Hypothesis would leave a cache folder in the working directory."""
    from hypothesis.configuration import set_hypothesis_home_dir

    with tempfile.TemporaryDirectory(prefix="refshard-") as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)


def write_reproducers(report: "ConformReport", folder: Path) -> None:
    """Write each divergence's script, never over an earlier one."""
    for name, area in report.areas.items():
        for divergence in area.divergences:
            folder.mkdir(parents=True, exist_ok=True)
            paths = (folder / f"repro_{name.replace('-', '_')}_{number}.py" for number in itertools.count(1))
            path = next(path for path in paths if not path.exists())
            path.write_text(divergence.script, encoding="utf-8")
            divergence.script_path = str(path)


def print_report(report: "ConformReport") -> None:
    """The summary, the ledger's tallies, what was not checked, and then each divergence."""
    areas = report.areas
    print(f"torch {report.torch} on {report.device}, against the record for {report.release}, seed {report.seed}")
    for world, count in report.cases_by_world.items():
        print(f"  {counted(count, 'case')}: {world}")
    print(*(f"Note: {note}\n" for note in report.notes), sep="")
    counts = ("cases", "agree", "refused", "known", "diverged")
    rows = [(name, *(getattr(area, count) for count in counts), f"{area.seconds:.1f}") for name, area in areas.items()]
    print_table(("area", *counts, "seconds"), rows, right=(*counts, "seconds"))
    tallies = [
        (id_, name, *tally.values()) for name, area in areas.items() for id_, tally in sorted(area.defects.items())
    ]
    if tallies:
        print("\nKnown torch defects that these cases met (see `refshard defects ID`):\n")
        print_table(("defect", "area", "matched", "failed"), tallies, right=("matched", "failed"))
    notes = [
        f"{name}, {counted(count, 'case')}: {what}"
        for name, area in areas.items()
        for what, count in area.unchecked.items()
    ]
    notes += [
        f"{name}, {counted(count, 'case')} could not run on {why}"
        for name, area in areas.items()
        for why, count in area.not_run.items()
    ]
    notes += [f"{name}, skipped: {area.skipped}" for name, area in areas.items() if area.skipped]
    if notes:
        print("\nNot checked:", *(f"  {printable(note)}" for note in notes), sep="\n")
    for name, area in areas.items():
        for divergence in area.divergences:
            _print_divergence(name, divergence)
    print(f"\n{_verdict(report)}")


def _verdict(report: "ConformReport") -> str:
    areas = report.areas.values()
    diverged, total = sum(area.diverged for area in areas), sum(area.cases for area in areas)
    if report.ended_early:
        found = f"{diverged:,} of {counted(total, 'case')} had diverged"
        return f"INCOMPLETE: {printable(report.ended_early)}. By then, {found}."
    verdicts = (
        f"PASS: no divergence in {counted(total, 'case')}.",
        f"FAIL: {diverged:,} of {counted(total, 'case')} diverged.",
        f"INCOMPLETE: no divergence in {counted(total, 'case')}, but not every area ran.",
    )
    return verdicts[report.exit_status]


def _print_divergence(area: str, divergence: "Divergence") -> None:
    print(f"\nDivergence in {area}, shrunk to:\n  {printable(divergence.case)}")
    for mismatch in divergence.mismatches:
        print(
            f"\n{_FAULTS[mismatch.side]} ({mismatch.failure}):",
            *map(printable, mismatch.message.split("\n")),
            sep="\n  ",
        )
        if mismatch.rows:
            rows = [
                (rank, expected[:_LONGEST_CELL], actual[:_LONGEST_CELL]) for rank, expected, actual in mismatch.rows
            ]
            print_table(("rank", "expected", "actual"), rows, right=("rank",))
    if divergence.script_path:
        print(f"\nReproduce it with torch alone: python {printable(divergence.script_path)}")
