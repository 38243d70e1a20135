"""Gathering a state dict, and allocating its copy on the CPU."""

import math
from collections.abc import Callable

from refshard.cases.state import StateDictCase, TensorCase, tensors_in
from refshard.defects.entry import Defect, Reach
from refshard.defects.symptom import Failure, as_replayed
from refshard.releases import ALL_RELEASES, since


def _is_not_rows_in_rank_order(tensor: TensorCase, world_size: int) -> bool:
    rows = TensorCase(tensor.shape, owners=tuple(range(world_size))).shards
    first_held = {shard.rank: shard for shard in tensor.shards[::-1]}
    return math.prod(tensor.shape) > 0 and any(first_held.get(row.rank) != row for row in rows if not row.is_empty)


def _gathers(test: Callable[[TensorCase, int], bool]) -> Callable[[StateDictCase], bool]:
    return lambda case: (
        case.operation == "gather"
        and any(tensor.is_sharded and test(tensor, case.world_size) for tensor in tensors_in(case.state))
    )


ENTRIES = (
    Defect(
        id="gather-assumes-rows",
        area="state-dict",
        cause="_gather_state_dict takes any ShardedTensor for one chunk of rows per rank, in rank order.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.WRONG_DATA, Failure.ERROR, Failure.CRASH),
        error_pattern="invalid tensor size|output tensor size must be equal",
        symptom=as_replayed("each rank's first shard, flattened, padded and joined in rank order"),
        pinned=StateDictCase(2, "gather", {"w": TensorCase((2,), owners=(1, 0))}),
        predicate=_gathers(_is_not_rows_in_rank_order),
    ),
    Defect(
        id="gather-zero-rows",
        area="state-dict",
        cause="_gather_state_dict divides by a ShardedTensor's number of rows, even if that is zero.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="ZeroDivisionError",
        pinned=StateDictCase(2, "gather", {"w": TensorCase((0,), owners=(0, 1))}),
        predicate=_gathers(lambda tensor, _: tensor.shape[0] == 0),
    ),
    Defect(
        id="cpu-copy-past-the-end",
        area="state-dict",
        cause="_create_cpu_state_dict rejects the empty chunks that ChunkShardingSpec starts past the tensor's end.",
        releases=since("2.11"),
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="and length 0 exceeds tensor dim",
        pinned=StateDictCase(3, "create", {"w": TensorCase((1,), owners=(0, 1, 2))}),
        predicate=lambda case: (
            case.operation == "create" and any(tensor.has_shard_past_the_end for tensor in tensors_in(case.state))
        ),
    ),
)
