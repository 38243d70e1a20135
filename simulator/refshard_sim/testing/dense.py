"""`assert_matches_dense`: does a function compute the same on shards as on whole tensors?"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from refshard.errors import InputError
from refshard.numerics.rounding import widen
from refshard.numerics.tolerance import Tolerance
from refshard_sim.bridge.convert import to_numpy, to_torch
from refshard_sim.bridge.snapshots import take_snapshot
from refshard_sim.oracle.assembly import Discrepancy, Sharded, replicated_form
from refshard_sim.testing.conforms import check_sharded, gather

__tracebackhide__ = True

# Sharding reorders sums, which may cost about as much accuracy again as the dense function loses by itself.
_DENSE_ERROR_MARGIN = 4


def assert_matches_dense(
    fn: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Run `fn` on DTensor `inputs` and on the whole tensors that they stand for, and compare the two.

    Outputs are compared, inputs that `fn` changes in place, and the gradients of the inputs that require them. `fn`
    gets copies, so `inputs` are left as they were. If `fn` works only on DTensors, `reference` gives its dense
    counterpart. Every rank of the inputs' meshes must make the call.
    """
    tolerance = Tolerance(rtol, atol)
    given = _tensors(inputs, "input")
    if not any(isinstance(tensor, DTensor) for tensor in given.values()):
        raise InputError("assert_matches_dense got no DTensor, so both runs would be the same. Distribute an input.")
    wholes = {name: _whole(name, tensor) for name, tensor in given.items()}
    if any(whole is None for whole in wholes.values()):
        return  # This rank is off the mesh.
    sharded = _evaluate(fn, inputs, given, given)
    try:
        dense = _evaluate(reference or fn, inputs, given, wholes)
    except (AttributeError, RuntimeError) as error:
        if not hasattr(DTensor, getattr(error, "name", None) or "") and "DTensor" not in str(error):
            raise
        raise InputError(
            f"The function cannot run on whole tensors: {error}\nPass every DTensor that it uses as an input. "
            "If it needs DTensor's methods, give its dense counterpart as reference=."
        ) from error
    precise = _in_double(reference or fn, inputs, given, wholes)
    problems = [f"{name}: only the whole run has it." for name in dense if name not in sharded]
    floats = [tensor.dtype for tensor in given.values() if tensor.is_floating_point()]
    coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    for name, actual in sharded.items():
        if name not in dense:
            problems.append(f"{name}: only the sharded run has it.")
        elif problem := _compare(actual, dense[name], precise.get(name), tolerance, coarsest):
            problems.append(f"{name}: {problem}")
    if problems:
        raise AssertionError("\n".join(problems))


