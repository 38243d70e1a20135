"""The short phrases that tables, pictures and explanations share."""

import bisect
from collections.abc import Iterable, Sequence

from refshard.dtypes import DType
from refshard.layout.layout import Layout
from refshard.layout.splits import to_global
from refshard.reads.plan import ReadPlan
from refshard.text import format_shape

_MOST_LISTED = 4


def format_index(index: Iterable[int]) -> str:
    """An index or coordinate as the command line takes it: `4,2`."""
    return ",".join(map(str, index)) or "()"


def format_ranks(ranks: Sequence[int], most: int = _MOST_LISTED) -> str:
    """`rank 3`, `ranks 0, 2`, or `ranks 0, 8, ..., 1016 (128)`."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) <= most:
        return f"ranks {', '.join(map(str, ranks))}"
    return f"ranks {ranks[0]}, {ranks[1]}, ..., {ranks[-1]} ({len(ranks):,})"


def format_runs(layout: Layout, rank: int, dim: int) -> str:
    """One dim of what a rank holds, as slices: `0:3`, or `0:2+4:6` for a strided shard. Many runs are cut short."""
    coordinate, count = layout.mesh.coordinate(rank) or (), layout.local_shape(rank)[dim]
    length, chain = layout.shape[dim], layout.splits[dim]
    if not count:
        return f"{length}:{length}"

    def at(local: int) -> int:
        return int(to_global(length, chain, coordinate, local))

    runs, start = [], 0
    while start < count and len(runs) < _MOST_LISTED - 1:
        # Indices ascend, so a run ends where they first get ahead of the local index.
        size = bisect.bisect_right(range(start, count), at(start) - start, key=lambda local: at(local) - local)
        runs.append(f"{at(start)}:{at(start) + size}")
        start += size
    return "+".join(runs) + ("+..." if start < count else "")


def format_holding(layout: Layout, rank: int) -> str:
    """What a rank of the mesh holds: `[0:3, 0:6]`."""
    if not layout.local_numels[rank]:
        return "nothing"
    slices = f"[{', '.join(format_runs(layout, rank, dim) for dim in range(layout.ndim))}]"
    held = slices if layout.ndim else "the value"
    return f"a term of {held}" if layout.partials else held


def describe_tensor(shape: Iterable[int], dtype: DType | None) -> str:
    """`13x6 float32`."""
    sizes = tuple(shape)
    return f"{format_shape(sizes) if sizes else '0-d'} {dtype.name if dtype else 'tensor'}"


def describe_layout(layout: Layout, dtype: DType | None = None) -> str:
    """`13x6 float32 as S(0),R on mesh dp=2,tp=2`."""
    return f"{describe_tensor(layout.shape, dtype)} as {layout} on mesh {layout.mesh}"


def describe_reads(plan: ReadPlan) -> str:
    """`13x6 float32 saved as S(0) on mesh 4, loaded as S(1) on mesh 3`."""
    return (
        f"{describe_tensor(plan.saved.shape, plan.dtype)} saved as {plan.saved} on mesh {plan.saved.mesh}, "
        f"loaded as {plan.wanted} on mesh {plan.wanted.mesh}"
    )
