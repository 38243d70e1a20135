"""A tensor's shape, a mesh and one placement per mesh dim."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from refshard.drawable import Drawable
from refshard.dtypes import DType, IntArray
from refshard.errors import InputError, UnsupportedError, warn
from refshard.layout.integers import as_ints, as_shape
from refshard.layout.mesh import Mesh, read_only
from refshard.layout.notation import Turns, format_placements, parse_shape
from refshard.layout.notation.specs import WrittenSpec, parse_spec
from refshard.layout.placements import LINEAR_OPS, AnyShard, Partial, Placement, Replicate, StridedShard, as_plain
from refshard.layout.segments import Segments, distinct_rows, same_split
from refshard.layout.splits import Chain, Ints, Split, chunk_length, decode_chains, local_length, to_global
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import counted, format_shape, quoted

PlacementsLike: TypeAlias = str | Placement | Iterable[Placement | str]
MAX_LISTED_INDICES = 2**28


class Layout(Drawable):
    """Which elements of a tensor each rank holds. Immutable; per-rank arrays are indexed by global rank.

    Splits of one tensor dim apply left to right, unless turns give another shard order: `S(0)[1],S(0)[0]`.
    `placements` may be a whole spec or DTensor as torch prints it, whose shape and mesh must then be these.

    >>> layout = Layout((5, 3), Mesh((2, 2)), "S(0),S(0)")
    >>> layout.local_shapes[:, 0].tolist(), layout.indices(0)[0].tolist()
    ([2, 1, 1, 1], [0, 1])
    """

    shape: tuple[int, ...]
    mesh: Mesh
    placements: tuple[Placement, ...]
    splits: tuple[Chain, ...]
    """For each tensor dim, its splits, outermost first."""
    pasted_dtype: DType | None = None
    """What a pasted spec says. Plans take it for their dtype, and it is no part of equality."""

    def __init__(self, shape: int | str | Iterable[int], mesh: Mesh, placements: PlacementsLike) -> None:
        if not isinstance(mesh, Mesh):
            raise InputError(f"mesh must be a Mesh, not {quoted(mesh)}. Write Mesh((2, 2)) or parse_mesh('2x2').")
        self.shape = parse_shape(shape) if isinstance(shape, str) else as_shape(shape)
        written = read_spec(placements)
        written.check_shape(self.shape)
        self.mesh, given = written.fitted_mesh(mesh), written.placements
        if len(given) != mesh.ndim:
            fitted = format_placements([*given, *[Replicate()] * mesh.ndim][: mesh.ndim])
            raise InputError(
                f"{quoted(format_placements(given))} has {counted(len(given), 'placement')}, but mesh {mesh} has "
                f"{counted(mesh.ndim, 'dim')}. Give one per mesh dim, like {fitted}."
            )
        self.placements = tuple([_normalized(placement, self.shape) for placement in given])
        self.splits = _chains(self.placements, written.turns, mesh, len(self.shape))
        if written.dtype is not None:
            self.pasted_dtype = written.dtype
        if written.is_ambiguous:
            meant = interpret_strided(self, as_order=written.strided_is_order)
            self.placements, self.splits = meant.placements, meant.splits
        if written.local_shape is not None:
            self._check_local_shape(written.local_shape)

    def _check_local_shape(self, local_shape: tuple[int, ...]) -> None:
        # Off its mesh, a DTensor's shard is an empty vector.
        if local_shape == (0,) or (len(local_shape) == self.ndim and (self.local_shapes == local_shape).all(1).any()):
            return
        raise InputError(
            f"the pasted DTensor's shard is {format_shape(local_shape)}, but no rank has such a shard of "
            f"{format_shape(self.shape)} as {self} on mesh {self.mesh}. Give the global shape, which is x.shape."
        )

    @staticmethod
    def from_splits(
        shape: tuple[int, ...], mesh: Mesh, placements: tuple[Placement, ...], chains: tuple[Chain, ...]
    ) -> "Layout":
        """A layout from parts that are already known to fit together."""
        layout = object.__new__(Layout)
        layout.shape, layout.mesh, layout.placements, layout.splits = shape, mesh, placements, chains
        return layout

    def with_placement(self, mesh_dim: int, placement: Placement) -> "Layout":
        """This layout with one placement replaced. A new shard becomes its tensor dim's innermost split."""
        chains, placements = list(self.splits), list(self.placements)
        old, placements[mesh_dim] = placements[mesh_dim], placement
        if isinstance(old, AnyShard):
            chains[old.dim] = tuple([split for split in chains[old.dim] if split.mesh_dim != mesh_dim])
        if isinstance(placement, AnyShard):
            chains[placement.dim] += (split_of(placement, self.mesh, mesh_dim),)
        return Layout.from_splits(self.shape, self.mesh, tuple(placements), tuple(chains))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def num_shards(self) -> int:
        """How many pieces the tensor is cut into, empty ones included."""
        return math.prod([split.parts for chain in self.splits for split in chain])

    @property
    def shard_order(self) -> tuple[tuple[int, ...], ...]:
        """For each tensor dim, the mesh dims that split it, outermost first."""
        return tuple([tuple([split.mesh_dim for split in chain]) for chain in self.splits])

    @property
    def has_default_order(self) -> bool:
        """Whether every tensor dim is split left to right."""
        return all(len(chain) < 2 or list(chain) == sorted(chain) for chain in self.splits)

    @property
    def is_strided(self) -> bool:
        return StridedShard in map(type, self.placements)

    @property
    def partials(self) -> dict[int, str]:
        """The reduce op of each mesh dim that is Partial."""
        return {
            dim: placement.reduce_op for dim, placement in enumerate(self.placements) if isinstance(placement, Partial)
        }

    @property
    def replica_dims(self) -> tuple[int, ...]:
        """The mesh dims along which ranks hold copies."""
        return tuple(dim for dim, placement in enumerate(self.placements) if isinstance(placement, Replicate))

    def pending_reduction(self, mesh_dims: Iterable[int] | None = None) -> tuple[str, int]:
        """The one op and divisor that resolve the Partials, or those of `mesh_dims`. Averages are divided sums."""
        partials = self.partials if mesh_dims is None else {dim: self.partials[dim] for dim in mesh_dims}
        ops = set(partials.values())
        if ops <= LINEAR_OPS:
            return "sum", math.prod([self.mesh.shape[dim] for dim, op in partials.items() if op == "avg"])
        if len(ops) > 1:
            raise UnsupportedError(
                f"{self} mixes reduce ops, so its value would depend on the order of reduction. "
                "Use one op, or sum with avg."
            )
        return ops.pop(), 1

    def indices(self, rank: int) -> tuple[IntArray, ...]:
        """For each tensor dim, the global indices that `rank` holds, in local order."""
        coordinate = self.mesh.coordinate(rank)
        if coordinate is None:
            return tuple(np.empty(0, np.int64) for _ in self.shape)
        lengths = self.local_shape(rank)
        if max(lengths, default=0) > MAX_LISTED_INDICES:
            raise InputError(
                f"rank {rank} holds {max(lengths):,} indices of one dim, above the limit of 2**28 for listing them. "
                "Use runs(), or local_shapes and offsets."
            )
        return tuple(
            to_global(length, chain, coordinate, np.arange(local))
            for length, chain, local in zip(self.shape, self.splits, lengths)
        )

    def runs(self, rank: int) -> tuple[list[range], ...]:
        """`indices` as stretches of consecutive indices. Only a strided shard has more than one per dim."""
        if self.mesh.coordinate(rank) is None:
            return tuple([] for _ in self.shape)
        found = []
        for table, piece in zip(self._run_tables, self.pieces[rank]):
            mine = slice(table.bounds[piece], table.bounds[piece + 1])
            found.append(
                list(map(range, table.start[mine].tolist(), (table.start[mine] + table.length[mine]).tolist()))
            )
        return tuple(found)

    @cached_property
    def _run_tables(self) -> list[Segments]:
        return [Segments(length, (), chain) for length, chain in zip(self.shape, self.splits)]

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of `rank`'s shard. Off the mesh it is `(0,)`, as in torch."""
        coordinate = self.mesh.coordinate(rank)
        if coordinate is None:
            return (0,)
        return tuple([local_length(length, chain, coordinate) for length, chain in zip(self.shape, self.splits)])

    def _by_rank(self, columns: Iterable[Ints]) -> IntArray:
        return read_only(self.mesh.table_by_rank(list(columns)))

    @cached_property
    def _axes(self) -> list[IntArray]:
        return [self.mesh.axis(dim) for dim in range(self.mesh.ndim)]

    @cached_property
    def _grid_lengths(self) -> list[Ints]:
        return [local_length(length, chain, self._axes) for length, chain in zip(self.shape, self.splits)]

    def _grid_index(self, dim: int, local: Ints) -> Ints:
        return to_global(self.shape[dim], self.splits[dim], self._axes, local)

    @cached_property
    def local_shapes(self) -> IntArray:
        """`(ranks, ndim)`: each shard's shape, and zeros off the mesh."""
        return self._by_rank(self._grid_lengths)

    @cached_property
    def local_numels(self) -> IntArray:
        """How many elements each rank holds."""
        return read_only(self.local_shapes.prod(axis=1) * self.mesh.on_mesh)

    @cached_property
    def offsets(self) -> IntArray:
        """`(ranks, ndim)`: each shard's first global index. Where it has none, torch reports the dim's length."""
        return self._by_rank(
            np.where(lengths > 0, self._grid_index(dim, 0), self.shape[dim])
            for dim, lengths in enumerate(self._grid_lengths)
        )

    def reported_offsets(self, torch: str | Release = DEFAULT_RELEASE) -> IntArray:
        """`offsets`, with empty shards where this torch release puts them.

        >>> layout = Layout((5,), Mesh((2, 4)), "S(0),S(0)")
        >>> layout.reported_offsets("2.13")[3].tolist(), layout.reported_offsets("2.7")[3].tolist()
        ([5], [3])
        """
        if get_release(torch).empty_offset_is_length or self.is_strided:
            return self.offsets
        return self._by_rank(
            _summed_offset(length, chain, self._axes) for length, chain in zip(self.shape, self.splits)
        )

    def first_holders(self, offsets: IntArray) -> IntArray:
        """The lowest rank of the mesh at each distinct row of `offsets`, in rank order. A checkpoint keeps these."""
        members = np.flatnonzero(self.mesh.on_mesh)
        return members[np.sort(distinct_rows(offsets[members])[0])]

    def hides_a_shard(self, offsets: IntArray) -> bool:
        """Whether keeping one shard per row of `offsets` keeps an empty one in place of one with elements."""
        kept = self.first_holders(offsets)
        return int(np.count_nonzero(self.local_numels[kept])) < len(distinct_rows(offsets[self.local_numels > 0])[0])

    @cached_property
    def pieces(self) -> IntArray:
        """`(ranks, ndim)`: which piece of each tensor dim a rank holds, numbered as its chain numbers them."""
        return self._by_rank(self.mesh.axis(*order) for order in self.shard_order)

    @cached_property
    def is_box(self) -> NDArray[np.bool_]:
        """Whether each rank's offsets and shape describe all that it holds. A strided shard's may not."""
        whole = np.ones(self.mesh.world_size, bool)
        for dim, lengths in enumerate(self._grid_lengths):
            span = self._grid_index(dim, lengths - 1) - self._grid_index(dim, 0) + 1
            whole &= self.mesh.by_rank(span == lengths, off_mesh=True)
        return read_only(whole | (self.local_numels == 0))

    def local_strides(self, global_stride: Sequence[int] | None = None) -> IntArray:
        """`(ranks, ndim)`: dense strides in elements, with dims in the memory order of `global_stride`."""
        stride = [0] * self.ndim if global_stride is None else as_ints(global_stride, "each stride")
        if len(stride) != self.ndim:
            raise InputError(
                f"stride {quoted(stride)} does not fit shape {format_shape(self.shape)}. Give one per dim."
            )
        strides, step = np.empty_like(self.local_shapes), self.mesh.on_mesh.astype(np.int64)
        for dim in sorted(range(self.ndim), key=lambda dim: (stride[dim], -dim)):
            strides[:, dim] = step
            step = step * self.local_shapes[:, dim]
        return strides

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[object, ...]:
        """Leaves the cached arrays out of a pickle."""
        return Layout.from_splits, (self.shape, self.mesh, self.placements, self.splits)

    def _key(self) -> tuple[object, ...]:
        return self.shape, self.splits, self.placements, self.mesh

    def __str__(self) -> str:
        turns: list[int | None] = [None] * self.mesh.ndim
        for order in self.shard_order:
            if list(order) != sorted(order):
                for turn, mesh_dim in enumerate(order):
                    turns[mesh_dim] = turn
        return format_placements(self.placements, tuple(turns))

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.mesh!r}, {str(self)!r})"


