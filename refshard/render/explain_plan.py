"""Why a redistribute takes the steps that it does, and what each one sends."""

from collections.abc import Iterator

import numpy as np

from refshard.layout.placements import AnyShard, Partial, Shard, StridedShard
from refshard.redistribute.plan import RedistributePlan
from refshard.redistribute.steps import Collective, Step
from refshard.redistribute.traffic import buffer_shapes, step_traffic
from refshard.render.explain_cost import explain_cost
from refshard.render.wording import Passage, format_mesh_dims, sentences
from refshard.text import counted, format_bytes, format_ranks, format_shape

_PLANNERS = {
    "greedy": "Torch's greedy planner changes one mesh dim at a time. It undoes shards from the last mesh dim to the "
    "first, then fixes what is left from the first to the last.",
    "graph": "Torch searches for the cheapest route, as it does for a shard order, for strided shards that stand for "
    "one, or on request. A move can undo only the innermost split of a tensor dim, and a new split becomes innermost.",
    "direct": "The direct planner is refshard's, not torch's. It reduces any Partial, then sends each rank exactly "
    "what it lacks.",
}


def _route(plan: RedistributePlan) -> Iterator[str]:
    if not plan.steps:
        yield "Every rank already holds what it should, so there is nothing to do."
        return
    yield _PLANNERS[plan.algorithm]
    if plan.planner != "direct" and not plan.follows_torch:
        yield "Torch's own steps would be wrong here. These are right ones in their place."
    gathers = [step for step in plan.steps if step.collective is Collective.ALL_GATHER]
    if len(gathers) > 1:
        times = "twice" if len(gathers) == 2 else f"{len(gathers)} times"
        where = ", then on ".join(format_mesh_dims(step.src.mesh, step.mesh_dims) for step in gathers)
        yield (
            f"It gathers {times}, on {where}. A gather undoes the split of one mesh dim, "
            "and torch merges gathers only over mesh dims that have been flattened."
        )


def _action(step: Step) -> str:
    before, after, parts = step.before, step.after, step.group_size
    cut = f"keeps its piece of dim {after.dim}" if isinstance(after, AnyShard) else ""
    if step.collective is Collective.EXCHANGE:
        return "Each rank is sent the elements that it lacks, by ranks that hold them. Nothing is padded."
    if step.skipped:
        return "The mesh dim has one rank, so the step is skipped."
    if isinstance(after, Partial) and isinstance(before, AnyShard):
        return "Each rank puts zeros round its shard, so that the sum gives the tensor back. Nothing is sent."
    if step.first_rank_keeps:
        return "The first rank keeps its value and the others take zeros, so integers stay integers. Nothing is sent."
    if isinstance(after, Partial):
        term = f"divides its value by {parts}" if after.reduce_op == "sum" else "takes its value as its term"
        return f"Each rank {term}, so that the {after.reduce_op} gives it back. Nothing is sent."
    if isinstance(before, Partial):
        reduced = f"The {before.reduce_op} of {parts} terms is taken, and each rank gets"
        if step.collective is Collective.REDUCE_SCATTER:
            return f"{reduced} only its piece of it."
        return f"{reduced} all of it{cut and ', then ' + cut}."
    if not isinstance(before, AnyShard):
        return f"Each rank has it all already, and {cut}. Nothing is sent."
    if step.collective is Collective.ALL_TO_ALL:
        return f"Each rank sends each of its {counted(parts - 1, 'peer')} just the part that the peer will keep."
    return sentences(
        f"Each rank gets the {parts} pieces of dim {before.dim}{cut and ', then ' + cut}.",
        "A strided shard's runs are put back in order." if isinstance(before, StridedShard) else "",
        "On a CPU mesh torch does this in place of an all-to-all." if before.is_shard() and after.is_shard() else "",
    )


