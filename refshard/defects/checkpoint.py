"""Defects in planning a checkpoint's save and its load."""

import itertools
from typing import Any

from refshard.cases.layouts import ReadsCase
from refshard.cases.state import Keyed, SavePlanCase, TensorCase, by_key, is_expanded, paired, tensors_in, values_in
from refshard.defects.dtensor.strided_shards import LATE_SHARD, has_wrong_strided_boxes
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.state_dict.common import PAIR, distributed
from refshard.defects.symptom import ACCEPTED, Failure, Observation, Symptom, as_replayed
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.shard_order import encode_order, strided_differs_from_order
from refshard.layout.specs.conversion import empty_shard_shares_offsets
from refshard.releases import ALL_RELEASES, until

INVALID_PLAN = "Failed to validate global plan"
BOX_ERRORS = f"{INVALID_PLAN}|exceeds dimension size|mismatch sizes|start out of range"


def hides_a_shard(tensor: TensorCase) -> bool:
    """Whether an empty shard has the offsets of a real one."""
    starts = {shard.shard_offsets for shard in tensor.shards if not shard.is_empty}
    return any(shard.is_empty and shard.shard_offsets in starts for shard in tensor.shards)


def saves_an_empty_twin(case: SavePlanCase, torch: str) -> bool:
    """Whether an empty shard of a DTensor has the offsets of a real one."""
    tensors = tensors_in((case.saved, case.earlier))
    return any(tensor.layout and empty_shard_shares_offsets(tensor.layout, torch) for tensor in tensors)


def changed_dtype(case: SavePlanCase) -> bool:
    """Whether a tensor had another dtype at an earlier save."""
    pairs = [pair for earlier in case.earlier for pair in paired(earlier, case.saved)]
    return any(
        isinstance(old, TensorCase) and isinstance(new, TensorCase) and old.dtype != new.dtype for old, new in pairs
    )


def _loads_a_meta_scalar_off_its_mesh(case: SavePlanCase) -> bool:
    scalars = [tensor.layout for tensor in tensors_in(case.wanted) if tensor.device == "meta" and not tensor.shape]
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
        for save in saves
        for key, (_, value) in by_key(save).items()
        if isinstance(value, TensorCase)
    }
    return all(
        dict(right).keys() == dict(found).keys() and had.issuperset(found)
        for right, found in zip(seen.expected[: seen.case.savers], seen.actual)
    )


def _has_holes(layout: Layout) -> bool:
    return layout.is_strided and not layout.is_box.all()


def _is_misdescribed(layout: Layout) -> bool:
    """Torch takes a shard's box from the left-to-right reading of its placements."""
    return not layout.has_default_order and (strided_differs_from_order(layout) or _has_holes(encode_order(layout)))


def _list_grew(case: SavePlanCase) -> bool:
    """Whether a list of plain values is to be loaded from one that held a dict or a tensor."""
    pairs = paired(case.saved, case.wanted)
    return any(isinstance(new, list) and is_expanded(old) and not is_expanded(new) for old, new in pairs)


def _vanishes(value: Any, rank: int) -> bool:
    if isinstance(value, TensorCase):
        return value.is_sharded and all(shard.rank != rank for shard in value.shards)
    entries = value.values() if isinstance(value, dict) else value
    return is_expanded(value) and all(_vanishes(entry, rank) for entry in entries)


def _rebuilt(value: Any, rank: int) -> Any:
    """The value without what vanishes on this rank. In a list that leaves None, unless nothing follows it."""
    if isinstance(value, dict):
        return {key: _rebuilt(entry, rank) for key, entry in value.items() if not _vanishes(entry, rank)}
    if not (isinstance(value, list) and is_expanded(value)):
        return value
    last = max(at for at, entry in enumerate(value) if not _vanishes(entry, rank))
    return [None if _vanishes(entry, rank) else _rebuilt(entry, rank) for entry in value[: last + 1]]


def keys_asked(saved: dict[Any, Any], wanted: dict[Any, Any], rank: int) -> tuple[Keyed, bool]:
    """What a rank's load looks for, and whether it has gone back to the keys of torch 2.3, which split only tensors."""
    new = by_key(_rebuilt(wanted, rank))
    old = by_key(wanted, lambda value: is_expanded(value) and bool(tensors_in(value)))
    return (old, True) if old.keys() & (by_key(saved).keys() - new.keys()) else (new, False)