def _summed_offset(length: Ints, chain: Chain, coordinate: Sequence[Ints]) -> Ints:
    """Each split's start is added, or replaces a sum that does not exceed it, which only an empty shard can reach."""
    offset: Ints = 0
    for split in chain:
        at = coordinate[split.mesh_dim]
        start = np.minimum(at * chunk_length(length, split.parts), length)
        offset, length = np.where(offset <= start, start, offset + start), split.size(length, at)
    return offset


def split_of(placement: AnyShard, mesh: Mesh, mesh_dim: int) -> Split:
    """The split that a shard placement makes on one mesh dim."""
    return Split(mesh_dim, mesh.shape[mesh_dim], placement.split_factor if isinstance(placement, StridedShard) else 1)


def same_ownership(first: Layout, second: Layout) -> bool:
    """Whether two layouts of one shape and mesh give every rank the same indices."""
    return all(
        same_split(length, first.mesh, *chains) for length, *chains in zip(first.shape, first.splits, second.splits)
    )


def decode_order(layout: Layout) -> Layout | None:
    """The ordered layout that torch takes strided placements to stand for, or None if they encode no order."""
    if not layout.is_strided:
        return layout
    chains = decode_chains(layout.splits)
    if chains is None:
        return None
    return Layout.from_splits(layout.shape, layout.mesh, tuple(map(as_plain, layout.placements)), chains)


