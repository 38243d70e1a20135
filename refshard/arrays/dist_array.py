"""Torch's `DTensor`, with every rank's shard in one process."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refshard.arrays.graph import LEAF, NodeResult, connect, leaf_source
from refshard.arrays.operators import Operators
from refshard.arrays.shards import ShardsLike, by_rank, checked_shards, copied
from refshard.arrays.tracing import record
from refshard.cases.ops import Conversion
from refshard.drawable import Drawable
from refshard.dtypes import Array, DType, is_floating
from refshard.errors import InputError, UnsupportedError
from refshard.execution.steps import cut, run_steps
from refshard.execution.transport import Buffers
from refshard.layout.layout import Layout, PlacementsLike
from refshard.layout.meaning import value_of
from refshard.layout.mesh import Mesh
from refshard.layout.pasted import agreed_dtype, without_dtype
from refshard.layout.placements import REPLICATE, AnyShard, Placement
from refshard.layout.reductions import partition
from refshard.layout.shard_order import same_ownership
from refshard.redistribute.backward import plan_from_local_backward, plan_to_local_backward
from refshard.redistribute.plan import plan_redistribute
from refshard.redistribute.refusals import check_distributable, check_public_target
from refshard.redistribute.topology import CPU, Topology, agreed_topology
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.text import format_shape, quoted


class DistArray(Operators, Drawable):
    """A layout and its shards. Make one with `distribute` or `from_locals`.

    Numpy's operators and functions work on it. Shards are read-only, which lets replicas share memory: a write
    replaces them.
    """

    grad: "DistArray | None" = None
    """What `backward()` has added up for a leaf, in the placements that the backward ops left it in."""
    source: NodeResult | None = None
    """The op that made this array, if it requires a gradient. Torch calls it `grad_fn`."""

    def __init__(self, layout: Layout, shards: Buffers, topology: Topology = CPU, torch: str = DEFAULT_RELEASE) -> None:
        self.layout, self.topology, self.torch = layout, agreed_topology(topology, layout.mesh), torch
        self._shards = shards
        if layout.pasted_dtype is not None:
            agreed_dtype(self.dtype, layout)
            self.layout = without_dtype(layout)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.numel

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    @property
    def dtype(self) -> DType:
        return next(iter(self._shards.values())).dtype

    @property
    def mesh(self) -> Mesh:
        return self.layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.layout.placements

    def local(self, rank: int) -> Array:
        """One rank's shard. Off the mesh it is an empty vector, as in torch."""
        shard = self._shards.get(rank)
        if shard is None:
            return np.empty(self.layout.local_shape(rank), self.dtype)
        shard.setflags(write=False)
        return shard

    def locals(self) -> list[Array]:
        """Every shard, indexed by global rank."""
        return [self.local(rank) for rank in range(self.mesh.world_size)]

    def full(self) -> Array:
        """The global array that the shards stand for. No plan is involved."""
        return value_of(self._shards, self.layout)

    def redistribute(
        self,
        placements: PlacementsLike | Layout,
        *misplaced: object,
        planner: str = "torch",
        topology: Topology | None = None,
        allow_partial: bool = False,
    ) -> "DistArray":
        """Plan, then run the plan rank by rank. The direct planner also takes a layout on another mesh.

        Like torch's public method this can keep a Partial but not make one, unless `allow_partial` is set.
        """
        if misplaced:
            raise InputError(
                f"redistribute takes placements alone, not {quoted((placements, *misplaced))}. "
                "Write x.redistribute('R,S(0)'), or give a Layout and planner='direct' to change meshes."
            )
        dst = placements if isinstance(placements, Layout) else Layout(self.shape, self.mesh, placements)
        topology = topology or self.topology
        if not allow_partial and planner != "direct":
            check_public_target(self.layout, dst, self.torch)
        plan = plan_redistribute(
            self.layout, dst, dtype=self.dtype, topology=topology, planner=planner, torch=self.torch
        )
        record(Conversion.REDISTRIBUTE, (plan,))
        result = DistArray(dst, run_steps(plan.steps, self._shards), topology, self.torch)
        connect(Conversion.REDISTRIBUTE, [self], {"planner": planner, "topology": topology}, [result])
        return result

    def to_local(self, *, grad_placements: PlacementsLike | None = None) -> list[Any]:
        """Torch's `to_local` on every rank: a differentiable array on each one rank, or None off the mesh.

        `grad_placements` says what the ranks' gradients will be shards of. Unlike torch, the backward pass checks it.
        """
        members = self.mesh.members
        held = {rank: on_one_rank(self, rank, Mesh(ranks=[rank])) for rank in members}
        if self.requires_grad:
            plan = plan_to_local_backward(
                self.layout, grad_placements=grad_placements, dtype=self.dtype, topology=self.topology, torch=self.torch
            )
            connect(Conversion.TO_LOCAL, [self], {"plan": plan}, [held[rank] for rank in members])
        return [held.get(rank) for rank in range(self.mesh.world_size)]

    @property
    def requires_grad(self) -> bool:
        return self.source is not None

    def requires_grad_(self) -> "DistArray":
        """Have the ops on this array recorded for a backward pass. Returns the array."""
        if not is_floating(self.dtype):
            raise InputError(f"{self!r} cannot have a gradient. Cast it to a real floating dtype first.")
        self.source = self.source or leaf_source(self)
        return self

    def detach(self) -> "DistArray":
        """The same shards, as an array that no gradient passes through."""
        detached = copy.copy(self)
        detached.source, detached.grad, detached.is_view = None, None, False
        return detached

    def backward(self, gradient: Any = None) -> None:
        """Add to the `grad` of every leaf that this array depends on. Only a scalar needs no `gradient`."""
        from refshard.arrays.autograd import backward

        backward(self, gradient)

    def assign(self, other: "DistArray") -> None:
        """Take the shards of an array that has this layout. Every write ends here."""
        if self.is_view:
            raise UnsupportedError(
                f"{self!r} is a slice, transpose or reshape, and a write to it would not reach the array that it came "
                "from. Assign to that array, as in x[:3] = 0, or call .copy() first."
            )
        alike = (other.shape, other.mesh, other.layout.partials) == (self.shape, self.mesh, self.layout.partials)
        if not alike or not same_ownership(other.layout, self.layout):
            raise UnsupportedError(f"cannot write {other!r} into {self!r}. Redistribute it first.")
        if self.source and self.source.node.op == LEAF:
            raise UnsupportedError(
                f"{self!r} is a leaf that requires a gradient, so as in torch it cannot be written to. "
                "Make a new one, as in w = (w - step).detach().requires_grad_()."
            )
        self._shards, self.source = other._shards, other.source

    def __repr__(self) -> str:
        return f"<DistArray {format_shape(self.shape)} {self.dtype}, {self.layout} on mesh {self.mesh}>"


