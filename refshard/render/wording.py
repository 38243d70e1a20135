"""The short phrases that tables, pictures and explanations share."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from refshard.defects import Defect
from refshard.dtypes import DType, IntArray
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.render.bands import BandKind, held_bands
from refshard.text import counted, format_shape, printable

if TYPE_CHECKING:
    from refshard.reads.plan import ReadPlan
    from refshard.redistribute.plan import RedistributePlan

_MOST_LISTED = 4


class Passage(NamedTuple):
    """One part of an explanation."""

    heading: str
    paragraphs: Sequence[str]


def format_passages(passages: Iterable[Passage], width: int) -> str:
    """Each heading, with its paragraphs wrapped and indented under it."""

    def filled(text: str, first: str, later: str) -> str:
        # A number stays on one line with its unit. `printable` has left no NUL to confuse with these.
        tied = re.sub(r"(?<=\d) (?=(?:.i)?B\b|µs)", "\0", printable(text))
        lines = textwrap.fill(
            tied, width, initial_indent=first, subsequent_indent=later, break_on_hyphens=False, break_long_words=False
        )
        return lines.replace("\0", " ")

    return "\n\n".join(
        "\n".join([filled(heading, "", ""), *(filled(paragraph, "- ", "  ") for paragraph in paragraphs)])
        for heading, paragraphs in passages
    )


def defect_warnings(defects: Iterable[Defect], release: str) -> list[Passage]:
    """Where real torch goes wrong on this very case."""
    return [
        Passage(
            f"Warning: torch {release} has a known defect here ({defect.id})",
            [defect.cause, *([defect.upstream] if defect.upstream else [])],
        )
        for defect in defects
    ]


def sentences(*parts: str) -> str:
    """The parts that are not empty, as one paragraph."""
    return " ".join(filter(None, parts))


def some_of(ranks: Sequence[int] | IntArray, most: int) -> list[int]:
    """All of a few ranks, or else the first ones and the last, which has the short shard."""
    return [int(rank) for rank in (ranks if len(ranks) <= most else [*ranks[: most - 1], ranks[-1]])]


def ranks_on(*meshes: Mesh) -> IntArray:
    """The ranks that are on any of these meshes, in order."""
    return np.flatnonzero(np.bincount(np.concatenate([mesh.ranks.ravel() for mesh in meshes])))


def how_many_shown(ranks: Sequence[int], count: int) -> str:
    """A sentence for a caption, where some of `count` ranks are left out."""
    return f"Showing {len(ranks)} of {count:,} ranks." if len(ranks) < count else ""


def format_index(index: Iterable[int]) -> str:
    """An index or coordinate as the command line takes it: `4,2`."""
    return ",".join(map(str, index)) or "()"


def format_sizes(shape: Sequence[int]) -> str:
    """A shape where a bare number would not look like one: `4x6`, `size 4`, `0-d`."""
    return format_shape(shape) if len(shape) > 1 else f"size {shape[0]}" if shape else "0-d"


def format_mesh_dims(mesh: Mesh, dims: Sequence[int]) -> str:
    """`tp`, `dp and tp`, or `mesh dim 1` where the mesh has no names."""
    names = " and ".join(map(mesh.dim_name, dims))
    if not dims:
        return "the mesh"
    return names if mesh.names else f"mesh {'dims' if len(dims) > 1 else 'dim'} {names}"


def count_along(ndim: int, dim: int, count: int) -> str:
    """A length along one tensor dim: `5 rows`, `1 column`."""
    if ndim > 2:
        return counted(count, "index", "indices")
    return counted(count, "element" if ndim == 1 else ("row", "column")[dim])


def format_runs(layout: Layout, rank: int, dim: int) -> str:
    """One dim of what a rank holds, as slices: `0:3`, or `0:2+4:6` for a strided shard."""
    bands = held_bands(layout, rank, dim, _MOST_LISTED)
    return "+".join("..." if band.kind is BandKind.GAP else f"{band.start}:{band.stop}" for band in bands)


def format_holding(layout: Layout, rank: int) -> str:
    """What a rank of the mesh holds: `[0:3, 0:6]`."""
    if 0 in layout.local_shape(rank):
        return "nothing"
    slices = f"[{', '.join(format_runs(layout, rank, dim) for dim in range(layout.ndim))}]"
    held = slices if layout.ndim else "the value"
    return f"a term of {held}" if layout.partials else held


def _describe_tensor(shape: tuple[int, ...], dtype: DType | None) -> str:
    sizes = f"{shape[0]}-element" if len(shape) == 1 else format_sizes(shape)
    return f"{sizes} {dtype.name if dtype else 'tensor'}"


def describe_layout(layout: Layout, dtype: DType | None = None) -> str:
    """`13x6 float32 as S(0),R on mesh dp=2,tp=2`."""
    return f"{_describe_tensor(layout.shape, dtype)} as {layout} on mesh {layout.mesh}"


def describe_redistribute(plan: "RedistributePlan") -> str:
    """`13x6 float32 from S(0) to S(1) on mesh 4 (cpu, greedy planner)`."""
    meshes = plan.src.mesh if plan.src.mesh == plan.dst.mesh else f"{plan.src.mesh} to mesh {plan.dst.mesh}"
    return (
        f"{_describe_tensor(plan.src.shape, plan.dtype)} from {plan.src} to {plan.dst} on mesh {meshes} "
        f"({plan.topology.device_type}, {plan.algorithm} planner)"
    )


def describe_reads(plan: "ReadPlan") -> str:
    """`13x6 float32 saved as S(0) on mesh 4, loaded as S(1) on mesh 3`."""
    return (
        f"{_describe_tensor(plan.saved.shape, plan.dtype)} saved as {plan.saved} on mesh {plan.saved.mesh}, "
        f"loaded as {plan.wanted} on mesh {plan.wanted.mesh}"
    )
