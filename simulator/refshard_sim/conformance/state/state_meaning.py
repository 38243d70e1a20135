"""What each state-dict operation should leave on a rank, worked out by slicing whole tensors."""

from typing import Any

import numpy as np

from refshard.cases.state import StateDictCase, TensorCase, paired, values_in
from refshard.dtypes import Array, as_dtype
from refshard_sim.conformance.state.tensors import expected, map_cases, show_array, whole_of


def _has_structure_of(value: Any, other: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(other, dict) and value.keys() == other.keys()
    if isinstance(value, list | tuple):
        return isinstance(other, list | tuple) and len(value) == len(other)
    return isinstance(other, TensorCase) or not isinstance(value, TensorCase)


def _tensor_pairs(case: StateDictCase) -> list[tuple[TensorCase, TensorCase]] | None:
    """Each tensor with its companion, or None if the structures differ."""
    pairs = list(paired(case.state, case.other))
    if not all(_has_structure_of(*pair) for pair in pairs):
        return None
    return [pair for pair in pairs if isinstance(pair[0], TensorCase)]


def is_valid(case: StateDictCase) -> bool:
    checks_types = case.operation in ("gather", "offload", "copy") and "no_type_check" not in case.options
    if checks_types and any(isinstance(value, set) for value in values_in(case.state)):
        return False
    pairs = _tensor_pairs(case) if case.operation == "copy" else []
    return pairs is not None and all(new.shape[len(new.shape) - len(old.shape) :] == old.shape for old, new in pairs)


def _as_is(tree: Any, rank: int, plain: bool = False) -> Any:
    return map_cases(tree, lambda tensor: expected(tensor, rank), plain)


def _cast(source: TensorCase, target: TensorCase) -> Array:
    return np.broadcast_to(whole_of(source), target.shape).astype(as_dtype(target.dtype))


def _copied(value: Any, other: Any, rank: int, is_result: bool) -> Any:
    """The result of a copy, or else its companion afterwards. Only the result takes the source's plain values."""
    if isinstance(value, TensorCase):
        return expected(other, rank, _cast(value, other))
    if isinstance(value, dict):
        return (dict if is_result else type(other))(
            (key, _copied(value[key], other[key], rank, is_result)) for key in value
        )
    if isinstance(value, list | tuple):
        return type(value if is_result else other)(_copied(*pair, rank, is_result) for pair in zip(value, other))
    return value if is_result else _as_is(other, rank)


def _gathered(tensor: TensorCase, rank: int) -> str:
    whole = whole_of(tensor)
    return show_array(np.empty(0, whole.dtype) if tensor.layout and rank not in tensor.layout.mesh.members else whole)


def _filled(case: StateDictCase, rank: int) -> dict[str, Any]:
    local, is_broadcast = case.other or {}, case.operation == "broadcast"
    after = {
        key: _as_is(value, rank) for key, value in local.items() if key in case.state or "strict" not in case.options
    }
    for key, full in case.state.items():
        target = local.get(key)
        if not (isinstance(full, TensorCase) and full.shape):
            if key in local or not is_broadcast:
                after[key] = _as_is(full, rank)
        elif isinstance(target, TensorCase) and target.layout:
            keeps_dtype = is_broadcast and target.device != "meta"
            after[key] = expected(target, rank, _cast(full, target if keeps_dtype else full))
        elif target is not None:
            after[key] = expected(full, rank)
    return after


def _paths(tree: Any) -> list[tuple[Any, ...]]:
    if isinstance(tree, dict):
        return [(str(key), *path) for key, value in tree.items() for path in _paths(value)]
    if isinstance(tree, list | tuple):
        return [(index, *path) for index, value in enumerate(tree) for path in _paths(value)]
    return [()]


def answer_of(case: StateDictCase, rank: int) -> dict[str, Any]:
    state, is_kept = case.state, not case.ranks_only or rank in case.ranks_only
    match case.operation:
        case "gather":
            result = map_cases(state, lambda tensor: _gathered(tensor, rank), plain=True)
            return {"result": result if is_kept else {}, "input": _as_is(state, rank)}
        case "offload":
            return {"result": _as_is(state, rank, plain=True) if is_kept else {}}
        case "copy":
            result, companion = (_copied(state, case.other, rank, is_result) for is_result in (True, False))
            return {"result": result, "second argument": companion, "input": _as_is(state, rank)}
        case "similar":
            pairs = _tensor_pairs(case)
            answer = pairs is not None and all((old.shape, old.dtype) == (new.shape, new.dtype) for old, new in pairs)
            return {"answer": answer, "second argument": _as_is(case.other, rank)}
        case "broadcast" | "distribute":
            return {"result": _filled(case, rank)}
        case "flatten":
            return {"visited": _paths(state)}
    return {}
