"""Area `save-plan`: a whole state dict, really saved on one world and loaded on another, item for item."""

import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from hypothesis import strategies as st

from refshard import checkpoint
from refshard.cases.layouts import ReadsCase
from refshard.cases.state import SavePlanCase, TensorCase, is_expanded, leaves_of, tensors_in
from refshard.checkpoint import DefaultLoadPlanner, DefaultSavePlanner, LoadPlan, Metadata, SavePlan
from refshard.defects import Defect, matching
from refshard.defects.checkpoint import changed_dtype, hides_a_shard, saves_an_empty_twin
from refshard.defects.symptom import Replay
from refshard.dtypes import as_dtype
from refshard.layout import Layout, Mesh
from refshard.reads import MetadataIndex
from refshard.releases import Release
from refshard.strategies import one_in, pick
from refshard_sim.conformance.replay.state import replay_checkpoint_load
from refshard_sim.conformance.state import drawing
from refshard_sim.conformance.state.area import Answers, StateArea
from refshard_sim.conformance.state.tensors import described, expected, map_cases, modelled, recipe, whole_of

_KINDS = ("distributed", "distributed", "distributed", "plain", "chunks", "boxes", "self-describing")


def _target(draw: st.DrawFn, saved: Any, world_size: int) -> Any:
    """A state dict of the same structure, with other layouts, other values and sometimes a key fewer."""
    if isinstance(saved, dict):
        return type(saved)(
            (key, _target(draw, value, world_size)) for key, value in saved.items() if not one_in(draw, 12)
        )
    if isinstance(saved, list) and is_expanded(saved):
        return [_target(draw, value, world_size) for value in saved]
    if not isinstance(saved, TensorCase):
        return 0
    dtype = pick(draw, ("float32", "float64", "int64")) if one_in(draw, 5) else saved.dtype
    tensor = drawing.draw_kind(draw, replace(saved, dtype=dtype, first_value=170), world_size, _KINDS)
    return replace(tensor, device="meta") if (tensor.layout or tensor.is_plain) and one_in(draw, 5) else tensor


@st.composite
def _cases(draw: st.DrawFn, world_size: int) -> SavePlanCase:
    other = pick(draw, (world_size, *range(1, world_size)))
    savers, loaders = (world_size, other) if one_in(draw, 2) else (other, world_size)
    saved = drawing.draw_state(draw, lambda: drawing.draw_tensor(draw, savers, _KINDS), tensors_in_tuples=False)
    wanted, twist = _target(draw, saved, loaders), pick(draw, "." * 24 + "EEGSPD")
    if twist == "E":
        wanted["extra"] = pick(draw, (5, TensorCase((2,)), {7}))
    elif twist == "G":
        saved["history"], wanted["history"] = [{"k": 1}, TensorCase((2,))], []
    elif twist == "S":
        saved["x"], wanted["x"] = TensorCase((2, 3)), TensorCase((3, 2))
    elif twist == "P":
        saved["x"] = TensorCase((2,), layout=Layout((2,), Mesh(savers), "P"))
    elif twist == "D":
        saved["x.y"], saved["x"] = 1, {"y": 2}
    earlier: list[dict[Any, Any]] = []
    for _ in range(pick(draw, (0,) * 8 + (1, 1, 2))):
        earlier.append(map_cases(saved, functools.partial(_changed, draw, savers)))
    return SavePlanCase(savers, saved, loaders, wanted, one_in(draw, 3), one_in(draw, 3), tuple(earlier))


def _changed(draw: st.DrawFn, world_size: int, tensor: TensorCase) -> TensorCase:
    if one_in(draw, 12):
        return replace(tensor, dtype="float64")
    return drawing.draw_kind(draw, tensor, world_size, _KINDS) if one_in(draw, 3) else replace(tensor, first_value=7)


def _leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(".".join(map(str, path)), value) for path, value in leaves_of(tree)]


