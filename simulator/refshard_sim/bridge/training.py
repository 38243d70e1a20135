"""Torch's private parts that recording a training run needs: module calls, FSDP's shards, and process groups."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils.data import dataloader

from refshard.dtypes import Array, as_dtype
from refshard.errors import UnsupportedError
from refshard.training.records.schema import Sharding
from refshard.training.records.writer import WRITTEN_AT_ONCE
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.private import private
from refshard_sim.bridge.snapshots import take_snapshot, view_as_torch


def on_module_call(wrapper: Callable[..., Any]) -> None:
    """Wrap every call of a module, outside the module's own hooks."""
    intercept(nn.Module, "_call_impl", wrapper)


def on_batch(wrapper: Callable[[object, Callable[[], Any]], Any]) -> None:
    """`wrapper(dataset, fetch)` gives the batch that a `DataLoader` hands on, or raises `StopIteration`."""
    intercept(dataloader._BaseDataLoaderIter, "__next__", lambda fetch, it: wrapper(it._dataset, lambda: fetch(it)))


def on_scaled_step(decide: Callable[[Any, bool, float], bool]) -> None:
    """`decide(optimizer, has_overflowed, scale)` says whether a `GradScaler` is to skip that optimizer's step."""
    stepping: dict[int, Any] = {}

    def settle(optimizer: Any, *more_flags: torch.Tensor) -> None:
        scaler = stepping.pop(id(optimizer))
        flags = [*scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values(), *more_flags]
        has_overflowed = any(flag.item() for flag in flags)
        is_skipped = decide(optimizer, has_overflowed, scaler.get_scale())
        for flag in flags if is_skipped != has_overflowed else ():
            flag.fill_(is_skipped)

    def step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            stepping[id(optimizer)] = scaler
        try:
            return original(scaler, optimizer, *args, **kwargs)
        finally:
            stepping.pop(id(optimizer), None)

    def step_unless_overflowed(
        original: Callable[..., Any], scaler: Any, optimizer: Any, *rest: Any, **more: Any
    ) -> Any:
        if id(optimizer) in stepping:
            settle(optimizer)
        return original(scaler, optimizer, *rest, **more)

    def before_fused_step(optimizer: Any, *_: object) -> None:
        """A fused optimizer is always called, and is told of the overflow."""
        if id(optimizer) in stepping and torch.is_tensor(getattr(optimizer, "found_inf", None)):
            settle(optimizer, optimizer.found_inf)

    intercept(torch.amp.GradScaler, "step", step)
    intercept(torch.amp.GradScaler, "_maybe_opt_step", step_unless_overflowed)
    register_optimizer_step_pre_hook(before_fused_step)


def initialise_lazily(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Do now what a lazy module's own hook would do as the call begins."""
    module._infer_parameters(module, args, kwargs)


def is_lazy_module(module: nn.Module) -> bool:
    return "_initialize_hook" in vars(module)


def is_loss(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.loss._Loss)


class EagerMode(TorchDispatchMode):
    """For a run in which nothing is compiled, and so no op need pay for being hidden from Dynamo."""

    supports_higher_order_operators = True
    is_lowest = False
    """Whether it is to see ops as they finally run, and so stays under all others."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


_KEPT_MODES: set[TorchDispatchMode] = set()
"""Torch 2.7 frees a mode that only its stack refers to as it pops it, which printing a tensor does."""


def keep_mode(mode: TorchDispatchMode, is_on: bool, on_top: bool = False) -> None:
    """Put a dispatch mode under the script's, so that it outlives their `with` blocks; or take it out.

    It goes under our other modes too, unless it is to be `on_top` of them.
    """
    _KEPT_MODES.add(mode)
    stack = _get_current_dispatch_mode_stack()
    users = [active for active in stack if getattr(active, "_mode_key", None) is None]
    if (mode in users) != is_on:
        for _ in users:
            _pop_mode()
        at = sum(isinstance(active, EagerMode) and (on_top or active.is_lowest) for active in users)
        for active in [*users[:at], mode, *users[at:]] if is_on else [active for active in users if active is not mode]:
            _push_mode(active)


@contextlib.contextmanager
def out_of_sight(ops: bool = True) -> Iterator[None]:
    """Hide the block from function modes and, with `ops`, from dispatch modes too."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch() if ops else contextlib.nullcontext():
        yield


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_inferring_shapes() -> bool:
    """Whether a pipeline stage is running its module on dummy inputs."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(code.co_name.endswith("_inference") and "pipelining" in code.co_filename for code in callers)


def version_of(tensor: torch.Tensor) -> int | None:
    """A count that every write in place raises. A tensor of inference mode has none."""
    return None if tensor.is_inference() else int(tensor._version)


def children_of(module: nn.Module) -> list[tuple[str, nn.Module | None]]:
    """A module's children by name. One that it has twice is listed under both names."""
    return list(module._modules.items())


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that this rank has of a tensor, out of autograd's sight."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    with torch._C._DisableTorchDispatch() if type(local) in (torch.Tensor, nn.Parameter) else contextlib.nullcontext():
        return local.data


def copy_out(tensor: torch.Tensor, may_borrow: bool = False) -> tuple[Array, Sharding | None]:
    """This rank's values, and how they are sharded if the tensor is a DTensor.

    With `may_borrow`, values that a record writes at once come as a view, which holds until the tensor changes.
    """
    with torch._C.DisableTorchFunction():
        snapshot = take_snapshot(tensor.to_dense() if tensor.is_sparse else tensor, borrow_from=WRITTEN_AT_ONCE)
    form = snapshot.form
    if snapshot.gap or form.norm:
        raise UnsupportedError(f"it is {snapshot.gap or 'a partial norm'}")
    array = np.frombuffer(snapshot.data, as_dtype(snapshot.dtype)).reshape(snapshot.shape)
    if isinstance(snapshot.data, memoryview) and not may_borrow:
        array = array.copy()
    return array, Sharding(form.shape, form.ranks, form.mesh_shape, form.placements) if form.ranks else None


def copy_in(local: torch.Tensor, values: Array) -> None:
    with out_of_sight(), torch.no_grad():
        local.copy_(view_as_torch(values).view(local.shape))


def sharded_parameters(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """FSDP2's shards of a module's parameters. While it has them gathered, their modules hold other tensors."""
    state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in filter(None, [getattr(state, "_fsdp_param_group", None)] if groups is None else groups):
        for parameter in group.fsdp_params:
            info = parameter._module_info
            for owner, name in zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]):
                is_sharded = parameter.sharded_state.name == "SHARDED"
                yield owner, name, getattr(owner, name) if is_sharded else parameter.sharded_param


