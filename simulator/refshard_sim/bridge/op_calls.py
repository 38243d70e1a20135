"""An `OpCase` as torch spells it, which a rank can call and a reproducer can print. This module needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

REFUSALS = (
    "in-place operations that require placement changes|no valid sharding strategy|requires redistribution"
    r"|without redistribution|does not have a sharding strategy|redistribute from \S+ to P\S* not supported"
    "|Please redistribute|Cannot use ReduceOp.AVG|unable to be interpreted into a corresponding shard_order"
    "|even sharding|Attempted to flatten unevenly sharded"
)
"""What torch says when it declines an op on purpose."""


@dataclass(frozen=True)
class OperandIndex:
    index: int

    def __repr__(self) -> str:
        return f"x{self.index}"


@dataclass(frozen=True)
class TorchCall:
    path: str
    """The function's dotted name under `torch`."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    field: str = ""
    """Which field of a named tuple is the result."""
    zeroes: bool = False
    """Whether to write zeros through what the call returns. The result is then the first operand."""

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"torch.{self.path}({', '.join(arguments)}){self.field and '.'}{self.field}" + (
            ".zero_()" if self.zeroes else ""
        )
