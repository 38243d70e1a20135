"""The tensors of the model as one rank would have it, and each run's parts of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from refshard.dtypes import Array
from refshard.training.groups import Partition
from refshard.training.matching.held import Held, alike
from refshard.training.matching.hints import Hints
from refshard.training.matching.splitting import split_regions, split_shape
from refshard.training.pieces import Piece, assemble
from refshard.training.records.reader import Record
from refshard.training.records.schema import START, Update
from refshard.training.regions import Region, covered


class Basis(Enum):
    """What says that a tensor is a given part of a whole one."""

    VALUES = "its starting values"
    NAME = "its name"
    HINT = "a hint"
    PARTITION = "what its framework says of it"
    SIBLING = "the other tensors of its module"
    SHAPE = "its shape alone"
    ORDER = "the order of the ranks, each of which counts its layers or its experts from 0"


@dataclass(frozen=True)
class Part:
    """A run's tensor, with the region of the whole tensor that it holds and the reason to think so."""

    held: Held
    region: Region
    basis: Basis


class Parts(tuple[Part, ...]):
    """One run's parts of a whole tensor."""

    def values(self, step: int) -> list[Piece]:
        """The pieces after a step. If some ranks alone changed the weights just to save them, only theirs count."""
        touched = Parts(part for part in self if part.held.is_touched_last(step))
        parts = touched if touched and touched.cover(touched[0].region.shape) else self
        return _within((part, part.held.values(step)) for part in parts)

    def gradients(self, step: int) -> list[Piece]:
        return _within((part, part.held.gradients(step)) for part in self)

    def states(self, step: int, key: str) -> list[Piece]:
        return _within((part, part.held.states(step, key)) for part in self)

    def updates(self, step: int) -> list[tuple[int, Update]]:
        """Each rank's update in a step, with that rank."""
        return [pair for part in self for pair in part.held.updates(step).items()]

    def in_run(self, record: Record) -> "Parts":
        """The same parts in another run of the same program."""
        return Parts(
            Part(Held(record, part.held.name, part.held.ranks), part.region, part.basis)
            for part in self
            if part.held.name in record.start[part.held.ranks[0]].values
        )

    def cover(self, shape: Sequence[int]) -> bool:
        return bool(self) and bool(covered(shape, [part.region for part in self]).all())


_NO_PARTS = Parts()


def _within(found: Iterable[tuple[Part, list[Piece]]]) -> list[Piece]:
    pieces = [piece.within(part.region) for part, own in found for piece in own]
    return [piece for piece in pieces if piece.region.size]


@dataclass(frozen=True, eq=False)
class Whole:
    """One parameter or buffer of the reference."""

    name: str
    shape: tuple[int, ...]
    reference: Parts
    candidate: Parts = _NO_PARTS

    @property
    def first(self) -> Held:
        return self.reference[0].held

    @property
    def kind(self) -> str:
        return self.first.declared.kind

    @property
    def ranks(self) -> set[int]:
        return {rank for part in self.reference for rank in part.held.ranks}

    @property
    def module(self) -> str:
        return self.first.name.rpartition(".")[0]

    def start(self) -> Array:
        pieces = self.reference.values(START)
        return assemble(pieces) if pieces else self.first.start()


def whole_tensors(
    reference: Sequence[Held], candidate: Sequence[Held], hints: Hints, groups: Sequence[Partition]
) -> list[Whole]:
    """The reference's tensors. Its own shards are joined where their layout is clear, and else kept apart."""
    by_name: dict[str, list[Held]] = defaultdict(list)
    for held in reference:
        by_name[held.whole_name].append(held)
    other_shapes = {held.name: held.shape for held in candidate}
    wholes = []
    for name, helds in by_name.items():
        helds = [held for held in helds if not held.is_idle] or helds
        wholes += _joined(name, helds, other_shapes.get(name), hints, groups)
    return wholes


def _as_declared(helds: list[Held]) -> Parts | None:
    """The parts as their framework declares them, if they make up one tensor and its copies are equal."""
    parts = Parts(Part(held, held.declared_region, Basis.PARTITION) for held in helds if held.declared_region)
    if len(parts) < len(helds) or len({part.region.shape for part in parts}) > 1:
        return None
    regions = {part.region.key for part in parts}
    are_copies_equal = len({(part.region.key, part.held.digest) for part in parts}) == len(regions)
    return parts if are_copies_equal and parts.cover(parts[0].region.shape) else None


def _joined(
    name: str, helds: list[Held], other_shape: tuple[int, ...] | None, hints: Hints, groups: Sequence[Partition]
) -> list[Whole]:
    first = helds[0]
    hint = hints.for_tensor(name)
    if not hint and (parts := _as_declared(helds)):
        return [Whole(name, parts[0].region.shape, parts)]
    classes = alike(helds, by_gradient=len(helds) > 1 and first.constant is not None)
    dim, stride = first.declared.partition_dim, first.declared.partition_stride
    if hint and hint.dim is not None:
        dim, stride = hint.dim, hint.stride
    elif dim is None and other_shape and len(other_shape) == len(first.shape):
        dim = next((at for at, length in enumerate(first.shape) if length != other_shape[at]), None)
    if len(classes) > 1 and dim is not None and (shape := split_shape(classes, dim)):
        regions = split_regions(helds, shape, groups, stride, hint.sections if hint else ())
        if regions:
            return [Whole(name, shape, Parts(Part(held, regions[held], Basis.SHAPE) for held in helds))]
    return [
        Whole(
            name if len(classes) == 1 else f"{name} (of rank {same[0].ranks[0]})",
            same[0].shape,
            Parts(Part(held, Region.everything(held.shape), Basis.NAME) for held in same),
        )
        for same in classes
    ]
