"""Which of its planners torch uses, and what it then believes about the tensor."""

from dataclasses import dataclass

from refshard.dtypes import DType
from refshard.errors import UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, Shard, as_plain
from refshard.layout.shard_order import decode_order, encode_order
from refshard.redistribute.graph import cheapest_moves
from refshard.redistribute.greedy import greedy_moves
from refshard.redistribute.steps import Move
from refshard.redistribute.strided_as_shard import listed_moves
from refshard.redistribute.topology import Topology
from refshard.releases import Release


@dataclass(frozen=True)
class Route:
    """The moves that torch picks, right or wrong."""

    moves: list[Move]
    start: Layout
    """The source as the planner reads it."""
    searched: bool
    """Whether the graph search made it; otherwise the greedy planner did."""
    strided_is_shard: bool = False
    """Whether the planner takes a strided shard for a plain one."""

    def believed_whole(self, index: int) -> Layout:
        """The layout whose local shapes torch pads and trims to in move `index`."""
        mesh_dim, layout = self.moves[index].mesh_dim, self.start
        if self.searched:
            for move in self.moves[:index]:
                layout = layout.with_placement(move.mesh_dim, move.after)
            return layout.with_placement(mesh_dim, REPLICATE)
        # The greedy planner looks only at the source's plain shards on earlier mesh dims.
        seen = map(as_plain, layout.placements) if self.strided_is_shard else layout.placements
        outer = [
            placement if at < mesh_dim and isinstance(placement, Shard) else REPLICATE
            for at, placement in enumerate(seen)
        ]
        return Layout(layout.shape, layout.mesh, outer)


def torch_route(
    src: Layout,
    dst: Layout,
    dtype: DType,
    topology: Topology,
    release: Release,
    *,
    always_search: bool = False,
) -> Route:
    """Shard orders take the search, and so do strided shards that encode one. Everything else is greedy."""
    if always_search or src.is_strided or dst.is_strided or not (src.has_default_order and dst.has_default_order):
        if always_search and not release.has_shard_order:
            raise UnsupportedError(f"torch {release.name} has no graph planner. Use its default, or a later torch.")
        start, goal = decode_order(src), decode_order(dst)
        if start and goal and release.has_shard_order:
            moves = cheapest_moves(start, goal, dtype.itemsize, topology.links(src.mesh), release.zero_fills_shards)
            return Route(moves, start, searched=True)
        src, dst = encode_order(src), encode_order(dst)
        if release.strided_is_shard:
            return Route(listed_moves(src, dst), src, searched=False, strided_is_shard=True)
        if src.placements != dst.placements and not release.plans_undecodable_strided:
            raise UnsupportedError(
                f"torch {release.name} moves strided shards only where they encode a shard order, and "
                f"{dst if start else src} encodes none. Use the direct planner, or a later torch."
            )
    return Route(greedy_moves(src.placements, dst.placements, src.mesh.shape), src, searched=False)