def _leaves(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {path: leaf for key, item in items for path, leaf in _leaves(item, f"{name}[{key!r}]").items()}
    if dataclasses.is_dataclass(value):
        return _leaves(vars(value), name)
    return {name: value}


def _tensors(value: Any, name: str) -> dict[str, Any]:
    return {path: leaf for path, leaf in _leaves(value, name).items() if isinstance(leaf, torch.Tensor)}


def _rebuild(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    if not _tensors(value, name):
        return value
    if isinstance(value, Mapping):
        return {key: _rebuild(item, f"{name}[{key!r}]", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_rebuild(item, f"{name}[{key}]", tensors) for key, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_rebuild(vars(value), name, tensors))
    return tensors[name]


def _whole(name: str, tensor: torch.Tensor) -> Any:
    if not isinstance(tensor, DTensor):
        return tensor
    try:
        sharded = gather(tensor)
        if sharded:
            sharded.check_replicas()
    except Discrepancy as found:
        raise AssertionError(f"{name}, before the call: {found}") from None
    return sharded and to_torch(sharded.value).to(tensor.device, tensor.dtype)


def _evaluate(fn: Callable[..., Any], inputs: Any, given: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Everything that is to be compared, by name."""
    leaves = {name: values[name].detach().requires_grad_(tensor.requires_grad) for name, tensor in given.items()}
    with torch.enable_grad():
        copies = {name: _copy(leaf) for name, leaf in leaves.items()}
        results = _leaves(fn(*_rebuild(inputs, "input", copies)), "output")
    differentiable = [
        result for result in results.values() if isinstance(result, torch.Tensor) and result.requires_grad
    ]
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if wanted and differentiable:
        seeds = [_cotangent(output, seed) for seed, output in enumerate(differentiable)]
        gradients = torch.autograd.grad(differentiable, list(wanted.values()), seeds, allow_unused=True)
        results |= {
            f"gradient of {name}": gradient for name, gradient in zip(wanted, gradients) if gradient is not None
        }
    return results | {f"{name}, after the call": copy for name, copy in copies.items()}


def _copy(leaf: torch.Tensor) -> torch.Tensor:
    """A differentiable copy. Some releases reduce a Partial in order to clone it, which would hide it from `fn`."""
    if not isinstance(leaf, DTensor) or not any(placement.is_partial() for placement in leaf.placements):
        return leaf.clone()
    local = leaf.to_local().clone()
    return DTensor.from_local(local, leaf.device_mesh, leaf.placements, shape=leaf.shape, stride=leaf.stride())


def _cotangent(output: torch.Tensor, seed: int) -> torch.Tensor:
    """The same uneven weights on every rank and in every dtype. All ones would hide gradients that are out of place."""
    eighths = torch.randint(1, 17, output.shape, generator=torch.Generator().manual_seed(seed))
    weights = (eighths / 8).to(output.device, output.dtype)
    if not isinstance(output, DTensor):
        return weights
    replicated = DTensor.from_local(weights, output.device_mesh, [Replicate()] * output.device_mesh.ndim)
    return replicated.redistribute(
        placements=[placement if placement.is_shard() else Replicate() for placement in output.placements]
    )


def _in_double(fn: Callable[..., Any], inputs: Any, given: dict[str, Any], wholes: dict[str, Any]) -> dict[str, Any]:
    """The whole run in float64, or nothing if `fn` mixes in tensors of its own dtype."""
    doubles = {name: whole.double() if whole.is_floating_point() else whole for name, whole in wholes.items()}
    try:
        return _evaluate(fn, inputs, given, doubles)
    except RuntimeError:
        return {}


def _alone(tensor: torch.Tensor) -> Sharded:
    """A plain result, which should be the whole on each rank."""
    rank, snapshot = dist.get_rank(), take_snapshot(tensor)
    return Sharded({rank: snapshot._replace(form=replicated_form(snapshot.form, (rank,)))}, rank)


def _compare(actual: Any, expected: Any, precise: Any, tolerance: Tolerance, coarsest: torch.dtype) -> str | None:
    if isinstance(actual, float) and isinstance(expected, float):
        # A Python float has forgotten its dtype, so it is taken to have that of the coarsest input.
        actual, expected = torch.tensor(actual, dtype=coarsest), torch.tensor(expected, dtype=coarsest)
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        is_same = type(actual) is type(expected) and np.array_equal(actual, expected)
        return None if is_same else f"it is {actual!r}, where the whole run gives {expected!r}."
    if isinstance(precise, torch.Tensor) and precise.shape == expected.shape and expected.is_floating_point():
        with np.errstate(invalid="ignore"):
            errors = np.abs(widen(to_numpy(expected)) - widen(to_numpy(precise)))
        floor = _DENSE_ERROR_MARGIN * errors[np.isfinite(errors)].max(initial=0)
        tolerance = dataclasses.replace(tolerance, floor=floor)
    try:
        sharded: Sharded | None = gather(actual) if isinstance(actual, DTensor) else _alone(actual)
        if sharded:
            check_sharded(sharded, expected, tolerance)
    except Discrepancy as found:
        return str(found)
    return None
