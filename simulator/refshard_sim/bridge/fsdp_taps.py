"""Seeing FSDP2's gathers and reduce-scatters, which work on flat buffers and show no DTensor op."""

import inspect
import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed.fsdp
from torch.distributed.tensor import DTensor, Partial, Replicate

from refshard_sim.bridge import cuda
from refshard_sim.bridge.patching import guarded, wrap
from refshard_sim.bridge.private import private
from refshard_sim.bridge.snapshots import Snapshot, spec_like, wrap_local

_MODULE = "fsdp._fully_shard._fsdp_param_group"


class GradientTerms(NamedTuple):
    """One parameter's gradient before its reduction. Afterwards it should be `earlier + sum(terms) / divisor`."""

    terms: Snapshot
    earlier: Snapshot | None
    divisor: float
    via: torch.dtype | None
    gap: str | None


class FsdpObserver(Protocol):
    """What is told of each parameter's gather and reduction."""

    def snapshot(self, tensor: torch.Tensor) -> Snapshot: ...
    def fsdp_gather(self, name: str, sharded: DTensor, gathered: torch.Tensor) -> None: ...
    def fsdp_reduce(self, name: str, before: GradientTerms, gradient: DTensor | None) -> None: ...
    def fault(self, error: Exception) -> None: ...


def tap_fsdp(observer: FsdpObserver) -> None:
    """Report to `observer` for the rest of the process's life."""
    signature = inspect.signature(private(f"{_MODULE}:foreach_reduce"))

    def wait_for_unshard(original: Any, group: Any) -> None:
        gathering = bool(group._all_gather_result)
        original(group)
        for parameter in group.fsdp_params if gathering else ():
            observer.fsdp_gather(_name(parameter), parameter.sharded_param, parameter.unsharded_param)

    def foreach_reduce(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs).arguments
        parameters = list(call["fsdp_params"])
        if is_real := any(map(cuda.is_on_real_gpu, call["unsharded_grads"])):
            torch.cuda.synchronize()  # An earlier microbatch's gradient may still be on its way.
        before = [_before(observer, call, *pair) for pair in zip(parameters, call["unsharded_grads"])]
        result = original(*args, **kwargs)
        if is_real:  # The reduction, and any copy to the host, are still running on FSDP's own streams.
            torch.cuda.synchronize()
        for parameter, reduction in zip(parameters, before):
            observer.fsdp_reduce(_name(parameter), reduction, None if reduction.gap else parameter.sharded_param.grad)
        return result

    wrap(f"{_MODULE}:FSDPParamGroup.wait_for_unshard", guarded(wait_for_unshard, observer.fault))
    wrap(f"{_MODULE}:foreach_reduce", guarded(foreach_reduce, observer.fault))


def _name(parameter: Any) -> str:
    return str(parameter._param_fqn or parameter._module_info.param_name)


def _before(observer: FsdpObserver, call: dict[str, Any], parameter: Any, local: torch.Tensor) -> GradientTerms:
    sharded = parameter.sharded_param
    mesh, data_mesh = sharded.device_mesh, parameter.mesh_info.mesh
    names = mesh.mesh_dim_names or ()
    data_dims = [dim for dim, name in enumerate(names) if name in (data_mesh.mesh_dim_names or ())]
    data_dims = data_dims if mesh.ndim > data_mesh.ndim else list(range(mesh.ndim))
    # Each data-parallel rank holds a term of the gradient, still sharded as tensor parallelism shards the parameter.
    placements = [Partial() if dim in data_dims else placement for dim, placement in enumerate(sharded.placements)]
    gap = None
    if math.prod(mesh.size(dim) for dim in data_dims) != data_mesh.size():
        gap, placements = "data-parallel mesh dims not recognised", [Replicate()] * mesh.ndim
    elif call.get("all_reduce_hook") or getattr(sharded, "_post_accumulate_grad_hooks", None):
        gap = "a hook changes the gradient"
    elif call.get("reduce_scatter_reduce_op") is not None:
        gap = "a custom reduce op"
    elif call.get("all_reduce_group") and (not call["all_reduce_grads"] or call["partial_reduce_output"] is not None):
        gap = "the all-reduce is put off to a later step"
    return GradientTerms(
        observer.snapshot(sharded if gap else wrap_local(local, spec_like(sharded, placements, local.dtype))),
        None if sharded.grad is None else observer.snapshot(sharded.grad),
        call.get("gradient_divide_factor") or data_mesh.size(),
        call["reduce_dtype"],
        gap,
    )
