"""`refshard calibrate`: is the cost model true here?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refshard.atomic_write import write_text_atomically
from refshard.cli.options import DeviceOption, OptionalMeshOption, SeedOption
from refshard.cli.output import JsonFlag, print_json, print_table, progress, require_simulator
from refshard.errors import InputError
from refshard.layout import parse_mesh
from refshard.text import counted, format_shape, printable, quoted

if TYPE_CHECKING:
    from refshard_sim.calibration import Calibration


def command(
    mesh: OptionalMeshOption = None,
    device: DeviceOption = "cpu",
    max_mib: Annotated[
        float | None, typer.Option(metavar="MIB", help="The largest tensor. Default: 16 on cpu, 256 on cuda.")
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", help="Timings of each operation; the faster half count.")] = 15,
    cases: Annotated[int, typer.Option(metavar="N", help="Redistributes to hold out of the fit and predict.")] = 60,
    seed: SeedOption = 0,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the topology.")] = Path("topology.json"),
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write the plot. Default: beside the topology.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time real collectives, fit each mesh dim's link, and test torch's cost model and ours against the clock.

    The mesh is 2x2 by default, and under torchrun the hosts by their ranks.
    """
    require_simulator("calibrate")
    from refshard.redistribute.topology_file import save_topology
    from refshard_sim.calibration import calibrate
    from refshard_sim.calibration.plot import draw_plot

    svg = svg or out.parent / f"{out.stem}.svg"
    _check_outputs(out, svg)
    with progress() as bar:
        task = bar.add_task("timing", total=1 + repeats)
        result = calibrate(
            None if mesh is None else parse_mesh(mesh), device=device, max_mib=max_mib, repeats=repeats, cases=cases,
            seed=seed, on_round=lambda: bar.advance(task),
        )  # fmt: skip
    save_topology(result.topology, out)
    write_text_atomically(svg, draw_plot(result))
    if as_json:
        print_json(result.to_json() | {"topology_path": str(out), "plot_path": str(svg)})
    else:
        _print_result(result)
        print(f"\nWrote {printable(str(out))}, for --topology, and the plot {printable(str(svg))}.")


def _check_outputs(out: Path, svg: Path) -> None:
    """Refuse before the timing, which would otherwise be lost."""
    if out.resolve() == svg.resolve():
        raise InputError(f"the topology and the plot would both be {quoted(str(out))}. Give --svg another name.")
    for path in (out, svg):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {quoted(str(path))}. Name a file in a folder that exists.")


def _print_result(result: "Calibration") -> None:
    print(f"torch {result.torch}, mesh {format_shape(result.mesh.shape)}: {result.world}\n")
    rows = [
        (dim.name, dim.size, str(name), f"{rate.latency:,.1f}", f"{rate.bandwidth:,.3f}")
        for dim in result.timings.dims
        for name, rate in (("any", dim.rate), *dim.collectives)
    ]
    headers = ("mesh dim", "ranks", "collective", "µs per hop", "GiB/s")
    print_table(headers, rows, right=("ranks", *headers[3:]))
    print(f"\nOn {counted(len(result.held_out), 'redistribute')} that the fit never saw:\n")
    scores = [
        (name, "none" if score.rank_correlation is None else f"{score.rank_correlation:.3f}",
         f"{score.median_error:.0%}", f"{score.median_error_rescaled:.0%}")
        for name, score in result.scores.items()
    ]  # fmt: skip
    measures = ("rank correlation", "median error", "after rescaling")
    print_table(("model", *measures), scores, right=measures)
    print(f"\nNoise: a typical repeat took {result.noise:.0%} longer than the fastest.")
