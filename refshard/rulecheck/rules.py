"""A sharding rule as people write it, and the rule for gradients that follows from it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from refshard.errors import InputError
from refshard.layout.layout import PlacementsLike, read_placements
from refshard.layout.mesh import Mesh
from refshard.layout.notation import format_placements
from refshard.layout.placements import LINEAR_OPS, REPLICATE, AnyShard, Partial, Placement
from refshard.text import counted, quoted

_T = TypeVar("_T")
Placements: TypeAlias = tuple[Placement, ...]


class ShardingRule(NamedTuple):
    inputs: list[Placements]
    outputs: list[Placements]

    @property
    def mesh_ndim(self) -> int:
        return len(self.inputs[0])

    def fits_outputs(self, ndims: Sequence[int]) -> bool:
        """Whether outputs with these numbers of dims can be placed as it says."""
        return len(ndims) == len(self.outputs) and all(map(int.__ge__, ndims, map(needed_ndim, self.outputs)))

    @property
    def is_linear(self) -> bool:
        """Whether each Partial is a sum or an average. No placement describes the gradients of a max's terms."""
        tensors = self.inputs + self.outputs
        return all(
            placement.reduce_op in LINEAR_OPS
            for tensor in tensors
            for placement in tensor
            if isinstance(placement, Partial)
        )

    def _splits_work(self) -> list[bool]:
        """For each mesh dim, whether its ranks do different work."""
        return [set(column) != {REPLICATE} for column in zip(*self.inputs, *self.outputs)]

    def averaged_dims(self) -> list[tuple[bool, ...]]:
        """For each output, the mesh dims along which each of `k` ranks answers for `1/k` of its gradient."""
        return [
            tuple(
                splits and placement in (REPLICATE, Partial("avg"))
                for placement, splits in zip(output, self._splits_work())
            )
            for output in self.outputs
        ]

    def gradient_placements(self) -> list[Placements]:
        """How the ranks' local gradients make up each input's.

        Copies that were used on different data get terms of a sum. Each term of a sum gets the whole gradient, and each
        term of an average its part.
        """

        def of_gradient(placement: Placement, splits: bool) -> Placement:
            if placement.is_partial("avg") or (placement.is_replicate() and splits):
                return Partial("sum")
            return REPLICATE if placement.is_partial() else placement

        return [tuple(map(of_gradient, tensor, self._splits_work())) for tensor in self.inputs]

    def __str__(self) -> str:
        return " -> ".join(" ".join(f"[{format_placements(placements)}]" for placements in side) for side in self)


def read_rule(
    inputs: str | Sequence[PlacementsLike], outputs: Sequence[PlacementsLike] | PlacementsLike | None
) -> ShardingRule:
    """`"S(1),S(0) -> P(sum)"`, with brackets round a tensor's placements on several mesh dims; or two lists."""
    sides: Sequence[Any] = (
        re.split("->|→", inputs) if isinstance(inputs, str) and outputs is None else (inputs, outputs)
    )
    if len(sides) != 2 or sides[1] is None:
        raise InputError(
            f"{quoted(inputs)} is not a rule. Write inputs, an arrow and outputs, like 'S(1),S(0) -> P(sum)'."
        )
    rule = ShardingRule(*map(_read_side, sides))
    if not rule.inputs or not rule.outputs or len({len(placements) for placements in rule.inputs + rule.outputs}) > 1:
        raise InputError(
            f"rule {rule} is malformed. It needs inputs and outputs, each with one placement per mesh dim."
        )
    return rule


def _read_side(side: Any) -> list[Placements]:
    if isinstance(side, str) and "[" not in side:
        return [(placement,) for placement in read_placements(side)[0]]
    if isinstance(side, str):
        if re.sub(r"\[[^][]*\]|[\s,;]", "", side):
            raise InputError(f"cannot read {quoted(side)}. Put every tensor's placements in brackets: [S(0),R] [R,R].")
        side = re.findall(r"\[[^][]*\]", side)
    return [read_placements(tensor)[0] for tensor in (side if isinstance(side, list | tuple) else [side])]


def read_grad_placements(
    given: Sequence[PlacementsLike] | PlacementsLike, rule: ShardingRule | None
) -> list[Placements]:
    """One placement per input, written like a rule's left side."""
    if rule is None:
        raise InputError("grad_placements is part of a rule. Give the rule too, like 'S(0),R -> S(0)'.")
    claimed = _read_side(given)
    if list(map(len, claimed)) != list(map(len, rule.inputs)):
        raise InputError(
            f"grad_placements {quoted(given)} does not fit rule {rule}. Write it like the rule's left side, for "
            f"{counted(len(rule.inputs), 'input')}."
        )
    return claimed


def on_mesh(per_dim: tuple[_T, ...], mesh: Mesh) -> tuple[_T, ...]:
    """A rule for one mesh dim must hold on all of them at once."""
    return per_dim * (mesh.ndim // len(per_dim))


def needed_ndim(placements: Placements) -> int:
    return max(
        (max(placement.dim + 1, -placement.dim) for placement in placements if isinstance(placement, AnyShard)),
        default=0,
    )
