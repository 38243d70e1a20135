"""A run's process groups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from refshard.text import format_indices, format_ranks
from refshard.training.records.reader import Record


@dataclass(frozen=True)
class Partition:
    """Groups of ranks that do the same job, such as every tensor-parallel group."""

    name: str | None
    groups: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return len(self.groups[0])

    def group_of(self, rank: int) -> tuple[int, ...]:
        return self._groups_by_rank.get(rank, (rank,))

    @cached_property
    def _groups_by_rank(self) -> dict[int, tuple[int, ...]]:
        return {rank: group for group in reversed(self.groups) for rank in group}

    @property
    def title(self) -> str:
        return self.name or "those ranks"


def partitions(record: Record) -> list[Partition]:
    """The ways in which a run groups its ranks: smallest groups first, and the whole world last."""
    labelled: dict[object, set[tuple[int, ...]]] = defaultdict(set)
    for part in record.step(min(1, record.steps)):
        for label, ranks in part.groups.items():
            if len(ranks) > 1:
                spacing = tuple(rank - ranks[0] for rank in ranks)
                labelled[spacing if label.startswith("#") else label].add(ranks)
    labelled[None] = {tuple(record.ranks)}
    found: dict[tuple[tuple[int, ...], ...], str | None] = {}
    for key, members in labelled.items():
        groups = tuple(sorted(members))
        found[groups] = found.get(groups) or (key if isinstance(key, str) else None)
    every = [Partition(name, groups) for groups, name in found.items()]
    return sorted((partition for partition in every if partition.size > 1), key=lambda partition: partition.size)


def format_groups(groups: Sequence[Sequence[int]]) -> str:
    """`ranks 0,1 and 2,3`."""
    if len(groups) == 1:
        return format_ranks(groups[0])
    shown = [format_indices(group, ",") for group in groups]
    return "ranks " + (" and ".join(shown) if len(shown) < 5 else f"{shown[0]}, {shown[1]} and so on")
