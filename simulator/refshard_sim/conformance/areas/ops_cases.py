"""Generating the cases of area `ops`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hypothesis import strategies as st

from refshard import strategies
from refshard.cases.op_names import Op
from refshard.cases.ops import SCALARS, OpCase, StrategyCase
from refshard.layout import Layout, Mesh, Partial, Placement, Replicate, Shard, StridedShard
from refshard.strategies import one_in, pick

_UNARY = (Op.NEG, Op.EXP, Op.ABS, Op.TANH, Op.FLOOR, Op.SIGN)
_BINARY = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM, Op.MINIMUM, Op.ADD_, Op.MUL_)
_REDUCTIONS = (Op.SUM, Op.MEAN, Op.AMAX, Op.AMIN, Op.PROD, Op.MAX, Op.MIN)
_KEEPS_INTEGERS = {
    Op.NEG, Op.ABS, Op.ADD, Op.SUB, Op.MUL, Op.MAXIMUM, Op.MINIMUM, Op.ADD_, Op.MUL_, Op.SUM, Op.AMAX, Op.AMIN, Op.MAX,
    Op.MIN, Op.MM, Op.ARGMAX, Op.PERMUTE, Op.RESHAPE, Op.CAT, Op.SLICE, Op.TO, Op.ITEM, Op.FILL_, Op.SETITEM,
}  # fmt: skip
_EINSUMS = ("bij,bjk->bik", "ij,kj->ik", "ij,ij->ij", "i,j->ij", "bij,jk->bki", "ij,ij->i")
_MATMULS = ((Op.DOT, "k,k"), *[(Op.MM, "mk,kn")] * 4, *[(Op.BMM, "bmk,bkn")] * 2)
_BROADCAST_MATMULS = ("bmk,kn", "mk,k", "k,bkn", "1mk,bkn")
MODELLED_OPS = frozenset({*_UNARY, *_BINARY, *_REDUCTIONS, Op.DOT, Op.MM, Op.BMM})
"""The ops whose placements and collectives are compared with torch's, and not only their values."""

Shape = tuple[int, ...]


