"""Our own planner: reduce, then send each rank exactly what it lacks."""

from refshard.dtypes import DType, is_integral
from refshard.errors import UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, Shard
from refshard.layout.reductions import check_reducible
from refshard.redistribute.refusals import check_partition
from refshard.redistribute.steps import Collective, Move, Step, make_step, make_steps
from refshard.releases import Release


def direct_steps(src: Layout, dst: Layout, dtype: DType, device_type: str, release: Release) -> tuple[Step, ...]:
    """Reductions, one exchange, and then any new Partials. The two meshes may differ."""
    kept = src.partials.items() & dst.partials.items() if src.mesh.same_grid(dst.mesh) else set()
    steps, layout = [], src
    # The widest reduction goes first, so that the others have the least left to move.
    for mesh_dim in sorted(src.partials, key=lambda mesh_dim: -src.mesh.shape[mesh_dim]):
        if (mesh_dim, src.partials[mesh_dim]) not in kept:
            move = Move(mesh_dim, src.placements[mesh_dim], _reduce_into(layout, dst, mesh_dim))
            steps.append(make_step(layout, move, dtype, device_type))
            layout = steps[-1].dst
    created = [Move(at, REPLICATE, Partial(op)) for at, op in dst.partials.items() if (at, op) not in kept]
    spread = dst
    for move in created:
        spread = spread.with_placement(move.mesh_dim, REPLICATE)
    if layout != spread:
        everywhere = tuple(dim for dim in range(src.mesh.ndim) if dim not in layout.partials)
        steps.append(Step(everywhere, layout, spread, Collective.EXCHANGE, dtype, REPLICATE, REPLICATE, layout))
    steps += make_steps(spread, created, dtype, device_type)
    for step in steps:
        _check(step, release)
    return tuple(steps)


def _check(step: Step, release: Release) -> None:
    if step.group_size == 1:
        return
    if isinstance(step.after, Partial):
        check_partition(step.after, release)
    if isinstance(step.before, Partial):
        check_reducible(step.before.reduce_op, step.dtype)
        if step.before.reduce_op == "avg" and is_integral(step.dtype):
            raise UnsupportedError(f"an average of {step.dtype} values would be truncated. Use a floating dtype.")


def _reduce_into(layout: Layout, dst: Layout, mesh_dim: int) -> Placement:
    """Scatter the sum where the target wants it; failing that, along the dim that needs the least padding."""
    wanted = dst.placements[mesh_dim] if layout.mesh.same_grid(dst.mesh) else REPLICATE
    if isinstance(wanted, AnyShard):
        return Shard(wanted.dim)
    if not layout.ndim:
        return REPLICATE
    lengths, parts = layout.local_shape(layout.mesh.members[0]), layout.mesh.shape[mesh_dim]
    return Shard(min(range(layout.ndim), key=lambda dim: -lengths[dim] % parts / max(lengths[dim], 1)))
