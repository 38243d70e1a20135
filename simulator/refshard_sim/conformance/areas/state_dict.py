"""Area `state-dict`: gathering, offloading, copying, comparing, broadcasting and flattening."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from hypothesis import strategies as st

from refshard import checkpoint, state_dict
from refshard.cases.layouts import LayoutCase
from refshard.cases.state import StateDictCase, TensorCase, tensors_in
from refshard.defects import Defect, Failure, matching
from refshard.defects.symptom import Replay
from refshard.dtypes import Array
from refshard.layout import Layout
from refshard.layout.shard_order import encode_order
from refshard.releases import Release
from refshard.strategies import one_in, pick
from refshard_sim.conformance.areas import redistribute
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.replay.state import gathering, replay_state_dict
from refshard_sim.conformance.state import drawing
from refshard_sim.conformance.state.area import Answers, StateArea, attempt
from refshard_sim.conformance.state.state_meaning import answer_of, is_valid
from refshard_sim.conformance.state.tensors import described, map_cases, modelled, recipe

_KINDS = ("distributed",) * 4 + ("plain",) * 3 + ("chunks", "chunks", "boxes", "partial")
_OPTIONS = {
    "gather": ("cpu_offload", "no_type_check"),
    "offload": ("no_type_check",),
    "copy": ("no_type_check",),
    "create": ("pin_memory", "share_memory"),
    "broadcast": ("strict", "cpu_offload"),
}
_MATRIX = TensorCase((2, 3))
_MISMATCHES: tuple[tuple[Any, Any], ...] = (
    (TensorCase((3,)), _MATRIX),
    (_MATRIX, TensorCase((3, 2))),
    (_MATRIX, replace(_MATRIX, dtype="int64")),
    ({"a": 1}, {"b": 1}),
    ([1, 2], (3,)),
    ([1], 1),
    ({"a": 1}, 1),
    (_MATRIX, 1),
    (1, _MATRIX),
)


def _with_companion(draw: st.DrawFn, case: StateDictCase) -> StateDictCase:
    has_other_values = case.operation == "copy" or one_in(draw, 4)

    def twin(tensor: TensorCase) -> TensorCase:
        is_cast = one_in(draw, 10) and not (tensor.layout and tensor.layout.partials)
        first_value = 170 if has_other_values else tensor.first_value
        return replace(tensor, dtype="float64" if is_cast else tensor.dtype, first_value=first_value)

    other = map_cases(case.state, twin)
    if one_in(draw, 3):
        case.state["x"], other["x"] = pick(draw, _MISMATCHES)
    return replace(case, other=other)


def _full_and_local(draw: st.DrawFn, case: StateDictCase) -> StateDictCase:
    full: dict[str, Any] = {}
    local: dict[str, Any] = {}
    for key in "abc"[: pick(draw, (1, 2, 3))]:
        tensor = drawing.draw_tensor(draw, case.world_size, ("plain",))
        wanted = drawing.draw_kind(
            draw, replace(tensor, first_value=170), case.world_size, _KINDS[:5] + _KINDS[:4] + _KINDS[-1:]
        )
        if wanted.layout and wanted.layout.partials:
            tensor = replace(tensor, dtype="float32")
        elif one_in(draw, 5):
            wanted = replace(wanted, dtype="float64")
        wanted = replace(wanted, device="meta") if one_in(draw, 5) else wanted
        if not one_in(draw, 8):
            full[key] = pick(draw, (3, [1, "a"])) if one_in(draw, 6) else tensor
        if not one_in(draw, 8):
            local[key] = pick(draw, (0, None)) if one_in(draw, 10) else wanted
    return replace(case, state=full, other=local)


@st.composite
def _cases(draw: st.DrawFn, world_size: int) -> StateDictCase:
    operation = pick(
        draw, ("gather", "broadcast", "copy", "create") * 2 + ("offload", "similar", "distribute", "flatten")
    )
    options = tuple(option for option in _OPTIONS.get(operation, ()) if one_in(draw, 2))
    case = StateDictCase(world_size, operation, {}, options=options)
    if operation in ("broadcast", "distribute"):
        return _full_and_local(draw, case)

    def tensor() -> TensorCase:
        drawn = drawing.draw_tensor(draw, world_size, _KINDS)
        return replace(drawn, device="meta") if operation == "create" and drawn.is_plain and one_in(draw, 3) else drawn

    case = replace(case, state=drawing.draw_state(draw, tensor))
    if operation in ("gather", "offload") and one_in(draw, 2):
        return replace(case, ranks_only=tuple(sorted({pick(draw, range(world_size)) for _ in range(2)})))
    return _with_companion(draw, case) if operation in ("copy", "similar") else case


def _memory(array: Array) -> str:
    traits = state_dict.traits_of(array)
    flags = (" pinned" if array.size > 0 and traits.pin_memory else "") + (" shared" if traits.share_memory else "")
    return f"{array.dtype}{list(array.shape)} {traits.device}{flags}"


def _flattened(state: Any, rank: int) -> dict[str, Any]:
    def both_ways(flatten: Any) -> tuple[Any, ...]:
        flat, paths = flatten(state)
        return described(flat, rank), paths, described(state_dict.unflatten_state_dict(flat, paths), rank)

    visited: list[Any] = []
    state_dict.traverse_state_dict(state, lambda path, _: visited.append(path))
    return {
        "visited": visited,
        "flattened": attempt(lambda: both_ways(state_dict.flatten_state_dict)),
        "flattened to save": attempt(lambda: both_ways(checkpoint.flatten_state_dict)),
    }


def _run(case: StateDictCase, state: Any, other: Any, release: Release) -> dict[str, Any]:
    """Call the model once for the whole world, and name the values to be described."""
    on, type_check = case.options, "no_type_check" not in case.options
    if case.operation == "copy":
        result = state_dict.copy_state_dict(state, other, type_check=type_check)
        return {"result": result, "second argument": other, "input": state}
    if case.operation == "similar":
        return {"answer": state_dict.check_state_dict_similarity(state, other), "second argument": other}
    if case.operation == "broadcast":
        state_dict.broadcast_state_dict(state, other, "cpu", None, "strict" in on, "cpu_offload" in on)
    else:
        state_dict.distribute_state_dict(state, other, "cpu")
    return {"result": other}


def _hard_layouts(case: StateDictCase) -> list[Layout]:
    """The strided and Partial layouts that the operation gathers from or scatters into."""
    layouts = [encode_order(tensor.layout) for tensor in tensors_in((case.state, case.other)) if tensor.layout]
    return [
        layout
        for layout in layouts
        if case.operation in ("gather", "distribute") and (layout.is_strided or layout.partials)
    ]


def _dtensor_defects(case: StateDictCase, release: Release) -> list[Defect]:
    """The entries for the redistribute or the scatter that an operation makes of each DTensor."""
    found: list[Defect] = []
    for tensor in tensors_in(case.state) if case.operation == "gather" else ():
        found += redistribute.AREA.defects(gathering(tensor, tensor.layout), release) if tensor.layout else ()
    for tensor in tensors_in(case.other) if case.operation == "distribute" else ():
        found += matching(LayoutCase(tensor.layout, tensor.dtype, scatter=True), release) if tensor.layout else ()
    # Neither operation asks for offsets or strides.
    return [defect for defect in found if Failure.WRONG_DATA in defect.failures or defect.symptom is None]


class StateDictArea(StateArea[StateDictCase]):
    name = "state-dict"
    classes = (
        "uneven",
        "empty",
        "strided",
        "sharded",
        "nested",
        "transposed",
        "meta",
        "ranks-only",
        "mismatched",
        "memory",
    )
    metadata_names = frozenset({"answer"})
    refusal_pattern = "^$|Unexpected value type|has no attribute '(keys|copy_)'|must match the size of tensor"
    refusal_pattern += "|unsupported placements|even sharding|unable to be interpreted into a corresponding shard_order"

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[StateDictCase]:
        return _cases(world_size)

    def world_size(self, case: StateDictCase) -> int:
        return case.world_size

    def classify(self, case: StateDictCase) -> set[str]:
        holds = {
            "ranks-only": case.ranks_only,
            "mismatched": "x" in case.state,
            "memory": {"pin_memory", "share_memory"} & set(case.options),
        }
        found = drawing.state_classes(case.state, case.other) | {name for name, held in holds.items() if held}
        return found & set(self.classes)

    def defects(self, case: StateDictCase, release: Release) -> tuple[Defect, ...]:
        return tuple(dict.fromkeys([*matching(case, release), *_dtensor_defects(case, release)]))

    def replay(self, case: StateDictCase, release: Release) -> Replay:
        return replay_state_dict(case, release)

    def may_be_unsupported(self, case: StateDictCase) -> bool:
        return bool(_hard_layouts(case))

    def refusing_ranks(self, case: StateDictCase) -> set[int] | None:
        """The ranks that must refuse: those on the tensors' meshes, since the others take no part in moving them."""
        meshes = [set(layout.mesh.members) for layout in _hard_layouts(case)]
        return set.intersection(*meshes) if meshes else None

    def check(self, case: StateDictCase, check: Check) -> None:
        if "pin_memory" in case.options:
            check.unchecked.add("real pinned memory, which needs an accelerator: torch's requests to pin were compared")
        super().check(case, check)

    def meaning(self, case: StateDictCase) -> Answers | None:
        return [answer_of(case, rank) for rank in range(case.world_size)] if is_valid(case) else None

    def model(self, case: StateDictCase, release: Release) -> Answers:
        state, other = (map_cases(tree, lambda tensor: modelled(tensor, release)) for tree in (case.state, case.other))
        ranks, on = range(case.world_size), case.options
        chosen: dict[str, Any] = {"ranks_only": case.ranks_only, "type_check": "no_type_check" not in on}
        if case.operation == "gather":
            results = state_dict.gather_state_dict([state] * len(ranks), cpu_offload="cpu_offload" in on, **chosen)
            return [{"result": described(results[rank], rank), "input": described(state, rank)} for rank in ranks]
        if case.operation == "offload":
            results = state_dict.offload_state_dict_to_cpu([state] * len(ranks), **chosen)
            return [{"result": described(results[rank], rank)} for rank in ranks]
        if case.operation == "create":
            made = state_dict.create_cpu_state_dict(state, "pin_memory" in on, "share_memory" in on, torch=release.name)
            return [{"memory": described(made, rank, _memory)} for rank in ranks]
        if case.operation == "flatten":
            return [_flattened(state, rank) for rank in ranks]
        values = _run(case, state, other, release)
        return [described(values, rank) for rank in ranks]

    def call(self, case: StateDictCase) -> tuple[str, SimpleNamespace]:
        state, other = map_cases((case.state, case.other), recipe)
        call = SimpleNamespace(state=state, other=other, ranks_only=case.ranks_only, options=case.options)
        return f"state_dicts:{case.operation}", call


AREA = StateDictArea()
