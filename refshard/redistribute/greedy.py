"""Torch's default planner."""

from collections.abc import Sequence

from refshard.layout.placements import REPLICATE, AnyShard, Placement, Shard
from refshard.redistribute.steps import Move


def greedy_moves(src: Sequence[Placement], dst: Sequence[Placement], mesh_shape: Sequence[int]) -> list[Move]:
    """Undo sharding from the last mesh dim to the first, then fix what is left from the first to the last.

    >>> [(m.mesh_dim, str(m.after)) for m in greedy_moves([Shard(0), Shard(0)], [REPLICATE, Shard(0)], (2, 2))]
    [(1, 'R'), (0, 'R'), (1, 'S(0)')]
    """
    current, moves = list(src), []
    if len(src) > 1 and any(size > 1 and isinstance(placement, AnyShard) for placement, size in zip(src, mesh_shape)):
        for mesh_dim in reversed(range(len(src))):
            target = dst[mesh_dim]
            # A piece of the wrong outer piece is of no use, so this dim waits as R until the outer ones are right.
            if isinstance(target, Shard) and any(
                src[at].is_shard(target.dim) != dst[at].is_shard(target.dim) for at in range(mesh_dim)
            ):
                target = REPLICATE
            if current[mesh_dim] != target:
                moves.append(Move(mesh_dim, current[mesh_dim], target))
                current[mesh_dim] = target
    moves += [Move(mesh_dim, now, target) for mesh_dim, (now, target) in enumerate(zip(current, dst)) if now != target]
    return moves
