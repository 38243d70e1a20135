"""Every rank's reads between two layouts, kept factored by tensor dim."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from refshard.defects import Defect, ReadsCase, matching
from refshard.drawable import Drawable
from refshard.dtypes import Array, IntArray, as_dtype
from refshard.errors import InputError, UnsupportedError
from refshard.layout.boxes import overlapping_pairs
from refshard.layout.integers import check_byte_count
from refshard.layout.layout import Layout
from refshard.layout.overlap import Blocks, LayoutOverlap, box_slices, check_block_count, check_same_shape
from refshard.layout.pasted import FLOAT32, agreed_dtype
from refshard.layout.segments import sum_by
from refshard.layout.splits import Chain, Ints, chunk_length, local_length, locate, piece_length, to_global
from refshard.reads.chunks import ReadItems, read_items_between
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import format_shape


class ReadPlan(Drawable):
    """What each rank of `wanted` reads from a checkpoint of `saved`.

    The checkpoint holds one chunk per distinct shard, written by its lowest rank, and listed in rank order. Totals
    come from the per-dim overlaps, so they cost little even when the reads number ranks squared.
    """

    def __init__(self, saved: Layout, wanted: Layout, dtype: object, release: Release) -> None:
        self.saved, self.wanted, self.dtype, self.release = saved, wanted, as_dtype(dtype), release
        check_byte_count(saved.numel * self.dtype.itemsize)

    @cached_property
    def _overlap(self) -> LayoutOverlap:
        return LayoutOverlap(self.saved, self.wanted)

    @cached_property
    def defects(self) -> tuple[Defect, ...]:
        """The ledger entries that make torch's own save or load wrong here."""
        return matching(ReadsCase(self.saved, self.wanted, self.dtype.name), self.release)

    @cached_property
    def saved_offsets(self) -> IntArray:
        """Where each saved rank's chunk is: as torch reports it, unless that would lose a shard."""
        reported = self.saved.reported_offsets(self.release)
        return self.saved.offsets if reported is self.saved.offsets or self.saved.hides_a_shard(reported) else reported

    @cached_property
    def _wanted_offsets(self) -> IntArray:
        return self.wanted.reported_offsets(self.release)

    @cached_property
    def writers(self) -> IntArray:
        """The rank that wrote each saved chunk. Like torch, this keeps one chunk per offset, even an empty one."""
        return self.saved.first_holders(self.saved_offsets)

    @cached_property
    def _empty_reads(self) -> tuple[IntArray, IntArray]:
        """The readers and writers of reads of length zero, which an empty shard inside another chunk makes."""
        none = np.zeros(0, np.int64)
        if self.release.empty_offset_is_length or not (self.saved.is_box.all() and self.wanted.is_box.all()):
            return none, none
        ranks, writers = np.flatnonzero(self.wanted.mesh.on_mesh), self.writers
        needs, holds = self.wanted.local_numels[ranks] > 0, self.saved.local_numels[writers] > 0
        found = []
        for takers, givers in (ranks[~needs], writers), (ranks[needs], writers[~holds]):
            wanted = self._wanted_offsets[takers], self.wanted.local_shapes[takers]
            taker, giver = overlapping_pairs(*wanted, self.saved_offsets[givers], self.saved.local_shapes[givers])
            found.append(np.stack([takers[taker], givers[giver]]))
        readers, written = np.hstack(found)
        return readers, written

    @cached_property
    def _writer_of_cell(self) -> IntArray:
        lowest: IntArray = self._overlap.holders.min(axis=1)
        return lowest

    def _per_rank(self, per_piece: Sequence[IntArray]) -> IntArray:
        totals = self.wanted.mesh.on_mesh.astype(np.int64)
        for values, pieces in zip(per_piece, self.wanted.pieces.T):
            totals *= values[pieces]
        return totals

    @cached_property
    def counts(self) -> IntArray:
        """How many reads each rank makes."""
        counts = self._per_rank([np.diff(dim.bounds) for dim in self._overlap.dims])
        np.add.at(counts, self._empty_reads[0], 1)
        return counts

    @cached_property
    def bytes_needed(self) -> IntArray:
        """The size of each rank's wanted shard."""
        return self.wanted.local_numels * self.dtype.itemsize

    @cached_property
    def bytes_read(self) -> IntArray:
        """What each rank takes from storage, where a saved chunk can only be read whole, as in torch's files."""
        touched = [
            sum_by(dim.overlaps.target, dim.source_lengths[dim.overlaps.source], dim.target_count)
            for dim in self._overlap.dims
        ]
        elements, (readers, writers) = self._per_rank(touched), self._empty_reads
        if len(readers):
            np.add.at(elements, readers, self.saved.local_numels[writers])
        return elements * self.dtype.itemsize

    @cached_property
    def readers(self) -> IntArray:
        """For each rank of the saved world, how many ranks read the chunk that it wrote."""
        readers = np.zeros(self.saved.mesh.world_size, np.int64)
        readers[self._writer_of_cell] = self._overlap.count_takers()
        np.add.at(readers, self._empty_reads[1], 1)
        return readers

    @cached_property
    def _chunk_strides(self) -> dict[int, int] | None:
        is_boxes = self.release.empty_offset_is_length and not self.wanted.is_strided
        return chunk_strides(self.saved) if is_boxes else None

    def for_rank(self, rank: int, fqn: str = "") -> ReadItems:
        """One rank's reads, in torch's order. A strided shard takes one read per run."""
        coordinate, shape = self.wanted.mesh.coordinate(rank), self.wanted.local_shape(rank)
        if self._chunk_strides is None or coordinate is None or 0 in shape:
            return self._from_tables(rank, fqn)
        box = [to_global(length, chain, coordinate, 0) for length, chain in zip(self.wanted.shape, self.wanted.splits)]
        chunks, saved_at, saved_sizes = _touched_chunks(self.saved, self._chunk_strides, rank, box, shape)
        wanted_at = np.array(box, np.int64)
        starts = np.maximum(saved_at, wanted_at)
        lengths = np.minimum(saved_at + saved_sizes, wanted_at + np.array(shape, np.int64)) - starts
        blocks = Blocks(chunks, starts - saved_at, starts - wanted_at, lengths)
        return self._in_order(fqn, blocks, chunks, saved_at, saved_sizes, wanted_at)

    def _from_tables(self, rank: int, fqn: str) -> ReadItems:
        """For strided shards and irregular lists of chunks. The tables cover all ranks, and are made once."""
        blocks = self._overlap.blocks(rank)
        if rank in self._empty_reads[0]:
            saved = self.saved_offsets[self.writers], self.saved.local_shapes[self.writers]
            wanted = self._wanted_offsets[[rank]], self.wanted.local_shapes[[rank]]
            return read_items_between(fqn, *saved, *wanted, self.release)
        writers = self._writer_of_cell[blocks.cells]
        saved = self.saved.offsets[writers], self.saved.local_shapes[writers]
        wanted_at = self.wanted.offsets[np.full(len(writers), rank)]
        return self._in_order(fqn, blocks, np.searchsorted(self.writers, writers), *saved, wanted_at)

    def _in_order(
        self, fqn: str, blocks: Blocks, chunks: IntArray, saved_at: IntArray, saved_sizes: IntArray, wanted_at: IntArray
    ) -> ReadItems:
        if self.release.sweeps_reads and self.saved.ndim:
            sweep = self.saved.shape.index(max(self.saved.shape))
            order = np.lexsort((chunks, saved_at[:, sweep] + saved_sizes[:, sweep]))
        else:
            order = np.argsort(chunks, kind="stable")
        return ReadItems(
            fqn, np.zeros_like(chunks), np.zeros_like(saved_at) + wanted_at, blocks.target_offsets[order],
            chunks[order], saved_at[order], blocks.source_offsets[order], blocks.lengths[order],
        )  # fmt: skip

    def apply(self, shards: Sequence[Array] | Mapping[int, Array]) -> list[Array]:
        """Carry out the reads on saved shards, indexed by rank, and return the wanted shards likewise."""
        chunks = [_checked_shard(shards, rank, self.saved) for rank in self.writers.tolist()]
        loaded = []
        for rank in range(self.wanted.mesh.world_size):
            shard = np.zeros(self.wanted.local_shape(rank), chunks[0].dtype)
            for read in self.for_rank(rank):
                assert read.storage_index.index is not None
                source = chunks[read.storage_index.index][box_slices(read.storage_offsets, read.lengths)]
                shard[box_slices(read.dest_offsets, read.lengths)] = source
            loaded.append(shard)
        return loaded

    def __repr__(self) -> str:
        total = math.fsum(self.counts.tolist())
        return (
            f"<ReadPlan {self.saved} on {self.saved.mesh} to {self.wanted} on {self.wanted.mesh}: {total:,.0f} reads>"
        )


