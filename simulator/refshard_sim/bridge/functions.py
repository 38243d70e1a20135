"""Running a user's function forward and backward, on plain tensors or on DTensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from refshard.dtypes import Array
from refshard.rulecheck.functions import as_outputs
from refshard_sim.bridge.convert import to_numpy, to_torch
from refshard_sim.bridge.custom_ops import Registration, register
from refshard_sim.bridge.dtensors import from_shards
from refshard_sim.bridge.ops import Held, Sharded, held


def _as_gradient_of(output: Any, whole: Array) -> Any:
    tensor = to_torch(whole).to(output.dtype)
    if not isinstance(output, DTensor):
        return tensor
    placements = [Replicate() if placement.is_partial() else placement for placement in output.placements]
    return distribute_tensor(tensor, output.device_mesh, placements, src_data_rank=None)


def _results(function: Callable[..., Any], tensors: list[Any], grad_outputs: Sequence[Array] | None) -> list[Any]:
    """The outputs or, given their gradients, each input's gradient or None."""
    if grad_outputs is None:
        return as_outputs(function(*tensors))
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    with torch.enable_grad():  # On copies, since a leaf cannot be changed in place.
        outputs = as_outputs(function(*(tensor.clone() for tensor in tensors)))
    pairs = [pair for pair in zip(outputs, grad_outputs) if getattr(pair[0], "requires_grad", False)]
    if not (pairs and leaves):
        return [None] * len(tensors)
    seeds = [_as_gradient_of(*pair) for pair in pairs]
    found = iter(torch.autograd.grad([output for output, _ in pairs], leaves, seeds, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


def run_whole(
    function: Callable[..., Any], arrays: Sequence[Array], grad_outputs: Sequence[Array] | None = None
) -> list[Any]:
    """The results on plain tensors, as arrays."""
    results = _results(function, list(map(to_torch, arrays)), grad_outputs)
    return [
        to_numpy(result) if isinstance(result, torch.Tensor) else result if result is None else np.asarray(result)
        for result in results
    ]


def run_sharded(
    function: Callable[..., Any],
    rules: Sequence[Registration],
    inputs: Sequence[Sharded],
    grad_outputs: Sequence[Array] | None,
) -> list[Held | None]:
    """On every rank: its part of each result on DTensors."""
    register(rules)
    results = _results(function, [from_shards(shards, layout, "cpu") for shards, layout in inputs], grad_outputs)
    return [None if result is None else held(result) for result in results]
