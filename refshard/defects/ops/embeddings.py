"""Lookups in a table that is cut by rows. Each rank masks the ids that lie outside its rows."""

import itertools
from collections.abc import Iterator

from refshard.cases.op_names import Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import Defect
from refshard.defects.symptom import Failure
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE, Placement, Shard
from refshard.layout.splits import piece_count
from refshard.releases import ALL_RELEASES


def _lookup(mesh: Mesh, rows: int, table: str, ids: str) -> OpCase:
    return OpCase(Op.EMBEDDING, (Layout((rows, 4), mesh, table), Layout((4,), mesh, ids)))


def _is_ready(layouts: tuple[Layout, ...]) -> bool:
    """Whether one of torch's strategies takes the table and the ids as they are."""
    clashes = any(
        all(not placement.is_replicate() for placement in pair)
        for pair in zip(*(layout.placements for layout in layouts))
    )
    too_short = any(
        length < piece_count(chain) for layout in layouts for length, chain in zip(layout.shape, layout.splits)
    )
    return not (clashes or too_short or layouts[0].partials)


def _row_cuts(case: OpCase) -> Iterator[Layout]:
    """The ways in which the rows may be cut for the lookup. An operand that must move anyway can be cut afresh."""
    if case.op != Op.EMBEDDING or len(case.inputs) != 2:
        return
    table, ids = case.inputs
    choices: list[tuple[Placement, ...]] = [
        (Shard(0),) if placement.is_shard(0) else (REPLICATE,) for placement in table.placements
    ]
    if not _is_ready(case.inputs):
        # A new cut into one piece saves nothing, so no strategy makes it.
        worthwhile = [size > 1 or placement.is_shard(0) for size, placement in zip(table.mesh.shape, table.placements)]
        choices = [
            (REPLICATE, Shard(0)) if placement.is_replicate() and is_worthwhile else (REPLICATE,)
            for placement, is_worthwhile in zip(ids.placements, worthwhile)
        ]
    for placements in itertools.product(*choices):
        cut = Layout(table.shape[:1], table.mesh, placements)
        if cut.splits[0] and piece_count(cut.splits[0]) <= table.shape[0]:
            yield cut


def _gathers_ids_after_masking(case: OpCase) -> bool:
    return any(_row_cuts(case)) and any(case.inputs[1].splits) and not _is_ready(case.inputs)


ENTRIES = (
    Defect(
        id="embedding-without-rows",
        area="ops",
        cause="embedding sends masked ids to local row 0, and so raises on a rank that has no rows of the table.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern="self indexing axis dim should be positive",
        pinned=_lookup(Mesh(4), 5, "S(0)", "R"),
        predicate=lambda case: any(not cut.local_numels[cut.mesh.on_mesh].all() for cut in _row_cuts(case)),
    ),
    Defect(
        id="embedding-masks-twice",
        area="ops",
        cause="When two mesh dims cut a table's rows, embedding keeps both their masks in one "
        "buffer, and they conflict.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern="MaskBuffer has been materialized with conflicting data",
        pinned=_lookup(Mesh((2, 2)), 4, "S(0),S(0)", "R,R"),
        predicate=lambda case: any(len(cut.splits[0]) > 1 and cut.num_shards > 1 for cut in _row_cuts(case)),
    ),
    Defect(
        id="embedding-masks-too-early",
        area="ops",
        cause="embedding makes its mask from a shard of the ids, and then gathers them on another mesh dim.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern="The shape of the mask",
        pinned=_lookup(Mesh((2, 2)), 4, "S(1),S(0)", "S(0),R"),
        predicate=_gathers_ids_after_masking,
    ),
)
