"""The inputs that the ledger's DTensor and resharding predicates look at."""

import enum
from dataclasses import dataclass, field

from refshard.layout.layout import Layout


@dataclass(frozen=True)
class LayoutCase:
    """Distributing a tensor. With `scatter`, data comes from the first rank; without, each rank cuts its own copy."""

    layout: Layout
    dtype: str = "float32"
    scatter: bool = False


class Flaw(enum.Enum):
    """What replaying torch's plan on index sets finds wrong with it."""

    OWNERSHIP = "a step, or the result, has other indices than torch takes it to have"
    MERGED_GATHER = "a merged all-gather treats nested pieces as one flat split"
    MERGED_SCATTER = "a merged reduce-scatter cuts one flat split where nested pieces are wanted"
    MERGED_STRIDED = "steps with a strided shard are merged, which torch cannot run"


@dataclass(frozen=True)
class RedistributeCase:
    """One redistribute. The planner derives the last two fields from the layouts."""

    src: Layout
    dst: Layout
    dtype: str = "float32"
    device_type: str = "cpu"
    flaws: frozenset[Flaw] = field(default=frozenset(), repr=False)
    positional_groups: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    """The mesh dims of each collective whose result depends on a rank's place in its group."""


@dataclass(frozen=True)
class ReadsCase:
    """Saving a tensor with one layout and loading it into another."""

    saved: Layout
    wanted: Layout
    dtype: str = "float32"
