"""The record of a computation that a backward pass walks. It is data: `derivatives` has the formulas."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from refshard.dtypes import is_integral

if TYPE_CHECKING:
    from refshard.arrays.dist_array import DistArray

LEAF = "leaf"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One op that had an input which requires a gradient. Its arrays are detached, so later writes do not reach it."""

    op: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Sequence["DistArray"]
    sources: Mapping[int, "NodeResult"]
    """Where each argument that requires a gradient came from, by position."""
    sequence_number: int = field(default_factory=itertools.count().__next__)

    @property
    def result(self) -> "DistArray":
        return self.results[0]


class NodeResult(NamedTuple):
    """One result of a node."""

    node: Node
    position: int = 0


def leaf_source(array: "DistArray") -> NodeResult:
    """A leaf's node holds the array itself, to give it its `grad`."""
    return NodeResult(Node(LEAF, (), {}, [array], {}))


def connect(op: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence["DistArray"]) -> None:
    """Note that `results` came from `args`, if any of those requires a gradient."""
    sources = {at: argument.source for at, argument in enumerate(args) if getattr(argument, "source", None)}
    if not sources:
        return
    saved = [argument.detach() if hasattr(argument, "source") else argument for argument in args]
    node = Node(op, saved, kwargs, [result.detach() for result in results], sources)
    for position, result in enumerate(results):
        if not is_integral(result.dtype):
            result.source = NodeResult(node, position)
