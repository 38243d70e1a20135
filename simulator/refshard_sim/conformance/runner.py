"""A conformance run over several areas."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from importlib.metadata import version

from refshard.errors import InputError
from refshard.redistribute import Topology
from refshard.releases import Release, nearest_release
from refshard_sim.conformance.areas import AREA_NAMES, get_area
from refshard_sim.conformance.report import Report
from refshard_sim.conformance.sweep import Sweep
from refshard_sim.conformance.worlds import Worlds
from refshard_sim.ranks.processes import check_world_size

DEFAULT_CASES = 100
DEFAULT_WORLDS = (4, 6, 8)
MAX_CASES = 1_000_000


def installed_release() -> Release:
    """The record for the installed torch, or the nearest one."""
    return nearest_release(version("torch"))


def conform(
    areas: Sequence[str] = AREA_NAMES,
    *,
    cases: int = DEFAULT_CASES,
    seed: int = 0,
    world_sizes: Sequence[int] = DEFAULT_WORLDS,
    device: str = "cpu",
    worlds: Worlds | None = None,
    on_case: Callable[[str], None] = lambda area: None,
) -> Report:
    """Check the installed torch on `cases` generated cases per area. The ranks are started here unless `worlds` is given."""
    chosen = list(dict.fromkeys(map(get_area, areas)))
    if not 1 <= cases <= MAX_CASES:
        raise InputError(f"cannot run {cases:,} cases per area. Ask for 1 to {MAX_CASES:,}.")
    for size in world_sizes:
        check_world_size(size)
    release = installed_release()
    with contextlib.nullcontext(worlds) if worlds else Worlds(Topology(device).device_type) as ranks:
        # Start one world now, so that a missing device is an error of the run, not of an area.
        ranks.run(world_sizes[0], "bridge.private:private", ("tensor:DTensor.__name__",), 300).unwrap()
        report = Report(version("torch"), release.name, ranks.device, seed)
        for area in chosen:
            sweep = Sweep(area, cases, ranks, release, functools.partial(on_case, area.name))
            report.areas[area.name] = sweep.run(world_sizes, seed)
    return report
