"""`refshard reads`: what does each rank read from a checkpoint?"""

import itertools
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import typer

from refshard.cli import options
from refshard.cli.output import JsonFlag, print_table
from refshard.cli.sharding import showing
from refshard.cli.sharding.model_input import LayoutFlags, read_shape
from refshard.cli.sharding.rank_report import defects_json, exact_total, mesh_json, print_rank_table, say
from refshard.reads import ReadItem, ReadPlan, plan_reads
from refshard.releases import DEFAULT_RELEASE
from refshard.render.plan_views import ReadsView
from refshard.render.wording import describe_reads, format_index
from refshard.text import counted, format_bytes, format_shape

CONTEXT_SETTINGS = options.NEGATIVE_ARGUMENTS
_MOST_READS_IN_TABLE = 32
_MOST_READS_IN_JSON = 100_000


def command(
    source: options.SourceArgument,
    to: options.ToOption,
    to_mesh: options.ToMeshOption = None,
    from_mesh: Annotated[str | None, typer.Option("--from-mesh", metavar="MESH", help="The mesh that saved.")] = None,
    from_: options.OptionalFromOption = None,
    from_ranks: Annotated[
        str | None, typer.Option("--from-ranks", metavar="RANKS", help="The ranks of --from-mesh in row-major order.")
    ] = None,
    to_ranks: options.ToRanksOption = None,
    keys: options.KeysOption = None,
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
    saved, wanted = (
        LayoutFlags("--from", "--from-mesh", from_, from_mesh, from_ranks),
        LayoutFlags("--to", "--to-mesh", to, to_mesh, to_ranks),
    )
    asked = showing.Showing(svg, html, no_picture, explain, element, local, as_json)
    if (shape := read_shape(source, keys, prefer_path=from_mesh is None)) is None:
        from refshard.cli.sharding import reads_model

        asked.refuse_for_many_tensors(rank)
        reads_model.report(source, keys, saved, wanted, dtype, torch, as_json)
        return
    plan = plan_reads(saved.one_layout(shape), wanted.one_layout(shape), dtype=dtype, torch=torch)
    asked.show(ReadsView(plan, rank), lambda: _print_tables(plan, rank), lambda: _document(plan, rank))


def _print_tables(plan: ReadPlan, rank: int | None) -> None:
    say(describe_reads(plan))
    print()
    _print_totals(plan, rank)
    _print_reads(plan, rank)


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
        "reads": [_read_json(*read) for read in _reads(plan, only)] if listable else None,
        "defects": defects_json(plan.defects),
    }
