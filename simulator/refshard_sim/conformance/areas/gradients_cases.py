"""Generating the cases of area `gradients`."""

from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st

from refshard import strategies
from refshard.cases.op_names import Op
from refshard.cases.ops import BackwardCase, Conversion, OpCase, OpGradientCase
from refshard.layout import Layout, Partial, Replicate
from refshard.layout.shard_order import decode_order, encode_order
from refshard.ops.facts import TORCHS_BACKWARDS
from refshard.strategies import one_in, pick
from refshard_sim.conformance.areas.ops_calls import run_numpy

_OF_TENSORS = ("sum", "sum", "sum", "avg", "max")
_OF_GRADIENTS = ("sum", "sum", "sum", "avg")
_SHAPES = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM), ("ab,ab", "ab,b", "a1,ab", "a,a", "ab")),
    **dict.fromkeys((Op.NEG, Op.EXP, Op.TANH, Op.ABS), ("ab", "a")),
    **dict.fromkeys((Op.SUM, Op.MEAN, Op.AMAX, Op.SOFTMAX, Op.PERMUTE, Op.SLICE), ("ab", "a", "abc")),
    Op.DOT: ("a,a",),
    Op.MM: ("ab,bc",),
    Op.BMM: ("dab,dbc",),
    Op.CAT: ("ab,ab",),
}
_OPS = (*_SHAPES, Op.MM, Op.MM, Op.MM, Op.MUL, Op.SUM, Op.MEAN)


def _with_partials(draw: st.DrawFn, layout: Layout, ops: Sequence[str], odds: int) -> Layout:
    placement = Partial(pick(draw, ops))
    for mesh_dim in range(layout.mesh.ndim):
        layout = layout.with_placement(mesh_dim, placement) if one_in(draw, odds) else layout
    return layout


def _as_torch_writes_it(layout: Layout) -> Layout:
    """The layout as torch's placements can spell it, which is with no order among mesh dims of one rank."""
    encoded = encode_order(layout)
    return layout if layout.has_default_order else decode_order(encoded) or encoded


def _grad_placements(draw: st.DrawFn, layout: Layout) -> Layout | None:
    if one_in(draw, 2):
        return None
    for mesh_dim in (*layout.replica_dims, *layout.partials):
        layout = layout.with_placement(mesh_dim, Replicate() if one_in(draw, 2) else Partial())
    return layout


def _conversion(draw: st.DrawFn, world_size: int) -> BackwardCase:
    mesh, shape = draw(strategies.meshes(world_size)), draw(strategies.shapes())
    call = pick(draw, (Conversion.REDISTRIBUTE, *Conversion))
    dtype = pick(draw, ("float32", "bfloat16", "float64"))

    def layout(ops: Sequence[str]) -> Layout:
        drawn = draw(strategies.layouts(shape, mesh, partial=False))
        return _as_torch_writes_it(_with_partials(draw, drawn, ops, 3) if ops else drawn)

    held = layout(_OF_TENSORS)
    if call is Conversion.REDISTRIBUTE:
        return BackwardCase(call, held, layout(_OF_GRADIENTS), dst=layout(()), dtype=dtype)
    wanted = _grad_placements(draw, held)
    if call is Conversion.FROM_LOCAL:
        return BackwardCase(call, held, layout(_OF_GRADIENTS), wanted, dtype=dtype)
    whole = [Replicate() if placement.is_partial() else placement for placement in held.placements]
    return BackwardCase(
        call, held, wanted or Layout.from_splits(shape, mesh, tuple(whole), held.splits), wanted, dtype=dtype
    )


def _op_fields(draw: st.DrawFn, op: Op, shapes: list[tuple[int, ...]]) -> dict[str, object]:
    ndim = len(shapes[0])
    dim = pick(draw, range(ndim))
    if op in (Op.SUM, Op.MEAN, Op.AMAX):
        return {} if one_in(draw, 3) else {"dim": (dim,), "keepdim": one_in(draw, 3)}
    if op is Op.PERMUTE:
        return {"dim": tuple(draw(st.permutations(range(ndim))))}
    if op is Op.SLICE:
        return {"dim": (dim,), "argument": (1, shapes[0][dim])}
    if op in (Op.SOFTMAX, Op.CAT):
        return {"dim": (dim,)}
    return {"argument": 2} if len(shapes) == 1 and op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV) else {}


def _op_gradient(draw: st.DrawFn, world_size: int) -> OpGradientCase:
    """An op's redistributes on hard meshes, and from strided shards, are the subject of area `ops`.

    Where torch's backward ops are not the model's, the ledger could not tell which of its entries about Partials
    apply, so those ops get none.
    """
    mesh = draw(strategies.meshes(world_size, max_dims=2, permuted=False, subsets=False, flattened=False))
    op, lengths = pick(draw, _OPS), {letter: pick(draw, range(1, 8)) for letter in "abcd"}
    terms = pick(draw, _SHAPES[op][: 4 if op is Op.MAXIMUM else None]).split(",")
    shapes = [tuple(lengths.get(letter, 1) for letter in term) for term in terms]

    def layout(shape: tuple[int, ...], ops: Sequence[str]) -> Layout:
        drawn = draw(strategies.layouts(shape, mesh, partial=False, strided=False, ordered=False))
        return _with_partials(draw, drawn, ops, 5) if op in TORCHS_BACKWARDS else drawn

    inputs = tuple(layout(shape, _OF_TENSORS) for shape in shapes)
    forward = OpCase(op, inputs, pick(draw, ("float64", "float32")), **_op_fields(draw, op, shapes))  # type: ignore[arg-type]
    return OpGradientCase(forward, layout(np.shape(run_numpy(forward, list(map(np.ones, shapes)))), ("sum",)))


@st.composite
def gradient_cases(draw: st.DrawFn, world_size: int) -> BackwardCase | OpGradientCase:
    """Cases of a backward pass: half of a conversion, and half of an op."""
    return _op_gradient(draw, world_size) if one_in(draw, 2) else _conversion(draw, world_size)
