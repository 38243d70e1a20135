"""A load of a whole state dict as torch runs it, which finds values by keys that it flattens in its own way."""

from typing import Any

from refshard.cases.save_plan import SavePlanCase
from refshard.cases.tensors import TensorCase, by_key
from refshard.defects.checkpoint.keys import keys_asked
from refshard.dtypes import as_dtype
from refshard.releases import Release
from refshard.state_dict.nesting import set_element
from refshard_sim.conformance.replay.answers import Unwritten
from refshard_sim.conformance.replay.boxes import replay_load, replay_save, torch_boxes
from refshard_sim.conformance.state.tensors import expected, local_of, map_cases, show_array, whole_of


def _prepared(tree: Any) -> Any:
    """A copy with one object for each tensor, in which values of unknown types have become None."""
    if isinstance(tree, dict):
        return type(tree)((key, _prepared(value)) for key, value in tree.items())
    if isinstance(tree, list | tuple):
        return type(tree)(map(_prepared, tree))
    return TensorCase(**vars(tree)) if isinstance(tree, TensorCase) else None if isinstance(tree, set) else tree


def _loaded(saved: TensorCase, wanted: TensorCase, rank: int, release: Release) -> Any:
    whole = whole_of(saved)
    if saved.layout:
        shards = {member: local_of(saved, whole, member) for member in saved.layout.mesh.members}
        whole = replay_save(shards, saved.layout, release)
    whole = whole.astype(as_dtype(wanted.dtype))
    if not wanted.layout:
        return expected(wanted, rank, whole)
    shard = replay_load(whole, local_of(wanted, whole_of(wanted), rank), saved.layout, wanted.layout, rank, release)
    shown = "distributed", wanted.shape, show_array(shard)
    # Where its box is smaller than a shard that was on the meta device, the rest stays as it was allocated.
    is_full = not wanted.layout.mesh.on_mesh[rank] or torch_boxes(wanted.layout, release)[rank][1] == shard.shape
    return shown if is_full or wanted.device != "meta" else Unwritten(shown)


def replay_checkpoint_load(case: SavePlanCase, rank: int, release: Release) -> Any:
    """What a rank's state dict holds after the load."""
    state, saved = _prepared(case.wanted), by_key(case.saved)
    asked, _ = keys_asked(case.saved, state, rank)
    loaded = {}
    for key in filter(saved.__contains__, asked):
        (path, wanted), value = asked[key], saved[key][1]
        if not isinstance(value, TensorCase):
            set_element(state, path, value)
        elif isinstance(wanted, TensorCase):
            loaded[id(wanted)] = _loaded(value, wanted, rank, release)

    def shown(tensor: TensorCase) -> Any:
        stale = expected(tensor, rank, whole_of(tensor))
        return loaded.get(id(tensor), Unwritten(stale) if tensor.device == "meta" else stale)

    return map_cases(state, shown)
