"""Errors on valid input in joining DTensors, and in cutting a ShardedTensor."""

from refshard.defects.entry import Defect, Failure
from refshard.defects.ops import OpCase
from refshard.defects.state_cases import ShardedCase, TensorCase
from refshard.layout import Layout, Mesh


def _every_operand_has_a_partial_facing_a_shard(case: OpCase) -> bool:
    sharded = {split.mesh_dim for each in case.inputs for chain in each.splits for split in chain}
    return case.op == "cat" and all(sharded & each.partials.keys() for each in case.inputs)


def _shards_into_empty_twins(case: ShardedCase) -> bool:
    twins = sum(shard.is_empty and not any(shard.shard_offsets) for shard in case.tensor.shards)
    return case.operation == "shard" and twins > 1


ENTRIES = (
    Defect(
        id="cat-of-crossed-partials",
        area="ops",
        cause="cat copies one operand's placements, and fails if each has a Partial where another is sharded.",
        releases=("2.11", "2.13"),
        failures=(Failure.ERROR,),
        pinned=OpCase("cat", (Layout((1,), Mesh((2, 2)), "P,S(0)"), Layout((1,), Mesh((2, 2)), "S(0),P")), dim=(0,)),
        predicate=_every_operand_has_a_partial_facing_a_shard,
        error_pattern=r"redistribute from \S+ to P\S* not supported",
    ),
    Defect(
        id="shard-zero-length",
        area="sharded-tensor",
        cause="ChunkShardingSpec.shard cuts a dim of length zero into identical empty shards, and calls that overlap.",
        releases=("2.7",),
        failures=(Failure.ERROR,),
        pinned=ShardedCase(2, "shard", TensorCase((0,), owners=(0, 1)), group=(0, 1)),
        predicate=_shards_into_empty_twins,
        error_pattern="ValueError: Shards .* overlap",
    ),
)