def interpret_strided(layout: Layout, *, as_order: bool = False) -> Layout:
    """Torch prints a left-to-right split and a shard order alike. Take one, and warn if the other would differ."""
    ordered = decode_order(layout) or layout
    meant = ordered if as_order else layout
    if not same_ownership(layout, ordered):
        warn(
            f"torch's _StridedShard has two readings, which differ for shape {format_shape(layout.shape)} on mesh "
            f"{layout.mesh}. Write '{ordered}' for the shard order that FSDP2 over tensor parallelism holds, or "
            f"'{layout}' for the left-to-right split that distribute_tensor makes. This answer is for '{meant}'."
        )
    return meant


def read_spec(placements: PlacementsLike) -> WrittenSpec:
    """What notation says, or a list of our placements, strings or torch's own objects."""
    if isinstance(placements, str):
        return parse_spec(placements)
    listed = tuple(placements) if isinstance(placements, Iterable) else (placements,)
    ours = tuple([item for item in listed if isinstance(item, Placement)])
    if len(ours) == len(listed):
        return WrittenSpec(ours, (None,) * len(ours))
    return parse_spec(",".join(map(str, listed)))


def read_placements(placements: PlacementsLike) -> tuple[tuple[Placement, ...], Turns]:
    """Placements and turns, for a use that has no tensor to hold the rest of a pasted spec to."""
    return read_spec(placements).placements_alone()


