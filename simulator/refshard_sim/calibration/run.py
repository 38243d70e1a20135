"""One calibration, from the first timing to the scores."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from refshard.errors import InputError
from refshard.layout import Layout, Mesh
from refshard.layout.pasted import Unspecified
from refshard.redistribute import Topology, plan_redistribute, redistribute_cost
from refshard.redistribute.timings import Timings
from refshard.redistribute.topology import CPU, agreed_topology
from refshard.redistribute.topology_file import topology_json
from refshard.text import counted, format_shape
from refshard_sim.calibration import workload
from refshard_sim.calibration.fit import Floats, Score, fit_links, fit_local_work, score
from refshard_sim.calibration.workload import DTYPE, Probe, TimedCase
from refshard_sim.conformance.runner import installed_release
from refshard_sim.conformance.worlds import START_SECONDS, JobWorlds, World, Worlds, open_worlds

_CPU = Unspecified("cpu")
_DEFAULT_MIB = {"cpu": 16.0, "cuda": 256.0}
_LIMITS = {"max_mib": (0.0625, 4096), "repeats": (1, 1000), "cases": (5, 1000)}
_FITTED_TRIALS = 40
_BATCH = 20
_BATCH_SECONDS = 600.0


class HeldOut(NamedTuple):
    """A redistribute that the fit never saw. Times are in microseconds."""

    src: Layout
    dst: Layout
    measured: float
    torch: float
    refshard: float

    def __str__(self) -> str:
        return f"{format_shape(self.src.shape)}, {self.src} to {self.dst}"


@dataclass(frozen=True)
class Calibration:
    """The fitted topology, and the evidence for it."""

    torch: str
    mesh: Mesh
    world: World
    topology: Topology
    probes: dict[Probe, float]
    held_out: list[HeldOut]
    noise: float
    """How much longer than its fastest repeat an operation's median repeat took, for the median operation."""

    @property
    def timings(self) -> Timings:
        return self.topology.measured()

    @property
    def scores(self) -> dict[str, Score]:
        """For `torch`'s cost and for `refshard`'s predicted time."""
        measured = [case.measured for case in self.held_out]
        return {
            model: score([getattr(case, model) for case in self.held_out], measured) for model in ("torch", "refshard")
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "torch": self.torch,
            "mesh": self.mesh.shape,
            "world": self.world._asdict(),
            "topology": topology_json(self.topology),
            "scores": {model: score._asdict() for model, score in self.scores.items()},
            "noise": self.noise,
            "collectives": [
                {**probe._asdict(), "bytes_received": probe.load(self.mesh)[1], "measured": time}
                for probe, time in self.probes.items()
            ],
            "held_out": [
                {"shape": case.src.shape, **case._asdict(), "src": str(case.src), "dst": str(case.dst)}
                for case in self.held_out
            ],
        }


