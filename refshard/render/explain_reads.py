"""Why a rank makes the reads that it does."""

import math

import numpy as np

from refshard.layout.segments import Segments
from refshard.reads.plan import ReadPlan
from refshard.render.bands import shortened
from refshard.render.wording import Passage, format_holding, format_runs
from refshard.text import counted, format_bytes

_MOST_PARTS = 6


def _chunks(plan: ReadPlan) -> Passage:
    saved = plan.saved
    copies = saved.mesh.size // saved.num_shards
    paragraphs = [f"{saved} on mesh {saved.mesh} cuts the tensor into {counted(saved.num_shards, 'shard')}."]
    if copies > 1:
        paragraphs.append(
            f"Each has {copies} copies, and only one is saved. The lowest rank is named here; torch may pick another."
        )
    paragraphs.append("A rank makes one read for each box where a saved chunk meets its own shard.")
    return Passage("The checkpoint", paragraphs)


def _parts(plan: ReadPlan, rank: int, dim: int) -> tuple[int, str]:
    """Into how many parts the saved chunks cut one dim of a rank's shard, and a sentence on it."""
    segments = Segments(plan.saved.shape[dim], plan.saved.splits[dim], plan.wanted.splits[dim])
    piece = plan.wanted.pieces[rank, dim]
    mine = range(segments.bounds[piece], segments.bounds[piece + 1])
    parts = [
        "..." if at is None else f"{segments.start[at]}:{segments.start[at] + segments.length[at]}"
        for at in shortened(mine, _MOST_PARTS, None)
    ]
    how = "lies in one saved piece" if len(mine) == 1 else f"falls into {len(mine):,} parts: {', '.join(parts)}"
    return len(mine), f"In dim {dim}, {format_runs(plan.wanted, rank, dim)} {how}."


def _rank_passage(plan: ReadPlan, rank: int) -> Passage:
    if plan.wanted.mesh.coordinate(rank) is None or not plan.bytes_needed[rank]:
        return Passage(f"Rank {rank} wants nothing", ["It has no elements to read."])
    parts = [_parts(plan, rank, dim) for dim in range(plan.wanted.ndim)]
    product = " × ".join(str(count) for count, _ in parts) + " = " if len(parts) > 1 else ""
    count = math.prod(count for count, _ in parts)
    needed, fetched = int(plan.bytes_needed[rank]), int(plan.bytes_read[rank])
    waste = (
        f"Torch fetches whole chunks, here {format_bytes(fetched)}: {fetched / needed:.2f} times that."
        if fetched > needed
        else "It uses all of every chunk that it fetches."
    )
    summary = f"That makes {product}{counted(count, 'read')}, of {format_bytes(needed)} in all."
    if empty := int(plan.counts[rank]) - count:
        summary += f" Torch {plan.release.name} adds {counted(empty, 'read')} of length zero, from empty chunks."
    return Passage(
        f"Rank {rank} wants {format_holding(plan.wanted, rank)}", [*(line for _, line in parts), summary, waste]
    )


def explain_reads(plan: ReadPlan, only: int | None) -> list[Passage]:
    """The saved chunks, then the overlap for one rank, or for those with the most and the fewest reads."""
    members = np.flatnonzero(plan.wanted.mesh.on_mesh)
    extremes = {int(members[pick(plan.counts[members])]) for pick in (np.argmax, np.argmin)}
    return [_chunks(plan), *(_rank_passage(plan, rank) for rank in (sorted(extremes) if only is None else [only]))]
