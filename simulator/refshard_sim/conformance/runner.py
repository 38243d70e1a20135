"""A conformance run over several areas."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

from refshard.errors import InputError
from refshard.releases import Release, nearest_release
from refshard.text import counted
from refshard_sim.conformance.areas import OP_DB, TRAINING, case_counts, get_area
from refshard_sim.conformance.areas.stand_in import StandInArea
from refshard_sim.conformance.op_db.sample import sampled_cases
from refshard_sim.conformance.report import AreaReport, ConformReport
from refshard_sim.conformance.state.area import StateArea
from refshard_sim.conformance.sweep import Sweep
from refshard_sim.conformance.worlds import STAND_IN, START_SECONDS, StandInWorlds, Worlds, open_worlds

DEFAULT_CASES = 100
MAX_CASES = 1_000_000


def installed_release() -> Release:
    """The record for the installed torch, or the nearest one."""
    return nearest_release(version("torch"))


def conform(
    areas: Sequence[str] | None = None,
    *,
    cases: int = DEFAULT_CASES,
    seed: int = 0,
    world_sizes: Sequence[int] | None = None,
    device: str = "cpu",
    worlds: Worlds | None = None,
    on_case: Callable[[str], None] = lambda area: None,
    ops: Sequence[str] = (),
) -> ConformReport:
    """Check the installed torch on `cases` generated cases per area. The ranks start here unless given.

    `ops` has globs, which pick the ops of the `op-db` area.
    """
    if not 1 <= cases <= MAX_CASES:
        raise InputError(f"cannot run {cases:,} cases per area. Ask for 1 to {MAX_CASES:,}.")
    release = installed_release()
    with contextlib.nullcontext(worlds) if worlds else open_worlds(device) as ranks:
        counts = case_counts(areas, cases, ranks.device)
        chosen = list(map(get_area, counts))
        if ops and OP_DB not in [area.name for area in chosen]:
            raise InputError(f"--op picks the ops of the area {OP_DB}. Add --area {OP_DB}.")
        sizes = ranks.sizes(world_sizes)
        # Start one world now, so that ranks which cannot start are an error of the run, not of an area.
        ranks.run(sizes[0], "bridge.private:private", ("tensor:DTensor.__name__",), START_SECONDS).unwrap()
        device = STAND_IN if isinstance(ranks, StandInWorlds) else ranks.device
        report = ConformReport(version("torch"), release.name, device, seed)
        for area in chosen:
            if ranks.lost:
                report.areas[area.name] = AreaReport(dict.fromkeys(area.classes, 0), skipped="the run had ended")
                continue
            advance = functools.partial(on_case, area.name)
            if isinstance(area, StandInArea):
                report.areas[area.name] = area.run(ranks, release, advance)
                continue
            used = ranks.on_cpus if isinstance(area, StateArea) or area.name == OP_DB else ranks
            sweep = Sweep(area, counts[area.name], used, release, advance)
            if area.name == OP_DB:
                tallies = sweep.run_listed(sampled_cases(used, ops, world_sizes, seed, cases, sweep.report.unchecked))
            else:
                tallies = sweep.run(used.sizes(world_sizes), seed)
            report.areas[area.name] = tallies
            tallies.ran_on = {size: used.world(size) for size in tallies.worlds}
        report.ended_early = ranks.lost
        report.notes = list(_notes(report, ranks, sizes))
    return report


def _notes(report: ConformReport, ranks: Worlds, sizes: Sequence[int]) -> Iterator[str]:
    if not report.torch.startswith(f"{report.release}."):
        yield (
            f"torch {report.torch} has no record, so the nearest, {report.release}, is used. "
            "A divergence may be a deliberate change between the two."
        )
    if ranks.device == "cpu":
        if TRAINING in report.areas:
            yield f"About a third of the cases of {TRAINING} took torch's CUDA paths, on a stand-in for GPUs."
        return
    if report.device == STAND_IN:
        yield (
            "CPUs and Gloo stood in for CUDA and NCCL. Torch took its CUDA paths, but no GPU kernel and no NCCL "
            "collective ran."
        )
    if shared := [str(size) for size in sizes if ranks.backend(size) != "nccl"]:
        yield (
            f"NCCL could not run on {', '.join(shared)} ranks with {counted(ranks.gpu_count, 'GPU')}, since it needs "
            "a GPU for each. Those ranks shared GPUs over Gloo."
        )
    elif max(sizes) > ranks.gpu_count:
        yield "Ranks that shared a GPU were joined by NCCL over loopback sockets, each as a host of its own."
    cpu_worlds = set(map(ranks.on_cpus.world, sizes))
    if on_cpus := [name for name, area in report.areas.items() if cpu_worlds & area.cases_by_world.keys()]:
        yield f"These areas have no CUDA cases, and ran on CPUs: {', '.join(on_cpus)}."