def calibrate(
    mesh: Mesh | None = None,
    *,
    device: str = _CPU,
    max_mib: float | None = None,
    repeats: int = 15,
    cases: int = 60,
    seed: int = 0,
    worlds: Worlds | None = None,
    on_round: Callable[[], None] = lambda: None,
) -> Calibration:
    """Time `mesh`, fit its links, and predict `cases` other redistributes. The ranks start here unless given."""
    if mesh is not None:
        device = agreed_topology(CPU if isinstance(device, Unspecified) else Topology(device), mesh).device_type
    with contextlib.nullcontext(worlds) if worlds else open_worlds(device) as ranks:
        max_mib = _DEFAULT_MIB[ranks.device] if max_mib is None else max_mib
        _check_limits(max_mib=max_mib, repeats=repeats, cases=cases)
        mesh = _checked(_default_mesh(ranks) if mesh is None else mesh, ranks)
        rng, most_bytes = random.Random(seed), int(max_mib * 2**20)
        probes = workload.probes(mesh, ranks.device, most_bytes)
        trials = workload.trials(mesh, _FITTED_TRIALS + cases, most_bytes, rng)
        world = ranks.world(mesh.size)
        hosts = ranks.run(mesh.size, "bridge.stopwatch:devices_per_host", (ranks.device,), START_SECONDS).unwrap()[0]
        times = _measure(ranks, mesh, [*probes, *trials], repeats, rng, on_round)
    # The faster half drops busy spells. The minimum alone is luck wherever ranks wait for a core, and does not add up.
    typical = np.sort(times, axis=0)[: (repeats + 1) // 2].mean(axis=0)
    probed = dict(zip(probes, typical.tolist()))
    tried = list(zip(trials, typical[len(probes) :].tolist()))
    topology = _fit(mesh, Topology(ranks.device, hosts), probed, tried[:_FITTED_TRIALS])
    held_out = [_predict(*trial.layouts(mesh), time, topology) for trial, time in tried[_FITTED_TRIALS:]]
    noise = float(np.median(np.median(times, axis=0) / times.min(axis=0))) - 1
    return Calibration(version("torch"), mesh, world, topology, probed, held_out, noise)


def _check_limits(**values: float) -> None:
    for name, value in values.items():
        least, most = _LIMITS[name]
        if not least <= value <= most:
            raise InputError(f"--{name.replace('_', '-')} is {value}. Give a number from {least} to {most:,}.")


def _default_mesh(worlds: Worlds) -> Mesh:
    """Hosts by their ranks where there are several of each; else two dims, if the ranks allow it."""
    size, hosts = worlds.gpu_count if worlds.gpu_count > 1 else 4, 1
    if isinstance(worlds, JobWorlds):
        size, hosts = worlds.job.size, len(set(worlds.job.nodes))
    outer = hosts if hosts > 1 else 2
    return Mesh((outer, size // outer) if size > outer and size % outer == 0 else (size,))


def _checked(mesh: Mesh, worlds: Worlds) -> Mesh:
    if min(mesh.shape) < 2:
        raise InputError(
            f"the mesh {format_shape(mesh.shape)} has a dim of one rank, which has no link to time. "
            "Give each dim 2 ranks or more."
        )
    if mesh != Mesh(mesh.shape, mesh.names):
        raise InputError(f"cannot calibrate {mesh!r}. Give a mesh of ranks 0 to n-1, in order and not flattened.")
    if isinstance(worlds, JobWorlds) and mesh.size != worlds.job.size:
        raise InputError(
            f"the mesh {format_shape(mesh.shape)} has {counted(mesh.size, 'rank')}, but the job has "
            f"{worlds.job.size:,}. Make them equal, or drop --mesh."
        )
    return mesh


def _measure(
    worlds: Worlds,
    mesh: Mesh,
    operations: Sequence[Probe | TimedCase],
    repeats: int,
    rng: random.Random,
    on_round: Callable[[], None],
) -> Floats:
    """`(repeats, operations)` microseconds, each that of the slowest rank, after one round to warm up.

    Each round takes every operation once, in a new order, so a busy spell cannot spoil all repeats of any one.
    """
    times = np.empty((1 + repeats, len(operations)))
    for row in times:
        order = rng.sample(range(len(operations)), len(operations))
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            arguments = mesh, [tuple(operations[index]) for index in batch], worlds.device
            by_rank = worlds.run(mesh.size, "bridge.stopwatch:time_each", arguments, _BATCH_SECONDS).unwrap()
            row[batch] = np.max(by_rank, axis=0)
        on_round()
    return times[1:]


def _fit(mesh: Mesh, hosts: Topology, probed: dict[Probe, float], tried: Sequence[tuple[TimedCase, float]]) -> Topology:
    release = installed_release().name
    plans = [plan_redistribute(*trial.layouts(mesh), dtype=DTYPE, topology=hosts, torch=release) for trial, _ in tried]
    timings = fit_local_work(fit_links(mesh, probed), plans, [time for _, time in tried])
    return Topology(hosts.device_type, hosts.devices_per_host, timings=timings)


def _predict(src: Layout, dst: Layout, measured: float, topology: Topology) -> HeldOut:
    release = installed_release().name
    cost = redistribute_cost(src, dst, dtype=DTYPE, topology=topology, torch=release)
    plan = plan_redistribute(src, dst, dtype=DTYPE, topology=topology, torch=release)
    return HeldOut(src, dst, measured, cost, topology.measured().predict(plan.steps))
