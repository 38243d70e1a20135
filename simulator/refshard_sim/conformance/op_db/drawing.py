"""Giving meshes and placements to calls that were traced on whole tensors."""

import dataclasses
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from refshard.cases.aten import AtenCall, TensorArgument
from refshard.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from refshard.layout.layout import PlacementsLike
from refshard.layout.notation import format_placements
from refshard.layout.splits import piece_count

CLASSES = ("uneven", "empty", "partial", "2-d", "ordered", "integer", "in-place", "out", "transposed")
_DIM_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension")
_SHARE_RESPELLED, _SHARE_TRANSPOSED = 0.3, 0.25
_SHARE_2D = 0.8
"""Of the cases in a world that has a 2-D mesh."""


def classes_of(call: AtenCall) -> list[str]:
    """The kinds of hard input that a call has."""
    layouts = [operand.layout for operand in call.operands]
    holds = (
        any(length % piece_count(chain) for layout in layouts for length, chain in zip(layout.shape, layout.splits)),
        any(layout.numel and not layout.local_numels.all() for layout in layouts),
        any(layout.partials for layout in layouts),
        call.mesh.ndim > 1,
        any(not layout.has_default_order for layout in layouts),
        "int" in call.operands[0].dtype,
        call.family.endswith("_"),
        "out" in call.arguments,
        any(operand.memory_order for operand in call.operands),
    )
    return [name for name, is_true in zip(CLASSES, holds) if is_true]


def placed(call: AtenCall, mesh: Mesh, placements: Sequence[PlacementsLike]) -> AtenCall:
    """The call on `mesh`, with these placements for its operands."""
    remaining = iter(placements)
    return call.map_operands(
        lambda operand: dataclasses.replace(operand, layout=Layout(operand.layout.shape, mesh, next(remaining)))
    )


