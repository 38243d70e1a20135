"""The cases of the areas about one tensor: `layout`, `redistribute`, `cost` and `reads`."""

import enum
from dataclasses import dataclass, field
from typing import TypeAlias

from refshard.layout.layout import Layout

Box: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""Offsets and sizes."""


@dataclass(frozen=True)
class LayoutCase:
    """Distributing a tensor. With `scatter`, data comes from the first rank; without, each rank cuts its own copy."""

    layout: Layout
    dtype: str = "float32"
    scatter: bool = False
    memory_order: tuple[int, ...] | None = None
    """The tensor's dims from the largest stride to the smallest, if it is not row-major."""


class Flaw(enum.Enum):
    """What replaying torch's plan on index sets finds wrong with it."""

    OWNERSHIP = "a step, or the result, has other indices than torch takes it to have"
    MERGED_GATHER = "a merged all-gather treats nested pieces as one flat split"
    MERGED_SCATTER = "a merged reduce-scatter cuts one flat split where nested pieces are wanted"
    MERGED_AVERAGE = "merged reductions all take the op of the first, which is an average over one rank"
    MERGED_STRIDED = "steps with a strided shard are merged, which torch cannot run"
    STRIDED_UNEVEN_ON_SOME = "a strided shard divides evenly on some ranks only, so the others fail alone"
    STRIDED_AFTER_TRIM = "a strided shard is gathered straight after a step that trimmed an inner dim"
    PADS_EMPTY = "a step pads a shard on one dim while a later dim is empty"


@dataclass(frozen=True)
class RedistributeCase:
    """One redistribute. The planner derives the last two fields from the layouts."""

    src: Layout
    dst: Layout
    dtype: str = "float32"
    device_type: str = "cpu"
    devices_per_host: int | None = None
    min_cost: bool = False
    """Whether it runs under `use_min_cost_redistribution_plan()`."""
    as_strided: bool = True
    """Whether a shard order reaches torch as strided placements, as FSDP2's does, or as a spec's `shard_order`."""
    flaws: frozenset[Flaw] = field(default=frozenset(), repr=False)
    collectives: tuple[tuple[str, tuple[int, ...]], ...] = field(default=(), repr=False)
    """The kind and mesh dims of each step that torch attempts."""


@dataclass(frozen=True)
class ReadsCase:
    """Saving a tensor with one layout and loading it into another."""

    saved: Layout
    wanted: Layout
    dtype: str = "float32"
    chunk_lists: tuple[tuple[Box, ...], tuple[Box, ...]] = ((), ())
    """Saved and wanted chunks that need follow no layout, for the order of read items."""