def _asks_wrongly(case: SavePlanCase, by_old_keys: bool) -> bool:
    """Whether a rank passes over a value that was saved, or looks for one that it does not hold."""
    saved, held = by_key(case.saved), by_key(case.wanted)
    for rank in range(case.loaders):
        asked, is_old = keys_asked(case.saved, case.wanted, rank)
        missed = any(key in saved and not _vanishes(held[key][1], rank) for key in held.keys() - asked.keys())
        made_up = [key for key in asked if key not in held or asked[key][1] is not held[key][1]]
        if is_old == by_old_keys and (missed or any(key in saved or not case.partial for key in made_up)):
            return True
    return False


def _loads_under_an_int_key(case: SavePlanCase) -> bool:
    dicts = [value for value in values_in(case.wanted) if isinstance(value, dict)]
    below = [inner for value in dicts for key in value if not isinstance(key, str) for inner in values_in(value[key])]
    return any(not is_expanded(value) for value in below)


def _keeps_an_unsaved_set(case: SavePlanCase) -> bool:
    dicts = [
        (old, new) for old, new in paired(case.saved, case.wanted) if isinstance(old, dict) and isinstance(new, dict)
    ]
    unsaved = [inner for old, new in dicts for key in new.keys() - old.keys() for inner in values_in(new[key])]
    return case.partial and any(isinstance(value, set) for value in unsaved)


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
        predicate=lambda case: any(tensor.has_shard_past_the_end for tensor in tensors_in((case.saved, case.earlier))),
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
        predicate=lambda case: any(tensor.layout and tensor.layout.partials for tensor in tensors_in(case.saved)),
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
    Defect(
        id="dcp-int-keys",
        area="save-plan",
        cause="A value under a key that is not a string is loaded under the key's text, and the real one stays stale.",
        releases=ALL_RELEASES,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("the stale value under its key, and the saved one under the key's text"),
        pinned=SavePlanCase(1, {"m": {3: 1}}, 1, {"m": {3: 0}}),
        predicate=_loads_under_an_int_key,
        upstream=f"{GITHUB}/issues/153842",
    ),
    Defect(
        id="dcp-list-grew",
        area="save-plan",
        cause="A list that gained dicts or tensors flattens to other keys than the plain list that it is loaded into.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR, Failure.WRONG_DATA),
        error_pattern="Missing key in checkpoint",
        symptom=as_replayed("the list stays as it was"),
        pinned=SavePlanCase(1, {"h": [{"k": 1}]}, 1, {"h": []}, partial=True),
        predicate=_list_grew,
        upstream=f"{GITHUB}/issues/137327",
    ),
    Defect(
        id="dcp-list-loses-entry",
        area="save-plan",
        cause="A load drops empty dicts, and ShardedTensors with no local shard, so a list that held one changes keys.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR, Failure.WRONG_DATA),
        error_pattern="Missing key in checkpoint|Invalid checkpoint metadata",
        symptom=as_replayed("the list's plain values stay as they were"),
        pinned=SavePlanCase(1, {"l": [PAIR, PAIR]}, 2, {"l": [TensorCase((2,), owners=(0,)), PAIR]}),
        predicate=lambda case: _asks_wrongly(case, by_old_keys=False),
    ),
    Defect(
        id="dcp-falls-back-to-old-keys",
        area="save-plan",
        cause="A rank with no shard of a ShardedTensor takes the checkpoint for an old one, and misses plain dicts.",
        releases=ALL_RELEASES,
        reach=Reach.PRIVATE,
        failures=(Failure.ERROR, Failure.WRONG_DATA),
        error_pattern="Missing key in checkpoint",
        symptom=as_replayed("on that rank, dicts without tensors stay as they were"),
        pinned=SavePlanCase(
            1, {"a": {"b": 1}, "w": PAIR}, 2, {"a": {"b": 0}, "w": TensorCase((2,), owners=(0,))}, partial=True
        ),
        predicate=lambda case: _asks_wrongly(case, by_old_keys=True),
    ),
    Defect(
        id="dcp-load-erases-objects",
        area="save-plan",
        cause="A load first sets values of unknown types to None, and a partial load leaves unsaved ones so.",
        releases=ALL_RELEASES,
        was_searched_for=True,
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("None in place of the value"),
        pinned=SavePlanCase(1, {"a": 1}, 1, {"s": {1}}, partial=True),
        predicate=_keeps_an_unsaved_set,
    ),
)
