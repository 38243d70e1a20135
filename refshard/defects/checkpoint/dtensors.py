"""Saving a DTensor with one layout and loading it into another."""

from refshard.cases.reads import ReadsCase
from refshard.defects.dtensor.strided_shards import LATE_SHARD, has_wrong_strided_boxes
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.symptom import Failure, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.shard_order import encode_order, strided_differs_from_order
from refshard.releases import ALL_RELEASES, until

INVALID_PLAN = "Failed to validate global plan"
BOX_ERRORS = f"{INVALID_PLAN}|exceeds dimension size|mismatch sizes|start out of range"


def _has_holes(layout: Layout) -> bool:
    return layout.is_strided and not layout.is_box.all()


def _is_misdescribed(layout: Layout) -> bool:
    """Torch takes a shard's box from the left-to-right reading of its placements."""
    return not layout.has_default_order and (strided_differs_from_order(layout) or _has_holes(encode_order(layout)))


ENTRIES = (
    Defect(
        id="dcp-save-strided",
        area="reads",
        cause="A strided shard with several runs is saved as one box, so the boxes overlap and the save fails.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern=INVALID_PLAN,
        pinned=ReadsCase(Layout((3,), Mesh(2), "SS(0,2)"), Layout((3,), Mesh(2), "R")),
        predicate=lambda case: _has_holes(case.saved),
    ),
    Defect(
        id="dcp-load-strided",
        area="reads",
        cause="A strided shard with several runs is loaded as one box, and silently gets its neighbours' elements.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the elements of the box that starts at the shard's first index"),
        pinned=ReadsCase(Layout((3,), Mesh(2), "R"), Layout((3,), Mesh(2), "SS(0,2)")),
        predicate=lambda case: _has_holes(case.wanted) and not _has_holes(case.saved),
    ),
    Defect(
        id="dcp-shard-order",
        area="reads",
        cause="At some uneven sizes, FSDP2 over tensor parallelism holds other rows than its chunk metadata says.",
        releases=ALL_RELEASES,
        was_searched_for=True,
        failures=(Failure.WRONG_DATA, Failure.ERROR),
        error_pattern=BOX_ERRORS,
        symptom=as_replayed("each shard filed under, or filled from, the box of the left-to-right split"),
        pinned=ReadsCase(Layout((7,), Mesh(6), "R"), Layout((7,), Mesh((3, 2)), "S(0)[1],S(0)[0]")),
        predicate=lambda case: _is_misdescribed(case.saved) or _is_misdescribed(case.wanted),
    ),
    Defect(
        id="dcp-strided-offsets",
        area="reads",
        cause="Chunks of FSDP2 over tensor parallelism assume an even split, so an uneven one saves or loads wrongly.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/150490",
        failures=(Failure.WRONG_DATA, Failure.ERROR),
        error_pattern=f"{BOX_ERRORS}|{LATE_SHARD}",
        symptom=as_replayed("each shard filed under, or filled from, the box of an even split"),
        pinned=ReadsCase(Layout((6,), Mesh(4), "R"), Layout((6,), Mesh((2, 2)), "S(0)[1],S(0)[0]")),
        predicate=lambda case: has_wrong_strided_boxes(case.saved) or has_wrong_strided_boxes(case.wanted),
    ),
    Defect(
        id="dcp-empty-shard-offset",
        area="reads",
        cause="A nested empty shard can have a real shard's offset. The save keeps only the empty one, and fails.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern=INVALID_PLAN,
        pinned=ReadsCase(Layout((2,), Mesh((2, 2)), "S(0),S(0)"), Layout((2,), Mesh(4), "R")),
        predicate=lambda case: case.saved.hides_a_shard(case.saved.reported_offsets("2.7")),
    ),
)