def _normalized(placement: Placement, shape: tuple[int, ...]) -> Placement:
    if not isinstance(placement, AnyShard) or 0 <= placement.dim < len(shape):
        return placement
    if not shape:
        raise InputError(f"{placement} cannot shard a 0-d tensor, which has no dims. Use R or P(op).")
    if not -len(shape) <= placement.dim < 0:
        raise InputError(
            f"{placement} shards dim {placement.dim}, which is out of range for shape {format_shape(shape)}. "
            f"Use a dim from {-len(shape)} to {len(shape) - 1}."
        )
    return dataclasses.replace(placement, dim=placement.dim + len(shape))


def _chains(placements: tuple[Placement, ...], turns: Turns, mesh: Mesh, ndim: int) -> tuple[Chain, ...]:
    chains: list[Chain] = [()] * ndim
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, AnyShard):
            chains[placement.dim] += (split_of(placement, mesh, mesh_dim),)
    if turns.count(None) == len(turns):
        return tuple(chains)
    for dim, chain in enumerate(chains):
        by_turn = {turns[split.mesh_dim]: split for split in chain}
        if set(by_turn) == set(range(len(chain))):
            chains[dim] = tuple(by_turn[turn] for turn in range(len(chain)))
        elif set(by_turn) != {None}:
            raise InputError(
                f"{format_placements(placements, turns)} gives tensor dim {dim} no valid shard order. "
                f"Number its {counted(len(chain), 'split')} from [0] to [{len(chain) - 1}], or leave all unnumbered."
            )
    return tuple(chains)
