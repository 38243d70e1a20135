"""Where torch's ops on DTensors break the meaning."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from refshard.defects.entry import Defect, Failure
from refshard.dtypes import IntArray, as_dtype, is_integral
from refshard.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from refshard.layout.splits import piece_count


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


def pending(layout: Layout) -> set[str]:
    """The reduce ops that have more than one term."""
    return {op for mesh_dim, op in layout.partials.items() if layout.mesh.shape[mesh_dim] > 1}


def lengths_of_its_dims(case: OpCase) -> IntArray:
    layout = case.inputs[0]
    return layout.local_shapes[layout.mesh.on_mesh][:, list(case.dims)]


def _finds_extremum(case: OpCase) -> bool:
    return case.op in EXTREMA or (case.op == "norm" and case.argument in (math.inf, -math.inf))


def _gathers_winners_out_of_order(case: OpCase) -> bool:
    """Each shard's winner is gathered mesh dim by mesh dim, which is their global order only for one leading cut."""
    layout = case.inputs[0]
    cut = [dim for dim in case.dims for split in layout.splits[dim] if split.parts > 1]
    interleaves = any(layout.shape[earlier] > 1 for dim in cut for earlier in case.dims if earlier < dim)
    return case.op in POSITIONS and (len(cut) > 1 or interleaves)


def _scattering_can_leave_an_empty_piece(case: OpCase) -> bool:
    """Torch offers to shard only what is sharded already, and only a dim that is as long as its pieces are many."""
    layout, mesh = case.inputs[0], case.inputs[0].mesh
    if not (pending(layout) and any(layout.splits)):
        return False
    for dim, chosen in itertools.product(case.dims, itertools.product((True, False), repeat=len(layout.partials))):
        scattered = set(itertools.compress(layout.partials, chosen))
        placements = [Shard(dim) if at in scattered else each for at, each in enumerate(layout.placements)]
        after = Layout(layout.shape, mesh, placements)
        is_offered = layout.shape[dim] >= math.prod(mesh.shape[split.mesh_dim] for split in after.splits[dim])
        if scattered and is_offered and not after.local_shapes[mesh.on_mesh, dim].all():
            return True
    return False


def _strategy_may_move_kept_dims(case: OpCase) -> bool:
    """Whether gathering the reduced dim, or reducing a Partial, could be priced with other dims cut otherwise."""
    layout = case.inputs[0]
    pieces = [piece_count(chain) for chain in layout.splits]
    kept = [dim for dim in range(layout.ndim) if dim not in case.dims]
    moves = bool(pending(layout)) or any(pieces[dim] > 1 for dim in case.dims)
    if case.op not in ("argmax", "argmin") or not (moves and any(layout.splits)):
        return False
    spare = [size for size, each in zip(layout.mesh.shape, layout.placements) if size > 1 and not each.is_shard()]
    too_short = any(layout.shape[dim] < pieces[dim] for dim in kept)
    return too_short or any(layout.shape[dim] >= pieces[dim] * size for dim in kept for size in spare)


def _sum_meets_other(case: OpCase) -> bool:
    """Whether some mesh dim has P(sum) for one operand and something else for another."""
    columns = zip(*(layout.placements for layout in case.inputs))
    return any(Partial() in column and len(set(column)) > 1 for column in columns)


def pinned_op(op: str, shape: tuple[int, ...], *placements: str, **fields: Any) -> OpCase:
    return OpCase(op, tuple(Layout(shape, Mesh(2), each) for each in placements), **fields)


ALL_RELEASES = ("2.7", "2.11", "2.13", "2.16")
GITHUB = "https://github.com/pytorch/pytorch"
WRONG = (Failure.WRONG_DATA,)
WRONG_RULE = (Failure.WRONG_DATA, Failure.WRONG_PLAN)
"""A wrong rule can give right values by luck, and the model still has another on purpose."""
EXTREMA = ("max", "min", "amax", "amin")
POSITIONS = ("argmax", "argmin", "max_indices")


def _no_operand_can_be_followed(case: OpCase) -> bool:
    """Whether each has a Partial on a mesh dim where another has a shard, or a Partial of another kind."""
    columns = zip(*(layout.placements for layout in case.inputs))
    clashing = {mesh_dim for mesh_dim, column in enumerate(columns) if len(set(column) - {Replicate()}) > 1}
    return case.op == "cat" and all(clashing & each.partials.keys() for each in case.inputs)


