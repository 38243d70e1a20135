"""Flattening a nested state dict into keys, and loading plain values back into it."""

from typing import Any

from refshard.cases.save_plan import SavePlanCase
from refshard.cases.tensors import Keyed, TensorCase, by_key, is_expanded, paired, tensors_in, values_in
from refshard.defects.entry import GITHUB, Defect, Reach
from refshard.defects.state_dict.common import PAIR
from refshard.defects.symptom import Failure, as_replayed
from refshard.releases import ALL_RELEASES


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
    below = [each for value in dicts for key in value if not isinstance(key, str) for each in values_in(value[key])]
    return any(not is_expanded(value) for value in below)


def _keeps_an_unsaved_set(case: SavePlanCase) -> bool:
    dicts = [
        (old, new) for old, new in paired(case.saved, case.wanted) if isinstance(old, dict) and isinstance(new, dict)
    ]
    unsaved = [each for old, new in dicts for key in new.keys() - old.keys() for each in values_in(new[key])]
    return case.partial and any(isinstance(value, set) for value in unsaved)


ENTRIES = (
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