def _is_valid(case: SavePlanCase) -> bool:
    saved, wanted = dict(_leaves(case.saved)), dict(_leaves(case.wanted))
    has_terms = any(tensor.layout and tensor.layout.partials for tensor in tensors_in((case.saved, case.wanted)))
    reshaped = any(
        isinstance(old, TensorCase) and wanted.get(key, old).shape != old.shape for key, old in saved.items()
    )
    collides = len(saved) < len(_leaves(case.saved))
    return not (has_terms or reshaped or collides) and (case.partial or case.wanted.keys() <= case.saved.keys())


def _loaded(saved: Any, wanted: Any, rank: int) -> Any:
    if isinstance(wanted, dict):
        kept = map_cases(wanted, lambda tensor: expected(tensor, rank))
        return type(wanted)(
            (key, _loaded(saved[key], wanted[key], rank) if key in saved else kept[key]) for key in wanted
        )
    if isinstance(wanted, TensorCase):
        return expected(wanted, rank, whole_of(saved).astype(as_dtype(wanted.dtype)))
    if is_expanded(wanted):
        return [_loaded(old, new, rank) for old, new in zip(saved, wanted)]
    return map_cases(saved, lambda tensor: expected(tensor, rank))


def _per_rank(tree: dict[Any, Any], world_size: int, release: Release) -> list[Any]:
    """Each rank's state dict. They share the distributed values, and have their own of all else."""
    shared = {
        id(tensor): modelled(tensor, release) for tensor in tensors_in(tree) if tensor.layout or tensor.is_sharded
    }

    def value(tensor: TensorCase, rank: int) -> Any:
        return shared[id(tensor)] if id(tensor) in shared else modelled(tensor, release, rank)

    return [map_cases(tree, functools.partial(value, rank=rank)) for rank in range(world_size)]


def _outlined(case: SavePlanCase, rank: int) -> list[str]:
    """The keys whose metadata-only items are compared. Torch makes some up on a rank with no part of a tensor."""
    return [
        key
        for key, value in _leaves(case.saved)
        if not isinstance(value, TensorCase)
        or value.is_plain
        or (
            rank in value.layout.mesh.members
            if value.layout
            else value.is_sharded and rank in [shard.rank for shard in value.shards]
        )
    ]


def _index(index: MetadataIndex) -> tuple[object, ...]:
    return index.fqn, index.offset, index.index


def _writes(plan: SavePlan) -> Any:
    sizes = [item.tensor_data and (item.tensor_data.chunk.sizes, item.tensor_data.size) for item in plan.items]
    return plan.usable and [(item.type.name, _index(item.index), size) for item, size in zip(plan.items, sizes)]


def _reads(plan: LoadPlan) -> list[Any]:
    return [
        (
            item.type.name,
            _index(item.storage_index),
            _index(item.dest_index),
            item.storage_offsets,
            item.dest_offsets,
            item.lengths,
        )
        for item in plan.items
    ]


def _contents(metadata: Metadata) -> dict[str, Any]:
    entries = metadata.state_dict_metadata.items()
    tensors = {key: entry for key, entry in entries if isinstance(entry, checkpoint.TensorStorageMetadata)}
    return {
        "saved dtypes": sorted((key, entry.properties.dtype.name) for key, entry in tensors.items()),
        "chunks": {key: [(chunk.offsets, chunk.sizes) for chunk in entry.chunks] for key, entry in tensors.items()},
        "paths": metadata.planner_data,
    }


def _resharding_defects(case: SavePlanCase, release: Release) -> list[Defect]:
    """The entries for one DTensor's save or load, which hold inside a state dict too."""
    saved, wanted = (
        [tensor.layout for tensor in tensors_in(tree) if tensor.layout]
        for tree in ((case.saved, case.earlier), case.wanted)
    )
    pairs = [ReadsCase(layout, Layout(layout.shape, Mesh(1), "R")) for layout in saved]
    pairs += [ReadsCase(Layout(layout.shape, Mesh(1), "R"), layout) for layout in wanted]
    return [defect for pair in pairs for defect in matching(pair, release)]


