"""The chunks and dtypes that a save records for the tensors of a state dict."""

import itertools

from refshard.cases.save_plan import SavePlanCase
from refshard.cases.tensors import TensorCase, by_key, paired, tensors_in
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.state_dict.common import PAIR, distributed
from refshard.defects.symptom import ACCEPTED, Failure, Observation, Symptom
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.specs.conversion import empty_shard_shares_offsets
from refshard.releases import ALL_RELEASES, until


def hides_a_shard(tensor: TensorCase) -> bool:
    """Whether an empty shard has the offsets of a real one."""
    starts = {shard.shard_offsets for shard in tensor.shards if not shard.is_empty}
    return any(shard.is_empty and shard.shard_offsets in starts for shard in tensor.shards)


def saves_an_empty_twin(case: SavePlanCase, torch: str) -> bool:
    """Whether an empty shard of a DTensor has the offsets of a real one."""
    tensors = tensors_in((case.saved, case.earlier))
    return any(each.layout and empty_shard_shares_offsets(each.layout, torch) for each in tensors)


def changed_dtype(case: SavePlanCase) -> bool:
    """Whether a tensor had another dtype at an earlier save."""
    pairs = [pair for earlier in case.earlier for pair in paired(earlier, case.saved)]
    return any(
        isinstance(old, TensorCase) and isinstance(new, TensorCase) and old.dtype != new.dtype for old, new in pairs
    )


def _loads_a_meta_scalar_off_its_mesh(case: SavePlanCase) -> bool:
    scalars = [each.layout for each in tensors_in(case.wanted) if each.device == "meta" and not each.shape]
    return any(layout and layout.mesh.size < case.loaders for layout in scalars)


def _saves_a_hidden_shard(case: SavePlanCase) -> bool:
    """Of two shards with one offset the less loaded rank's is saved, unless the planner is told to take the lowest."""
    for tensor in tensors_in((case.saved, case.earlier)):
        for empty, real in itertools.permutations(tensor.shards, 2):
            is_twin = empty.is_empty and not real.is_empty and empty.shard_offsets == real.shard_offsets
            if is_twin and not (case.lowest_rank and (empty.rank or 0) > (real.rank or 0)):
                return True
    return False


def _has_earlier_dtypes(seen: Observation) -> bool:
    saves = (*seen.case.earlier, seen.case.saved)
    had = {
        (key, value.dtype)
        for each in saves
        for key, (_, value) in by_key(each).items()
        if isinstance(value, TensorCase)
    }
    return all(
        dict(right).keys() == dict(found).keys() and had.issuperset(found)
        for right, found in zip(seen.expected[: seen.case.savers], seen.actual)
    )


ENTRIES = (
    Defect(
        id="dcp-chunk-past-the-end",
        area="save-plan",
        cause="Validation rejects the empty chunks that ChunkShardingSpec starts past the tensor's end.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="Failed to validate global plan",
        pinned=SavePlanCase(3, {"w": TensorCase((1,), owners=(0, 1, 2))}, 1, {}),
        predicate=lambda case: any(each.has_shard_past_the_end for each in tensors_in((case.saved, case.earlier))),
        upstream=f"{GITHUB}/pull/121002",
    ),
    Defect(
        id="dcp-empty-shard-hides",
        area="save-plan",
        cause="Chunks are named by offset alone, so an empty shard can stand in for a real one that starts with it.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR,),
        error_pattern="Failed to validate global plan|start out of range|exceeds dimension size|mismatch sizes",
        pinned=SavePlanCase(2, {"w": TensorCase((1,), boxes=(((0,), (0,), 0), ((0,), (1,), 1)))}, 1, {}),
        predicate=_saves_a_hidden_shard,
    ),
    Defect(
        id="dcp-dedup-keeps-empty",
        area="save-plan",
        cause="A nested empty shard can have a real one's offsets, and the least loaded of the two is the one saved.",
        releases=until("2.7"),
        failures=(Failure.ERROR,),
        error_pattern="Failed to validate global plan",
        pinned=SavePlanCase(4, {"w": distributed(2, Mesh((2, 2)), "S(0),S(0)")}, 1, {}),
        predicate=lambda case: saves_an_empty_twin(case, "2.7"),
    ),
    Defect(
        id="dcp-saves-partial",
        area="save-plan",
        cause="Saving a Partial tensor keeps one rank's unreduced terms as its value.",
        releases=until("2.7"),
        failures=(Failure.NO_REFUSAL,),
        symptom=ACCEPTED,
        pinned=SavePlanCase(2, {"w": distributed(2, Mesh(2), "P(sum)")}, 1, {}),
        predicate=lambda case: any(each.layout and each.layout.partials for each in tensors_in(case.saved)),
        upstream=f"{GITHUB}/pull/163940",
    ),
    Defect(
        id="dcp-meta-scalar-off-mesh",
        area="save-plan",
        cause="A load rebuilds a 0-d meta DTensor from its shard, which on a rank off the mesh has shape (0,).",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern=r"Size mismatch between saved torch.Size\(\[\]\)",
        pinned=SavePlanCase(
            1,
            {"a": TensorCase(())},
            2,
            {"a": TensorCase((), layout=Layout((), Mesh(1, world_size=2), "R"), device="meta")},
        ),
        predicate=_loads_a_meta_scalar_off_its_mesh,
    ),
    Defect(
        id="dcp-cache-stale-dtype",
        area="save-plan",
        cause="Plan caching does not compare dtypes, so the metadata keeps the dtype of an earlier save.",
        releases=ALL_RELEASES,
        was_searched_for=True,
        failures=(Failure.WRONG_METADATA,),
        symptom=Symptom("the dtype that the tensor had at an earlier save", _has_earlier_dtypes),
        pinned=SavePlanCase(1, {"w": PAIR}, 1, {}, earlier=({"w": TensorCase((2,), "int64")},)),
        predicate=changed_dtype,
    ),
)
