"""Tensors that are placed alike. A model repeats a few kinds over its layers and experts, and each is planned once."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refshard.dtypes import Array, IntArray, same_size_dtype
from refshard.layout.layout import Layout
from refshard.layout.mesh_parts import MeshParts
from refshard.layout.patterns import PlacementRules
from refshard.layout.rule_matches import Site
from refshard.layout.segments import distinct_rows, run_starts, sum_by
from refshard.models.model import Model


@dataclass(frozen=True, eq=False)
class Placed:
    """A layout on one part of a mesh, which stands for the same layout on each of the others."""

    layout: Layout
    parts: MeshParts

    def by_position(self, by_rank: Array) -> Array:
        """Values of `layout`'s ranks, by their position in a part."""
        return by_rank[self.layout.mesh.ranks.ravel()]

    def spread(self, by_rank: Array, per_part: Array, world_size: int) -> Array:
        """For the ranks of every part, the value of `layout`'s rank in their position, times their part's factor."""
        values = np.outer(per_part, self.by_position(by_rank))
        spread = np.zeros(world_size, values.dtype)
        spread[self.parts.ranks] = values
        return spread


class Group(NamedTuple):
    """Tensors of one kind and dtype that are on the same parts: one part for each side of the kind."""

    parts: tuple[int, ...]
    dtype: str
    keys: list[str]


@dataclass(frozen=True, eq=False)
class TensorKind:
    """Tensors with one shape and the same placements on each side: before and after, or just one."""

    sides: tuple[Placed, ...]
    groups: list[Group]

    @cached_property
    def keys(self) -> list[str]:
        return [key for group in self.groups for key in group.keys]

    @cached_property
    def parts(self) -> IntArray:
        """`(sides, groups)`: each group's parts."""
        return np.array([group.parts for group in self.groups]).T

    @cached_property
    def counts(self) -> IntArray:
        """The tensors in each group."""
        return np.array([len(group.keys) for group in self.groups])

    @cached_property
    def itemsizes(self) -> IntArray:
        sizes = {dtype: same_size_dtype(dtype).itemsize for dtype in {group.dtype for group in self.groups}}
        return np.array([sizes[group.dtype] for group in self.groups])

    @cached_property
    def weights(self) -> IntArray:
        """The bytes that each group has for one element of the shape."""
        return self.counts * self.itemsizes

    def per_part(self, side: int, per_group: IntArray) -> IntArray:
        return sum_by(self.parts[side], per_group, len(self.sides[side].parts))

    def total(self, side: int, elements: IntArray, world_size: int) -> IntArray:
        """Bytes per rank over all tensors of the kind, given the elements per rank of the side's layout."""
        return self.sides[side].spread(elements, self.per_part(side, self.weights), world_size)

    def largest(self, side: int, elements: IntArray, world_size: int) -> IntArray:
        """As `total`, but for the one tensor with the most bytes on each rank."""
        itemsizes = np.zeros(len(self.sides[side].parts), np.int64)
        np.maximum.at(itemsizes, self.parts[side], self.itemsizes)
        return self.sides[side].spread(elements, itemsizes, world_size)

    def tensors_on(self, side: int, world_size: int) -> IntArray:
        """How many of the tensors each rank has a shard of, empty or not."""
        placed = self.sides[side]
        return placed.spread(placed.layout.mesh.on_mesh, self.per_part(side, self.counts), world_size)

    @cached_property
    def by_dtype(self) -> dict[str, "TensorKind"]:
        return self.split_by([group.dtype for group in self.groups])

    def split_by(self, labels: Sequence[Any]) -> dict[Any, "TensorKind"]:
        """The kind's groups, by a label for each."""
        if len(set(labels)) == 1:
            return {labels[0]: self}
        groups = defaultdict(list)
        for label, group in zip(labels, self.groups):
            groups[label].append(group)
        return {label: TensorKind(self.sides, chosen) for label, chosen in groups.items()}


def find_kinds(model: Model, *sides: PlacementRules) -> list[TensorKind]:
    """The model's tensors by kind, under one set of rules for each side."""
    tensors = {tensor: number for number, tensor in enumerate(dict.fromkeys(model.tensors.values()))}
    matches = [rules.match(model.tensors) for rules in sides]
    tensor_numbers = np.fromiter(map(tensors.__getitem__, model.tensors.values()), np.int64, len(model))
    rows = np.column_stack([tensor_numbers, *(match.site_numbers for match in matches)])
    placers, listed = [_Placer(rules, match.sites) for rules, match in zip(sides, matches)], list(tensors)
    kinds = defaultdict(list)
    for (number, *sites), keys in _keys_by_row(list(model.tensors), rows):
        shape, dtype = listed[number]
        placed, parts = zip(*[placer.place(site, shape, keys[0]) for placer, site in zip(placers, sites)])
        kinds[placed].append(Group(parts, dtype, keys))
    return [TensorKind(placed, groups) for placed, groups in kinds.items()]


def _keys_by_row(keys: list[str], rows: IntArray) -> Iterator[tuple[list[int], list[str]]]:
    """Each distinct row and its keys, in the order of the keys."""
    firsts, numbers = distinct_rows(rows)
    order = np.argsort(firsts[numbers], kind="stable")
    starts = run_starts(numbers[order])
    grouped: list[str] = np.array(keys, object)[order].tolist()
    bounds = itertools.pairwise([*starts.tolist(), len(keys)])
    return zip(rows[order[starts]].tolist(), (grouped[start:stop] for start, stop in bounds))


class _Placer:
    """Gives equal layouts on like parts as one object, so that thousands of experts compare by identity."""

    def __init__(self, rules: PlacementRules, sites: list[Site]) -> None:
        self._rules, self._sites, self._parts = rules, sites, list(map(rules.part_at, sites))
        self._by_rule: dict[tuple[object, ...], Placed] = {}
        self._by_layout: dict[tuple[Layout, MeshParts], Placed] = {}

    def place(self, site_number: int, shape: tuple[int, ...], key: str) -> tuple[Placed, int]:
        site, (parts, part) = self._sites[site_number], self._parts[site_number]
        known = parts, parts.first_alike[part], site[0], shape
        if (placed := self._by_rule.get(known)) is None:
            layout = self._rules.layout_on(parts, parts.first_alike[part], site, shape, key)
            placed = self._by_rule[known] = self._by_layout.setdefault((layout, parts), Placed(layout, parts))
        return placed, part
