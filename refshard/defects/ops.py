"""Where torch's ops on DTensors break the meaning."""

from dataclasses import dataclass
from typing import Any

from refshard.defects.entry import Defect, Failure
from refshard.dtypes import as_dtype, is_floating, is_integral
from refshard.layout import Layout, Mesh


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


def _pending(layout: Layout) -> set[str]:
    """The reduce ops that have more than one term."""
    return {op for mesh_dim, op in layout.partials.items() if layout.mesh.shape[mesh_dim] > 1}


def _splits_its_dims(case: OpCase) -> bool:
    return any(split.parts > 1 for dim in case.dims for split in case.inputs[0].splits[dim])


def _empties_its_dims(case: OpCase) -> bool:
    layout = case.inputs[0]
    return not layout.local_shapes[layout.mesh.on_mesh][:, list(case.dims)].all()


def _case(op: str, shape: tuple[int, ...], *placements: str, **fields: Any) -> OpCase:
    return OpCase(op, tuple(Layout(shape, Mesh(2), each) for each in placements), **fields)


_ALL = ("2.7", "2.11", "2.13", "2.16")
_GITHUB = "https://github.com/pytorch/pytorch"
_WRONG = (Failure.WRONG_DATA,)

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
        lambda case: case.op == "setitem" and _splits_its_dims(case),
        f"{_GITHUB}/issues/139735",
    ),
    Defect(
        "fill-of-partial",
        "ops",
        "fill_ writes the value into every term of a sum, which multiplies it by the number of ranks",
        _ALL,
        _WRONG,
        _case("fill_", (1,), "P(sum)", argument=2),
        lambda case: case.op in ("fill_", "setitem") and "sum" in _pending(case.inputs[0]),
    ),
    Defect(
        "extremum-of-empty-shard",
        "ops",
        "max, min and argmax raise on the ranks whose shard is empty, and leave the others waiting",
        _ALL,
        (Failure.ERROR, Failure.HANG),
        _case("max", (1,), "S(0)"),
        lambda case: case.op in ("max", "min", "amax", "amin", "argmax", "argmin") and _empties_its_dims(case),
    ),
    Defect(
        "integer-cast-of-partial",
        "ops",
        "an integer cast of a pending sum truncates each term instead of the sum",
        ("2.7", "2.11"),
        _WRONG,
        _case("to", (1,), "P(sum)", argument="int64"),
        lambda case: (
            case.op == "to"
            and bool(_pending(case.inputs[0]))
            and is_floating(as_dtype(case.dtype))
            and is_integral(as_dtype(case.argument))
        ),
        f"{_GITHUB}/pull/172696",
    ),
)
