"""Torch's side of area `gradients`. Each public function runs on every rank."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from refshard.cases.layouts import RedistributeCase
from refshard.cases.ops import BackwardCase, Conversion
from refshard.dtypes import Array
from refshard_sim.bridge.collective_log import CollectiveLog
from refshard_sim.bridge.convert import from_torch_placement, to_numpy, to_torch, torch_dtype
from refshard_sim.bridge.dtensors import dense_strides, from_shards, planning, strided_placements
from refshard_sim.bridge.meshes import as_if_on, device_mesh
from refshard_sim.bridge.op_calls import TorchCall
from refshard_sim.bridge.ops import Sharded, held, make_call


def _convert(case: BackwardCase, mesh: Any, device: str) -> tuple[Any, Any]:
    """The call's input and its result. Only gradients are looked at, so the values are zeros."""
    layout, options = case.layout, {}
    if case.grad_placements is not None:
        options["grad_placements"] = strided_placements(case.grad_placements, mesh)
    local = torch.zeros(layout.local_shape(torch.distributed.get_rank()), dtype=torch_dtype(case.dtype), device=device)
    placed = {
        "placements": strided_placements(layout, mesh),
        "shape": torch.Size(layout.shape),
        "stride": dense_strides(layout.shape),
    }
    if case.call is Conversion.FROM_LOCAL:
        return local, DTensor.from_local(local.requires_grad_(), mesh, **placed, **options)
    tensor = DTensor.from_local(local, mesh, **placed).requires_grad_()
    if case.dst is None:
        return tensor, tensor.to_local(**options)
    return tensor, tensor.redistribute(mesh, strided_placements(case.dst, mesh))


def conversion_backward(case: BackwardCase, shards: Mapping[int, Array], bare: bool, device: str) -> dict[str, Any]:
    """This rank's part of the input's gradient, its placements if it is a DTensor, and the backward's collectives.

    Autograd refuses, or sums, a gradient of the wrong shape. With `bare` the backward is called without it, so that
    such a gradient can be told from any other fault.
    """
    mesh = device_mesh(case.layout.mesh, device)
    if mesh.get_coordinate() is None:
        return {"shard": np.empty(0, next(iter(shards.values())).dtype), "placements": None, "collectives": []}
    arriving = from_shards(shards, case.grad, device)
    with planning(RedistributeCase(case.grad, case.layout, case.dtype, device), mesh):
        source, result = _convert(case, mesh, device)
        seed = arriving if isinstance(result, DTensor) else arriving.to_local()
        with CollectiveLog() as log, torch.no_grad():
            found = (result.grad_fn.apply(seed) if bare else torch.autograd.grad(result, source, seed))[0]
    is_local = case.call is Conversion.FROM_LOCAL
    return {
        "shard": to_numpy(found if is_local else found.to_local()),
        "placements": None if is_local else tuple(map(from_torch_placement, found.placements)),
        "collectives": log.issued,
    }


def _op_gradients(call: TorchCall, tensors: list[Any]) -> tuple[Sequence[Any], list[Any]]:
    """The last tensor is the gradient of the result."""
    *leaves, arriving = tensors
    result = make_call(call, [leaf.requires_grad_() for leaf in leaves])
    with CollectiveLog() as log:
        return torch.autograd.grad(result, leaves, arriving), log.issued


def dense_op_backward(call: TorchCall, wholes: Sequence[Array], device: str) -> list[Array]:
    """Each input's gradient on plain tensors."""
    return list(map(to_numpy, _op_gradients(call, [to_torch(whole, device) for whole in wholes])[0]))


def op_backward(call: TorchCall, tensors: Sequence[Sharded], wholes: Sequence[Array], device: str) -> dict[str, Any]:
    """This rank's part of each input's gradient, the backward's collectives, and the dense gradients."""
    sharded = [from_shards(shards, layout, device) for shards, layout in tensors]
    with as_if_on(device, 1, sharded[0].device_mesh):
        gradients, issued = _op_gradients(call, sharded)
    return {"held": list(map(held, gradients)), "collectives": issued, "dense": dense_op_backward(call, wholes, device)}
