"""The redistributes that torch declines."""

from collections.abc import Iterable

from refshard.dtypes import is_integral
from refshard.errors import UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.placements import Partial
from refshard.layout.reductions import check_reducible
from refshard.redistribute.steps import Collective, Step
from refshard.releases import Release


def check_partition(placement: Partial, release: Release) -> None:
    """Refuse to turn a value into terms of an op that torch has no rule for."""
    if placement.reduce_op not in release.partition_ops:
        raise UnsupportedError(
            f"torch {release.name} cannot turn a whole value into {placement}, only into "
            f"{', '.join(sorted(release.partition_ops))}. Give each rank's term to from_locals instead."
        )


def check_public_target(src: Layout, dst: Layout) -> None:
    """Refuse what `DTensor.redistribute` refuses before it plans: it can keep a Partial, but not make one."""
    for mesh_dim, (before, after) in enumerate(zip(src.placements, dst.placements)):
        if isinstance(after, Partial) and before != after:
            raise UnsupportedError(
                f"{src} to {dst} makes a new Partial on mesh dim {src.mesh.dim_name(mesh_dim)}, which torch's public "
                "redistribute refuses. Pass allow_partial=True for what its ops do internally."
            )


def check_step(step: Step, device_type: str, release: Release) -> None:
    """Refuse a step that torch cannot run."""
    if step.group_size == 1:
        return
    if isinstance(step.after, Partial):
        if not step.before.is_replicate():
            raise UnsupportedError(
                f"torch {release.name} has no step from {step.before} to {step.after}, which mesh dim "
                f"{step.src.mesh.dim_name(step.mesh_dims[0])} would need. Redistribute to {step.whole} first."
            )
        check_partition(step.after, release)
    elif isinstance(step.before, Partial):
        check_reducible(step.before.reduce_op, step.dtype)
        merged = len(step.mesh_dims) > 1
        if step.before.reduce_op == "avg" and is_integral(step.dtype) and device_type == "cpu" and not merged:
            raise UnsupportedError(f"Gloo cannot average {step.dtype} values. Use a floating dtype, or P(sum).")
        for part in step.unmerged:
            check_step(part, device_type, release)


def backend_limit(steps: Iterable[Step], device_type: str, release: Release) -> str | None:
    """Why the device's usual backend cannot carry these steps, if it cannot."""
    for step in steps:
        sends = step.collective not in (Collective.NONE, Collective.EXCHANGE)
        if sends and device_type == "cpu" and step.dtype.name in release.gloo_missing_dtypes:
            return f"Gloo has no {step.collective} for {step.dtype}"
    return None
