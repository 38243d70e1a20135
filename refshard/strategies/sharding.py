"""Meshes, layouts and pairs of them."""

import itertools
from collections.abc import Sequence
from functools import cache

from hypothesis import strategies as st

from refshard.dtypes import DTYPES
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REDUCE_OPS, REPLICATE, Partial, Placement, Shard, StridedShard
from refshard.layout.shard_order import encode_order
from refshard.strategies.choices import one_in, pick, shuffled

_OP_FAMILIES = (("sum",),) * 5 + (("sum", "avg"),) * 3 + tuple((op,) for op in REDUCE_OPS[1:])


@cache
def _mesh_shapes(size: int, ndim: int, smallest: int) -> list[tuple[int, ...]]:
    if ndim == 1:
        return [(size,)] if size >= smallest else []
    firsts = [first for first in range(smallest, size + 1) if size % first == 0]
    return [(first, *rest) for first in firsts for rest in _mesh_shapes(size // first, ndim - 1, smallest)]


@st.composite
def meshes(
    draw: st.DrawFn,
    world_size: int | None = None,
    *,
    max_dims: int = 3,
    permuted: bool = True,
    subsets: bool = True,
    flattened: bool = True,
) -> Mesh:
    """Meshes in a world of `world_size` ranks, or of 1 to 8. The flags allow each kind of mesh; they don't force it."""
    world = world_size or pick(draw, (2, 1, 3, 4, 4, 6, 6, 8, 8))
    ranks = list(range(world))
    if subsets and world > 1 and one_in(draw, 7):
        for _ in range(pick(draw, range(1, world // 2 + 1))):
            ranks.remove(pick(draw, ranks[::-1]))
    if permuted and one_in(draw, 7):
        ranks = shuffled(draw, ranks)
    ndim = min(pick(draw, (1, 2, 2, 2, 3, 3, *range(4, max_dims + 1))), max_dims)
    smallest = 1 if one_in(draw, 6) else 2
    options = _mesh_shapes(len(ranks), ndim, smallest) or _mesh_shapes(len(ranks), min(ndim, 2), 2)
    mesh = Mesh(pick(draw, options or _mesh_shapes(len(ranks), ndim, 1)), ranks=ranks, world_size=world)
    if flattened and mesh.ndim > 1 and one_in(draw, 3):
        joined = [dims for count in range(mesh.ndim, 1, -1) for dims in itertools.combinations(range(mesh.ndim), count)]
        for _ in range(mesh.ndim - 1):
            mesh = mesh.flatten(*pick(draw, joined))
    return mesh


@st.composite
def shapes(draw: st.DrawFn, *, min_dims: int = 0, max_dims: int = 3, max_side: int = 13) -> tuple[int, ...]:
    """Small shapes, now and then 0-d or with a zero in them."""
    ndim = max(min_dims, min(max_dims, pick(draw, (1,) * 4 + (2,) * 6 + (3,) * 2 + (0, *range(4, max_dims + 1)))))
    shape = [pick(draw, range(1, (max_side if dim < 2 else min(max_side, 4)) + 1)) for dim in range(ndim)]
    if shape and one_in(draw, 12):
        shape[pick(draw, range(ndim))] = 0
    return tuple(shape)


@st.composite
def dtypes(draw: st.DrawFn) -> str:
    """The name of any dtype that torch shards, and mostly a common one."""
    return pick(draw, list(DTYPES) if one_in(draw, 4) else ("float32", "bfloat16", "int64", "float64", "float16"))


def _placements(draw: st.DrawFn, ndim: int, mesh: Mesh, ops: Sequence[str], style: str) -> list[Placement]:
    # One favoured dim makes nested splits common, and repeating a placement gives torch steps to merge.
    dims = [pick(draw, range(ndim))] * (2 if style == "plain" else 6) + list(range(ndim)) if ndim else []
    kinds = "R" + "S" * (2 if style == "plain" else 6) * bool(dims) + ("PPP" if ops else "")
    placements: list[Placement] = []
    for _ in range(mesh.ndim):
        kind = pick(draw, kinds)
        if placements and mesh.flattened and not one_in(draw, 3):
            placements.append(Partial(pick(draw, ops)) if placements[-1].is_partial() else placements[-1])
        elif kind == "S" and style == "strided" and not one_in(draw, 3):
            placements.append(StridedShard(pick(draw, dims), pick(draw, (2, 2, 3, 4, 1))))
        elif kind == "S":
            placements.append(Shard(pick(draw, dims)))
        else:
            placements.append(Partial(pick(draw, ops)) if kind == "P" else REPLICATE)
    return placements


def _layout(
    draw: st.DrawFn, shape: tuple[int, ...], mesh: Mesh, ops: Sequence[str], strided: bool, ordered: bool
) -> Layout:
    style = pick(draw, ("plain",) * 6 + ("ordered",) * 2 * ordered + ("strided", "strided", "encoded") * strided)
    layout = Layout(shape, mesh, _placements(draw, len(shape), mesh, ops, style))
    if style in ("ordered", "encoded"):
        chains = tuple(tuple(shuffled(draw, chain) if one_in(draw, 3) else chain[::-1]) for chain in layout.splits)
        layout = Layout.from_splits(shape, mesh, layout.placements, chains)
    return encode_order(layout) if style == "encoded" else layout


def _reduce_ops(draw: st.DrawFn, partial: bool) -> Sequence[str]:
    return pick(draw, _OP_FAMILIES) if partial and one_in(draw, 3) else ()


@st.composite
def layouts(
    draw: st.DrawFn,
    shape: Sequence[int] | None = None,
    mesh: Mesh | None = None,
    *,
    partial: bool = True,
    strided: bool = True,
    ordered: bool = True,
) -> Layout:
    """Layouts, of the given shape and mesh or of drawn ones. Reduce ops never mix, but for sum with avg."""
    mesh = mesh or draw(meshes())
    sizes = draw(shapes()) if shape is None else tuple(shape)
    return _layout(draw, sizes, mesh, _reduce_ops(draw, partial), strided, ordered)


@st.composite
def layout_pairs(
    draw: st.DrawFn,
    shape: Sequence[int] | None = None,
    mesh: Mesh | None = None,
    *,
    partial: bool = True,
    strided: bool = True,
    ordered: bool = True,
    new_partials: bool = False,
) -> tuple[Layout, Layout]:
    """A source and a target on one mesh. The target may keep a Partial; it makes one only with `new_partials`."""
    mesh = mesh or draw(meshes())
    sizes = draw(shapes()) if shape is None else tuple(shape)
    src = _layout(draw, sizes, mesh, _reduce_ops(draw, partial), strided, ordered)
    ops = (sorted(set(src.partials.values())) or _reduce_ops(draw, partial)) if new_partials and one_in(draw, 4) else ()
    dst = _layout(draw, sizes, mesh, ops, strided, ordered)
    for mesh_dim in src.partials:
        if (not dst.partials or set(dst.partials.values()) <= set(src.partials.values())) and one_in(draw, 5):
            dst = dst.with_placement(mesh_dim, src.placements[mesh_dim])
    return src, dst
