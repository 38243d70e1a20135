"""What one rank hands to a collective and gets back, padding included, from shapes alone."""

from collections.abc import Sequence
from functools import cached_property

from refshard.dtypes import IntArray
from refshard.layout.placements import AnyShard, Shard
from refshard.redistribute.steps import Collective, Step
from refshard.redistribute.traffic import buffer_shapes
from refshard.render.bands import GAP, Band, BandKind, shortened
from refshard.render.buffers import Buffer, shard_buffer
from refshard.render.scene import Edge


def _padded(buffer: Buffer, shape: Sequence[int]) -> Buffer:
    dims = [
        [*bands, Band(0, wanted - held, BandKind.PADDING)] if wanted > held else bands
        for bands, held, wanted in zip(buffer.dims, buffer.shape, shape)
    ]
    return Buffer(tuple(shape), dims)


class StepBuffers:
    """The input and output of one step's collective."""

    def __init__(self, step: Step, most: int) -> None:
        self._step, self._most = step, most

    @cached_property
    def _shapes(self) -> IntArray:
        return buffer_shapes(self._step)

    def has_buffers(self, rank: int) -> bool:
        """Whether `rank` hands the step one padded array. In a local step or an exchange it does not."""
        step = self._step
        return step.collective not in (Collective.NONE, Collective.EXCHANGE) and rank not in step.unmerged_ranks

    def sent(self, rank: int) -> Buffer:
        shard = shard_buffer(self._step.src, rank, self._most)
        return _padded(shard, self._shapes[rank].tolist()) if self.has_buffers(rank) else shard

    def received(self, rank: int) -> Buffer:
        """The collective's output, before it is trimmed, reordered or sliced."""
        step, sent = self._step, self.sent(rank)
        shape, dims = list(sent.shape), list(sent.dims)
        if step.collective in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL):
            assert isinstance(step.after, Shard)
            shape[step.after.dim] //= step.group_size
            dims[step.after.dim] = _padded(shard_buffer(step.dst, rank, self._most), shape).dims[step.after.dim]
        if isinstance(step.before, AnyShard):
            shape[step.before.dim] *= step.group_size
            dims[step.before.dim] = self._joined(rank, step.before.dim)
        return Buffer(tuple(shape), dims)

    def _joined(self, rank: int, dim: int) -> list[Band]:
        joined = []
        group = group_of(self._step, rank)
        for at in shortened(range(len(group)), self._most, None):
            if at is None:
                joined.append(GAP)
                continue
            sender = int(group[at])
            for place, band in enumerate(self.sent(sender).dims[dim]):
                joined.append(band._replace(sender=sender, edge=Edge.THIN if place else Edge.HEAVY))
        return joined


def group_of(step: Step, rank: int) -> IntArray:
    """The ranks that take part in a step together with `rank`, in coordinate order."""
    mesh = step.src.mesh
    coordinate = mesh.coordinate(rank) or ()
    return mesh.ranks[tuple(slice(None) if dim in step.mesh_dims else at for dim, at in enumerate(coordinate))].ravel()