class FlatPiece(NamedTuple):
    """This rank's piece of a parameter that FSDP1 has flattened."""

    owners: list[tuple[nn.Module, str]]
    flat: torch.Tensor
    within: slice
    """Its place in the rank's shard of `flat`."""
    sharding: Sharding
    view: torch.Tensor | None
    """The parameter that an optimizer gets under `use_orig_params`."""

    def local(self) -> torch.Tensor:
        with out_of_sight():
            return getattr(self.flat, "_local_shard", self.flat).data[self.within]


def flat_pieces(module: nn.Module) -> Iterator[FlatPiece]:
    handle = vars(module).get("_handle")
    if not hasattr(handle, "flat_param"):
        return
    assert handle is not None
    flat, ranks = handle.flat_param, tuple(dist.get_process_group_ranks(handle.process_group))
    for at, (info, shard, shape) in enumerate(zip(flat._param_infos, flat._shard_param_infos, flat._shapes)):
        owners = [(info.module, info.param_name)]
        owners += [
            (tied.module, tied.param_name)
            for tied in flat._shared_param_infos
            if (tied.prim_module, tied.prim_param_name) == owners[0]
        ]
        offset, start, count = (
            number or 0 for number in (shard.offset_in_shard, shard.intra_param_start_idx, shard.numel_in_shard)
        )
        sharding = Sharding(tuple(shape), ranks, span=(start, start + count))
        yield FlatPiece(
            owners, flat, slice(offset, offset + count), sharding, flat._params[at] if flat._params else None
        )


def process_groups(meshes: list[Any]) -> dict[str, tuple[int, ...]]:
    """This rank's groups, under the names of their mesh dims or their descriptions, or else numbered."""
    if not dist.is_initialized():
        return {}
    groups: dict[str, tuple[int, ...]] = {}
    for mesh in meshes:
        with torch._C._DisableTorchDispatch():
            grid = np.array(mesh.mesh.tolist())
        for position in np.argwhere(grid == dist.get_rank()).tolist():
            for dim, name in enumerate(mesh.mesh_dim_names or ()):
                line = np.moveaxis(grid, dim, -1)[tuple(position[:dim] + position[dim + 1 :])]
                groups.setdefault(name, tuple(sorted(line.tolist())))
    for at, (group, ranks) in enumerate(private("distributed_c10d:_world").pg_group_ranks.items()):
        description = str(getattr(group, "group_desc", "")).lower()
        is_named = not re.match(r"$|undefined|default_pg|mesh_", description)
        groups.setdefault(description if is_named else f"#{at}", tuple(sorted(ranks)))
    return groups


def default_store() -> Any:
    return private("distributed_c10d:_get_default_store")() if dist.is_initialized() else None
