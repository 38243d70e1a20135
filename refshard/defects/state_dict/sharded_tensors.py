"""Scattering and gathering a ShardedTensor."""

import math

from refshard.cases.state import ShardedCase, TensorCase
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.symptom import Failure, Observation, Symptom, as_replayed
from refshard.releases import ALL_RELEASES, until


def _chunks(shape: tuple[int, ...], *owners: int, dtype: str = "float32") -> TensorCase:
    return TensorCase(shape, dtype, owners=owners)


def _has_a_short_reordered_piece(case: ShardedCase) -> bool:
    first, *rest = case.tensor.shards
    short = [shard.shard_sizes for shard in rest if shard.shard_sizes != first.shard_sizes]
    return any(map(case.tensor.is_reordered, short))


def has_empty_twins(tensor: TensorCase) -> bool:
    return sum(shard.is_empty and not any(shard.shard_offsets) for shard in tensor.shards) > 1


def _waits_or_writes_nothing(seen: Observation) -> bool:
    return "in gather" in seen.report if seen.failure is Failure.HANG else seen.is_as_replayed


ENTRIES = (
    Defect(
        id="chunk-spec-past-the-end",
        area="sharded-tensor",
        cause="ChunkShardingSpec starts empty chunks past the tensor's end, where shard() and gather() cannot slice.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="start out of range",
        pinned=ShardedCase(3, "shard", _chunks((1,), 0, 1, 2), group=(0, 1, 2)),
        predicate=lambda case: case.operation in ("shard", "gather") and case.tensor.has_shard_past_the_end,
        upstream=f"{GITHUB}/pull/121002",
    ),
    Defect(
        id="shard-without-group",
        area="sharded-tensor",
        cause="ChunkShardingSpec.shard fails on the source with its default process_group=None, and its peers wait.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="Group None is not registered|KeyError: None",
        pinned=ShardedCase(2, "shard", _chunks((2,), 0, 1)),
        predicate=lambda case: case.operation == "shard" and case.group is None,
    ),
    Defect(
        id="shard-one-chunk-per-rank",
        area="sharded-tensor",
        cause="ChunkShardingSpec.shard fails on some ranks, and strands the others, unless each has exactly one chunk.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="AssertionError|Number of local shards",
        pinned=ShardedCase(2, "shard", _chunks((3,), 0, 1, 0), group=(0, 1)),
        predicate=lambda case: (
            case.operation == "shard" and case.group is not None and sorted(case.tensor.owners) != sorted(case.group)
        ),
    ),
    Defect(
        id="shard-short-transposed",
        area="sharded-tensor",
        cause="ChunkShardingSpec.shard pads a short piece with resize_, which scrambles it unless it is row-major.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("a short piece's elements in memory order"),
        pinned=ShardedCase(2, "shard", TensorCase((5, 2), owners=(0, 1), memory_order=(1, 0)), group=(0, 1)),
        predicate=lambda case: case.operation == "shard" and _has_a_short_reordered_piece(case),
    ),
    Defect(
        id="shard-zero-length",
        area="sharded-tensor",
        cause="ChunkShardingSpec.shard cuts a dim of length zero into identical empty shards, and calls that overlap.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="ValueError: Shards .* overlap",
        pinned=ShardedCase(2, "shard", TensorCase((0,), owners=(0, 1)), group=(0, 1)),
        predicate=lambda case: case.operation == "shard" and has_empty_twins(case.tensor),
    ),
    Defect(
        id="gather-empty-shard",
        area="sharded-tensor",
        cause="In ShardedTensor.gather, a rank with an empty shard returns early, and the others wait for it.",
        releases=until("2.7"),
        reach=Reach.PRIVATE,
        failures=(Failure.HANG, Failure.WRONG_DATA),
        symptom=Symptom("a hang in the gather, or an output that was never written", _waits_or_writes_nothing),
        pinned=ShardedCase(2, "gather", _chunks((1,), 0, 1)),
        predicate=lambda case: case.operation == "gather" and any(shard.is_empty for shard in case.tensor.shards),
        upstream=f"{GITHUB}/issues/150928",
    ),
    Defect(
        id="gather-through-float32",
        area="sharded-tensor",
        cause="ShardedTensor.gather passes the data through float32 unless it is told the dtype.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the values, rounded to float32"),
        pinned=ShardedCase(2, "gather", _chunks((2,), 0, 1, dtype="int64"), names_dtype=False),
        predicate=lambda case: (
            case.operation == "gather"
            and not case.names_dtype
            and case.tensor.dtype in ("int32", "int64", "float64")
            and math.prod(case.tensor.shape) > 0
        ),
    ),
)
