"""DeepSpeed: ZeRO's shards and master weights, its experts, and its own loss scaler."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from refshard.training.records.schema import Sharding
from refshard_sim.bridge.training import out_of_sight
from refshard_sim.capture.training.adapters.base import Adapter, DecideSkip
from refshard_sim.capture.training.modules import join
from refshard_sim.capture.training.slots import MasterLink, TensorSlot, link_by_address

# Each of its optimizers' names for the model's flat weights, cut by rank, and for this rank's master weights.
_CUT_BY_RANK = {
    "parallel_partitioned_bit16_groups": "single_partition_of_fp32_groups",
    "bf16_partitioned_groups": "fp32_groups_flat_partition",
}


class DeepSpeed(Adapter):
    """An engine's optimizer wraps the script's, and gives that flat master weights to step, a group at a time."""

    def __init__(self) -> None:
        self._wrappers: list[Any] = []
        self._watched: set[int] = set()

    def describe(self, slots: Sequence[TensorSlot], modules: Sequence[tuple[str, nn.Module]]) -> None:
        engine_type = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
        if engine_type is None:
            return
        engines = (module for _, module in modules if isinstance(module, engine_type))
        self._wrappers = [engine.optimizer for engine in engines if hasattr(engine.optimizer, "optimizer")]
        experts = dict(_expert_names(modules))
        for slot in slots:
            if expert := next((name for name in experts if slot.name.startswith(name)), None):
                slot.declared = replace(slot.declared, layer_name=experts[expert] + slot.name.removeprefix(expert))
            if (parameter := _partitioned(slot)) is not None:
                _describe_shard(slot, parameter)

    def link(self, masters: Sequence[torch.Tensor], slots: Sequence[TensorSlot]) -> Iterable[torch.Tensor]:
        """Link all of ZeRO's masters, and not just those given: under ZeRO-3 the optimizer is empty between steps."""
        linked = {id(link.tensor) for slot in slots for link in slot.links}
        by_parameter = {id(slot.links[0].tensor): slot for slot in slots if slot.links}
        known = []
        for wrapper in self._wrappers:
            for master, weights in _masters_of(wrapper):
                known.append(master)
                if id(master) in linked:
                    continue
                if isinstance(weights, torch.Tensor):
                    link_by_address(master, slots, copy_of=weights)
                else:
                    _link_shards(master, weights, by_parameter)
        return known

    def watch_skips(self, decide: DecideSkip) -> None:
        for wrapper in self._wrappers:
            checker = getattr(wrapper, "overflow_checker", wrapper)
            if id(wrapper) not in self._watched and hasattr(checker, "has_overflow"):
                self._watched.add(id(wrapper))
                checker.has_overflow = functools.partial(_has_overflow, checker.has_overflow, wrapper, decide)

    def premakes_update(self, group: Mapping[str, Any], tensor: torch.Tensor) -> bool:
        """Muon needs whole matrices, so ZeRO runs it before it flattens them."""
        return bool(self._wrappers and group.get("use_muon")) and tensor.ndim < 2

    def factor_on_gradients(self, step_keywords: Mapping[str, Any]) -> float:
        """Its Adam for CPUs unscales and clips as it reads each gradient."""
        return float(step_keywords.get("grad_scale", 1)) if self._wrappers else 1

    def drop_gathered(self, slots: Iterable[TensorSlot]) -> None:
        for parameter in map(_partitioned, slots):
            is_gathered = parameter is not None and parameter.ds_status.name == "AVAILABLE"
            if is_gathered and not parameter.ds_active_sub_modules:
                parameter.partition()


def _partitioned(slot: TensorSlot) -> Any:
    """The slot's parameter, if ZeRO-3 keeps it empty between uses."""
    parameter = slot.links[0].tensor if slot.links else None
    return parameter if getattr(parameter, "ds_tensor", None) is not None else None


def _describe_shard(slot: TensorSlot, parameter: Any) -> None:
    """Declare a ZeRO-3 shard: an equal stretch of the flattened parameter. The last ranks' end in padding."""
    group, length = parameter.ds_process_group, parameter.ds_tensor.ds_numel
    start, stop = (min(parameter.ds_numel, (dist.get_rank(group) + end) * length) for end in (0, 1))
    if parameter.ds_tensor.numel() < length or parameter.ds_tensor.dtype != parameter.dtype:
        return  # It is on a disk, or quantised.

    def shard() -> torch.Tensor:
        with out_of_sight():
            return parameter.ds_tensor.data[: stop - start]

    ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
    slot.tensor, slot.sharding = shard, Sharding(tuple(parameter.ds_shape), ranks, span=(start, stop))
    slot.declared = replace(slot.declared, is_gathered=True, is_watched=False)


def _masters_of(wrapper: Any) -> Iterable[tuple[torch.Tensor, Any]]:
    """Each flat tensor of master weights, with the model's memory that it copies, or else with ZeRO-3's parameters."""
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return zip(wrapper.fp32_partitioned_groups_flat, wrapper.fp16_groups)
    for cut, masters in _CUT_BY_RANK.items():
        if hasattr(wrapper, cut):
            ranks = map(dist.get_rank, wrapper.real_dp_process_group)
            return zip(getattr(wrapper, masters), (parts[rank] for parts, rank in zip(getattr(wrapper, cut), ranks)))
    return zip(getattr(wrapper, "fp32_groups_flat", ()), getattr(wrapper, "fp16_groups_flat", ()))


def _link_shards(master: torch.Tensor, parameters: Sequence[Any], slots: Mapping[int, TensorSlot]) -> None:
    at = 0
    for parameter in parameters:
        if (slot := slots.get(id(parameter))) and slot.sharding:
            start, stop = slot.sharding.span
            slot.links.append(MasterLink(master, slice(at, at + stop - start), is_copy=True))
        at += parameter.ds_tensor.ds_numel


def _has_overflow(original: Callable[..., bool], wrapper: Any, decide: DecideSkip, *args: Any, **kwargs: Any) -> bool:
    has_overflowed, is_emptied = original(*args, **kwargs), hasattr(wrapper, "_set_fp32_optimizer_param_groups")
    if is_emptied:
        wrapper._set_fp32_optimizer_param_groups()
    is_skipped = decide(wrapper.optimizer, bool(has_overflowed), float(wrapper.loss_scale))
    if is_emptied:
        wrapper._clear_fp32_optimizer_param_groups()
    return is_skipped


def _expert_names(modules: Sequence[tuple[str, nn.Module]]) -> Iterator[tuple[str, str]]:
    """Each expert's name on this rank, which counts from 0, and in the whole model. Both end in a dot."""
    for name, module in modules:
        if (group := vars(module).get("ep_group")) is not None and hasattr(module, "experts"):
            above = join(name, "experts.deepspeed_experts")
            count = len(getattr(module.experts, "deepspeed_experts", ()))
            yield from ((f"{above}.{at}.", f"{above}.{dist.get_rank(group) * count + at}.") for at in range(count))
