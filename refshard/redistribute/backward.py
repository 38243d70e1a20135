"""The backward of `redistribute`, `from_local` and `to_local`.

None of them changes a value, so none changes a gradient's value. The backward only moves the gradient from the layout
in which it arrives to one that suits the forward's input.
"""

from dataclasses import dataclass, fields
from functools import cached_property

from refshard.cases.ops import BackwardCase, Conversion
from refshard.defects import Defect, matching
from refshard.dtypes import is_integral
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout, PlacementsLike
from refshard.layout.overlap import check_same_shape
from refshard.layout.pasted import FLOAT32, agreed_dtype
from refshard.layout.placements import REPLICATE, StridedShard
from refshard.layout.shard_order import encode_order
from refshard.redistribute.plan import RedistributePlan, plan_redistribute
from refshard.redistribute.topology import CPU, Topology
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import format_shape


@dataclass(frozen=True, repr=False)
class BackwardPlan(RedistributePlan):
    """The redistribute of a gradient: from `src`, in which it arrives, to `dst`, in which it is passed on."""

    case: BackwardCase

    @property
    def follows_torch(self) -> bool:
        return self.dst == torch_target(self.case, self.release) and super().follows_torch

    @cached_property
    def defects(self) -> tuple[Defect, ...]:
        return (*matching(self.case, self.release), *super().defects)


def gradient_layout(layout: Layout) -> Layout:
    """Where a tensor's gradient belongs. A shard's is that shard of it; each term of a Partial needs all of it.

    >>> from refshard import Mesh
    >>> print(gradient_layout(Layout((4, 6), Mesh((2, 2, 2)), "S(1),R,P(sum)")))
    S(1),R,R
    """
    return _replicating(layout, list(layout.partials))


def _replicating(layout: Layout, mesh_dims: list[int]) -> Layout:
    for mesh_dim in mesh_dims:
        layout = layout.with_placement(mesh_dim, REPLICATE)
    return layout


def _read_layout(given: PlacementsLike | Layout | None, like: Layout) -> Layout:
    if given is None:
        return gradient_layout(like)
    layout = given if isinstance(given, Layout) else Layout(like.shape, like.mesh, given)
    check_same_shape(layout, like)
    if layout.mesh != like.mesh:
        raise InputError(f"a tensor on {like.mesh!r} cannot have a gradient on {layout.mesh!r}. Use one mesh.")
    return layout


def _read_grad_placements(given: PlacementsLike | Layout | None, like: Layout) -> Layout | None:
    """A local tensor and its gradient have one shape, so `grad_placements` must give each rank that shape."""
    if given is None:
        return None
    layout = _read_layout(given, like)
    misfits = (layout.local_shapes != like.local_shapes).any(axis=1).nonzero()[0]
    if misfits.size:
        rank = int(misfits[0])
        raise InputError(
            f"grad_placements {layout} gives rank {rank} shape {format_shape(layout.local_shape(rank))}, but its "
            f"tensor under {like} has {format_shape(like.local_shape(rank))}. Keep the shards, and change only R and P."
        )
    return layout


def _dtype_name(dtype: object, *layouts: Layout) -> str:
    agreed = agreed_dtype(dtype, *layouts)
    if is_integral(agreed):
        raise InputError(f"{agreed} tensors have no gradients. Use a floating dtype.")
    return agreed.name


def torch_target(case: BackwardCase, release: Release) -> Layout:
    """The layout to which torch takes the gradient, or for `to_local` with which it labels it. It may be wrong."""
    held, rules = case.layout, release.gradients
    if case.grad_placements is not None:
        return case.grad_placements
    if case.call is Conversion.TO_LOCAL:
        return case.grad if rules.replicates_terms else held
    if case.grad.mesh != held.mesh or (case.call is Conversion.FROM_LOCAL and rules.replicates_terms):
        return gradient_layout(held)
    for mesh_dim in list(held.partials):
        arriving = encode_order(case.grad).placements[mesh_dim]
        if arriving.is_partial():
            held = held if rules.keeps_partials else held.with_placement(mesh_dim, arriving)
        elif rules.replicates_strided or not isinstance(arriving, StridedShard):
            held = held.with_placement(mesh_dim, REPLICATE)
    return held


