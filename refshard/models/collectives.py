"""Moving a model by torch's collectives: `redistribute`, or `full_tensor()` and a broadcast."""

import functools
from collections import defaultdict

import numpy as np

from refshard.defects import Defect
from refshard.dtypes import IntArray, same_size_dtype
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE
from refshard.models.kinds import Placed, TensorKind
from refshard.models.links import Links
from refshard.redistribute import Collective, Step, Topology, plan_redistribute
from refshard.redistribute.timings import GIB
from refshard.redistribute.traffic import step_traffic
from refshard.releases import Release


class CollectiveTotals:
    """Bytes and microseconds per rank, added up as kinds of tensor are moved one tensor at a time."""

    def __init__(self, topology: Topology, links: Links, planner: str, release: Release) -> None:
        self._links = links
        self._plan = functools.partial(plan_redistribute, topology=topology, planner=planner, torch=release.name)
        self.sent, self.received, self.padding, self.slow, self.buffer = np.zeros((5, links.world_size), np.int64)
        self.time = np.zeros(links.world_size)
        self.defects: dict[Defect, list[str]] = defaultdict(list)

    def redistribute(self, kind: TensorKind) -> None:
        """`DTensor.redistribute`, for tensors that stay on their mesh."""
        src, dst = (placed.layout for placed in kind.sides)
        self._run_plans(kind, Layout.from_splits(src.shape, src.mesh, dst.placements, dst.splits))

    def gather(self, kind: TensorKind) -> None:
        """`full_tensor()`, then a broadcast to the target's ranks unless all of them took part. Each then slices."""
        src, dst = kind.sides
        self._run_plans(kind, Layout(src.layout.shape, src.layout.mesh, [REPLICATE] * src.layout.mesh.ndim))
        part_of = src.parts.locate(self._links.world_size)[0][dst.parts.ranks]
        within = np.where((part_of == part_of[:, :1]).all(axis=1), part_of[:, 0], -1)
        sent_on = kind.split_by((within[kind.parts[1]] != kind.parts[0]).tolist()).get(True)
        if sent_on and src.layout.numel:
            self._broadcast(sent_on)

    def _run_plans(self, kind: TensorKind, target: Layout) -> None:
        placed, world_size = kind.sides[0], self._links.world_size
        for dtype, tensors in kind.by_dtype.items():
            plan = self._plan(placed.layout, target, dtype=same_size_dtype(dtype))
            counts = tensors.per_part(0, tensors.counts)
            for step in plan.steps:
                sent, received, padding, buffer = step_traffic(step)
                self.sent += placed.spread(sent, counts, world_size)
                self.padding += placed.spread(padding, counts, world_size)
                self.buffer = np.maximum(self.buffer, placed.spread(buffer, counts > 0, world_size))
                self._receive(placed, step, placed.spread(received, counts, world_size))
            self.time += tensors.tensors_on(0, world_size) * self._links.timings.predict(plan.steps)
            for defect in plan.defects:
                self.defects[defect] += tensors.keys

    def _receive(self, placed: Placed, step: Step, received: IntArray) -> None:
        """In a ring, a rank gets all from the one before it. In an all-to-all, it gets as much from each other."""
        if step.collective is Collective.NONE:
            return
        self.received += received
        mesh, size = step.src.mesh, step.group_size
        groups = placed.parts.ranks[:, mesh.positions[mesh.group_array(step.mesh_dims)]].reshape(-1, size)
        hosts = groups // self._links.host_size
        if step.collective is not Collective.ALL_TO_ALL:
            self.slow[groups] += received[groups] * (hosts != np.roll(hosts, 1, axis=1))
        elif size > 1:
            labels = np.arange(len(groups))[:, None] * self._links.world_size + hosts
            _, which, together = np.unique(labels, return_inverse=True, return_counts=True)
            self.slow[groups] += received[groups] // (size - 1) * (size - together[which].reshape(groups.shape))

    def _broadcast(self, kind: TensorKind) -> None:
        """From the first rank of the source, round a ring of the target's ranks."""
        (src, dst), world_size = kind.sides, self._links.world_size
        rings, sizes = dst.parts.ranks, kind.weights * src.layout.numel
        self._send(np.roll(rings, 1, axis=1), rings, kind.per_part(1, sizes)[:, None])
        # The ring is not closed: it starts at the root, or at its first rank if the root is not in it.
        roots, targets = src.parts.ranks[kind.parts[0], 0], kind.parts[1]
        ring_of, position = dst.parts.locate(world_size)
        is_inside = ring_of[roots] == targets
        start = np.where(is_inside, position[roots], 0)
        self._send(rings[targets, start - 1], rings[targets, start], -sizes)
        self._send(roots, rings[targets, 0], sizes * ~is_inside)
        whole = np.full(world_size, src.layout.numel)
        self.buffer = np.maximum(self.buffer, kind.largest(1, whole, world_size))
        self._time_broadcasts(kind, roots, is_inside)

    def _send(self, senders: IntArray, receivers: IntArray, sizes: IntArray) -> None:
        np.add.at(self.sent, senders, sizes)
        np.add.at(self.received, receivers, sizes)
        np.add.at(
            self.slow, receivers, sizes * (senders // self._links.host_size != receivers // self._links.host_size)
        )

    def _time_broadcasts(self, kind: TensorKind, roots: IntArray, is_inside: IntArray) -> None:
        timings, rings, targets = self._links.timings, kind.sides[1].parts.ranks, kind.parts[1]
        lowest, highest = np.minimum(rings.min(axis=1)[targets], roots), np.maximum(rings.max(axis=1)[targets], roots)
        spans, which = np.unique(np.stack([lowest, highest], axis=1), axis=0, return_inverse=True)
        latency, bandwidth = np.array([timings.link_under(span[None]).rate for span in spans])[which.ravel()].T
        nbytes = kind.weights * kind.sides[0].layout.numel
        times = kind.counts * (timings.issue + latency * (rings.shape[1] - is_inside)) + nbytes / GIB / bandwidth * 1e6
        self.time[rings] += np.bincount(targets, times, len(rings))[:, None]
        self.time += np.bincount(roots, times * ~is_inside, len(self.time))


def stays_on_its_mesh(kind: TensorKind) -> list[bool]:
    """For each group, whether both sides are one mesh to torch."""
    src, dst = kind.sides
    if (src.layout.mesh.shape, src.layout.mesh.names) != (dst.layout.mesh.shape, dst.layout.mesh.names):
        return [False] * len(kind.groups)
    part_at = {ranks.tobytes(): part for part, ranks in enumerate(dst.parts.ranks)}
    twins = [part_at.get(ranks.tobytes()) for ranks in src.parts.ranks]
    return [twins[source] == target for source, target in (group.parts for group in kind.groups)]