class SavePlanArea(StateArea[SavePlanCase]):
    name = "save-plan"
    classes = (
        "uneven",
        "empty",
        "strided",
        "sharded",
        "self-describing",
        "nested",
        "meta",
        "other-world",
        "partial-load",
        "cached",
    )
    metadata_names = frozenset({"saved dtypes"})
    refusal_pattern = "Missing key|Size mismatch|partial placements|duplicated flatten key"
    needs_folder = True

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[SavePlanCase]:
        return _cases(world_size)

    def world_size(self, case: SavePlanCase) -> int:
        return max(case.savers, case.loaders)

    def classify(self, case: SavePlanCase) -> set[str]:
        holds = {"other-world": case.savers != case.loaders, "partial-load": case.partial, "cached": case.earlier}
        found = drawing.state_classes(case.saved, case.wanted) | {name for name, held in holds.items() if held}
        return found & set(self.classes)

    def defects(self, case: SavePlanCase, release: Release) -> tuple[Defect, ...]:
        return tuple(dict.fromkeys([*matching(case, release), *_resharding_defects(case, release)]))

    def replay(self, case: SavePlanCase, release: Release) -> Replay:
        loaded = [{"loaded": replay_checkpoint_load(case, rank, release)} for rank in range(case.loaders)]
        return Replay(loaded + [{}] * (case.savers - case.loaders))

    def incomparable(self, case: SavePlanCase, release: Release) -> str | None:
        tensors = tensors_in((case.saved, case.wanted, case.earlier))
        has_twin = any(map(hides_a_shard, tensors)) or saves_an_empty_twin(case, release.name)
        if has_twin or changed_dtype(case) or _resharding_defects(case, release):
            return "plans, where a known defect makes torch's wrong but happened to leave the data right"
        return None

    def meaning(self, case: SavePlanCase) -> Answers | None:
        if not _is_valid(case):
            return None
        dtypes = sorted((key, value.dtype) for key, value in _leaves(case.saved) if isinstance(value, TensorCase))
        return [
            ({"saved dtypes": dtypes} if rank < case.savers else {})
            | ({"loaded": _loaded(case.saved, case.wanted, rank)} if rank < case.loaders else {})
            for rank in range(self.world_size(case))
        ]

    def model(self, case: SavePlanCase, release: Release) -> Answers:
        saver = DefaultSavePlanner(
            dedup_save_to_lowest_rank=case.lowest_rank, enable_plan_caching=bool(case.earlier), torch=release.name
        )
        for state in (*case.earlier, case.saved):
            saved = checkpoint.save(_per_rank(state, case.savers, release), planner=saver)
        wanted = _per_rank(case.wanted, case.loaders, release)
        loader = DefaultLoadPlanner(allow_partial_load=case.partial, torch=release.name)
        plans = checkpoint.load(wanted, saved, planner=loader)
        answers: Answers = [{} for _ in range(self.world_size(case))]
        for rank in range(case.savers):
            outlined = {key: saver.sources(rank)[key] for key in _outlined(case, rank)}
            answers[rank] |= _contents(saved.metadata) | {
                "local plan": _writes(saved.local_plans[rank]),
                "final plan": _writes(saved.plans[rank]),
                "metadata-only plan": _writes(checkpoint.create_default_metadata_only_plan(outlined, rank)),
            }
        for rank, plan in enumerate(plans):
            answers[rank] |= {"loaded": described(wanted[rank], rank), "reads": _reads(plan)}
        return answers

    def call(self, case: SavePlanCase) -> tuple[str, SimpleNamespace]:
        return "plans:save_and_load", SimpleNamespace(
            savers=case.savers,
            saves=map_cases([*case.earlier, case.saved], recipe),
            loaders=case.loaders,
            wanted=map_cases(case.wanted, recipe),
            lowest_rank=case.lowest_rank,
            partial=case.partial,
            outlined=[_outlined(case, rank) for rank in range(case.savers)],
        )


AREA = SavePlanArea()
