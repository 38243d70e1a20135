"""The ledger entries that a model's tensors would meet, and layouts that avoid them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from refshard.cases.state import SavePlanCase, StateDictCase, TensorCase
from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard.defects import Defect, LayoutCase, ReadsCase, matching
from refshard.dtypes import IntArray, same_size_dtype
from refshard.errors import UnsupportedError
from refshard.layout.braces import patterns_for
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE, AnyShard, Shard, as_plain
from refshard.models.kinds import TensorKind
from refshard.redistribute import plan_redistribute
from refshard.releases import Release


@dataclass(frozen=True)
class Affected:
    """Tensors of one layout that meet a defect, and what to use in its place. Neither choice meets any entry."""

    keys: list[str]
    layout: Layout
    """On one part of the mesh, with its ranks numbered from 0."""
    avoiding: Layout | None
    """The same shape with other placements, or on the mesh with its ranks sorted."""
    padded_shape: tuple[int, ...] | None
    """A larger shape that can keep the placements."""
    view: Mesh | None = field(default=None, repr=False)

    @property
    def sorts_ranks(self) -> bool:
        return self.avoiding is not None and self.avoiding.mesh != self.layout.mesh

    @property
    def rules(self) -> list[str]:
        """`avoiding`, as rules to put before the others."""
        view = f" on {self.view}" if self.view else ""
        return [f"{pattern}={self.avoiding}{view}" for pattern in patterns_for(self.keys)] if self.avoiding else []


@dataclass(frozen=True)
class ModelHazard:
    """A ledger entry, the calls that would meet it, and the tensors."""

    defect: Defect
    calls: list[str]
    affected: list[Affected]

    @property
    def keys(self) -> list[str]:
        return [key for group in self.affected for key in group.keys]


def find_hazards(kinds: Sequence[TensorKind], release: Release) -> list[ModelHazard]:
    """What distributing, gathering, saving, loading and broadcasting each kind of tensor would meet."""
    calls: dict[Defect, dict[str, None]] = defaultdict(dict)
    affected: dict[Defect, list[Affected]] = defaultdict(list)
    for kind in kinds:
        layout = _in_own_world(kind.sides[0].layout)
        dtypes = kind.by_dtype
        keys: dict[Defect, list[str]] = defaultdict(list)
        for dtype, tensors in dtypes.items():
            met = list(_defects_met(layout, dtype, release))
            for defect, call in met:
                calls[defect][call] = None
            for defect in dict(met):
                keys[defect] += tensors.keys
        if keys:
            avoiding = next((other for other in _alternatives(layout) if _is_safe(other, list(dtypes), release)), None)
            padded = _padded(layout)
            padded_shape = padded.shape if _is_safe(padded, list(dtypes), release) else None
            for defect, listed in keys.items():
                affected[defect].append(Affected(listed, layout, avoiding, padded_shape, kind.sides[0].parts.view))
    return [ModelHazard(defect, list(calls[defect]), found) for defect, found in affected.items()]


def _in_own_world(layout: Layout) -> Layout:
    """Another stage's ranks never see this tensor, so they are not ranks that are off its mesh."""
    return _on_ranks(layout, np.argsort(np.argsort(layout.mesh.ranks.ravel())))


def _on_ranks(layout: Layout, ranks: IntArray) -> Layout:
    mesh = Mesh(layout.mesh.shape, layout.mesh.names, ranks=ranks, world_size=len(ranks))
    for dims in layout.mesh.flattened:
        mesh = mesh.flatten(*dims)
    return Layout.from_splits(layout.shape, mesh, layout.placements, layout.splits)


def _defects_met(layout: Layout, dtype: str, release: Release) -> Iterator[tuple[Defect, str]]:
    size, tensor = layout.mesh.size, {"w": TensorCase(layout.shape, dtype, layout)}
    cases: list[tuple[str, object]] = [
        *([] if layout.partials else [("dcp.save or dcp.load", ReadsCase(layout, layout, dtype))]),
        ("dcp.save or dcp.load", SavePlanCase(size, tensor, 1, {})),
        *(("distribute_tensor", LayoutCase(layout, dtype, scatter)) for scatter in (False, True)),
        ("broadcast_from_rank0", StateDictCase(size, "broadcast", {"w": TensorCase(layout.shape, dtype)}, tensor)),
    ]
    if training := _training_case(layout):
        cases.append(("training under FSDP2 over tensor parallelism", training))
    for call, case in cases:
        yield from ((defect, call) for defect in matching(case, release))
    whole = Layout(layout.shape, layout.mesh, [REPLICATE] * layout.mesh.ndim)
    try:
        gather = plan_redistribute(
            layout, whole, dtype=dtype if layout.partials else same_size_dtype(dtype), torch=release.name
        )
    except UnsupportedError:
        return  # Torch refuses the call on every rank, which is no defect.
    yield from ((defect, "full_tensor") for defect in gather.defects)


def _training_case(layout: Layout) -> TrainingCase | None:
    """A model with such a weight, if two mesh dims cut it. The last is taken for tensor parallelism's."""
    cuts = sorted((split, length) for length, chain in zip(layout.shape, layout.splits) for split in chain)
    is_left_to_right = any(len(chain) > 1 for chain in layout.splits) and layout.has_default_order
    if len(cuts) != 2 or is_left_to_right or layout.partials:
        return None
    (sharded, _), (split, length) = cuts
    plan = Plan("fsdp2", shards=sharded.parts, tensor=split.parts, tensor_style="local")
    return TrainingCase(Net((Block(length),), vocabulary=split.parts), plan) if length else None


def _is_safe(layout: Layout, dtypes: list[str], release: Release) -> bool:
    return not any(next(_defects_met(layout, dtype, release), None) for dtype in dtypes)


def _alternatives(layout: Layout) -> Iterator[Layout]:
    """Layouts of the same shape, the least change first. An innermost split is FSDP2's, and the easiest to move."""
    if not layout.mesh.is_ascending(range(layout.mesh.ndim)):
        layout = _on_ranks(layout, np.arange(layout.mesh.size))
        yield layout
    innermost = [chain[-1] for chain in layout.splits if chain]
    shard = layout.local_shape(0)
    for split in innermost:
        for dim, chain in enumerate(layout.splits):
            if not chain and shard[dim] % split.parts == 0:  # FSDP2 takes a dim other than 0 only if it divides.
                yield layout.with_placement(split.mesh_dim, Shard(dim))
    yield Layout(layout.shape, layout.mesh, list(map(as_plain, layout.placements)))
    for split in sorted(innermost, key=lambda split: split.parts):
        yield layout.with_placement(split.mesh_dim, REPLICATE)
    kept = [placement if isinstance(placement, AnyShard) else REPLICATE for placement in layout.placements]
    yield Layout(layout.shape, layout.mesh, list(map(as_plain, kept)))
    yield Layout(layout.shape, layout.mesh, [REPLICATE] * layout.mesh.ndim)


def _padded(layout: Layout) -> Layout:
    """The layout on the smallest shape that every split divides."""
    steps = [math.prod(split.parts for split in chain) for chain in layout.splits]
    shape = tuple(length + -length % step for length, step in zip(layout.shape, steps))
    return Layout.from_splits(shape, layout.mesh, layout.placements, layout.splits)
