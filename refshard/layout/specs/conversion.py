"""Between a layout and a list of boxes."""

import itertools
from collections import Counter

import numpy as np

from refshard.errors import UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE, AnyShard, Placement, Shard
from refshard.layout.specs.metadata import ShardedTensorMetadata, ShardMetadata
from refshard.text import counted

Point = tuple[int, ...]
_MAX_TRIED_LAYOUTS = 4096
_REPAIR = "Gather it with full(), and distribute that."


def boxes_of(layout: Layout, rank: int) -> list[tuple[Point, Point, Point]]:
    """A rank's shard as boxes: global offsets, sizes, and offsets in the shard. Only a strided shard needs several."""
    if layout.mesh.coordinate(rank) is None:
        return []
    if not layout.is_strided or layout.is_box[rank]:
        return [(tuple(layout.offsets[rank].tolist()), layout.local_shape(rank), (0,) * layout.ndim)]
    per_dim = [
        [(run.start, len(run), at) for run, at in zip(runs, itertools.accumulate(map(len, runs), initial=0))]
        for runs in layout.runs(rank)
    ]
    return [(offsets, sizes, at) for offsets, sizes, at in (zip(*runs) for runs in itertools.product(*per_dim))]


def empty_shard_shares_offsets(layout: Layout, torch: str) -> bool:
    """Whether a release reports, for some empty shard, the offsets of one that has elements."""
    reported, is_solid = layout.reported_offsets(torch), layout.local_numels > 0
    starts = set(map(tuple, reported[is_solid].tolist()))
    return not starts.isdisjoint(map(tuple, reported[layout.mesh.on_mesh & ~is_solid].tolist()))


def shards_of_layout(layout: Layout, device: str) -> tuple[list[ShardMetadata], list[Point]]:
    """Every rank's boxes, and where each starts in that rank's shard."""
    for mesh_dim, placement in enumerate(layout.placements):
        if layout.mesh.shape[mesh_dim] > 1 and not isinstance(placement, AnyShard):
            raise UnsupportedError(
                f"{layout} has {placement} on mesh dim {layout.mesh.dim_name(mesh_dim)}, but a ShardedArray holds each "
                "element on one rank. Redistribute that mesh dim to a shard first."
            )
    boxes = [(rank, *box) for rank in layout.mesh.members for box in boxes_of(layout, rank)]
    shards = [ShardMetadata(offsets, sizes, f"rank:{rank}/{device}") for rank, offsets, sizes, _ in boxes]
    return shards, [at for *_, at in boxes]


def layout_of_shards(metadata: ShardedTensorMetadata, group: tuple[int, ...], mesh: Mesh | None) -> Layout:
    """The layout that gives each rank the box that it has. Without `mesh`, each cut dim gets one mesh dim."""
    solid = [shard for shard in metadata.shards_metadata if not shard.is_empty]
    for rank, count in Counter(shard.rank for shard in solid).items():
        if count > 1:
            raise UnsupportedError(
                f"rank {rank} holds {counted(count, 'shard')}, but in a DistArray it holds one. {_REPAIR}"
            )
    if mesh is None:
        tried = _inferred_layouts(metadata, solid, group)
    else:
        choices: list[Placement] = [*map(Shard, range(len(metadata.size))), REPLICATE]
        combinations = itertools.islice(itertools.product(choices, repeat=mesh.ndim), _MAX_TRIED_LAYOUTS)
        tried = [Layout(metadata.size, mesh, placements) for placements in combinations]
    wanted = {shard.rank: (shard.shard_offsets, shard.shard_sizes) for shard in solid}
    for layout in tried:
        holders = np.flatnonzero(layout.local_numels).tolist()
        if len(holders) == len(wanted) and all(boxes_of(layout, rank)[0][:2] == wanted.get(rank) for rank in holders):
            return layout
    shown = ", ".join(map(str, solid[:4])) + (", ..." if len(solid) > 4 else "")
    where = "one mesh dim per cut dim" if mesh is None else f"mesh {mesh}"
    raise UnsupportedError(f"the shards {shown} are not the pieces of ceil(n/k) that {where} would give. {_REPAIR}")


def _inferred_layouts(metadata: ShardedTensorMetadata, solid: list[ShardMetadata], group: Point) -> list[Layout]:
    """The grid of the non-empty shards, with the group's other ranks at its end if they fit there, or else without."""
    shape, world_size = metadata.size, max(group) + 1
    counts = [len({shard.shard_offsets[dim] for shard in solid}) for dim in range(len(shape))]
    dims = [dim for dim, count in enumerate(counts) if count > 1] or list(range(len(shape)))[:1]
    holders = [shard.rank for shard in sorted(solid, key=lambda shard: shard.shard_offsets)]
    everyone = list(dict.fromkeys([*holders, *(shard.rank for shard in metadata.shards_metadata), *group]))
    if not dims:
        return [Layout(shape, Mesh(ranks=holders, world_size=world_size), [REPLICATE])]
    grids = [np.array(everyone)] if len(dims) == 1 else []
    if solid and len(holders) == np.prod(counts):
        grids.append(np.reshape(holders, [counts[dim] for dim in dims]))
    return [Layout(shape, Mesh(ranks=grid, world_size=world_size), map(Shard, dims)) for grid in grids]
