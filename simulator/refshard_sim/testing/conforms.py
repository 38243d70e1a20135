"""`assert_conforms`: do these shards make sense together, and do they stand for the right tensor?"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from refshard.errors import InputError, UnsupportedError
from refshard.numerics.tolerance import Tolerance
from refshard.text import format_ranks, quoted
from refshard_sim.bridge.exchange import is_sharded_tensor, share, share_over, share_sharded_tensor
from refshard_sim.bridge.snapshots import take_snapshot
from refshard_sim.oracle.assembly import Discrepancy, Sharded, group_ranks, replicated_form
from refshard_sim.oracle.causes import likely_cause, wrong_value
from refshard_sim.testing.boxes import as_expected, check_holdings

__tracebackhide__ = True

_MOST_REPORTED_KEYS = 10


def assert_conforms(
    x: object, expected: object = None, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Check a DTensor, a ShardedTensor or a state dict. Every rank that shares it must make the call.

    Ranks must agree on the metadata, each local shape must fit the layout, replicas must be equal, and the shards must
    stand for `expected`, if that is given: a whole tensor, or a state dict of them. A plain tensor is taken to be
    replicated. Tolerances default to a few roundings of the dtype; `rtol=0, atol=0` asks for equality.
    """
    if not isinstance(x, torch.Tensor | Mapping | list | tuple):
        raise InputError(f"assert_conforms takes a DTensor, a ShardedTensor or a state dict, not {quoted(x)}.")
    if not dist.is_initialized():
        raise InputError("assert_conforms needs a process group. Call it in a test that is marked @ranks(n).")
    tolerance = Tolerance(rtol, atol)
    problems = (
        _problems_of_tensor(x, expected, tolerance)
        if isinstance(x, torch.Tensor)
        else _problems_of_state(x, expected, tolerance)
    )
    if len(problems) > _MOST_REPORTED_KEYS:
        problems[_MOST_REPORTED_KEYS:] = [f"... and {len(problems) - _MOST_REPORTED_KEYS} more."]
    if problems:
        raise AssertionError("\n".join(problems))


def gather(tensor: torch.Tensor) -> Sharded | None:
    """A DTensor's shards, or a plain tensor's replicas, on every rank that holds one. Raises `Discrepancy`."""
    snapshot = take_snapshot(tensor)
    if isinstance(tensor, DTensor):
        snapshots = share_over(tensor.device_mesh, snapshot)
    else:
        snapshots = share(snapshot._replace(form=replicated_form(snapshot.form, tuple(range(dist.get_world_size())))))
    if not snapshots:
        return None
    first = min(snapshots)
    if snapshots[first].form.gap:
        raise UnsupportedError(f"Cannot check {snapshots[first].form}: it has {snapshots[first].form.gap}.")
    sharded = Sharded(snapshots, first)
    if sharded.gap:
        raise UnsupportedError(f"Cannot check the values of {sharded.form}: its shards are {sharded.gap}.")
    return sharded


def check_sharded(tensor: Sharded, expected: object, tolerance: Tolerance) -> None:
    """Raise `Discrepancy` unless replicas are equal and the value is `expected`, if that is given."""
    whole = None if expected is None else as_expected(expected, tensor.form.shape, tensor.form.dtype)
    try:
        tensor.check_replicas()
    except Discrepancy as found:
        raise found.restated(after="" if whole is None else likely_cause(tensor, whole)) from None
    if whole is not None:
        spread = tensor.spread if tensor.is_rounded else None
        wrong = tolerance.wrong_elements(tensor.value, whole, tensor.form.dtype, spread)
        if wrong.any():
            raise wrong_value(tensor, whole, wrong)


def _problems_of_tensor(tensor: torch.Tensor, expected: object, tolerance: Tolerance) -> list[str]:
    form = ""
    try:
        if is_sharded_tensor(tensor):
            check_holdings(share_sharded_tensor(tensor), expected, tolerance)
        elif sharded := gather(tensor):
            form = f"{sharded.form}: " if isinstance(tensor, DTensor) else ""
            check_sharded(sharded, expected, tolerance)
    except Discrepancy as found:
        return [f"{form}{found}"]
    return []


def _flatten(
    value: object, shape: object, path: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[object, ...], object]]:
    """The leaves of `value`. It is a leaf wherever `shape` has a tensor, so nested lists can stand for one."""
    if isinstance(shape, torch.Tensor) or not isinstance(value, Mapping | list | tuple):
        yield path, value
        return
    guide = dict(_items(shape)) if isinstance(shape, Mapping | list | tuple) else {}
    for key, item in _items(value):
        yield from _flatten(item, guide.get(key), (*path, key))


def _items(container: Mapping[object, object] | list[object] | tuple[object, ...]) -> list[tuple[object, object]]:
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


def _key(path: tuple[object, ...]) -> str:
    return repr(".".join(map(str, path)))


def _problems_of_state(state: object, expected: object, tolerance: Tolerance) -> list[str]:
    values = dict(_flatten(state, state))
    wanted = {} if expected is None else dict(_flatten(expected, state))
    outlines = share({path: _outline(value) for path, value in values.items()})
    problems = []
    # Rank 0's order, so that ranks which list their keys differently still check the same tensor together.
    for path in dict.fromkeys(path for outline in outlines.values() for path in outline):
        views = group_ranks({rank: outline.get(path, "missing") for rank, outline in outlines.items()})
        value = values.get(path)
        if len(views) > 1:
            found = [
                "ranks disagree: " + "; ".join(f"{view} on {format_ranks(ranks)}" for view, ranks in views.items())
            ]
        elif isinstance(value, torch.Tensor):
            found = _problems_of_tensor(value, wanted.get(path), tolerance)
        elif path in wanted and not _are_equal(value, wanted[path]):
            found = [f"it is {quoted(value)}, where {quoted(wanted[path])} is expected."]
        else:
            found = []
        problems += [f"{_key(path)}: {problem}" for problem in found]
    if expected is not None:
        problems += [f"{_key(path)}: missing from the state dict." for path in wanted if path not in values]
        problems += [f"{_key(path)}: missing from `expected`." for path in values if path not in wanted]
    return problems


def _are_equal(value: Any, expected: Any) -> bool:
    return bool(np.array_equal(value, expected)) or (isinstance(value, float) and repr(value) == repr(expected))


def _outline(value: object) -> str:
    """What ranks must agree on before they can check a value together."""
    if isinstance(value, torch.Tensor):
        return (
            "a ShardedTensor" if is_sharded_tensor(value) else "a DTensor" if isinstance(value, DTensor) else "a tensor"
        )
    is_simple = isinstance(value, int | float | str | bytes | torch.dtype | None)
    return repr(value) if is_simple else f"a {type(value).__name__}"
