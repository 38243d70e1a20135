"""Rules and strategy utilities that take a strided shard for a plain one."""

from refshard.cases.op_names import Op
from refshard.cases.ops import StrategyCase
from refshard.defects.entry import Defect, Reach
from refshard.defects.ops.common import WRONG_RULE, has_strided, pinned_op, shows_wrong_rule
from refshard.defects.symptom import Failure, Observation, Symptom, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import Replicate, Shard, StridedShard
from refshard.releases import until


def _is_treated_as_plain(seen: Observation) -> bool:
    """Where the values are right all the same, the result has lost the stride that the model's keeps."""
    if seen.failure is Failure.WRONG_PLAN and seen.report == "the result's placements":
        return bool(seen.layout and not has_strided([seen.layout])) or shows_wrong_rule(seen)
    return shows_wrong_rule(seen)


def _matches_in_place_with_a_strided_shard(case: StrategyCase) -> bool:
    in_rows = any(isinstance(placement, StridedShard) for row in case.rows for placement in row)
    return case.inplace and (in_rows or has_strided(case.inputs[:1]))


ENTRIES = (
    Defect(
        id="op-takes-strided-for-shard",
        area="ops",
        cause="Rules take a strided shard for a plain one, and label or move its elements wrongly.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(*WRONG_RULE, Failure.NO_REFUSAL, Failure.ERROR),
        error_pattern="must match the size|cannot be multiplied|Expected size|doesn't match the broadcast shape",
        symptom=Symptom("the result of moving and labelling the shards as plain ones", _is_treated_as_plain),
        pinned=pinned_op(Op.NEG, (4,), "SS(0,2)"),
        predicate=lambda case: has_strided(case.inputs),
    ),
    Defect(
        id="utilities-take-strided-for-shard",
        area="ops",
        cause="Expanding an in-place op's strategies takes a strided shard and a plain one for the same placement.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_PLAN,),
        symptom=as_replayed("also the strategies whose first input differs from the tensor only in a stride"),
        pinned=StrategyCase((Layout((4,), Mesh(2), "S(0)"),), ((Shard(0), StridedShard(0, 2)),), inplace=True),
        predicate=_matches_in_place_with_a_strided_shard,
    ),
    Defect(
        id="utilities-overlook-strided",
        area="ops",
        cause="The helpers that find, map or shift a sharded dim overlook that a shard is "
        "strided, or that it is a shard.",
        releases=until("2.11"),
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_METADATA,),
        symptom=as_replayed("the answer for a shard that is plain, or is no shard at all"),
        pinned=StrategyCase((Layout((4,), Mesh(2), "SS(0,2)"),), ((Replicate(), Replicate()),)),
        predicate=lambda case: has_strided(case.inputs[:1]),
    ),
)
