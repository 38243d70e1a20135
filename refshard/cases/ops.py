"""The cases of the areas `ops` and `gradients`."""

import enum
from dataclasses import dataclass
from typing import Any

from refshard.layout.layout import Layout
from refshard.layout.placements import Placement

SCALARS = (2, -3)
"""The scalar operands of generated cases."""


def scalar_before(scalar: float) -> float:
    """An op with a scalar is first called with this one, to show whether torch caches it."""
    return scalar + 1


@dataclass(frozen=True)
class OpCase:
    """One op on DTensors."""

    op: str
    """An `Op`, or the `public_name` of any other aten op."""
    inputs: tuple[Layout, ...]
    dtype: str = "float64"
    dim: tuple[int, ...] | None = None
    """The dims that it reduces, slices or joins, counted from 0. None is all of them."""
    keepdim: bool = False
    argument: Any = None
    """A scalar operand, a dtype's name, a new shape, a slice's bounds or a norm's order."""

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(range(self.inputs[0].ndim)) if self.dim is None else self.dim


@dataclass(frozen=True)
class StrategyCase:
    """The arguments for one call of each strategy utility."""

    inputs: tuple[Layout, ...]
    rows: tuple[tuple[Placement | None, ...], ...]
    dtype: str = "float32"
    input_index: int = 1
    inplace: bool = False
    has_out: bool = False
    """Whether the last input is given as `out=`."""
    allow_uneven: bool = False
    devices_per_host: int = 1
    trial_costs: tuple[float, ...] = ()
    """Put in place of the first strategies' costs, for a second choice with ties and negative costs."""
    dim: int = 0
    probe_shape: tuple[int, ...] = (4,)
    """The shape that the predicates are asked about."""
    operand_shape: tuple[int, ...] = (4,)
    """A shape that broadcasts to the first input's."""


class Conversion(enum.StrEnum):
    """The calls that change how a tensor is held, and not its value."""

    REDISTRIBUTE = "redistribute"
    FROM_LOCAL = "from_local"
    TO_LOCAL = "to_local"


@dataclass(frozen=True)
class BackwardCase:
    """The backward of one conversion."""

    call: Conversion
    layout: Layout
    """That of a redistribute's or `to_local`'s input, or of `from_local`'s result."""
    grad: Layout
    """How the gradient arrives. For `to_local`, this is what the ranks' local gradients are shards of."""
    grad_placements: Layout | None = None
    dst: Layout | None = None
    """A redistribute's target."""
    dtype: str = "float32"


@dataclass(frozen=True)
class OpGradientCase:
    """The backward of one op."""

    forward: OpCase
    grad: Layout
    """How the gradient of its result arrives."""
