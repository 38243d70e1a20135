"""A conformance run over several areas."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

from refshard.errors import InputError
from refshard.releases import Release, nearest_release
from refshard.text import counted
from refshard_sim.conformance.areas import AREA_NAMES, get_area
from refshard_sim.conformance.report import AreaReport, Report
from refshard_sim.conformance.sweep import Sweep
from refshard_sim.conformance.worlds import START_SECONDS, Worlds, open_worlds

DEFAULT_CASES = 100
MAX_CASES = 1_000_000


def installed_release() -> Release:
    """The record for the installed torch, or the nearest one."""
    return nearest_release(version("torch"))


def conform(
    areas: Sequence[str] = AREA_NAMES,
    *,
    cases: int = DEFAULT_CASES,
    seed: int = 0,
    world_sizes: Sequence[int] | None = None,
    device: str = "cpu",
    worlds: Worlds | None = None,
    on_case: Callable[[str], None] = lambda area: None,
) -> Report:
    """Check the installed torch on `cases` generated cases per area. The ranks start here unless given."""
    chosen = list(dict.fromkeys(map(get_area, areas)))
    if not 1 <= cases <= MAX_CASES:
        raise InputError(f"cannot run {cases:,} cases per area. Ask for 1 to {MAX_CASES:,}.")
    release = installed_release()
    with contextlib.nullcontext(worlds) if worlds else open_worlds(device) as ranks:
        sizes = ranks.sizes(world_sizes)
        # Start one world now, so that ranks which cannot start are an error of the run, not of an area.
        ranks.run(sizes[0], "bridge.private:private", ("tensor:DTensor.__name__",), START_SECONDS).unwrap()
        report = Report(version("torch"), release.name, ranks.device, seed)
        report.worlds = {size: ranks.world(size) for size in sizes}
        report.notes = list(_notes(report))
        for area in chosen:
            if ranks.lost:
                report.areas[area.name] = AreaReport(dict.fromkeys(area.classes, 0), skipped="the run had ended")
                continue
            sweep = Sweep(area, cases, ranks, release, functools.partial(on_case, area.name))
            report.areas[area.name] = sweep.run(sizes, seed)
        report.ended_early = ranks.lost
    return report


def _notes(report: Report) -> Iterator[str]:
    if not report.torch.startswith(f"{report.release}."):
        yield (
            f"torch {report.torch} has no record, so the nearest, {report.release}, is used. "
            "A divergence may be a deliberate change between the two."
        )
    shared = [world for world in report.worlds.values() if world.gpus and world.backend != "nccl"]
    if shared:
        yield (
            f"NCCL could not run on {', '.join(str(world.ranks) for world in shared)} ranks: it needs a GPU for each, "
            f"and there {'is' if shared[0].gpus == 1 else 'are'} {counted(shared[0].gpus, 'GPU')}. "
            "Those ranks shared GPUs over Gloo."
        )