def plan_for(case: BackwardCase, topology: Topology, release: Release, planner: str = "torch") -> BackwardPlan:
    """Torch's backward where it is right, and a right one where it is not."""

    def plan_to(target: Layout) -> BackwardPlan:
        plan = plan_redistribute(
            case.grad, target, dtype=case.dtype, topology=topology, planner=planner, torch=release.name
        )
        return BackwardPlan(**{field.name: getattr(plan, field.name) for field in fields(plan)}, case=case)

    if case.call is not Conversion.REDISTRIBUTE or not release.gradients.keeps_partials:
        return plan_to(_read_layout(case.grad_placements, case.layout))
    target = torch_target(case, release)
    try:
        return plan_to(target)
    except UnsupportedError:
        # Torch may have no step to the input's own reduce op. The whole gradient serves as well.
        return plan_to(
            _replicating(target, [at for at, op in target.partials.items() if case.grad.partials.get(at) != op])
        )


def plan_backward(
    src: Layout,
    dst: Layout,
    grad: PlacementsLike | Layout | None = None,
    *,
    dtype: object = FLOAT32,
    topology: Topology = CPU,
    planner: str = "torch",
    torch: str = DEFAULT_RELEASE,
) -> BackwardPlan:
    """The backward of a redistribute from `src` to `dst`, for a gradient that arrives as `grad`.

    It takes the gradient to `src`'s placements, but makes no new Partial. By default `grad` is `gradient_layout(dst)`.

    >>> from refshard import Mesh
    >>> shards, whole = Layout((6,), Mesh(3), "S(0)"), Layout((6,), Mesh(3), "R")
    >>> print(plan_backward(shards, whole))
    R -> S(0): slice on 0
    >>> print(plan_backward(shards, whole, "P(sum)"))
    P(sum) -> S(0): reduce_scatter on 0
    """
    check_same_shape(src, dst)
    release, arriving = get_release(torch), _read_layout(grad, dst)
    case = BackwardCase(Conversion.REDISTRIBUTE, src, arriving, None, dst, _dtype_name(dtype, src, dst))
    return plan_for(case, topology, release, planner)


def plan_from_local_backward(
    layout: Layout,
    grad: PlacementsLike | Layout | None = None,
    *,
    grad_placements: PlacementsLike | Layout | None = None,
    dtype: object = FLOAT32,
    topology: Topology = CPU,
    torch: str = DEFAULT_RELEASE,
) -> BackwardPlan:
    """The backward of `from_local`. Each rank's tensor gets its shard of the gradient under the plan's `dst`.

    That is `grad_placements`, or else `gradient_layout(layout)`.
    """
    release, wanted = get_release(torch), _read_grad_placements(grad_placements, layout)
    if wanted is not None and not release.gradients.from_local_takes_placements:
        raise UnsupportedError(f"from_local has no grad_placements in torch {release.name}. Leave it out.")
    case = BackwardCase(
        Conversion.FROM_LOCAL, layout, _read_layout(grad, layout), wanted, None, _dtype_name(dtype, layout)
    )
    return plan_for(case, topology, release)


def plan_to_local_backward(
    layout: Layout,
    *,
    grad_placements: PlacementsLike | Layout | None = None,
    dtype: object = FLOAT32,
    topology: Topology = CPU,
    torch: str = DEFAULT_RELEASE,
) -> BackwardPlan:
    """The backward of `to_local`, which has no steps: the ranks' gradients are taken to be shards of the plan's `dst`.

    That is `grad_placements`, or else `gradient_layout(layout)`.
    """
    release, claimed = get_release(torch), _read_grad_placements(grad_placements, layout)
    case = BackwardCase(
        Conversion.TO_LOCAL, layout, _read_layout(claimed, layout), claimed, None, _dtype_name(dtype, layout)
    )
    return plan_for(case, topology, release)
