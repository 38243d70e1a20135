"""What the entries about aten ops share.

A predicate sees the call as each rank runs it, once torch has redistributed the operands. So it describes the wrong
row of a rule, and not every placement from which torch may choose that row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard.cases.aten import AtenCall, TensorArgument
from refshard.defects.entry import Defect, Reach
from refshard.defects.symptom import Failure, Observation, Symptom
from refshard.dtypes import Array, IntArray, is_integral
from refshard.layout import Layout
from refshard.numerics.rounding import beyond, unit_roundoff, widen

SHARDS = ("S",)
SUMS = ("P(sum)", "P(avg)")
EXTREMES = ("P(max)", "P(min)")
PARTIALS = SUMS + EXTREMES


@dataclass(frozen=True)
class CallObservation(Observation):
    """`case` and `inputs` are after torch's redistributes. Each rank's `actual` is a tuple of its results."""

    given: Sequence[Mapping[int, Array]] = ()
    """Each operand's shards, before them."""
    on_shards: Sequence[tuple[Any, ...] | None] = ()
    """What the op on plain tensors makes of each rank's `inputs`."""
    results: tuple[Layout, ...] = ()
    """The layouts that torch gave its results."""


@dataclass(frozen=True, kw_only=True)
class AtenDefect(Defect):
    """A defect in the sharding rule of some aten ops."""

    ops: tuple[str, ...]
    """Without namespace or overload. A name covers the op's form in place too."""
    placements: tuple[str, ...]
    """The kinds of placement that meet it. `S` is any shard."""
    rule: str
    """The code at fault, under torch/distributed/tensor."""


def aten_defect(
    *,
    ops: str,
    when: Callable[[AtenCall], object],
    symptom: Symptom | None = None,
    raises: str = "",
    failures: tuple[Failure, ...] = (),
    reach: Reach = Reach.PUBLIC,
    **fields: Any,
) -> AtenDefect:
    """An entry for `ops`, which are separated by spaces. It has a `symptom`, or a pattern that a rank `raises`."""
    names = tuple(ops.split())

    def predicate(call: AtenCall) -> bool:
        is_named = call.op.startswith("aten.") and (call.family in names or call.family.removesuffix("_") in names)
        return is_named and bool(when(call))

    return AtenDefect(
        area="op-db",
        ops=names,
        predicate=predicate,
        failures=failures or ((Failure.WRONG_DATA,) if symptom else ()) + ((Failure.ERROR,) if raises else ()),
        error_pattern=raises,
        symptom=symptom,
        reach=reach,
        **fields,
    )


def call(op: str, /, **arguments: Any) -> AtenCall:
    """A pinned case. The overload may be left out where it is `default`."""
    return AtenCall(f"aten.{op}" if "." in op else f"aten.{op}.default", arguments)


def pending(operand: TensorArgument) -> set[str]:
    """The reduce ops that have more than one term."""
    layout = operand.layout
    return {op for mesh_dim, op in layout.partials.items() if layout.mesh.shape[mesh_dim] > 1}


def cut_dims(layout: Layout) -> list[int]:
    """The dims that more than one rank has a piece of."""
    return [dim for dim, chain in enumerate(layout.splits) if any(split.parts > 1 for split in chain)]


def is_uneven(layout: Layout) -> bool:
    return bool(np.ptp(layout.local_numels[layout.mesh.on_mesh]))


def has_empty_shard(layout: Layout) -> bool:
    return bool(layout.numel) and not layout.local_numels[layout.mesh.on_mesh].all()


def local_lengths(layout: Layout, dims: int | Sequence[int] | None) -> IntArray:
    """Each rank's lengths of these dims, or of all if none is given. A script may name dims that do not exist."""
    listed = [dims] if isinstance(dims, int) else dims or range(layout.ndim)
    return layout.local_shapes[layout.mesh.on_mesh][:, [dim for dim in listed if -layout.ndim <= dim < layout.ndim]]


def is_alike(predicted: Any, found: Any) -> bool:
    """Equality of results, or tuples of them, to about half of their digits."""
    if isinstance(predicted, tuple) and isinstance(found, tuple):
        return len(predicted) == len(found) and all(map(is_alike, predicted, found))
    if not (isinstance(predicted, np.ndarray) and isinstance(found, np.ndarray)):
        return bool(np.array_equal(predicted, found))
    if (predicted.shape, predicted.dtype) != (found.shape, found.dtype) or is_integral(found.dtype):
        return predicted.dtype == found.dtype and np.array_equal(predicted, found)
    wide = widen(predicted)
    allowance = unit_roundoff(found.dtype.name) ** 0.5 * np.abs(wide[np.isfinite(wide)]).max(initial=0)
    return not beyond(widen(found), wide, allowance).any()


def ran_on_shards(seen: Any) -> bool:
    """Whether each rank holds just what the op on plain tensors makes of that rank's operands."""
    return bool(seen.actual) and is_alike(tuple(seen.on_shards), tuple(seen.actual))


def on_shards(text: str, is_labelled: Callable[[AtenCall, Layout], bool]) -> Symptom:
    """The symptom of a wrong row in a rule: `ran_on_shards`, and the label that the row gives the first result."""

    def test(seen: Any) -> bool:
        return ran_on_shards(seen) and all(is_labelled(seen.case, layout) for layout in seen.results[:1])

    return Symptom(text, test)


def keeps_partials(call: AtenCall, result: Layout) -> bool:
    """A label: the result is Partial wherever an operand is, with the same reduce op."""
    return all(operand.layout.partials.items() <= result.partials.items() for operand in call.operands)


def placed_like(name: str) -> Callable[[AtenCall, Layout], bool]:
    """A label: the result has the placements of this argument."""
    return lambda call, result: result.placements == call.layout(name).placements


def reduced_by(reduce_op: str, name: str = "self") -> Callable[[AtenCall, Layout], bool]:
    """A label: the result is this Partial on some mesh dim where the argument is sharded."""
    return lambda call, result: any(
        given.is_shard() and found.is_partial(reduce_op)
        for given, found in zip(call.layout(name).placements, result.placements)
    )


def stays_sharded(call: AtenCall, result: Layout) -> bool:
    """A label: the result is sharded on each mesh dim where an operand is."""
    rows = [operand.layout.placements for operand in call.operands]
    return all(
        found.is_shard()
        for found, *given in zip(result.placements, *rows)
        if any(placement.is_shard() for placement in given)
    )
