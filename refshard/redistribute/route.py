"""Which of its planners torch uses, and what it then believes about the tensor."""

from dataclasses import dataclass

from refshard.dtypes import DType
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, Shard
from refshard.layout.readings import decode_order, encode_order
from refshard.redistribute.graph import cheapest_moves
from refshard.redistribute.greedy import greedy_moves
from refshard.redistribute.steps import Move
from refshard.redistribute.topology import Topology


@dataclass(frozen=True)
class Route:
    """The moves that torch picks, right or wrong."""

    moves: list[Move]
    start: Layout
    """The source as the planner reads it."""
    searched: bool
    """Whether the graph search made it; otherwise the greedy planner did."""

    def believed_whole(self, index: int) -> Layout:
        """The layout whose local shapes torch pads and trims to in move `index`."""
        mesh_dim, layout = self.moves[index].mesh_dim, self.start
        if self.searched:
            for move in self.moves[:index]:
                layout = layout.with_placement(move.mesh_dim, move.after)
            return layout.with_placement(mesh_dim, REPLICATE)
        # The greedy planner looks only at the source's plain shards on earlier mesh dims.
        outer = [
            each if at < mesh_dim and isinstance(each, Shard) else REPLICATE
            for at, each in enumerate(layout.placements)
        ]
        return Layout(layout.shape, layout.mesh, outer)


def torch_route(src: Layout, dst: Layout, dtype: DType, topology: Topology, *, always_search: bool = False) -> Route:
    """Shard orders take the search, and so do strided shards that encode one. Everything else is greedy."""
    if always_search or src.is_strided or dst.is_strided or not (src.has_default_order and dst.has_default_order):
        start, goal = decode_order(src), decode_order(dst)
        if start and goal:
            return Route(cheapest_moves(start, goal, dtype.itemsize, topology.links(src.mesh)), start, searched=True)
        src, dst = encode_order(src), encode_order(dst)
    return Route(greedy_moves(src.placements, dst.placements, src.mesh.shape), src, searched=False)
