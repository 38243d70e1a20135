"""`refshard reads`: what does each rank read from a checkpoint?"""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from refshard.cli import options, showing
from refshard.cli.output import JsonFlag, print_table
from refshard.cli.rank_report import defects_json, exact_total, mesh_json, print_rank_table, say
from refshard.errors import InputError
from refshard.layout import Layout, Mesh, parse_shape
from refshard.reads import ReadItem, ReadPlan, plan_reads
from refshard.releases import DEFAULT_RELEASE
from refshard.render.plan_views import ReadsView
from refshard.render.wording import describe_reads, format_index
from refshard.text import counted, format_bytes, format_shape

CONTEXT_SETTINGS = options.NEGATIVE_ARGUMENTS
_MOST_READS_IN_TABLE = 32
_MOST_READS_IN_JSON = 100_000
_RULES = "With a path: repeatable, as PATTERN=PLACEMENTS."


def command(
    source: Annotated[
        str,
        typer.Argument(metavar="SHAPE|PATH", help="One tensor's shape, a checkpoint, or a JSON file of shapes."),
    ],
    to_mesh: Annotated[str, typer.Option("--to-mesh", metavar="MESH", help="The mesh that loads.")],
    to: Annotated[list[str], typer.Option("--to", metavar="PLACEMENTS", help=f"The placements wanted. {_RULES}")],
    from_mesh: Annotated[str | None, typer.Option("--from-mesh", metavar="MESH", help="The mesh that saved.")] = None,
    from_: Annotated[
        list[str] | None, typer.Option("--from", metavar="PLACEMENTS", help=f"The placements saved. {_RULES}")
    ] = None,
    from_ranks: Annotated[
        str | None, typer.Option("--from-ranks", metavar="RANKS", help="The ranks of --from-mesh in row-major order.")
    ] = None,
    to_ranks: options.ToRanksOption = None,
    dtype: options.DtypeOption = "float32",
    torch: options.TorchOption = DEFAULT_RELEASE,
    rank: options.RankOption = None,
    local: showing.LocalOption = None,
    element: showing.ElementOption = None,
    explain: showing.ExplainFlag = False,
    svg: showing.SvgOption = None,
    html: showing.HtmlOption = None,
    no_picture: showing.NoPictureFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what each rank reads when a checkpoint is loaded on another mesh.

    Example: refshard reads 13x6 --from-mesh 4 --from 'S(0)' --to-mesh 3 --to 'S(1)'
    """
    if from_mesh is None and from_ranks is not None:
        raise InputError("--from-ranks places ranks on the mesh that saved. Give --from-mesh too.")
    saved_mesh = None if from_mesh is None else options.read_mesh(from_mesh, from_ranks)
    wanted_mesh = options.read_mesh(to_mesh, to_ranks)
    asked = showing.Showing(svg, html, no_picture, explain, element, local, as_json)
    shape = _as_shape(source, says_how_saved=saved_mesh is not None)
    if shape is None:
        from refshard.cli import reads_model

        asked.refuse_for_many_tensors(rank)
        reads_model.report(Path(source), saved_mesh, from_ or [], wanted_mesh, to, dtype, torch, as_json)
        return
    saved, wanted = _one_layout(shape, saved_mesh, from_, "--from"), _one_layout(shape, wanted_mesh, to, "--to")
    plan = plan_reads(saved, wanted, dtype=dtype, torch=torch)
    asked.show(ReadsView(plan, rank), lambda: _print_tables(plan, rank), lambda: _document(plan, rank))


def _print_tables(plan: ReadPlan, rank: int | None) -> None:
    say(describe_reads(plan))
    print()
    _print_totals(plan, rank)
    _print_reads(plan, rank)


def _as_shape(source: str, says_how_saved: bool) -> tuple[int, ...] | None:
    """The shape that `source` spells, or None if it is a path. A checkpoint's folder may be named `1000`."""
    exists = os.path.exists(source)
    if re.search(r"/|\.(json|safetensors)$", source) or (exists and not says_how_saved):
        return None
    try:
        return parse_shape(source)
    except InputError as error:
        if exists:
            return None
        raise InputError(f"{error} No file or folder has that name either.") from None


def _one_layout(shape: tuple[int, ...], mesh: Mesh | None, placements: list[str] | None, flag: str) -> Layout:
    if mesh is None or not placements:
        raise InputError(
            f"a shape does not say how it was saved. Add {flag}-mesh and {flag}, like {flag}-mesh 4 {flag} 'S(0)'."
        )
    if len(placements) > 1:
        raise InputError(
            f"{flag} is given {len(placements)} times, but one tensor has one layout. "
            "Give it once, with commas between mesh dims."
        )
    return Layout(shape, mesh, placements[0])


def _print_totals(plan: ReadPlan, only: int | None) -> None:
    def row(rank: int) -> list[object]:
        shape = format_shape(plan.wanted.local_shape(rank))
        sizes = (format_bytes(int(column[rank])) for column in (plan.bytes_needed, plan.bytes_read))
        return [shape, f"{plan.counts[rank]:,}", *sizes]

    needed, read = exact_total(plan.bytes_needed), exact_total(plan.bytes_read)
    print_rank_table(
        ["shape", "reads", "needed", "fetched"],
        row,
        np.flatnonzero(plan.wanted.mesh.on_mesh) if only is None else np.array([only]),
        notable=[plan.counts, plan.bytes_read],
        right=["reads", "needed", "fetched"],
        total=["", f"{exact_total(plan.counts):,}", format_bytes(needed), format_bytes(read)],
    )
    if read > needed:
        print()
        say(f"Torch fetches whole saved chunks: {read / needed:.2f} times the bytes that are needed.")


def _count(plan: ReadPlan, only: int | None) -> int:
    return exact_total(plan.counts if only is None else plan.counts[only : only + 1])


def _reads(plan: ReadPlan, only: int | None) -> Iterator[tuple[int, int, ReadItem]]:
    """Each read, after the rank that makes it and the rank that saved its chunk."""
    for rank in np.flatnonzero(plan.counts).tolist():
        if only in (None, rank):
            items = plan.for_rank(rank)
            yield from zip(itertools.repeat(rank), plan.writers[items.storage_chunks].tolist(), items)


def _print_reads(plan: ReadPlan, only: int | None) -> None:
    count = _count(plan, only)
    if not count:
        return
    print()
    if count > (_MOST_READS_IN_TABLE if only is None else _MOST_READS_IN_JSON):
        say(f"{counted(count, 'read')} in all." + (" --rank R lists one rank's." if only is None else ""))
        return
    rows = [
        [
            rank,
            f"rank {writer}",
            format_index(read.storage_index.offset or ()),
            format_index(read.storage_offsets),
            format_index(read.dest_offsets),
            format_shape(read.lengths),
        ]
        for rank, writer, read in itertools.islice(_reads(plan, only), _MOST_READS_IN_TABLE)
    ]
    print_table(["rank", "saved by", "chunk at", "from offset", "to offset", "lengths"], rows, right=["rank"])
    if count > len(rows):
        say(f"{len(rows)} of {counted(count, 'read')} shown. --json lists them all.")


def _read_json(rank: int, writer: int, read: ReadItem) -> dict[str, object]:
    return {
        "rank": rank,
        "saved_by": writer,
        "chunk_offsets": read.storage_index.offset,
        "storage_offsets": read.storage_offsets,
        "dest_offsets": read.dest_offsets,
        "lengths": read.lengths,
    }


def _document(plan: ReadPlan, only: int | None) -> dict[str, object]:
    listable = _count(plan, only) <= _MOST_READS_IN_JSON
    return {
        "torch": plan.release.name,
        "shape": plan.saved.shape,
        "dtype": plan.dtype.name,
        "saved": {"mesh": mesh_json(plan.saved.mesh), "placements": str(plan.saved)},
        "wanted": {"mesh": mesh_json(plan.wanted.mesh), "placements": str(plan.wanted)},
        "counts": plan.counts,
        "bytes_needed": plan.bytes_needed,
        "bytes_read": plan.bytes_read,
        "reads": [_read_json(*each) for each in _reads(plan, only)] if listable else None,
        "defects": defects_json(plan.defects),
    }
