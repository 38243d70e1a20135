"""Which ranks are data-parallel: they compute with the same part of the model, on other samples."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from refshard.training.matching.held import Held, digest
from refshard.training.matching.matcher import Matching
from refshard.training.pieces import declared_region, layout_of
from refshard.training.records.reader import Record
from refshard.training.records.schema import Stored


def grouped(ranks: Iterable[int], key: Callable[[int], Hashable]) -> list[tuple[int, ...]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return [tuple(group) for group in groups.values()]


def data_parallel_sets(matching: Matching) -> list[tuple[int, ...]]:
    """Split the ranks into sets that have one part of the model and different inputs. tp 2 x dp 2 gives (0, 2) and (1,
    3).

    Ranks that take different stretches of a sequence count as data-parallel too.
    """
    sets = []
    for ranks in same_model_sets(matching):
        sharing = grouped(ranks, lambda rank: inputs_of(matching.candidate, rank) or rank)
        sets += [tuple(group[at] for group in sharing if at < len(group)) for at in range(max(map(len, sharing)))]
    return sorted(sets)


def same_model_sets(matching: Matching) -> list[tuple[int, ...]]:
    """The ranks, by the parameters that they compute with. FSDP's shards are gathered for that."""
    holdings: dict[int, set[Hashable]] = defaultdict(set)
    placed = [(part.held, (whole.name, part.region.key)) for whole in matching.wholes for part in whole.candidate]
    for held, where in [*placed, *((held, held.digest) for held in matching.unplaced)]:
        if held.declared.kind == "parameter" and held.declared.in_module and not held.declared.is_spare:
            for rank in held.ranks:
                holdings[rank].add((where, _computed_with(held, rank)))
    return grouped(matching.candidate.ranks, lambda rank: frozenset(holdings[rank]))


def _computed_with(held: Held, rank: int) -> Hashable:
    stored = held.record.start[rank].values[held.name]
    if not held.declared.is_gathered:
        return declared_region(rank, stored).key
    if not (stored.sharding and stored.sharding.placements):
        return ()
    # FSDP's own mesh dims come first, and end with the one that it shards over.
    layout = layout_of(stored.sharding)
    sharded = (dim for dim, placement in enumerate(layout.placements) if not placement.is_replicate())
    return tuple(layout.mesh.coordinate(rank) or ())[next(sharded, len(layout.placements)) + 1 :]


def given(record: Record, rank: int, step: int) -> list[Stored]:
    """What a rank's modules and loss functions are given in a step."""
    return [stored for call in record.step(step)[rank].calls for stored in (*call.arguments.values(), *call.targets)]


def inputs_of(record: Record, rank: int) -> tuple[bytes, ...]:
    """A hash of each tensor that a rank is given in its first steps. A later pipeline stage may have none."""
    steps = range(1, min(record.steps, 3) + 1)
    return tuple(digest(record.load(rank, stored)) for step in steps for stored in given(record, rank, step))
