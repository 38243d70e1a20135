"""Where torch's ops on DTensors break the meaning."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard.defects.entry import Defect, Failure
from refshard.dtypes import IntArray, as_dtype, is_integral
from refshard.layout import Layout, Mesh, Partial, Placement


@dataclass(frozen=True)
class OpCase:
    """One op on DTensors."""

    op: str
    """Torch's name for it, with no namespace or overload: `add`, `amax`, `fill_`, `item`."""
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


def _pending(layout: Layout) -> set[str]:
    """The reduce ops that have more than one term."""
    return {op for mesh_dim, op in layout.partials.items() if layout.mesh.shape[mesh_dim] > 1}


def _splits_its_dims(case: OpCase) -> bool:
    return any(split.parts > 1 for dim in case.dims for split in case.inputs[0].splits[dim])


def _lengths_of_its_dims(case: OpCase) -> IntArray:
    layout = case.inputs[0]
    return layout.local_shapes[layout.mesh.on_mesh][:, list(case.dims)]


def _finds_extremum(case: OpCase) -> bool:
    return case.op in (*_EXTREMA, "argmax", "argmin") or (case.op == "norm" and case.argument in (math.inf, -math.inf))


def _sum_meets_other(case: OpCase) -> bool:
    """Whether some mesh dim has P(sum) for one operand and something else for another."""
    columns = zip(*(layout.placements for layout in case.inputs))
    return any(Partial() in column and len(set(column)) > 1 for column in columns)


def _case(op: str, shape: tuple[int, ...], *placements: str, **fields: Any) -> OpCase:
    return OpCase(op, tuple(Layout(shape, Mesh(2), each) for each in placements), **fields)


_ALL = ("2.7", "2.11", "2.13", "2.16")
_GITHUB = "https://github.com/pytorch/pytorch"
_WRONG = (Failure.WRONG_DATA,)
_WRONG_RULE = (Failure.WRONG_DATA, Failure.WRONG_PLAN)
"""A wrong rule can give right values by luck, and the model still has another on purpose."""
_EXTREMA = ("max", "min", "amax", "amin")

ENTRIES = (
    Defect(
        "item-of-partial",
        "ops",
        "item() of a Partial returns this rank's term, without reducing",
        _ALL,
        _WRONG,
        _case("item", (), "P(sum)"),
        lambda case: case.op in ("item", "_local_scalar_dense") and bool(_pending(case.inputs[0])),
        f"{_GITHUB}/issues/166638",
    ),
    Defect(
        "write-through-slice",
        "ops",
        "a slice of a sharded dim is a gathered copy, so a write to it is lost",
        _ALL,
        _WRONG,
        _case("setitem", (2,), "S(0)", dim=(0,), argument=(0, 1)),
        lambda case: case.op == "setitem" and any(case.inputs[0].splits[dim] for dim in case.dims),
        f"{_GITHUB}/issues/139735",
    ),
    Defect(
        "fill-of-partial",
        "ops",
        "fill_ writes the value into every term of a sum, which multiplies it by the number of ranks",
        _ALL,
        _WRONG,
        _case("fill_", (1,), "P(sum)", argument=2),
        lambda case: case.op == "fill_" and "sum" in _pending(case.inputs[0]),
    ),
    Defect(
        "extremum-of-empty-shard",
        "ops",
        "max, min and argmax raise on the ranks whose shard is empty, and leave the others waiting",
        _ALL,
        (Failure.ERROR,),
        _case("max", (1,), "S(0)"),
        lambda case: _finds_extremum(case) and not _lengths_of_its_dims(case).all(),
        error_pattern=r"numel\(\) == 0|non-zero size|cannot compute the -?inf norm",
    ),
    Defect(
        "norm-of-extremum",
        "ops",
        "an infinity norm passes P(max) or P(min) through, although the absolute value is not monotonic",
        _ALL,
        _WRONG,
        _case("norm", (1,), "P(max)", argument=math.inf),
        lambda case: (
            case.op == "norm" and {math.inf: "max", -math.inf: "min"}.get(case.argument) in _pending(case.inputs[0])
        ),
    ),
    Defect(
        "integer-terms-become-floats",
        "ops",
        "to meet a P(sum) operand, a replicated integer is divided among the ranks, so the result is float32",
        _ALL,
        _WRONG_RULE,
        _case("add", (1,), "P(sum)", "R", dtype="int64"),
        lambda case: case.op in ("add", "sub", "cat") and is_integral(as_dtype(case.dtype)) and _sum_meets_other(case),
    ),
    Defect(
        "integer-terms-cannot-be-added",
        "ops",
        "add_ on an integer P(sum) divides the other operand into float32 terms, and then cannot store them",
        _ALL,
        (Failure.ERROR,),
        _case("add_", (1,), "P(sum)", "R", dtype="int64"),
        lambda case: case.op in ("add_", "sub_") and is_integral(as_dtype(case.dtype)) and _sum_meets_other(case),
        error_pattern="can't be cast to the desired output type",
    ),
    Defect(
        "integer-cast-of-partial",
        "ops",
        "an integer or boolean cast of a Partial is applied to each term instead of the value",
        ("2.7", "2.11"),
        _WRONG,
        _case("to", (2,), "P(sum)", argument="int64"),
        lambda case: (
            case.op == "to"
            and bool(_pending(case.inputs[0]))
            and is_integral(as_dtype(case.argument))
            and as_dtype(case.argument) != as_dtype(case.dtype)
        ),
        f"{_GITHUB}/pull/172696",
    ),
    Defect(
        "scalar-added-to-each-term",
        "ops",
        "a scalar added to P(sum) is added once per rank",
        ("2.7",),
        _WRONG_RULE,
        _case("add", (1,), "P(sum)", argument=2),
        lambda case: case.op == "add" and case.argument is not None and bool(case.inputs[0].partials),
        f"{_GITHUB}/issues/163193",
    ),
    Defect(
        "scalar-cached-with-strategy",
        "ops",
        "when an op must redistribute, its scalar is cached with the strategy, and later calls reuse the first one",
        ("2.7",),
        _WRONG,
        _case("mul", (1,), "P(sum)", argument=2),
        lambda case: case.op in ("sub", "mul", "div") and case.argument is not None and bool(case.inputs[0].partials),
        f"{_GITHUB}/issues/153603",
    ),
    Defect(
        "shard-local-indices",
        "ops",
        "max(dim) over a sharded dim gives positions within a shard, not within the tensor",
        ("2.7",),
        _WRONG,
        _case("max_indices", (4,), "S(0)", dim=(0,)),
        lambda case: case.op == "max_indices" and _splits_its_dims(case),
        f"{_GITHUB}/issues/168940",
    ),
    Defect(
        "mean-of-uneven-shards",
        "ops",
        "mean averages the shards' means, although the shards differ in size",
        ("2.7",),
        _WRONG_RULE,
        _case("mean", (3,), "S(0)"),
        lambda case: case.op == "mean" and bool(np.ptp(_lengths_of_its_dims(case), axis=0).any()),
        f"{_GITHUB}/issues/162692",
    ),
)