def _checked_shard(shards: Sequence[Array] | Mapping[int, Array], rank: int, layout: Layout) -> Array:
    expected = layout.local_shape(rank)
    present = rank in shards if isinstance(shards, Mapping) else rank < len(shards)
    if not present or np.shape(shards[rank]) != expected:
        found = f"has shape {format_shape(np.shape(shards[rank]))}" if present else "is missing"
        raise InputError(f"rank {rank}'s saved shard {found}, but {layout} gives it {format_shape(expected)}.")
    return np.asarray(shards[rank])


def plan_reads(saved: Layout, wanted: Layout, *, dtype: object = FLOAT32, torch: str = DEFAULT_RELEASE) -> ReadPlan:
    """Plan a load of a tensor saved as `saved` into `wanted`. The two meshes may be unrelated.

    >>> from refshard import Mesh
    >>> plan = plan_reads(Layout((5,), Mesh(4), "S(0)"), Layout((5,), Mesh(2), "S(0)"))
    >>> [(read.storage_offsets, read.dest_offsets, read.lengths) for read in plan.for_rank(1)]
    [((1,), (0,), (1,)), ((0,), (1,), (1,))]
    """
    check_same_shape(saved, wanted)
    for layout in (saved, wanted):
        if layout.partials:
            raise UnsupportedError(
                f"{layout} is Partial, and a checkpoint holds values, not terms. Redistribute it to R or a shard first."
            )
    return ReadPlan(saved, wanted, agreed_dtype(dtype, saved, wanted), get_release(torch))


