"""What is timed: bare collectives on each mesh dim, and random redistributes of float32 matrices."""

import math
import random
from typing import NamedTuple

import numpy as np

from refshard.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from refshard.redistribute import Collective
from refshard.redistribute.timings import ring_hops

DTYPE, ITEMSIZE = "float32", 4
LEAST_BYTES = 4096
_PROBE_SIZES = 10
_TARGETS = (Replicate(), Shard(0), Shard(1))


class Probe(NamedTuple):
    """One collective, run by every group of a mesh dim at once."""

    collective: Collective
    mesh_dim: int
    elements: int

    def load(self, mesh: Mesh) -> tuple[int, int]:
        """The hops, and the bytes that each rank receives."""
        ranks = mesh.shape[self.mesh_dim]
        hops = ring_hops(self.collective, ranks)
        return hops, hops * (self.elements // ranks) * ITEMSIZE


class TimedCase(NamedTuple):
    """One redistribute."""

    shape: tuple[int, int]
    src: tuple[Placement, ...]
    dst: tuple[Placement, ...]

    def layouts(self, mesh: Mesh) -> tuple[Layout, Layout]:
        return Layout(self.shape, mesh, self.src), Layout(self.shape, mesh, self.dst)


def probes(mesh: Mesh, device: str, most_bytes: int) -> list[Probe]:
    """Each collective that a redistribute on this device can issue, on each mesh dim, over a range of sizes."""
    collectives = [Collective.ALL_GATHER, Collective.REDUCE_SCATTER, Collective.ALL_REDUCE]
    if device != "cpu":
        collectives.append(Collective.ALL_TO_ALL)
    return [
        Probe(collective, dim, math.ceil(nbytes / ITEMSIZE / ranks) * ranks)
        for dim, ranks in enumerate(mesh.shape)
        for collective in collectives
        for nbytes in np.geomspace(LEAST_BYTES, most_bytes, _PROBE_SIZES)
    ]


def trials(mesh: Mesh, count: int, most_bytes: int, rng: random.Random) -> list[TimedCase]:
    """Distinct redistributes, with sizes spread evenly on a log scale. About half of the sides split unevenly."""
    found: dict[TimedCase, None] = {}
    while len(found) < count:
        elements = LEAST_BYTES * (most_bytes / LEAST_BYTES) ** rng.random() / ITEMSIZE
        rows = math.sqrt(elements) * 4 ** rng.uniform(-1, 1)
        src = tuple(rng.choice((*_TARGETS, Partial("sum"))) for _ in mesh.shape)
        dst = tuple(rng.choice(_TARGETS) for _ in mesh.shape)
        if src != dst:
            found[TimedCase((_side(rows, mesh, rng), _side(elements / rows, mesh, rng)), src, dst)] = None
    return list(found)


def _side(length: float, mesh: Mesh, rng: random.Random) -> int:
    """A side near `length`, with at least one index per rank."""
    return max(int(length) // mesh.size, 1) * mesh.size + rng.choice((0, rng.randrange(1, mesh.size)))
