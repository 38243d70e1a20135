"""Strided shards, and the shard orders that they encode."""

import math

import numpy as np

from refshard.cases.layouts import Flaw, LayoutCase, RedistributeCase
from refshard.defects.dtensor.common import LENGTH_ERRORS, WRONG_LENGTHS, pinned_redistribute
from refshard.defects.entry import Defect, Reach
from refshard.defects.symptom import Failure, as_replayed
from refshard.dtypes import IntArray
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import as_plain
from refshard.layout.shard_order import decode_order, encode_order, strided_differs_from_order, uneven_strided_cuts
from refshard.layout.splits import piece_lengths
from refshard.releases import ALL_RELEASES, since, until

_UNEVEN = "_StridedShard (currently only allows|requires) even sharding"
LATE_SHARD = "does not allow Shard\\(\\) to appear after the strided part"


def _is_undecodable(case: RedistributeCase) -> bool:
    return decode_order(case.src) is None or decode_order(case.dst) is None


def scatters_unequal_strided_pieces(case: LayoutCase) -> bool:
    layout = encode_order(case.layout)
    strided = {mesh_dim for mesh_dim, placement in enumerate(layout.placements) if not placement.is_shard()}
    for length, chain in zip(layout.shape, layout.splits):
        for depth, split in enumerate(chain):
            pieces = piece_lengths(length, chain[: depth + 1]).reshape(-1, split.parts)
            if case.scatter and split.mesh_dim in strided and (pieces != pieces[:, :1]).any():
                return True
    return False


def evenly_split_boxes(encoded: Layout) -> tuple[IntArray, IntArray]:
    """Beside a strided shard, torch 2.7 cuts plain pieces, and takes offsets to be their length times their number."""
    mesh = encoded.mesh
    shapes = Layout(encoded.shape, mesh, map(as_plain, encoded.placements)).local_shapes
    numbers = np.zeros_like(shapes)
    for dim, chain in enumerate(encoded.splits):
        pieces = math.prod(split.parts for split in chain)
        for split in chain:
            is_strided = not encoded.placements[split.mesh_dim].is_shard()
            pieces = pieces if is_strided else pieces // split.parts
            step = pieces // (split.blocks * split.parts) if is_strided else pieces
            numbers[:, dim] += step * mesh.by_rank(mesh.axis(split.mesh_dim))
    return shapes * numbers, shapes


def has_wrong_strided_boxes(layout: Layout) -> bool:
    """Whether torch 2.7 gives other boxes than the layout's, or fails on a strided shard that two splits follow."""
    encoded = encode_order(layout)
    if not encoded.is_strided:
        return False
    if any(not encoded.placements[split.mesh_dim].is_shard() for chain in encoded.splits for split in chain[:-2]):
        return True
    return not all(
        map(np.array_equal, evenly_split_boxes(encoded), (layout.reported_offsets("2.7"), layout.local_shapes))
    )


def _cuts_unevenly_on_some_ranks(case: LayoutCase) -> bool:
    first = next(uneven_strided_cuts(case.layout), None)
    return first is not None and not first.everywhere


ENTRIES = (
    Defect(
        id="shard-order-offsets",
        area="layout",
        cause="Offsets and distribute_tensor read a shard order's strided placements left to right, not as the order.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA, Failure.WRONG_METADATA),
        symptom=as_replayed("the boxes and shards of the left-to-right split"),
        pinned=LayoutCase(Layout((7,), Mesh((3, 2)), "S(0)[1],S(0)[0]")),
        predicate=lambda case: not case.layout.has_default_order and strided_differs_from_order(case.layout),
    ),
    Defect(
        id="strided-offsets",
        area="layout",
        cause="Beside a strided shard, shapes and offsets assume an even two-level split, and are otherwise wrong.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_METADATA, Failure.ERROR),
        error_pattern=LATE_SHARD,
        symptom=as_replayed("the lengths of a plain split, and offsets that are multiples of them"),
        pinned=LayoutCase(Layout((4,), Mesh(2), "SS(0,2)")),
        predicate=lambda case: has_wrong_strided_boxes(case.layout),
    ),
    Defect(
        id="strided-uneven-scatter",
        area="layout",
        cause="distribute_tensor does not pad unequal strided pieces, and fails a bare assertion.",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern=r"in _shard_tensor\n.*\n(.*\^\n)?AssertionError",
        pinned=LayoutCase(Layout((1,), Mesh(2), "SS(0,2)"), scatter=True),
        predicate=scatters_unequal_strided_pieces,
    ),
    Defect(
        id="strided-uneven-distribute",
        area="layout",
        cause="In distribute_tensor, only the ranks whose strided shard divides unevenly fail; the rest go on or wait.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern=_UNEVEN,
        pinned=LayoutCase(Layout((7,), Mesh((2, 2)), "S(0),SS(0,2)")),
        predicate=_cuts_unevenly_on_some_ranks,
    ),
    Defect(
        id="strided-read-as-order",
        area="redistribute",
        cause="redistribute reads strided placements as a shard order, which owns other indices at this uneven size.",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        failures=WRONG_LENGTHS,
        error_pattern=LENGTH_ERRORS,
        symptom=as_replayed("the result of steps that take the shards for those of the shard order"),
        pinned=pinned_redistribute((7,), Mesh((3, 2)), "R,R", "SS(0,2),S(0)"),
        predicate=lambda case: Flaw.OWNERSHIP in case.flaws and not _is_undecodable(case),
    ),
    Defect(
        id="strided-greedy-plan",
        area="redistribute",
        cause="Strided placements that encode no shard order go to the greedy planner, which overlooks their splits.",
        releases=since("2.13"),
        reach=Reach.PRIVATE,
        failures=WRONG_LENGTHS,
        error_pattern=LENGTH_ERRORS,
        symptom=as_replayed("the result of steps that pad, gather and trim as if no strided shard had cut the dim"),
        pinned=pinned_redistribute((4,), Mesh((2, 2)), "SS(0,2),R", "R,S(0)"),
        predicate=lambda case: Flaw.OWNERSHIP in case.flaws and _is_undecodable(case),
    ),
    Defect(
        id="strided-equals-shard",
        area="redistribute",
        cause="A strided shard equals a plain one and moves like one, so only steps to and from R heed its stride.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(*WRONG_LENGTHS, Failure.NO_REFUSAL),
        error_pattern=f"{LENGTH_ERRORS}|{_UNEVEN}|assert new_local_tensor is not None",
        symptom=as_replayed("the result of steps that move a strided shard as a plain one"),
        pinned=pinned_redistribute((4,), Mesh(2), "SS(0,2)", "S(0)"),
        predicate=lambda case: Flaw.OWNERSHIP in case.flaws,
    ),
    Defect(
        id="strided-uneven-redistribute",
        area="redistribute",
        cause="Each rank checks alone that a strided shard divides evenly, so some fail and the rest go on or wait.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern=_UNEVEN,
        pinned=pinned_redistribute((7,), Mesh((2, 2)), "S(0),R", "S(0),SS(0,2)"),
        predicate=lambda case: Flaw.STRIDED_UNEVEN_ON_SOME in case.flaws,
    ),
    Defect(
        id="strided-gather-after-trim",
        area="redistribute",
        cause="A strided gather needs contiguous input, and fails a bare assertion after an uneven dim was trimmed.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern=r"assert self\.is_contiguous",
        pinned=pinned_redistribute((4, 1), Mesh((2, 2)), "SS(0,2),S(1)", "R,R"),
        predicate=lambda case: Flaw.STRIDED_AFTER_TRIM in case.flaws,
    ),
)
