"""`make mutants`: faults in torch and in the model, each of which a default run of its area must report.

A check that cannot fail proves nothing. Nor does a ledger entry that excuses any wrong result, so the faults with an
`inside` act only on the cases that this entry matches.
"""

import dataclasses
import sys
from typing import NamedTuple

import numpy as np

from refshard import Layout
from refshard.arrays.derivatives import elementwise
from refshard.cases.state import values_in
from refshard.execution import transport
from refshard.reads import ReadItems
from tests.simulator.conformance import training_mutants
from tests.simulator.conformance.faults import Fault, arguments, around, first_divergence, replaced, result

DISTRIBUTED = "torch.distributed"
COLLECTIVES = f"{DISTRIBUTED}._functional_collectives"
PLACEMENTS = f"{DISTRIBUTED}.tensor.placement_types"
PLANNER = f"{DISTRIBUTED}.checkpoint.default_planner"
UTILS = f"{DISTRIBUTED}._state_dict_utils"
CHUNK_SPEC = f"{DISTRIBUTED}._shard.sharding_spec.chunk_sharding_spec"
HOOKS = f"{DISTRIBUTED}.fsdp._fsdp_extensions"
ARITHMETIC_WITHOUT_PRODUCTS = elementwise._ARITHMETIC | {"mul": elementwise._ARITHMETIC["add"]}


class Mutant(NamedTuple):
    area: str
    name: str
    fault: Fault
    side: str
    """The side that the first mismatch must blame. Where either of two may come first, both."""
    inside: str | None = None


def zeros(tensor):
    return tensor.new_zeros(tensor.shape)


def reverse(array):
    return array[::-1] if array.ndim else array


def flipped(tensor):
    return tensor.flip(0) if tensor.ndim else tensor


def without_last_read(reads):
    return ReadItems(reads.fqn, *(getattr(reads, field.name)[:-1] for field in dataclasses.fields(reads)[1:]))


def pad_in_front(array, dim, length):
    return np.roll(transport.pad(array, dim, length), length - array.shape[dim], dim)


def shifted_offsets(layout, offsets=Layout.offsets.func):
    return offsets(layout) + (offsets(layout) > 0)


def shifted_box(box):
    return box[0], tuple(offset + (offset > 0) for offset in box[1])


def fail(*_, **__):
    raise RuntimeError("a planted error")


def twice(collective, *args, **kwargs):
    collective(*args, **kwargs).wait()
    return collective(*args, **kwargs)


def then_zero_first_argument(call, tensor, *args, **kwargs):
    work = call(tensor, *args, **kwargs)
    tensor.zero_()
    return work


def zeros_for_sharded(sharded, *_):
    import torch

    return torch.zeros(sharded.size(), dtype=sharded.dtype)


def zero_second_argument(check, first, second):
    answer = check(first, second)
    for value in filter(lambda each: hasattr(each, "zero_"), values_in(second)):
        for tensor in [each.tensor for each in value.local_shards()] if hasattr(value, "local_shards") else [value]:
            getattr(tensor, "_local_tensor", tensor).zero_()
    return answer


SHIFTED_OFFSETS = replaced("refshard:Layout.offsets", property(shifted_offsets))
SHIFTED_BOX = result(f"{DISTRIBUTED}.tensor._utils:compute_local_shape_and_global_offset", shifted_box)
ZERO_GATHER = result(f"{PLACEMENTS}:Shard._to_replicate_tensor", zeros)
ZERO_RESULT = result(f"{DISTRIBUTED}.tensor._redistribute:redistribute_local_tensor", zeros)
SWAPPED_GROUPS = result("refshard:Mesh.groups", lambda groups: [group[::-1] for group in groups])
DROPPED_READ = result(f"{PLANNER}:_create_read_items", lambda items: items[:-1])
DROPPED_MODEL_READ = result("refshard.reads:ReadPlan.for_rank", without_last_read)
ZERO_COMMIT = around(f"{PLANNER}:DefaultLoadPlanner.commit_tensor", lambda _, planner, item, tensor: tensor.zero_())
ZERO_BROADCAST = around(f"{DISTRIBUTED}:broadcast", then_zero_first_argument)
FLIPPED_GATHER = result(f"{UTILS}:_all_gather_sharded_tensor", flipped)
REVERSED_RECORD = result("refshard.checkpoint.memory:cast", reverse)
REVERSED_CHUNK = result("refshard.state_dict.fsdp:region", reverse)

