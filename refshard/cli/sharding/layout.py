"""`refshard layout`: who holds what?"""

import itertools
import math

import numpy as np

from refshard.cli import options
from refshard.cli.output import JsonFlag
from refshard.cli.sharding import showing
from refshard.cli.sharding.model_input import LayoutFlags, open_model, read_shape
from refshard.cli.sharding.rank_report import defects_json, mesh_json, print_rank_table, say
from refshard.layout import Layout
from refshard.layout.integers import check_byte_count
from refshard.layout.pasted import agreed_dtype
from refshard.layout.segments import Segments
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.render.views import LayoutView
from refshard.render.wording import describe_layout, format_holding, format_index
from refshard.text import format_bytes, format_shape

CONTEXT_SETTINGS = options.NEGATIVE_ARGUMENTS
_MOST_DISTINCT_RUNS, _MOST_RUNS_IN_JSON = 1_100_000, 5_000_000


def command(
    source: options.SourceArgument,
    placements: options.PlacementsOption,
    mesh: options.OptionalMeshOption = None,
    keys: options.KeysOption = None,
    ranks: options.RanksOption = None,
    flatten: options.FlattenOption = None,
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
    """Show which elements each rank holds, or how much of a whole model.

    Example: refshard layout 13x6 --mesh dp=2,tp=2 --placements 'SS(0,2),S(0)'
    """
    side = LayoutFlags("--placements", "--mesh", placements, mesh, ranks, flatten)
    asked = showing.Showing(svg, html, no_picture, explain, element, local, as_json)
    if (shape := read_shape(source, keys)) is None:
        from refshard.cli.sharding import layout_model

        asked.refuse_for_many_tensors()
        model = open_model(source, keys, dtype)
        layout_model.report(model, side.rules(model), torch, rank, as_json)
        return
    layout = side.one_layout(shape)
    view = LayoutView(layout, rank, agreed_dtype(dtype, layout), get_release(torch).name)
    check_byte_count(int(layout.local_numels.max()) * view.dtype.itemsize)
    asked.show(view, lambda: _print_shards(view), lambda: _document(view))


def _print_shards(view: LayoutView) -> None:
    layout, dtype, offsets = view.layout, view.dtype, view.layout.reported_offsets(view.torch)

    def row(rank: int) -> list[object]:
        coordinate = layout.mesh.coordinate(rank)
        if coordinate is None:
            return ["off the mesh", "0", "", "0 B", "nothing"]
        return [
            format_index(coordinate),
            format_shape(layout.local_shape(rank)),
            format_index(offsets[rank].tolist()),
            format_bytes(int(layout.local_numels[rank]) * dtype.itemsize),
            format_holding(layout, rank),
        ]

    say(describe_layout(layout, dtype))
    print()
    ranks = np.flatnonzero(layout.mesh.on_mesh) if view.rank is None else np.array([view.rank])
    headers = ["coordinate", "shape", "offset", "size", "holds"]
    print_rank_table(headers, row, ranks, notable=[layout.local_numels], right=["size"])


def _runs_json(layout: Layout) -> list[object] | None:
    """For each rank and tensor dim, the `[start, stop]` of each run. Ranks with one piece share one list."""
    cuts = [math.prod(split.blocks * split.parts for split in chain) for chain in layout.splits]
    if sum(map(min, cuts, layout.shape)) > _MOST_DISTINCT_RUNS:
        return None
    tables = [Segments(length, (), chain) for length, chain in zip(layout.shape, layout.splits)]
    listed = sum(int(np.diff(table.bounds)[pieces].sum()) for table, pieces in zip(tables, layout.pieces.T))
    if listed > _MOST_RUNS_IN_JSON:
        return None
    columns = []
    for table, pieces in zip(tables, layout.pieces.T):
        runs, bounds = np.stack([table.start, table.start + table.length], axis=1).tolist(), table.bounds.tolist()
        by_piece = [runs[start:stop] for start, stop in itertools.pairwise(bounds)]
        columns.append([by_piece[piece] for piece in pieces.tolist()])
    return [runs if held else None for held, *runs in zip(layout.mesh.on_mesh.tolist(), *columns)]


def _document(view: LayoutView) -> dict[str, object]:
    layout, dtype = view.layout, view.dtype
    return {
        "torch": view.torch,
        "shape": layout.shape,
        "dtype": dtype.name,
        "mesh": mesh_json(layout.mesh),
        "placements": str(layout),
        "shard_order": layout.shard_order,
        "local_shapes": layout.local_shapes,
        "offsets": layout.reported_offsets(view.torch),
        "bytes": layout.local_numels * dtype.itemsize,
        "is_box": layout.is_box,
        "runs": _runs_json(layout),
        "defects": defects_json(view.defects),
    }