class Drawer:
    """Draws cases of one aten op from its traced calls."""

    def __init__(self, calls: Sequence[AtenCall], world_sizes: Sequence[int], chooser: random.Random) -> None:
        self._weights = list(map(_weight, calls))
        self._calls, self._world_sizes, self._chooser = calls, world_sizes, chooser
        self._kinds = self._kinds_in_turn()
        self._rows_taken: Counter[tuple[Placement, ...]] = Counter()

    def _kinds_in_turn(self) -> Iterator[str]:
        """Kinds of placement in shuffled rounds, so that none is left to luck. `S` is a shard of any dim."""
        while True:
            kinds = ["first", "last", "S", "S", "S", "sum", "sum", "avg", "max", "min"]
            self._chooser.shuffle(kinds)
            yield from kinds

    def from_offers(self, call: AtenCall, rows: Sequence[tuple[Placement, ...]], count: int) -> list[AtenCall]:
        """The call with its operands placed as some of `rows`. Those that have been taken least come first.

        Most placements are redistributed before the op runs, so a wrong row of a rule seldom shows by chance.
        """
        usable = [row for row in dict.fromkeys(rows) if _is_worth_trying(call, row)]
        taken = sorted(usable, key=lambda row: (self._rows_taken[row], self._chooser.random()))[:count]
        self._rows_taken.update(taken)
        return [placed(call, call.mesh, [[placement] for placement in row]) for row in taken]

    def draw_sharded(self) -> AtenCall:
        """A call on a 1-D mesh whose operands are sharded, since a rule offers its shards only to such a call."""
        call = self._call()
        return placed(call, Mesh(self._size()), [[self._placement(operand, "S")] for operand in call.operands])

    def draw(self) -> AtenCall:
        """A call with random placements."""
        call, mesh = self._call(), self._mesh()
        leader = self._chooser.choice([call.operands[0], *call.operands])
        lead = [self._placement(leader, next(self._kinds))]
        lead += [self._placement(leader, self._chooser.choice(["first", "S", "S", "sum", "R"])) for _ in mesh.shape[1:]]
        self._chooser.shuffle(lead)
        is_ordered = mesh.ndim == 2 and leader.layout.ndim > 0 and self._chooser.random() < 0.2
        lead = [Shard(0), Shard(0)] if is_ordered else lead
        shares_follow = self._chooser.choice([1, 1, 0.5, 0])

        def place(operand: TensorArgument) -> str:
            if operand is leader or self._chooser.random() < shares_follow:
                placements = [self._following(operand, leader, placement) for placement in lead]
            else:
                placements = [self._placement(operand, self._chooser.choice(["R", "R", "S", "sum"])) for _ in lead]
            if any(placement.is_partial("max") or placement.is_partial("min") for placement in placements):
                placements = [Replicate() if placement.is_partial("sum") else placement for placement in placements]
            # FSDP2 over tensor parallelism cuts one dim twice, by the last mesh dim first.
            turns = (1, 0) if is_ordered and placements[0].is_shard() and len(set(placements)) == 1 else None
            return format_placements(placements, turns or (None,) * mesh.ndim)

        return placed(call, mesh, list(map(place, call.operands)))

    def _call(self) -> AtenCall:
        call = self._respelled(self._chooser.choices(self._calls, self._weights)[0])
        # What such an op gives depends on the strides, so the same call on whole tensors is another call.
        is_transposed = "strided" not in call.family and self._chooser.random() < _SHARE_TRANSPOSED
        if not is_transposed:
            return call
        orders = [self._chooser.sample(range(operand.layout.ndim), operand.layout.ndim) for operand in call.operands]
        # A backward kernel trusts what its forward one has left, and may write out of bounds on other strides.
        remaining = iter(orders[:1] if "backward" in call.family else orders)
        return call.map_operands(lambda operand: _stored_as(operand, next(remaining, [])))

    def _size(self) -> int:
        # A case costs in proportion to its ranks.
        return self._chooser.choices(self._world_sizes, [1 / size for size in self._world_sizes])[0]

    def _mesh(self) -> Mesh:
        size = self._size()
        rows = [divisor for divisor in range(2, size) if size % divisor == 0]
        if rows and self._chooser.random() < _SHARE_2D:
            first = self._chooser.choice(rows)
            return Mesh((first, size // first))
        return Mesh(size)

    def _placement(self, operand: TensorArgument, kind: str) -> Placement:
        ndim = operand.layout.ndim
        if _can_be_partial(operand, kind):
            return Partial(kind)
        if kind == "R" or not ndim:
            return Replicate()
        return Shard({"first": 0, "last": ndim - 1}.get(kind, self._chooser.randrange(ndim)))

    def _following(self, operand: TensorArgument, leader: TensorArgument, lead: Placement) -> Placement:
        """The placement that a program would likely give an operand, beside one that has `lead`."""
        if isinstance(lead, Partial):
            return lead if _can_be_partial(operand, lead.reduce_op) else Replicate()
        if not isinstance(lead, Shard) or operand.layout.ndim == leader.layout.ndim:
            return lead
        alike = [dim for dim, length in enumerate(operand.layout.shape) if length == leader.layout.shape[lead.dim]]
        return Shard(self._chooser.choice(alike)) if alike else Replicate()

    def _respelled(self, call: AtenCall) -> AtenCall:
        """The call with its dims counted from the other end, or with an empty list of them, at times."""
        ndim = max(call.operands[0].layout.ndim, 1)

        def respell(dims: object) -> object:
            if isinstance(dims, list):
                return [] if self._chooser.random() < 0.2 and "keepdim" in call.arguments else list(map(respell, dims))
            return dims if not isinstance(dims, int) else dims - ndim if dims >= 0 else dims + ndim

        # Internal ops may trust their callers to have counted from 0.
        if call.family.startswith("_") or "backward" in call.family or self._chooser.random() > _SHARE_RESPELLED:
            return call
        named = call.arguments.items()
        return AtenCall(call.op, {name: respell(value) if name in _DIM_ARGUMENTS else value for name, value in named})


def _stored_as(operand: TensorArgument, order: list[int]) -> TensorArgument:
    return dataclasses.replace(operand, memory_order=None if order == sorted(order) else tuple(order))


def _weight(call: AtenCall) -> int:
    """How likely a sample is to be drawn. The database has many with no dims or elements, which hardly shard."""
    sizes = [operand.layout.numel for operand in call.operands]
    if max(sizes) < 2 or not min(sizes):
        return 1
    return 10 if any(operand.layout.ndim > 1 for operand in call.operands) else 5


def _is_worth_trying(call: AtenCall, row: tuple[Placement, ...]) -> bool:
    fits = [
        _can_be_partial(operand, placement.reduce_op)
        if isinstance(placement, Partial)
        else getattr(placement, "dim", -1) < operand.layout.ndim
        for operand, placement in zip(call.operands, row)
    ]
    return len(row) == len(call.operands) and all(fits) and set(row) != {Replicate()}


def _can_be_partial(operand: TensorArgument, reduce_op: str) -> bool:
    if reduce_op not in ("sum", "avg", "max", "min"):
        return False
    if operand.dtype.startswith("float"):
        return True
    return operand.dtype in ("int32", "int64") and reduce_op != "avg"