ENTRIES = (
    Defect(
        "item-of-partial",
        "ops",
        "item() of a Partial returns this rank's term, without reducing",
        ALL_RELEASES,
        WRONG,
        pinned_op("item", (), "P(sum)"),
        lambda case: case.op in ("item", "_local_scalar_dense") and bool(pending(case.inputs[0])),
        f"{GITHUB}/issues/166638",
    ),
    Defect(
        "write-through-slice",
        "ops",
        "a slice of a sharded dim is a gathered copy, so a write to it is lost",
        ALL_RELEASES,
        WRONG,
        pinned_op("setitem", (2,), "S(0)", dim=(0,), argument=(0, 1)),
        lambda case: case.op == "setitem" and any(case.inputs[0].splits[dim] for dim in case.dims),
        f"{GITHUB}/issues/139735",
    ),
    Defect(
        "fill-of-partial",
        "ops",
        "fill_ writes the value into every term of a sum, which multiplies it by the number of ranks",
        ALL_RELEASES,
        WRONG,
        pinned_op("fill_", (1,), "P(sum)", argument=2),
        lambda case: case.op == "fill_" and "sum" in pending(case.inputs[0]),
    ),
    Defect(
        "extremum-of-empty-shard",
        "ops",
        "max, min and argmax raise on the ranks whose shard is empty, and leave the others waiting",
        ALL_RELEASES,
        (Failure.ERROR,),
        pinned_op("max", (1,), "S(0)"),
        lambda case: (_finds_extremum(case) or case.op in ("argmax", "argmin")) and not lengths_of_its_dims(case).all(),
        error_pattern=r"numel\(\) == 0|non-zero size|cannot compute the -?inf norm",
    ),
    Defect(
        "extremum-after-scatter",
        "ops",
        "max and min of a Partial may reduce-scatter it first, and then raise on a rank whose piece is empty",
        ("2.16",),
        (Failure.ERROR,),
        OpCase("max", (Layout((7,), Mesh((2, 3)), "S(0),P"),)),
        lambda case: _finds_extremum(case) and _scattering_can_leave_an_empty_piece(case),
        error_pattern=r"numel\(\) == 0|non-zero size|cannot compute the -?inf norm",
    ),
    Defect(
        "argmax-tie-not-first",
        "ops",
        "of equal extremes, argmax takes the first in the order that shards are gathered, and not the tensor's first",
        ("2.11", "2.13", "2.16"),
        (Failure.WRONG_TIE,),
        OpCase("argmin", (Layout((9,), Mesh((3, 2)), "S(0),S(0)"),), dim=(0,)),
        _gathers_winners_out_of_order,
    ),
    Defect(
        "argmax-mislabelled",
        "ops",
        "argmax labels its result with the placements of a strategy that it never applies, so shards do not fit them",
        ("2.16",),
        WRONG,
        OpCase("argmax", (Layout((2, 5), Mesh((2, 2)), "S(1),R"),), dim=(1,)),
        _strategy_may_move_kept_dims,
    ),
    Defect(
        "max-indices-of-empty-shard",
        "ops",
        "max and min with indices raise on the ranks whose shard is empty, and leave the others waiting",
        ("2.7", "2.11"),
        (Failure.ERROR,),
        pinned_op("max_indices", (1,), "S(0)", dim=(0,)),
        lambda case: case.op == "max_indices" and not lengths_of_its_dims(case).all(),
        error_pattern="non-zero size",
    ),
    Defect(
        "norm-of-extremum",
        "ops",
        "an infinity norm passes P(max) or P(min) through, although the absolute value is not monotonic",
        ("2.7", "2.11", "2.13"),
        WRONG,
        pinned_op("norm", (8,), "P(max)", argument=math.inf),
        lambda case: (
            case.op == "norm" and {math.inf: "max", -math.inf: "min"}.get(case.argument) in pending(case.inputs[0])
        ),
    ),
    Defect(
        "integer-terms-become-floats",
        "ops",
        "to meet a P(sum) operand, a replicated integer is divided among the ranks, so the result is float32",
        ALL_RELEASES,
        WRONG_RULE,
        pinned_op("add", (1,), "P(sum)", "R", dtype="int64"),
        lambda case: case.op in ("add", "sub", "cat") and is_integral(as_dtype(case.dtype)) and _sum_meets_other(case),
    ),
    Defect(
        "integer-terms-cannot-be-added",
        "ops",
        "add_ on an integer P(sum) divides the other operand into float32 terms, and then cannot store them",
        ALL_RELEASES,
        (Failure.ERROR,),
        pinned_op("add_", (1,), "P(sum)", "R", dtype="int64"),
        lambda case: case.op in ("add_", "sub_") and is_integral(as_dtype(case.dtype)) and _sum_meets_other(case),
        error_pattern="can't be cast to the desired output type",
    ),
    Defect(
        "cat-of-unlike-partials",
        "ops",
        "cat asks one operand for another's kind of Partial, which no redistribute can make",
        ("2.11", "2.13"),
        (Failure.ERROR,),
        OpCase("cat", (Layout((5,), Mesh((2, 2)), "S(0),P(avg)"), Layout((1,), Mesh((2, 2)), "P,P")), dim=(0,)),
        lambda case: case.op == "cat" and len({op for each in case.inputs for op in each.partials.values()}) > 1,
        error_pattern="from one partial type",
    ),
    Defect(
        id="cat-of-crossed-partials",
        area="ops",
        cause="cat copies one operand's placements, and fails if each has a Partial that another cannot become.",
        releases=("2.11", "2.13"),
        failures=(Failure.ERROR,),
        pinned=OpCase("cat", (Layout((1,), Mesh((2, 2)), "P,S(0)"), Layout((1,), Mesh((2, 2)), "S(0),P")), dim=(0,)),
        predicate=_no_operand_can_be_followed,
        error_pattern=r"redistribute from \S+ to P\S* not supported",
    ),
)
