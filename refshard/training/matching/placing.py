"""The region of a tensor whose counterpart is known, but whose values were not found in it."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from refshard.errors import InputError
from refshard.text import format_shape
from refshard.training.groups import Partition
from refshard.training.matching.held import Held
from refshard.training.matching.hints import Hint, Hints
from refshard.training.matching.splitting import split_dim, split_regions
from refshard.training.matching.wholes import Basis, Part, Parts, Whole
from refshard.training.regions import Region

_MOST_NEIGHBOURS = 64


def place_by_shape(
    pending: Mapping[Whole, list[Held]],
    found: Mapping[Whole, Parts],
    hints: Hints,
    partitions: Sequence[Partition],
    renumbered: Collection[Whole],
) -> dict[Whole, Parts]:
    """The parts of every whole tensor in `found`, which is in the model's order, with those that shapes place."""
    neighbours = _Neighbours(found)
    # A bias follows its weight, so weights go first.
    for whole in sorted(pending, key=lambda whole: (pending[whole][0].constant is not None, -len(whole.shape))):
        helds, parts = pending[whole], list(found[whole])
        hint = hints.for_tensor(helds[0].name) or hints.for_tensor(whole.name)
        shards = [held for held in helds if held.shape != whole.shape]
        if hint and shards:
            parts += _as_hinted(shards, whole, hint, partitions)
        elif shards:
            declared = None if neighbours.overrule_framework(whole) else _as_declared(shards, whole)
            parts += declared or neighbours.cut_alike(shards, whole) or _side_by_side(shards, whole, partitions)
        full = [held for held in helds if held.shape == whole.shape]
        reordered = neighbours.cut_alike(full, whole) if full and full[0].constant is not None else None
        everything = Region.everything(whole.shape)
        basis = Basis.ORDER if whole in renumbered else Basis.NAME
        parts += reordered or [Part(held, everything, basis) for held in full]
        neighbours.parts[whole] = Parts(parts)
    return neighbours.parts


def _as_hinted(helds: list[Held], whole: Whole, hint: Hint, partitions: Sequence[Partition]) -> list[Part]:
    regions = split_regions(helds, whole.shape, partitions, hint.stride, hint.sections)
    if regions is None or hint.dim not in (None, split_dim(helds[0].shape, whole.shape)):
        raise InputError(
            f"The hint for {helds[0].name} does not fit: it is {format_shape(whole.shape)} in the reference, and "
            f"{format_shape(helds[0].shape)} on rank {helds[0].ranks[0]}. Sections add up to the reference's length."
        )
    return [Part(held, region, Basis.HINT) for held, region in regions.items()]


def _as_declared(helds: list[Held], whole: Whole) -> list[Part] | None:
    parts = [Part(held, held.declared_region, Basis.PARTITION) for held in helds if held.declared_region]
    return parts if [part.region.shape for part in parts] == [whole.shape] * len(helds) else None


def _side_by_side(helds: list[Held], whole: Whole, partitions: Sequence[Partition]) -> list[Part]:
    declared = helds[0].declared
    regions = split_regions(helds, whole.shape, partitions, max(1, declared.partition_stride))
    basis = Basis.SHAPE if declared.partition_dim is None else Basis.PARTITION
    return [Part(held, region, basis) for held, region in (regions or {}).items()]


class _Neighbours:
    """Cuts a tensor like another: a bias like its weight, and any other constant like the nearest of its length."""

    def __init__(self, found: Mapping[Whole, Parts]) -> None:
        self.parts = dict(found)
        self._wholes = list(found)
        self._positions = {whole: at for at, whole in enumerate(found)}
        self._by_module: dict[str, list[Whole]] = defaultdict(list)
        for whole in found:
            self._by_module[whole.module].append(whole)

    def overrule_framework(self, whole: Whole) -> bool:
        """Whether values or a hint have shown its module to be cut otherwise, as a script's own fused layer is."""
        parts = (part for other in self._by_module[whole.module][:_MOST_NEIGHBOURS] for part in self.parts[other])
        return any(part.held.declared_region and part.held.declared_region.key != part.region.key for part in parts)

    def cut_alike(self, helds: list[Held], whole: Whole) -> Parts | None:
        is_whole = helds[0].shape == whole.shape
        dim = 0 if is_whole and len(whole.shape) == 1 else split_dim(helds[0].shape, whole.shape)
        if dim is None:
            return None
        in_module = (other for other in self._by_module[whole.module] if len(other.shape) > len(whole.shape))
        in_model = self._nearest(whole) if helds[0].constant is not None and not is_whole else ()
        for other in itertools.chain(itertools.islice(in_module, _MOST_NEIGHBOURS), in_model):
            for other_dim, length in enumerate(other.shape[:1] if is_whole else other.shape):
                if length == whole.shape[dim] and (parts := _cut_as(helds, whole, dim, self.parts[other], other_dim)):
                    return parts
        return None

    def _nearest(self, whole: Whole) -> Iterator[Whole]:
        at = self._positions[whole]
        positions = (at + sign * gap for gap in range(1, _MOST_NEIGHBOURS) for sign in (-1, 1))
        return (self._wholes[position] for position in positions if 0 <= position < len(self._wholes))


def _cut_as(helds: list[Held], whole: Whole, dim: int, others: Parts, other_dim: int) -> Parts | None:
    by_rank = {rank: part for part in others if not part.region.is_flat for rank in part.held.ranks}
    parts = []
    for held in helds:
        model = by_rank.get(held.ranks[0])
        if model is None or len(held.shape) != len(whole.shape) or model.held.shape[other_dim] != held.shape[dim]:
            return None
        parts.append(Part(held, Region.along(whole.shape, dim, model.region.axes[other_dim]), Basis.SIBLING))
    return Parts(parts) if Parts(parts).cover(whole.shape) else None