class _Drawer:
    """Draws the parts of one op case.

    Where torch's strategy is not modelled, its redistributes are not known either, so the ledger could not tell which
    of their defects apply. Those ops get ascending, unflattened meshes and no strided inputs.
    """

    def __init__(self, draw: st.DrawFn, world_size: int, modelled: bool, device: str) -> None:
        self.draw, self.modelled = draw, modelled
        # CUDA multiplies no matrices of integers.
        self.integer_ops = _KEEPS_INTEGERS - {Op.MM} if device == "cuda" else _KEEPS_INTEGERS
        self.mesh = draw(strategies.meshes(world_size, subsets=False, permuted=modelled, flattened=modelled))

    def pick(self, choices: Sequence[Any]) -> Any:
        return pick(self.draw, choices)

    def shape(self, min_dims: int = 1) -> Shape:
        return self.draw(strategies.shapes(min_dims=min_dims, max_side=9))

    def full_shape(self, min_dims: int = 1) -> Shape:
        return tuple(length or 1 for length in self.shape(min_dims))

    def layout(self, shape: Shape, dtype: str, partial: bool = True) -> Layout:
        hard = self.modelled and one_in(self.draw, 3)
        layout = self.draw(strategies.layouts(shape, self.mesh, partial=False, strided=hard, ordered=hard))
        if partial and one_in(self.draw, 3):
            op = self.pick(("sum", "sum", "max", "min", "sum" if dtype == "int64" else "avg"))
            for _ in range(self.pick((1, 1, 2))):
                layout = layout.with_placement(self.pick(range(self.mesh.ndim)), Partial(op))
        return layout

    def case(self, op: str, *shapes: Shape, **fields: Any) -> OpCase:
        dtype = self.pick(("float64", "float64", "float32", "int64" if op in self.integer_ops else "float64"))
        layouts = [self.layout(shape, dtype, op != Op.EMBEDDING or not at) for at, shape in enumerate(shapes)]
        return OpCase(op, tuple(layouts), dtype, **fields)

    def shapes_of(self, terms: str) -> list[Shape]:
        lengths = {letter: self.pick(range(1, 10)) for letter in dict.fromkeys(terms) if letter.isalpha()}
        return [tuple(lengths.get(letter, 1) for letter in term) for term in terms.split(",")]

    def dim(self, shape: Shape) -> tuple[int]:
        return (self.pick(range(len(shape))),)

    def pointwise(self) -> OpCase:
        op, shape = self.pick(_BINARY * 2 + _UNARY), self.shape(0)
        if op in _UNARY:
            return self.case(op, shape)
        if op not in (Op.MAXIMUM, Op.MINIMUM) and one_in(self.draw, 4):
            return self.case(op, shape, argument=self.pick(SCALARS))
        other = tuple(1 if one_in(self.draw, 5) else length for length in shape[self.pick((0, 0, 0, 1)) :])
        return self.case(op, *((other, shape) if not op.endswith("_") and one_in(self.draw, 2) else (shape, other)))

    def matmul(self) -> OpCase:
        op, terms = self.pick(_MATMULS)
        return self.case(op, *self.shapes_of(terms))

    def reduction(self) -> OpCase:
        op = self.pick(_REDUCTIONS)
        shape = self.shape() if op in (Op.SUM, Op.PROD) else self.full_shape()
        if op in (Op.MAX, Op.MIN) or one_in(self.draw, 4):
            return self.case(op, shape)
        dims = {*self.dim(shape), *(self.dim(shape) if op != Op.PROD else ())}
        return self.case(op, shape, dim=tuple(sorted(dims)), keepdim=one_in(self.draw, 3))

    def product(self) -> OpCase:
        # Torch builds these from strided views, and on a 3-D mesh can spend many seconds pricing one of them.
        if self.mesh.ndim > 2:
            self.mesh = Mesh((self.mesh.shape[0], math.prod(self.mesh.shape[1:])))
        if one_in(self.draw, 2):
            return self.case(Op.MATMUL, *self.shapes_of(self.pick(_BROADCAST_MATMULS)))
        equation = self.pick(_EINSUMS)
        return self.case(Op.EINSUM, *self.shapes_of(equation.partition("->")[0]), argument=equation)

    def along_a_dim(self) -> OpCase:
        op, shape = self.pick((Op.ARGMAX, Op.ARGMIN, Op.MAX_INDICES, Op.NORM, Op.NORM, Op.SOFTMAX)), self.full_shape()
        order = self.pick((2, 1, 3, math.inf)) if op == Op.NORM else None
        if op not in (Op.SOFTMAX, Op.MAX_INDICES) and one_in(self.draw, 3):
            return self.case(op, shape, argument=order)
        return self.case(
            op, shape, dim=self.dim(shape), keepdim=op != Op.SOFTMAX and one_in(self.draw, 3), argument=order
        )

    def view(self) -> OpCase:
        if one_in(self.draw, 4):
            shape = self.shape()
            return self.case(Op.PERMUTE, shape, dim=tuple(self.draw(st.permutations(range(len(shape))))))
        a, b, c = (self.pick((2, 3, 4, 1, 6)) for _ in range(3))
        options = ((a * b * c,), (a, b * c), (a * b, c), (a, b, c), (c, a * b))
        return self.case(Op.RESHAPE, self.pick(options), argument=self.pick(options))

    def indexing(self) -> OpCase:
        op, shape = self.pick((Op.CAT, Op.SLICE, Op.EMBEDDING, Op.SETITEM)), self.full_shape()
        (dim,) = self.dim(shape)
        if op == Op.CAT:
            return self.case(op, shape, (*shape[:dim], self.pick(range(1, 6)), *shape[dim + 1 :]), dim=(dim,))
        if op == Op.EMBEDDING:
            return self.case(op, *self.shapes_of(self.pick(("vd,n", "vd,bn"))))
        start = self.pick(range(shape[dim]))
        return self.case(op, shape, dim=(dim,), argument=(start, self.pick(range(start + 1, shape[dim] + 1))))

    def conversion(self) -> OpCase:
        op = self.pick((Op.TO, Op.TO, Op.ITEM, Op.FILL_))
        if op == Op.ITEM:
            return self.case(op, ())
        return self.case(op, self.shape(), argument=self.pick(("int64", "float32", "bool")) if op == Op.TO else 2)


