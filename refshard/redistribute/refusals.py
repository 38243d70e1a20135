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
        if device_type == "cpu" and _averages_integers(step):
            raise UnsupportedError(f"Gloo cannot average {step.dtype} values. Use a floating dtype, or P(sum).")


def backend_limit(steps: Iterable[Step], backend: str, release: Release) -> str | None:
    """Why a backend cannot run these steps on their dtype, if it cannot."""
    for step in steps:
        if step.group_size > 1 and step.after.is_partial("sum") and step.dtype.name.startswith("float8"):
            return f"torch cannot divide {step.dtype}"
        if backend != "gloo" or step.collective in (Collective.NONE, Collective.EXCHANGE):
            continue
        if step.dtype.name in release.gloo_missing_dtypes:
            return f"Gloo has no {step.collective} for {step.dtype}"
        if step.collective is Collective.ALL_REDUCE and step.before.is_partial("product") and step.dtype.kind == "c":
            return f"Gloo has no product of {step.dtype}"
        if _averages_integers(step):
            return f"Gloo has no average of {step.dtype}"
    return None


def _averages_integers(step: Step) -> bool:
    """A merged step gets round this: it sums, and divides afterwards."""
    alone = step.before.is_partial("avg") and is_integral(step.dtype) and len(step.mesh_dims) == 1
    return alone or any(map(_averages_integers, step.unmerged))