def chunk_strides(saved: Layout) -> dict[int, int] | None:
    """How far a step along each sharding mesh dim moves in the list of saved chunks. None if the list is no grid.

    The list is in rank order with one chunk per offset, and a dim's empty pieces all have the same offset.
    """
    if saved.is_strided or not saved.mesh.is_ascending(range(saved.mesh.ndim)):
        return None
    counts = {}
    for length, chain in zip(saved.shape, saved.splits):
        if len(chain) == 1 and length:
            filled = chunk_length(length, chunk_length(length, chain[0].parts))
            counts[chain[0].mesh_dim] = min(filled + 1, chain[0].parts)
        elif _has_empty_piece(length, chain):
            return None
        else:
            counts |= {split.mesh_dim: split.parts for split in chain}
    strides, stride = {}, 1
    for mesh_dim in sorted(counts, reverse=True):
        strides[mesh_dim], stride = stride, stride * counts[mesh_dim]
    return strides


def _has_empty_piece(length: int, chain: Chain) -> bool:
    lengths = {length}
    for split in chain:
        lengths = {piece_length(length, split.parts, index) for length in lengths for index in (0, split.parts - 1)}
    return 0 in lengths


def _touched_chunks(
    saved: Layout, strides: dict[int, int], rank: int, offsets: list[int], sizes: tuple[int, ...]
) -> tuple[IntArray, IntArray, IntArray]:
    """The list index, offsets and sizes of each chunk that meets `rank`'s box, which has elements."""
    spans = [
        range(locate(length, chain, start)[0], locate(length, chain, start + size - 1)[0] + 1)
        for length, chain, start, size in zip(saved.shape, saved.splits, offsets, sizes)
    ]
    count = check_block_count(rank, spans)
    chunks, (starts, lengths) = np.zeros(count, np.int64), np.empty((2, count, saved.ndim), np.int64)
    rest = np.arange(count)
    for dim, (length, chain, span) in enumerate(zip(saved.shape, saved.splits, spans)):
        rest, pieces = np.divmod(rest, len(span))
        pieces += span.start
        coordinate: list[Ints] = [0] * saved.mesh.ndim
        for split in reversed(chain):
            pieces, coordinate[split.mesh_dim] = np.divmod(pieces, split.parts)
            chunks += coordinate[split.mesh_dim] * strides[split.mesh_dim]
        starts[:, dim] = to_global(length, chain, coordinate, 0)
        lengths[:, dim] = local_length(length, chain, coordinate)
    return chunks, starts, lengths