_MODELLED: tuple[Callable[[_Drawer], OpCase], ...] = (_Drawer.pointwise, _Drawer.matmul, _Drawer.reduction)
_VALUES_ONLY = (_Drawer.product, _Drawer.along_a_dim, _Drawer.view, _Drawer.indexing, _Drawer.conversion)


def _cell(draw: st.DrawFn, ndim: int) -> Placement:
    kind = pick(draw, "RRRSSSSSPPPT")
    if kind == "P":
        return Partial(pick(draw, ("sum", "sum", "avg", "max")))
    dim = pick(draw, range(ndim))
    return Replicate() if kind == "R" else Shard(dim) if kind == "S" else StridedShard(dim, 2)


def _rows(draw: st.DrawFn, inputs: Sequence[Layout], outputs: int) -> tuple[tuple[Placement | None, ...], ...]:
    """Random rows, and often the ones that the inputs have, so that several strategies are free."""
    mesh: Mesh = inputs[0].mesh
    rows = [[_cell(draw, layout.ndim) for layout in inputs] for _ in range(pick(draw, (1, 2, 3)))]
    rows += [[layout.placements[at] for layout in inputs] for at in range(mesh.ndim) if not one_in(draw, 3)]
    if not one_in(draw, 4):
        rows.append([Replicate()] * len(inputs))
    listed: list[list[Placement | None]] = [
        [*(row[pick(draw, (0, -1))] if one_in(draw, 2) else _cell(draw, 2) for _ in range(outputs)), *row]
        for row in [*rows, rows[-1]][: 7 - mesh.ndim]
    ]
    if outputs > 1 and one_in(draw, 3):
        listed = [[row[0], None, *row[2:]] for row in listed]
    if one_in(draw, 4):
        listed = [[*row[: outputs + 1], None, *row[outputs + 1 :]] for row in listed]
    return tuple(map(tuple, draw(st.permutations(listed))))


def _strategy_case(draw: st.DrawFn, world_size: int) -> StrategyCase:
    mesh, scale = draw(strategies.meshes(world_size)), pick(draw, (1, 1, 1000))
    shapes = [
        tuple(scale * length for length in draw(strategies.shapes(min_dims=1))) for _ in range(pick(draw, (1, 2, 2, 3)))
    ]
    inputs = tuple(draw(strategies.layouts(shape, mesh)) for shape in shapes)
    outputs, shape = pick(draw, (1, 1, 2, 3)), shapes[0]
    return StrategyCase(
        inputs,
        _rows(draw, inputs, outputs),
        dtype=pick(draw, ("float32", "bfloat16", "int64")),
        input_index=outputs,
        inplace=one_in(draw, 4),
        has_out=len(inputs) > 1 and one_in(draw, 5),
        allow_uneven=one_in(draw, 3),
        devices_per_host=pick(draw, (1, 1, 2, 8)),
        trial_costs=tuple(pick(draw, (0.0, 0.0, 1.0, 1.0, -1.0, -2.0, math.inf)) for _ in range(pick(draw, range(6)))),
        dim=pick(draw, range(-len(shape), len(shape))),
        probe_shape=tuple(pick(draw, (*range(14), 16, 24)) for _ in shape),
        operand_shape=tuple(1 if one_in(draw, 3) else length for length in shape[pick(draw, (0, 0, 1)) :]),
    )


@st.composite
def op_cases(draw: st.DrawFn, world_size: int, device: str = "cpu") -> OpCase | StrategyCase:
    """A quarter are of the utilities, a half of ops whose choice is modelled, and the rest of other ops."""
    share = pick(draw, ("modelled", "modelled", "values", "utilities"))
    if share == "utilities":
        return _strategy_case(draw, world_size)
    family = pick(draw, _MODELLED if share == "modelled" else _VALUES_ONLY)
    return family(_Drawer(draw, world_size, share == "modelled", device))
