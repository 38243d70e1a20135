"""Why each rank holds what it does, in the user's own numbers."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from refshard.layout.layout import Layout
from refshard.layout.shard_order import decode_order, encode_order, strided_differs_from_order
from refshard.layout.splits import Split, chunk_length, piece_length, piece_lengths
from refshard.render.wording import Passage, count_along, format_holding, format_index, format_mesh_dims
from refshard.text import counted, format_ranks, format_shape

_MOST_LISTED = 8
_MOST_CASES = 4


def _pieces(length: int, parts: int) -> list[tuple[int, int]]:
    """The lengths of the full, short and empty pieces, each with how many there are."""
    chunk = chunk_length(length, parts)
    full, rest = divmod(length, chunk) if chunk else (0, 0)
    kinds = [(chunk, full), (rest, int(rest > 0)), (0, parts - full - (rest > 0))]
    return [(size, count) for size, count in kinds if count]


def _listed(kinds: Sequence[tuple[int, int]], separator: str = ", ") -> str:
    if sum(count for _, count in kinds) <= _MOST_LISTED:
        return separator.join(str(size) for size, count in kinds for _ in range(count))
    return separator.join(f"{count} of {size}" for size, count in kinds)


def _ceiling(length: int, parts: int) -> str:
    division = f"ceil({length}/{parts})" if length % parts else f"{length}/{parts}"
    return f"{division} = {chunk_length(length, parts)}"


def _cut(layout: Layout, dim: int, split: Split, length: int) -> str:
    name, whole = format_mesh_dims(layout.mesh, [split.mesh_dim]), count_along(layout.ndim, dim, length)
    if split.blocks == 1:
        return (
            f"{whole} over the {counted(split.parts, 'rank')} of {name}: a full piece is "
            f"{_ceiling(length, split.parts)}, so the pieces are {_listed(_pieces(length, split.parts))}."
        )
    blocks = _pieces(length, split.blocks)
    cuts = "; ".join(f"{size} = {_listed(_pieces(size, split.parts), ' + ')}" for size, _ in blocks if size)
    totals = split.size(length, np.arange(split.parts)).tolist()
    kinds = [(total, len(list(same))) for total, same in itertools.groupby(totals)]
    return (
        f"{whole} in {split.blocks} blocks: a full block is {_ceiling(length, split.blocks)}, so the blocks are "
        f"{_listed(blocks)}. Each is cut over the {counted(split.parts, 'rank')} of {name} ({cuts or 'all empty'}), "
        f"and a rank joins its piece of every block, which makes {_listed(kinds)}."
    )


def _dim_passage(layout: Layout, dim: int) -> Passage:
    length, chain = layout.shape[dim], layout.splits[dim]
    paragraphs = []
    for depth, split in enumerate(chain):
        lengths = np.unique(piece_lengths(length, chain[:depth]))[::-1].tolist()
        cuts = [_cut(layout, dim, split, length) for length in lengths[:_MOST_CASES] if length or not depth]
        cuts += ["And so on for the shorter ones."] if len(lengths) > _MOST_CASES else []
        paragraphs.append(" ".join(["Each of those is cut again.", *cuts] if depth else cuts))
    if len(chain) > 1 and not layout.is_strided:
        nested = piece_lengths(length, chain)
        if (nested != piece_length(length, len(nested), np.arange(len(nested)))).any():
            flat = _listed(_pieces(length, len(nested)))
            paragraphs.append(f"One flat split over {len(nested)} ranks would differ: {flat}.")
    order = ", then ".join(format_mesh_dims(layout.mesh, [split.mesh_dim]) for split in chain)
    return Passage(f"Dim {dim} is split by {order}", paragraphs)


def _piece_taken(layout: Layout, dim: int, split: Split, length: int, at: int) -> str:
    name, size = format_mesh_dims(layout.mesh, [split.mesh_dim]), split.size(length, at)
    has = count_along(layout.ndim, dim, size) if size else "none"
    if split.blocks > 1:
        taken = [(piece_length(block, split.parts, at), count) for block, count in _pieces(length, split.blocks)]
        return f"On {name} it takes piece {at} of each block, {_listed(taken, ' + ')}, so it has {has}."
    chunk = chunk_length(length, split.parts)
    start = f"On {name} it takes piece {at} of a length of {length}, which starts at {at} × {chunk} = {at * chunk}"
    if size == chunk and size:
        return f"{start} and is full, so it has {has}."
    return (
        f"{start}. That leaves {length} - {at * chunk} = {has}."
        if size
        else f"{start}. Nothing is left, so it has none."
    )


def _rank_passage(layout: Layout, rank: int, torch: str) -> Passage:
    coordinate = layout.mesh.coordinate(rank)
    if coordinate is None:
        return Passage(f"Rank {rank} is off the mesh", ["It holds nothing, and torch reports the shape (0,)."])
    paragraphs = []
    for dim, (length, chain) in enumerate(zip(layout.shape, layout.splits)):
        steps = []
        for split in chain:
            steps.append(_piece_taken(layout, dim, split, length, coordinate[split.mesh_dim]))
            length = split.size(length, coordinate[split.mesh_dim])
        if chain and not length:
            steps.append(f"Torch {torch} reports its offset as {layout.reported_offsets(torch)[rank, dim]}.")
        paragraphs += [" ".join([f"Dim {dim}:", *steps])] if chain else []
    paragraphs.append(f"It holds {format_holding(layout, rank)}, in shape {format_shape(layout.local_shape(rank))}.")
    return Passage(f"Rank {rank}, at coordinate {format_index(coordinate)}", paragraphs)


def _telling_ranks(layout: Layout) -> list[int]:
    """The first rank with the largest shard, with the smallest that is not empty, and with an empty one."""
    members = np.flatnonzero(layout.mesh.on_mesh)
    sizes, first = np.unique(layout.local_numels[members], return_index=True)
    return sorted({*members[first[sizes > 0][:1]].tolist(), *members[first[[0, -1]]].tolist()})


def _remarks(layout: Layout) -> Iterator[str]:
    mesh = layout.mesh
    if copies := [dim for dim in layout.replica_dims if mesh.shape[dim] > 1]:
        count = math.prod(mesh.shape[dim] for dim in copies)
        yield f"Ranks that differ only along {format_mesh_dims(mesh, copies)} hold the same values: {count} copies."
    for dim, op in layout.partials.items():
        yield (
            f"Along {format_mesh_dims(mesh, [dim])} each of {counted(mesh.shape[dim], 'rank')} holds a term. "
            f"The tensor's value is their {op}, which no rank has until a redistribute reduces it."
        )
    if not layout.is_box.all():
        yield (
            f"On {format_ranks(np.flatnonzero(~layout.is_box))} the shard is not one box. "
            "Torch's offset for it is only its first index."
        )
    ordered = decode_order(layout)
    if layout.is_strided and ordered:
        yield f"Torch also reads these placements as the shard order {ordered}."
    elif not layout.is_strided and not layout.has_default_order:
        yield f"Torch stores this shard order as the placements {encode_order(layout)}."
    if strided_differs_from_order(layout):
        yield "At this size, that order and those placements read left to right give some ranks different elements."


def explain_layout(layout: Layout, only: int | None, torch: str) -> list[Passage]:
    """The splits of each dim, then the arithmetic for one rank or for each kind of rank."""
    passages = [_dim_passage(layout, dim) for dim, chain in enumerate(layout.splits) if chain]
    passages += [_rank_passage(layout, rank, torch) for rank in (_telling_ranks(layout) if only is None else [only])]
    remarks = list(_remarks(layout))
    return passages + ([Passage("Across ranks", remarks)] if remarks else [])