def _detour(plan: RedistributePlan, index: int) -> str:
    """Why a mesh dim stops at a placement that is not its last."""
    step = plan.steps[index]
    mesh, mesh_dim = step.src.mesh, step.mesh_dims[0] if step.mesh_dims else None
    later = [number for number, step in enumerate(plan.steps, 1) if number > index + 1 and mesh_dim in step.mesh_dims]
    if mesh_dim is None or not later or plan.planner == "direct":
        return ""
    name, target = format_mesh_dims(mesh, [mesh_dim]), plan.dst.placements[mesh_dim]
    detour = f"This is a detour: {name} waits as {step.after} until step {later[0]}"
    if isinstance(target, Shard) and plan.algorithm == "greedy":
        outer = [
            at for at in range(mesh_dim) if (plan.src.placements[at] == target) != (plan.dst.placements[at] == target)
        ]
        if outer:
            return (
                f"{detour}. Its split of dim {target.dim} goes inside that of {format_mesh_dims(mesh, outer)}, which "
                "changes too, and a piece of the wrong outer piece is of no use."
            )
    return f"{detour}, so that the splits can be undone from the inside out and made from the outside in."


def _arithmetic(step: Step, rank: int) -> Iterator[str]:
    if step.collective is Collective.NONE:
        return
    traffic = step_traffic(step)
    if rank >= len(traffic.received):
        return
    received, padding = int(traffic.received[rank]), int(traffic.padding[rank])
    if step.collective is Collective.EXCHANGE or rank in step.unmerged_ranks or not step.src.mesh.on_mesh[rank]:
        yield f"Rank {rank} receives {format_bytes(received)}."
        return
    held, buffer, parts = step.src.local_shape(rank), tuple(buffer_shapes(step)[rank].tolist()), step.group_size
    size = int(np.prod(buffer)) * step.dtype.itemsize
    formula = {
        Collective.ALL_GATHER: f"{parts - 1} × {size:,} B = ",
        Collective.ALL_REDUCE: f"about 2 × {parts - 1}/{parts} × {size:,} B, which is ",
    }.get(step.collective, f"{parts - 1}/{parts} × {size:,} B = ")
    padded = f", padded to {format_shape(buffer)} because a collective needs equal pieces" if buffer != held else ""
    yield (
        f"Rank {rank} hands over its shard of shape {format_shape(held)}{padded}: {size:,} B of {step.dtype.name}. "
        f"It receives {formula}{received:,} B{f', of which {padding:,} B is padding' if padding else ''}."
    )


def _step_passage(plan: RedistributePlan, index: int, rank: int) -> Passage:
    step = plan.steps[index]
    paragraphs = [_action(step), _detour(plan, index)]
    if len(step.mesh_dims) > 1 and step.collective is not Collective.EXCHANGE:
        apart = sorted(step.unmerged_ranks)
        uneven = f"Where the length does not divide evenly they stay apart: {format_ranks(apart)}." if apart else ""
        paragraphs.append(sentences("These mesh dims have been flattened, so torch merges their collectives.", uneven))
    heading = f"Step {index + 1}: {step.action} on {format_mesh_dims(step.src.mesh, step.mesh_dims)}"
    return Passage(f"{heading}, {step.src} to {step.dst}", [*filter(None, paragraphs), *_arithmetic(step, rank)])


def _bound(plan: RedistributePlan, rank: int) -> Passage:
    needed = int(plan.dst.local_numels[rank]) if rank < plan.dst.mesh.world_size else 0
    least, itemsize = int(plan.lower_bound[rank]), plan.dtype.itemsize
    return Passage(
        "The lower bound",
        [
            f"Rank {rank} needs {counted(needed, 'element')} and has the final value of {needed - least // itemsize:,} "
            f"of them. It must receive at least {least // itemsize:,} × {itemsize} B = {least:,} B, "
            f"and does receive {int(plan.bytes_received[rank]):,} B."
        ],
    )


def explain_redistribute(plan: RedistributePlan, only: int | None) -> list[Passage]:
    """The route, each step with one rank's numbers, and the cost. The default rank is the one sent most padding."""
    members = plan.dst.mesh.ranks.ravel()
    rank = int(members[np.argmax(plan.padding_bytes[members])]) if only is None else only
    passages = [Passage("The route", list(_route(plan)))]
    if plan.steps:
        passages += [*(_step_passage(plan, index, rank) for index in range(len(plan.steps))), _bound(plan, rank)]
    return passages + explain_cost(plan)
