"""One call of an aten op on DTensors, as plain data."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refshard.dtypes import DTYPES, Array
from refshard.layout import Layout, Mesh, Replicate
from refshard.layout.reductions import partition, reduce_terms


@dataclass(frozen=True)
class TensorArgument:
    """A tensor argument. `values` is the whole tensor in row-major order, or empty where only the layout matters."""

    layout: Layout
    dtype: str = "float32"
    values: tuple[Any, ...] = field(default=(), compare=False)
    moved_from: Layout | None = None
    """Where torch redistributed the operand for the op: the layout that it had before."""
    memory_order: tuple[int, ...] | None = None
    """Its dims from the largest stride to the smallest, if it is not contiguous."""

    @property
    def given(self) -> Layout:
        """The layout that the caller gave it."""
        return self.moved_from or self.layout

    @property
    def array(self) -> Array:
        return np.array(self.values, DTYPES[self.dtype]).reshape(self.layout.shape)

    def terms(self) -> Array:
        """Terms that reduce to the values, with a leading axis for each Partial. Sums come out with no rounding."""
        terms = self.array
        for mesh_dim, reduce_op in reversed(self.layout.partials.items()):
            terms = _split_into_terms(terms, reduce_op, self.layout.mesh.shape[mesh_dim])
        return terms

    def shards(self) -> dict[int, Array]:
        return shards_after(self.terms(), self.layout, self.layout)

    def __repr__(self) -> str:
        order = f" stored as {self.memory_order}" if self.memory_order else ""
        return f"{self.dtype}[{'x'.join(map(str, self.layout.shape))}] {self.layout}{order}"


def shards_after(terms: Array, source: Layout, target: Layout) -> dict[int, Array]:
    """Each rank's shard under `target`. `terms` is the whole tensor, with a leading axis for each source Partial."""
    sizes, kept = source.mesh.shape, []
    for mesh_dim, reduce_op in source.partials.items():
        if target.partials.get(mesh_dim) == reduce_op:
            kept.append(mesh_dim)
        else:
            reduction = ("sum", sizes[mesh_dim]) if reduce_op == "avg" else (reduce_op, 1)
            terms = np.asarray(reduce_terms(list(np.moveaxis(terms, len(kept), 0)), *reduction))
    padded = [dim for dim, op in target.partials.items() if op == "sum" and source.placements[dim].is_shard()]
    for mesh_dim, reduce_op in target.partials.items():
        if mesh_dim not in kept and mesh_dim not in padded:
            terms = partition(terms, reduce_op, sizes[mesh_dim])
    shards = {}
    for rank, coordinate in zip(target.mesh.members, np.ndindex(sizes)):
        term = terms[tuple(coordinate[mesh_dim] for mesh_dim in kept)]
        for mesh_dim in padded:
            term = _own_piece_among_zeros(term, source, mesh_dim, rank)
        shards[rank] = np.asarray(term[np.ix_(*target.indices(rank))] if any(target.splits) else term)
    return shards


def _own_piece_among_zeros(whole: Array, source: Layout, mesh_dim: int, rank: int) -> Array:
    """How a shard becomes a term of a sum."""
    placements = [placement if dim == mesh_dim else Replicate() for dim, placement in enumerate(source.placements)]
    piece, term = np.ix_(*Layout(source.shape, source.mesh, placements).indices(rank)), np.zeros_like(whole)
    term[piece] = whole[piece]
    return term


def _split_into_terms(value: Array, reduce_op: str, count: int) -> Array:
    """Each element has its own order of terms, so that no rank's term is a multiple of the value."""
    if count == 1:
        return value[np.newaxis]
    turns = (np.arange(count).reshape(-1, *[1] * value.ndim) + np.arange(value.size).reshape(value.shape)) % count
    with np.errstate(all="ignore"):
        if reduce_op in ("max", "min"):
            step = (np.abs(value) + 1) * turns
            others = value - step if reduce_op == "max" else value + step
            others = np.clip(others, 0, np.iinfo(value.dtype).max) if value.dtype.kind == "u" else others
        else:
            factors = [2, -1, *[0] * (count - 2)] if reduce_op == "sum" else [2, 0, *[1] * (count - 2)]
            others = value * np.array(factors)[turns]
        terms = np.asarray(others).astype(value.dtype)
    # Infinities would cancel to NaN, so they are not split.
    unsplit = np.where(turns == 0, value, 0) if reduce_op == "sum" else value
    return np.where(np.isfinite(terms).all(axis=0), terms, unsplit).astype(value.dtype)


@dataclass(frozen=True)
class Constant:
    """An attribute of torch, such as a dtype or a memory format."""

    name: str

    def __repr__(self) -> str:
        return f"torch.{self.name}"


@dataclass(frozen=True)
class AtenCall:
    """`op` is an overload, such as `aten.sum.dim_IntList`. `arguments` go by their names in its schema."""

    op: str
    arguments: Mapping[str, Any]

    @property
    def family(self) -> str:
        """The op's name, without namespace and overload."""
        return self.op.split(".")[1]

    @property
    def operands(self) -> list[TensorArgument]:
        return list(_operands(list(self.arguments.values())))

    @property
    def mesh(self) -> Mesh:
        return self.operands[0].layout.mesh

    def layout(self, name: str = "self") -> Layout:
        """The layout of the tensor argument with this name."""
        layout: Layout = self.arguments[name].layout
        return layout

    def map_operands(self, change: Callable[[TensorArgument], Any]) -> "AtenCall":
        """The call with each operand changed, in the order of `operands`."""

        def visit(value: Any) -> Any:
            if isinstance(value, list):
                return [visit(item) for item in value]
            return change(value) if isinstance(value, TensorArgument) else value

        return AtenCall(self.op, {name: visit(value) for name, value in self.arguments.items()})

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.op}({listed}) on mesh {self.mesh}"


def _operands(value: object) -> Iterator[TensorArgument]:
    if isinstance(value, list):
        for item in value:
            yield from _operands(item)
    elif isinstance(value, TensorArgument):
        yield value


def operand(
    shape: tuple[int, ...], placements: str = "R", values: Any = None, dtype: str = "float32", mesh: Any = 2
) -> TensorArgument:
    """An operand for a pinned case. By default it counts 1, -2, 3, -4 and so on, on a mesh of two ranks."""
    counting = [number if number % 2 else -number for number in range(1, math.prod(shape) + 1)]
    flat = np.ravel(counting if values is None else values).astype(DTYPES[dtype])
    return TensorArgument(Layout(shape, Mesh(mesh), placements), dtype, tuple(flat.tolist()))
