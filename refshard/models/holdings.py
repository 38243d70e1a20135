"""What each rank holds of a whole model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refshard.dtypes import IntArray
from refshard.layout.integers import check_byte_count
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.patterns import PlacementRules
from refshard.models.hazards import ModelHazard, find_hazards
from refshard.models.kinds import TensorKind, find_kinds
from refshard.models.model import Model, ModelLike, read_model
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import counted, format_bytes


@dataclass(frozen=True)
class UnevenTensors:
    """Tensors of one shape and placements whose shards differ in size."""

    keys: list[str]
    layout: Layout
    """On one of the parts of the mesh that hold them."""
    smallest: tuple[int, ...]
    largest: tuple[int, ...]
    empty_ranks: int
    """How many ranks of one tensor's mesh get no element of it."""


class ModelLayout:
    """A model on a mesh. `bytes`, `padding_bytes` and `counts` are indexed by global rank."""

    def __init__(self, model: Model, rules: PlacementRules, release: Release) -> None:
        check_byte_count(model.nbytes)
        self.model, self.mesh, self.release = model, rules.mesh, release
        self._kinds = find_kinds(model, rules)
        self.bytes, self.padding_bytes, self.counts = np.zeros((3, self.mesh.world_size), np.int64)
        for kind in self._kinds:
            layout = kind.sides[0].layout
            padded = layout.local_shapes.max(axis=0).prod()
            self.bytes += kind.total(0, layout.local_numels, self.mesh.world_size)
            self.padding_bytes += kind.total(0, padded - layout.local_numels, self.mesh.world_size)
            self.counts += kind.tensors_on(0, self.mesh.world_size)

    @property
    def imbalance(self) -> float:
        """The fullest rank's bytes, over the mean."""
        return imbalance(self.bytes, self.mesh)

    @cached_property
    def uneven(self) -> list[UnevenTensors]:
        """Those that leave the most ranks empty come first."""
        found = filter(None, map(_unevenness, self._kinds))
        return sorted(found, key=lambda group: (-group.empty_ranks, -group.layout.numel))

    @cached_property
    def replicated(self) -> list[str]:
        """The keys that several ranks hold whole, largest first. A rule that misses a tensor shows here."""
        layouts = {kind: kind.sides[0].layout for kind in self._kinds}
        whole = [kind for kind, layout in layouts.items() if layout.ndim and layout.num_shards == 1 < layout.mesh.size]
        return [key for kind in sorted(whole, key=lambda kind: -layouts[kind].numel) for key in kind.keys]

    @cached_property
    def hazards(self) -> list[ModelHazard]:
        """The ledger entries that these tensors would meet, each with layouts that avoid it."""
        return find_hazards(self._kinds, self.release)

    def __repr__(self) -> str:
        most = format_bytes(int(self.bytes.max()))
        return f"<ModelLayout of {counted(len(self.model), 'tensor')} on {self.mesh}: at most {most} per rank>"


def imbalance(per_rank: IntArray, mesh: Mesh) -> float:
    """The largest value over the mean of the mesh's ranks."""
    mean = per_rank[mesh.on_mesh].mean()
    return float(per_rank.max() / mean) if mean else 1.0


def _unevenness(kind: TensorKind) -> UnevenTensors | None:
    placed = kind.sides[0]
    numels, shapes = placed.by_position(placed.layout.local_numels), placed.by_position(placed.layout.local_shapes)
    if numels.min() == numels.max():
        return None
    smallest, largest = (tuple(shapes[at].tolist()) for at in (numels.argmin(), numels.argmax()))
    return UnevenTensors(kind.keys, placed.layout, smallest, largest, int((numels == 0).sum()))


def layout_model(model: ModelLike, placements: PlacementRules | str, *, torch: str = DEFAULT_RELEASE) -> ModelLayout:
    """What each rank holds of a model: anything that `read_model` takes. `placements` may be a name from its file.

    >>> from refshard import Mesh
    >>> held = layout_model({"weight": (5, 2), "step": ()}, PlacementRules(Mesh(4), "S(0)"))
    >>> held.bytes.tolist(), held.padding_bytes.tolist()
    ([20, 20, 12, 4], [0, 0, 8, 16])
    """
    model = read_model(model)
    return ModelLayout(model, model.checked(placements), get_release(torch))