# fmt: off
MUTANTS = (
    Mutant("layout", "offsets one too high", SHIFTED_OFFSETS, "model"),
    Mutant("layout", "offsets one too high", SHIFTED_BOX, "torch"),
    Mutant("layout", "offsets one too high", SHIFTED_BOX, "torch", "strided-uneven-scatter"),
    Mutant("layout", "a scatter of zeros", around(f"{PLACEMENTS}:mesh_scatter", then_zero_first_argument), "torch",
           "unsorted-mesh-scatter"),
    Mutant("layout", "a scatter of flipped pieces",
           arguments(f"{PLACEMENTS}:mesh_scatter", lambda out, pieces, mesh: (out, pieces[::-1], mesh)), "torch",
           "unsorted-mesh-scatter"),
    Mutant("redistribute", "padding in front", replaced("refshard.execution.steps:pad", pad_in_front), "model"),
    Mutant("redistribute", "groups reversed", SWAPPED_GROUPS, "model"),
    Mutant("redistribute", "every strided plan unsound",
           replaced("refshard.redistribute.torch_plan:is_sound", lambda *_: False), "model"),
    Mutant("redistribute", "every strided plan sound",
           replaced("refshard.redistribute.torch_plan:is_sound", lambda *_: True), "model"),
    Mutant("redistribute", "padding in front",
           around(f"{PLACEMENTS}:pad_tensor", lambda pad, x, dim, size: pad(x, dim, size).roll(size, dim)), "torch"),
    Mutant("redistribute", "slices in reverse order",
           arguments(f"{PLACEMENTS}:Shard._replicate_to_shard",
                     lambda shard, x, mesh, dim, at: (shard, x, mesh, dim, mesh.size(dim) - 1 - at)), "torch"),
    Mutant("redistribute", "an extra all-reduce", around(f"{COLLECTIVES}:all_reduce", twice), "behaviour"),
    Mutant("redistribute", "groups reversed", SWAPPED_GROUPS, "model", "unsorted-mesh-collective"),
    Mutant("redistribute", "a gather of zeros", ZERO_GATHER, "torch", "unsorted-mesh-collective"),
    Mutant("redistribute", "a flipped gather", result(f"{PLACEMENTS}:Shard._to_replicate_tensor", flipped), "torch",
           "unsorted-mesh-collective"),
    Mutant("redistribute", "a gather of zeros", ZERO_GATHER, "torch", "merged-uneven-gather"),
    Mutant("redistribute", "a result of zeros", ZERO_RESULT, "torch", "strided-greedy-plan"),
    Mutant("redistribute", "a result of zeros", ZERO_RESULT, "torch", "unsorted-mesh-collective"),
    Mutant("redistribute", "a result of zeros", ZERO_RESULT, "torch", "merged-uneven-gather"),
    Mutant("redistribute", "another error", around(ZERO_RESULT.target, fail), "torch", "merged-strided-steps"),
    Mutant("cost", "a launch that costs more",
           replaced("refshard.redistribute.topology:LAUNCH_MICROSECONDS", 6.600001), "behaviour"),
    Mutant("cost", "a gather that costs more",
           result(f"{DISTRIBUTED}.tensor._collective_utils:allgather_cost", lambda cost: cost * (1 + 1e-7)),
           "behaviour"),
    Mutant("reads", "a dropped read", DROPPED_MODEL_READ, "model"),
    Mutant("reads", "a dropped read", DROPPED_READ, "torch"),
    Mutant("reads", "a dropped read", DROPPED_MODEL_READ, "model", "dcp-save-strided"),
    Mutant("reads", "a dropped read", DROPPED_READ, "torch", "dcp-load-strided"),
    Mutant("reads", "no validation of the plan",
           replaced(f"{PLANNER}:_validate_global_plan", lambda *_: []), "torch", "dcp-save-strided"),
    Mutant("reads", "a load of zeros", ZERO_COMMIT, "torch", "dcp-load-strided"),
    Mutant("sharded-tensor", "reversed pieces",
           result("refshard.sharded.sharding_specs:_scatter", lambda pieces: [*map(reverse, pieces)]), "model"),
    Mutant("sharded-tensor", "no check for overlap",
           replaced("refshard.layout.specs.checks:first_overlap", lambda *_: None), "model behaviour"),
    Mutant("sharded-tensor", "a flipped piece",
           result(f"{CHUNK_SPEC}:narrow_tensor", flipped), "torch"),
    Mutant("sharded-tensor", "another error", around(f"{CHUNK_SPEC}:ChunkShardingSpec.shard", fail), "torch",
           "shard-without-group"),
    Mutant("sharded-tensor", "no gather at all",
           replaced(f"{DISTRIBUTED}._shard.sharded_tensor:ShardedTensor.gather", lambda *_, **__: None), "torch",
           "chunk-spec-past-the-end"),
    Mutant("save-plan", "a reversed record", REVERSED_RECORD, "model"),
    Mutant("save-plan", "the lowest rank writes",
           arguments("refshard.checkpoint.saving:dedup_save_plans", lambda plans, _: (plans, True)), "behaviour"),
    Mutant("save-plan", "a dropped read", DROPPED_READ, "torch"),
    Mutant("save-plan", "the lowest rank writes",
           arguments(f"{PLANNER}:dedup_save_plans", lambda plans, _: (plans, True)), "behaviour"),
    Mutant("save-plan", "a reversed record", REVERSED_RECORD, "model", "dcp-chunk-past-the-end"),
    Mutant("save-plan", "a load of zeros", ZERO_COMMIT, "torch", "dcp-load-strided"),
    Mutant("save-plan", "a dropped read", DROPPED_READ, "torch", "dcp-list-grew"),
    Mutant("save-plan", "a load of zeros", ZERO_COMMIT, "torch", "dcp-cache-stale-dtype"),
    Mutant("state-dict", "a reversed gather",
           result("refshard.state_dict.gather:all_gather_sharded_tensor", reverse), "model"),
    Mutant("state-dict", "memory never shared",
           arguments("refshard.state_dict.companions:allocate",
                     lambda shape, dtype, traits: (shape, dtype, dataclasses.replace(traits, share_memory=False))),
           "behaviour"),
    Mutant("state-dict", "a flipped gather", FLIPPED_GATHER, "torch"),
    Mutant("state-dict", "memory never shared", replaced("torch:Tensor.share_memory_", lambda x: x), "behaviour"),
    Mutant("state-dict", "a gather of zeros",
           replaced(f"{UTILS}:_all_gather_sharded_tensor", zeros_for_sharded), "torch", "gather-assumes-rows"),
    Mutant("state-dict", "a broadcast of zeros", ZERO_BROADCAST, "torch", "broadcast-memory-order"),
    Mutant("state-dict", "a broadcast of zeros", ZERO_BROADCAST, "torch", "broadcast-partial"),
    Mutant("state-dict", "a broadcast of zeros", ZERO_BROADCAST, "torch", "broadcast-strided"),
    Mutant("state-dict", "zeros in the second argument",
           around(f"{UTILS}:_check_state_dict_similarity", zero_second_argument), "torch", "similarity-overwrites"),
    Mutant("fsdp", "a reversed chunk", REVERSED_CHUNK, "model"),
    Mutant("fsdp", "rows cut on the last mesh dim",
           arguments("refshard.state_dict.tensor_parallel:shard_rows", lambda x, mesh, _: (x, mesh, -1)),
           "model behaviour"),
    Mutant("fsdp", "a flipped chunk",
           arguments(f"{HOOKS}:_create_chunk_dtensor", lambda x, *rest: (flipped(x), *rest)), "torch"),
    Mutant("fsdp", "a reversed chunk", REVERSED_CHUNK, "model", "fsdp-chunk-group-rank"),
    Mutant("fsdp", "every shard labelled rank 0",
           arguments(f"{DISTRIBUTED}.fsdp._shard_utils:Shard.from_tensor_and_offsets", lambda x, at, _: (x, at, 0)),
           "torch", "fsdp-chunk-group-rank"),
    Mutant("fsdp", "another error", around(f"{HOOKS}:_ext_chunk_tensor", fail), "torch", "fsdp-nested-group-rank"),
    Mutant("fsdp", "a gather of zeros", result(f"{HOOKS}:_ext_all_gather_dtensor", zeros), "torch",
           "fsdp-uneven-weight"),
    Mutant("ops", "the first strategy always wins",
           replaced("refshard.ops.choice:_select", lambda *_: (0, "planted")), "behaviour"),
    Mutant("ops", "a gather of zeros", ZERO_GATHER, "torch"),
    Mutant("ops", "groups reversed", SWAPPED_GROUPS, "model", "unsorted-mesh-collective"),
    Mutant("ops", "another error", around(f"{DISTRIBUTED}.tensor:DTensor.from_local", fail), "torch",
           "extremum-of-empty-shard"),
    Mutant("ops", "operands of zeros", result(f"{DISTRIBUTED}.tensor._dispatch:redistribute_local_tensor", zeros),
           "torch", "unsorted-mesh-collective"),
    Mutant("gradients", "the model's product rule forgets the other operand",
           replaced("refshard.arrays.derivatives.elementwise:_ARITHMETIC", ARITHMETIC_WITHOUT_PRODUCTS), "model"),
    Mutant("gradients", "a gradient that is planned to stay where it arrives",
           replaced("refshard.redistribute.backward:torch_target", lambda case, release: case.grad), "behaviour"),
    Mutant("gradients", "a doubled gradient of to_local",
           arguments(f"{DISTRIBUTED}.tensor._api:_ToTorchTensor.backward", lambda ctx, grad: (ctx, 2 * grad)), "torch"),
    Mutant("gradients", "a backward that gives zeros",
           result(f"{DISTRIBUTED}.tensor._redistribute:redistribute_local_tensor", zeros), "torch"),
    *(Mutant("training", name, fault, "torch behaviour") for name, fault in training_mutants.FAULTS.items()),
)
# fmt: on


def label(mutant):
    where = "torch" if mutant.fault.is_in_torch else "the model"
    return f"{mutant.area}: in {where}, {mutant.name}" + (f", only inside {mutant.inside}" if mutant.inside else "")


def case_that_reports(mutant):
    """The number of the first default case that diverges, if it blames the right side and not a crash of the fault."""
    number, check = first_divergence(mutant.fault, mutant.area, mutant.inside) or (None, None)
    if check is None:
        return None
    first = check.unexcused[0]
    is_accident = mutant.fault.is_in_torch and first.failure == "error" and "a planted error" not in first.message
    if first.side in mutant.side.split() and not is_accident:
        return number
    print(f"Case {number} diverged for another reason, on the side {first.side}: {first.message}")
    return None


def main(areas):
    missed, mutants = 0, [mutant for mutant in MUTANTS if mutant.area in areas or not areas]
    for mutant in mutants:
        number = case_that_reports(mutant)
        missed += number is None
        print(f"{label(mutant)}: {f'diverged at case {number}' if number else 'MISSED'}", flush=True)
    inside = sum(bool(mutant.inside) for mutant in mutants)
    print(f"{len(mutants) - missed} of {len(mutants)} faults reported. {inside} act only inside a ledger predicate.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
