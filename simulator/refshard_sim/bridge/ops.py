"""Running real ops on real DTensors. Each public function runs on every rank."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from refshard.cases.aten import Constant
from refshard.dtypes import Array
from refshard.layout import Layout
from refshard_sim.bridge.collective_log import CollectiveLog
from refshard_sim.bridge.convert import layout_of, to_numpy, to_torch, torch_dtype
from refshard_sim.bridge.dtensors import from_shards
from refshard_sim.bridge.meshes import as_if_on
from refshard_sim.bridge.op_calls import OperandIndex, TorchCall

Sharded = tuple[Mapping[int, Array], Layout]
Held = tuple[Array, Layout | None]
"""One rank's part of a result; a plain number has no layout. A class of this module would load torch in the parent."""


def held(result: Any) -> Held:
    """This rank's part of a result."""
    if not isinstance(result, DTensor):
        return to_numpy(result if isinstance(result, torch.Tensor) else _exact_tensor(result)), None
    # Norms and embeddings leave Partials of their own kinds, which only torch can reduce.
    if any(isinstance(placement, Partial) and type(placement) is not Partial for placement in result.placements):
        result = result.redistribute(
            placements=[Replicate() if placement.is_partial() else placement for placement in result.placements]
        )
    return to_numpy(result.to_local()), layout_of(result)


def _exact_tensor(number: Any) -> Any:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def _filled(argument: Any, tensors: Sequence[Any]) -> Any:
    if isinstance(argument, list):
        return [_filled(item, tensors) for item in argument]
    if isinstance(argument, Constant):
        return torch_dtype(argument.name)
    return tensors[argument.index] if isinstance(argument, OperandIndex) else argument


def make_call(call: TorchCall, tensors: Sequence[Any]) -> Any:
    result = operator.attrgetter(call.path)(torch)(*_filled(list(call.args), tensors), **call.kwargs)
    if call.zeroes:
        result.zero_()
        return tensors[0]
    return getattr(result, call.field) if call.field else result


def run_calls(
    calls: Sequence[TorchCall], inputs: Sequence[Sharded], wholes: Sequence[Array], device: str
) -> dict[str, Any]:
    """The last call's result and collectives, and from the first rank its result on plain tensors."""
    tensors = [from_shards(shards, layout, device) for shards, layout in inputs]
    for call in calls:
        # Torch prices a move by the number of GPUs on this host, so every host is made to count as having one.
        with as_if_on(device, 1, tensors[0].device_mesh), CollectiveLog() as log:
            result = make_call(call, tensors)
    seen = {"held": held(result), "collectives": log.issued}
    if torch.distributed.get_rank() == 0:
        seen["dense"] = held(make_call(calls[-1], [to_torch(whole, device).clone() for whole in wholes]))[0]
    return seen