def on_one_rank(array: DistArray, rank: int, mesh: Mesh) -> DistArray:
    """One rank's shard, as the whole of an array on a mesh of one rank."""
    shard = array.local(rank)
    layout = Layout(shard.shape, mesh, [REPLICATE] * mesh.ndim)
    return DistArray(layout, dict.fromkeys(mesh.members, shard), array.topology, array.torch)


def distribute(
    array: ArrayLike, mesh: Mesh, placements: PlacementsLike, *, topology: Topology = CPU, torch: str = DEFAULT_RELEASE
) -> DistArray:
    """Torch's `distribute_tensor`. The result keeps `topology` and `torch` for its later plans.

    >>> x = distribute(np.arange(5), Mesh(4), "S(0)")
    >>> [shard.tolist() for shard in x.locals()]
    [[0, 1], [2, 3], [4], []]
    """
    value, release = copied(array, "the array"), get_release(torch)
    layout = Layout(value.shape, mesh, placements)
    check_distributable(layout, release)
    for mesh_dim, op in layout.partials.items():
        value = partition(value, op, mesh.shape[mesh_dim])
    shards = dict.fromkeys(mesh.members, value)
    for chain in layout.splits:
        for split in chain:
            placement = layout.placements[split.mesh_dim]
            assert isinstance(placement, AnyShard)
            for group in mesh.groups((split.mesh_dim,)):
                shards.update(cut({rank: shards[rank] for rank in group}, group, placement))
    return DistArray(layout, shards, topology, release.name)


def from_locals(
    shards: ShardsLike | Sequence[DistArray | None] | Mapping[int, DistArray],
    layout: Layout,
    *,
    grad_placements: PlacementsLike | None = None,
    topology: Topology = CPU,
    torch: str = DEFAULT_RELEASE,
) -> DistArray:
    """Torch's `DTensor.from_local` for all ranks at once. Unlike torch, it checks every shape and every replica.

    Gradients flow back into shards that come from `to_local()`, each getting its part under `grad_placements`.
    """
    if not isinstance(layout, Layout):
        raise InputError(f"from_locals needs a Layout, not {quoted(layout)}. Write Layout(shape, mesh, placements).")
    layout.pending_reduction()
    given = by_rank(shards)
    plain = {rank: value.full() if _is_local(value) else value for rank, value in given.items()}
    result = DistArray(layout, checked_shards(plain, layout), topology, get_release(torch).name)
    if grad_placements is not None:  # Planned now so that a mistake is reported at this call.
        plan_from_local_backward(layout, grad_placements=grad_placements, dtype=result.dtype, torch=torch)
    if any(map(_is_local, given.values())):
        arguments = [given.get(rank) for rank in range(layout.mesh.world_size)]
        connect(Conversion.FROM_LOCAL, arguments, {"grad_placements": grad_placements}, [result])
    return result


def _is_local(shard: object) -> bool:
    return isinstance(shard, DistArray) and shard.mesh.size == 1
