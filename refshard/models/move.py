"""What it costs to move a live model to another layout, on the same ranks or to other ones."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from refshard.defects import Defect
from refshard.dtypes import IntArray
from refshard.errors import InputError, UnsupportedError
from refshard.layout.integers import as_int, check_byte_count
from refshard.layout.patterns import PlacementRules
from refshard.models.collectives import CollectiveTotals, stays_on_its_mesh
from refshard.models.kinds import TensorKind, find_kinds
from refshard.models.links import Links
from refshard.models.model import Model, ModelLike, read_model
from refshard.models.routes import BoxTransfer, ExchangeBytes, Routes
from refshard.redistribute import Collective, Topology
from refshard.redistribute.timings import Rate
from refshard.redistribute.topology import CPU, agreed_topology
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import counted, quoted


@dataclass(frozen=True)
class MoveCost:
    """Arrays of bytes, indexed by global rank, and a time."""

    bytes_received: IntArray
    slow_bytes: IntArray
    """The part of `bytes_received` that comes from another host."""
    peak_memory: IntArray
    """The old shards, the new shards and the buffers of one tensor."""
    time: float
    """Microseconds of work for the busiest rank."""


@dataclass(frozen=True)
class Way(MoveCost):
    """The cost of one way of moving."""

    bytes_sent: IntArray
    padding_bytes: IntArray
    peak_buffer: IntArray
    defects: dict[Defect, list[str]] = field(default_factory=dict)
    """The keys that each ledger entry makes torch move wrongly."""


class ModelMove:
    """A model going from `src` to `dst`. Each way is priced when it is first asked for."""

    def __init__(
        self, model: Model, src: PlacementRules, dst: PlacementRules, topology: Topology, release: Release
    ) -> None:
        self.model, self.src, self.dst, self.topology, self.release = model, src, dst, topology, release
        self.world_size = max(src.mesh.world_size, dst.mesh.world_size)
        check_byte_count(model.nbytes * (self.world_size + 2))
        self._links = Links(topology, self.world_size)
        self._kinds = find_kinds(model, src, dst)
        self._held = np.zeros(self.world_size, np.int64)
        for kind in self._kinds:
            for side, placed in enumerate(kind.sides):
                if placed.layout.partials:
                    raise UnsupportedError(
                        f"{quoted(kind.keys[0])} is {placed.layout}, but a model holds values, not terms. "
                        "To price a reduction, give that tensor's shape in place of the model."
                    )
                self._held += kind.total(side, placed.layout.local_numels, self.world_size)

    @property
    def host_size(self) -> int:
        """How many consecutive ranks share the fast link."""
        return self._links.host_size

    @cached_property
    def _routes(self) -> list[Routes]:
        return [Routes(kind, self._links) for kind in self._kinds]

    @cached_property
    def _by_staying(self) -> list[tuple[bool, TensorKind]]:
        return [pair for kind in self._kinds for pair in kind.split_by(stays_on_its_mesh(kind)).items()]

    @property
    def keeps_a_mesh(self) -> bool:
        """Whether any tensor stays on its mesh, so that `DTensor.redistribute` can move it."""
        return any(stays for stays, _ in self._by_staying)

    @cached_property
    def gather(self) -> Way:
        """Gather each tensor with `full_tensor()`, broadcast it if other ranks need it, then slice."""
        return self._by_collectives([(False, kind) for kind in self._kinds], "torch")

    @cached_property
    def torch(self) -> Way:
        """`DTensor.redistribute` for the tensors that stay on their mesh, and `gather` for the others."""
        return self._by_collectives(self._by_staying, "torch") if self.keeps_a_mesh else self.gather

    @cached_property
    def graph(self) -> Way:
        """As `torch`, under `use_min_cost_redistribution_plan()`."""
        return self._by_collectives(self._by_staying, "graph")

    def _by_collectives(self, kinds: list[tuple[bool, TensorKind]], planner: str) -> Way:
        totals = CollectiveTotals(self.topology, self._links, planner, self.release)
        for stays, kind in kinds:
            (totals.redistribute if stays else totals.gather)(kind)
        cost = totals.received, totals.slow, self._held + totals.buffer, float(totals.time.max())
        return Way(*cost, totals.sent, totals.padding, totals.buffer, dict(totals.defects))

    @cached_property
    def direct(self) -> Way:
        """Send each rank just what it lacks, from its own host where that has it."""
        sums, (buffer, busy) = np.zeros((4, self.world_size), np.int64), np.zeros((2, self.world_size), np.int64)
        for kind, routes in zip(self._kinds, self._routes):
            one = routes.totals
            sums += one
            is_active = one.near_sent + one.far_sent > 0, one.near_received + one.far_received > 0
            staged = [
                kind.largest(side, placed.layout.local_numels, len(busy)) for side, placed in enumerate(kind.sides)
            ]
            buffer = np.maximum(buffer, staged[0] * is_active[0] + staged[1] * is_active[1])
            busy += np.maximum(*(kind.tensors_on(side, len(busy)) * is_active[side] for side in (0, 1)))
        total = ExchangeBytes(*sums)
        sent, received = total.near_sent + total.far_sent, total.near_received + total.far_received
        time = self._exchange_time(total, busy)
        return Way(received, total.far_received, self._held + buffer, time, sent, np.zeros_like(sent), buffer)

    def _exchange_time(self, total: ExchangeBytes, tensors: IntArray) -> float:
        """A rank sends and receives at once, and packs or unpacks every byte."""
        timings, links = self._links.timings, self._links
        near, far = (links.rate_among(ranks, Collective.EXCHANGE) for ranks in (links.host_size, links.world_size))
        sending = near.time(0, total.near_sent) + far.time(tensors, total.far_sent)
        receiving = near.time(0, total.near_received) + far.time(tensors, total.far_received)
        local = tensors * (timings.call + timings.issue) + timings.local.time(tensors, np.sum(total, axis=0))
        return float((np.maximum(sending, receiving) + local).max())

    @property
    def lower_bound(self) -> IntArray:
        """The bytes that each rank needs and lacks. No way receives less."""
        return self.direct.bytes_received

    @cached_property
    def bound(self) -> MoveCost:
        """What no way can beat. A byte need reach a host only once, and could come in through any of its ranks."""
        links = self._links
        slow = sum((routes.needed_from_afar for routes in self._routes), np.zeros_like(self._held))
        per_host = np.add.reduceat(slow, np.arange(0, self.world_size, links.host_size))
        time = max(
            Rate(0, links.best_bandwidth(between_hosts=False)).time(0, self.lower_bound.max()),
            Rate(0, links.best_bandwidth(between_hosts=True) * links.host_size).time(0, per_host.max()),
        )
        return MoveCost(self.lower_bound, slow, self._held, float(time))

    def sends(self, rank: int) -> Iterator[BoxTransfer]:
        """What `rank` sends in the direct exchange. A pair of ranks lists its transfers in the same order."""
        given = [routes.given_by(self.check_rank(rank)) for routes in self._routes]
        return (transfer for transfer in itertools.chain.from_iterable(given) if transfer.receiver != rank)

    def receives(self, rank: int) -> Iterator[BoxTransfer]:
        """What `rank` receives in the direct exchange."""
        return (transfer for transfer in self._taken_by(rank) if transfer.sender != rank)

    def keeps(self, rank: int) -> Iterator[BoxTransfer]:
        """What `rank` copies from its old shards to its new ones."""
        return (transfer for transfer in self._taken_by(rank) if transfer.sender == rank)

    @property
    def box_count(self) -> int:
        """How many boxes all ranks receive or keep."""
        return sum(routes.box_count for routes in self._routes)

    def _taken_by(self, rank: int) -> Iterator[BoxTransfer]:
        return itertools.chain.from_iterable([routes.taken_by(self.check_rank(rank)) for routes in self._routes])

    def check_rank(self, rank: int) -> int:
        """`rank`, unless it is outside the world."""
        if not 0 <= as_int(rank, "a rank") < self.world_size:
            raise InputError(f"rank {rank} is outside the world of both meshes. Use 0 to {self.world_size - 1}.")
        return rank

    def __repr__(self) -> str:
        return f"<ModelMove of {counted(len(self.model), 'tensor')} from {self.src.mesh} to {self.dst.mesh}>"


def plan_move(
    model: ModelLike,
    src: PlacementRules | str,
    dst: PlacementRules | str,
    *,
    topology: Topology = CPU,
    torch: str = DEFAULT_RELEASE,
) -> ModelMove:
    """Price moving a model, which is anything that `read_model` takes. `src` and `dst` may be names from its file.

    >>> from refshard import Mesh
    >>> move = plan_move({"w": (4, 4)}, PlacementRules(Mesh(2), "S(0)"), PlacementRules(Mesh(ranks=[2, 3]), "S(1)"))
    >>> move.gather.bytes_received.tolist(), move.direct.bytes_received.tolist()
    ([32, 32, 64, 64], [0, 0, 32, 32])
    """
    model = read_model(model)
    before, after = model.checked(src), model.checked(dst)
    return ModelMove(model, before, after, agreed_topology(topology, before.mesh, after.mesh), get_release(torch))
