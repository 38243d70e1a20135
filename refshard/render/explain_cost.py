"""Each term of torch's price for a redistribute, and where that price parts from what is sent."""

import math
from collections.abc import Iterator

from refshard.layout.placements import Partial, Shard
from refshard.redistribute.cost import CostTerm, cost_terms, redistribute_cost
from refshard.redistribute.plan import RedistributePlan
from refshard.redistribute.steps import Collective
from refshard.redistribute.topology import ALL_TO_ALL_PENALTY, GIB, LAUNCH_MICROSECONDS
from refshard.render.wording import Passage, format_mesh_dims
from refshard.text import counted, format_bytes


def torch_cost(plan: RedistributePlan) -> float:
    """Torch's number for a plan's two ends, in microseconds."""
    return redistribute_cost(
        plan.src,
        plan.dst,
        dtype=plan.dtype,
        topology=plan.topology,
        torch=plan.release.name,
        min_cost=plan.planner == "graph",
    )


def _ring(term: CostTerm) -> tuple[str, int, float]:
    """The collective that torch prices a move as, its hops, and the bytes that go round the ring."""
    before, after, hops, size = term.move.before, term.move.after, term.link.ranks - 1, term.gib * GIB
    if isinstance(before, Partial):
        return ("reduce_scatter", hops, size) if isinstance(after, Shard) else ("all_reduce", 2 * hops, size)
    return ("all_to_all", hops, size) if isinstance(after, Shard) else ("all_gather", hops, size * term.link.ranks)


def _term(plan: RedistributePlan, term: CostTerm) -> str:
    move, link = term.move, term.link
    what = f"{move.before} to {move.after} on {format_mesh_dims(plan.src.mesh, [move.mesh_dim])}"
    if move.before.is_replicate() or math.isinf(term.microseconds):
        return f"{what} {'is free' if move.before.is_replicate() else 'has no price, which counts as infinite'}."
    collective, hops, size = _ring(term)
    penalty = f" + {ALL_TO_ALL_PENALTY:g} µs penalty" if collective == "all_to_all" else ""
    return (
        f"{what}, as {collective}: {LAUNCH_MICROSECONDS:g} µs launch + {counted(hops, 'hop')} × {link.latency:g} µs + "
        f"{hops}/{link.ranks} × {size:,.10g} B at {link.bandwidth:g} GiB/s{penalty} = {term.microseconds:,.3f} µs."
    )


def _links(plan: RedistributePlan) -> str:
    mesh, per_host = plan.src.mesh, plan.topology.devices_per_host
    slow = [dim for dim in range(mesh.ndim) if math.prod(mesh.shape[dim:]) > per_host]
    verdict = f"That is so for {format_mesh_dims(mesh, slow)}." if slow else "None does here."
    return (
        f"A mesh dim gets the slow link when, with all later ones, it outgrows a host of "
        f"{counted(per_host, 'device')}. {verdict}"
    )


def _differences(plan: RedistributePlan, terms: list[CostTerm]) -> Iterator[str]:
    paid = [term for term in terms if not term.move.before.is_replicate()]
    priced = sum(size * hops / term.link.ranks for term in paid for _, hops, size in [_ring(term)])
    most = int(plan.bytes_received.max())
    if math.isclose(priced, most):
        yield f"The price assumes that each rank receives {format_bytes(priced)}, and the busiest rank does."
    else:
        yield f"The price assumes that each rank receives {priced:,.10g} B. The busiest rank receives {most:,} B."
    if not plan.release.cost_follows_plan:
        yield f"Torch {plan.release.name} prices one move for each mesh dim that changes, whatever steps it then takes."
    if plan.padding_bytes.any():
        yield f"It takes every split to be even, and ignores padding: up to {int(plan.padding_bytes.max()):,} B a rank."
    for step in plan.steps:
        where = format_mesh_dims(step.src.mesh, step.mesh_dims)
        if step.collective is Collective.ALL_GATHER and step.before.is_shard() and step.after.is_shard():
            yield f"It has an all-to-all's price on {where}, where a CPU mesh gathers {step.group_size} times as much."
        if len(step.mesh_dims) > 1:
            yield f"It counts {len(step.mesh_dims)} collectives on {where}, which run as one."
        if step.skipped and not step.before.is_replicate():
            yield f"It charges a launch for {where}, which has one rank and is skipped."


def _why_no_terms(plan: RedistributePlan, cost: float) -> str | None:
    if not plan.src.mesh.same_grid(plan.dst.mesh):
        return "Torch has no price for a change of mesh, which counts as infinite."
    if not cost and not plan.bytes_received.any():
        return "It is 0, since nothing is sent."
    if math.isinf(cost) and (plan.src.is_strided or plan.dst.is_strided) and not plan.release.strided_is_shard:
        return "It is infinite for any strided shard, though the redistribute runs. Op strategies therefore avoid it."
    return None


def explain_cost(plan: RedistributePlan) -> list[Passage]:
    cost = torch_cost(plan)
    if reason := _why_no_terms(plan, cost):
        return [Passage("Torch's cost estimate", [reason])]
    terms = cost_terms(
        plan.src, plan.dst, plan.dtype, plan.topology, always_search=plan.planner == "graph", torch=plan.release
    )
    total = [f"In all, {cost:,.3f} µs."] if len(terms) > 1 and math.isfinite(cost) else []
    passages = [Passage("Torch's cost estimate", [*(_term(plan, term) for term in terms), *total, _links(plan)])]
    if plan.follows_torch and math.isfinite(cost):
        passages.append(Passage("The price against what is sent", list(_differences(plan, terms))))
    return passages
