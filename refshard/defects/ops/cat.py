"""Concatenating Partials."""

from refshard.cases.op_names import Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.ops.common import partial_meets_unlike, pinned_op
from refshard.defects.symptom import Failure, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import Replicate
from refshard.releases import until


def _follows_a_partial_after_a_clash(case: OpCase) -> bool:
    """Two unlike Partials on a mesh dim settle on Replicate, which then gives way to any later Partial."""
    columns = zip(*(layout.placements for layout in case.inputs))
    partials = ([placement for placement in column if placement.is_partial()] for column in columns)
    return any(len(partial) > 2 and len(set(partial)) > 1 for partial in partials)


def _each_partial_faces_a_shard(case: OpCase) -> bool:
    sharded = {split.mesh_dim for operand in case.inputs for chain in operand.splits for split in chain}
    return case.op == Op.CAT and all(sharded & operand.partials.keys() for operand in case.inputs)


def _no_operand_can_be_followed(case: OpCase) -> bool:
    """Whether each has a Partial on a mesh dim where another has a shard, or a Partial of another kind."""
    columns = zip(*(layout.placements for layout in case.inputs))
    clashing = {mesh_dim for mesh_dim, column in enumerate(columns) if len(set(column) - {Replicate()}) > 1}
    return case.op == Op.CAT and all(clashing & operand.partials.keys() for operand in case.inputs)


def _asks_a_replica_for_another_partial(case: OpCase) -> bool:
    others = [mesh_dim for operand in case.inputs for mesh_dim, op in operand.partials.items() if op != "sum"]
    return case.op == Op.CAT and partial_meets_unlike(case, others)


ENTRIES = (
    Defect(
        id="cat-of-unlike-partials",
        area="ops",
        cause="cat asks one operand for another's kind of Partial, which no redistribute can make.",
        releases=("2.11", "2.13"),
        failures=(Failure.ERROR,),
        error_pattern="from one partial type",
        pinned=OpCase(Op.CAT, (Layout((5,), Mesh((2, 2)), "S(0),P(avg)"), Layout((1,), Mesh((2, 2)), "P,P")), dim=(0,)),
        predicate=lambda case: (
            case.op == Op.CAT and len({op for operand in case.inputs for op in operand.partials.values()}) > 1
        ),
    ),
    Defect(
        id="cat-of-crossed-partials",
        area="ops",
        cause="cat copies one operand's placements, and fails if each has a Partial where another is sharded.",
        releases=("2.11", "2.13"),
        failures=(Failure.ERROR,),
        error_pattern=r"redistribute from \S+ to P\S* not supported",
        pinned=OpCase(Op.CAT, (Layout((1,), Mesh((2, 2)), "P,S(0)"), Layout((1,), Mesh((2, 2)), "S(0),P")), dim=(0,)),
        predicate=_each_partial_faces_a_shard,
    ),
    Defect(
        id="cat-follows-extremum",
        area="ops",
        cause="cat asks a replicated operand for another's Partial, though only a sum can be made from one.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern="only support replicate to PartialSUM",
        pinned=pinned_op(Op.CAT, (1,), "P(max)", "R", dim=(0,)),
        predicate=_asks_a_replica_for_another_partial,
    ),
    Defect(
        id="cat-relabels-partial",
        area="ops",
        cause="cat of three or more takes one operand's Partial for another's kind, without moving its terms.",
        releases=until("2.7"),
        upstream=f"{GITHUB}/pull/172041",
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("each operand's terms as they were, under one operand's reduce op"),
        pinned=pinned_op(Op.CAT, (4,), "P(sum)", "P(min)", "P(sum)", dim=(0,)),
        predicate=lambda case: case.op == Op.CAT and _follows_a_partial_after_a_clash(case),
    ),
    Defect(
        id="cat-asks-shard-for-partial",
        area="ops",
        cause="Where unlike Partials rule out each operand's placements, cat asks a shard to become a Partial.",
        releases=("2.11", "2.13"),
        failures=(Failure.ERROR,),
        error_pattern=r"redistribute from \S+ to P\S* not supported",
        pinned=OpCase(
            Op.CAT, (Layout((1,), Mesh((2, 2)), "P(max),P(max)"), Layout((1,), Mesh((2, 2)), "P,S(0)")), dim=(0,)
        ),
        predicate=lambda case: (
            _no_operand_can_be_followed(case)
            and not _each_partial_faces_a_shard(case)
            and any(any(operand.splits) for operand in case.inputs)
        ),
    ),
)
