"""Megatron-Core, and code that marks its tensors as Megatron does.

    on the rank                                             in the whole model
    chunk.decoder.layers.0.mlp.experts.local_experts.1      decoder.layers.2.mlp.experts.local_experts.3
    linear_fc1.weight, as [gate 1 | up 1]                   two spans of [gate 0 | gate 1 | up 0 | up 1]

Whatever a release does not say is left to be found by value.
"""

import gc
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from refshard.training.records.schema import Share
from refshard_sim.bridge.training import out_of_sight
from refshard_sim.capture.training.adapters.base import Adapter
from refshard_sim.capture.training.modules import join, wrapped_by
from refshard_sim.capture.training.slots import MasterLink, TensorSlot


class Megatron(Adapter):
    def describe(self, slots: Sequence[TensorSlot], modules: Sequence[tuple[str, nn.Module]]) -> None:
        names, experts = _whole_names(modules), _experts_by_owner(modules)
        entries = _checkpoint_entries(slots, modules, names)
        for slot in slots:
            owner, _, key = slot.name.rpartition(".")
            tensor = slot.tensor()
            if owner in names or owner in experts:
                name = join(names.get(owner, owner), _expert_key(key, experts.get(owner, ())))
                slot.declared = replace(slot.declared, layer_name=name)
            dim = getattr(tensor, "partition_dim", None) if getattr(tensor, "tensor_model_parallel", True) else None
            if isinstance(dim, int) and dim >= 0:
                stride = int(getattr(tensor, "partition_stride", 1))
                slot.declared = replace(slot.declared, partition_dim=dim, partition_stride=stride)
            if tensor is not None and id(tensor) in entries:
                _declare_share(slot, tensor, entries[id(tensor)])

    def parameters_behind(self, masters: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        for optimizer in _optimizers_of(masters):
            for key in ("float16_groups", "model_float16_groups", "model_fp32_groups"):
                yield from (parameter for group in getattr(optimizer, key, ()) for parameter in group)

    def link(self, masters: Sequence[torch.Tensor], slots: Sequence[TensorSlot]) -> Iterator[torch.Tensor]:
        """Link the distributed optimizer's copies by its own ranges. Values cannot place a stretch of ones or zeros."""
        unlinked, by_tensor = set(map(id, masters)), {id(slot.tensor()): slot for slot in slots}
        for optimizer in _optimizers_of(masters):
            groups = (getattr(optimizer, key, ()) for key in ("model_float16_groups", "shard_fp32_from_float16_groups"))
            ranges_of = getattr(optimizer, "_get_model_param_range_map", None)
            for parameter, master in (pair for both in zip(*groups) for pair in zip(*both)):
                if ranges_of and id(master) in unlinked and (slot := by_tensor.get(id(parameter))):
                    start = ranges_of(parameter)["param"].start
                    slot.links.append(MasterLink(master, slice(0, master.numel()), start, is_copy=True))
                    yield master

    def master_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return getattr(parameter, "main_param", None)

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        found = (getattr(tensor, key, None) for key in ("decoupled_grad", "main_grad"))
        return next((gradient for gradient in found if gradient is not None), None)


def _imported(module: str, name: str) -> Any:
    """A name from Megatron-Core, or None if the script has not imported its module."""
    return getattr(sys.modules.get(f"megatron.core.{module}"), name, None)


def _optimizers_of(masters: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Megatron's optimizers around the torch ones that hold these tensors, found through the garbage collector."""
    base, wanted = _imported("optimizer.optimizer", "MegatronOptimizer"), set(map(id, masters))
    kinds = [base] if base and wanted else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    for optimizer in gc.get_referrers(*kinds) if kinds else ():
        inner = vars(optimizer).get("optimizer") if type(optimizer) in kinds else None
        if any(id(tensor) in wanted for group in getattr(inner, "param_groups", ()) for tensor in group["params"]):
            yield optimizer


def _whole_names(modules: Sequence[tuple[str, nn.Module]]) -> dict[str, str]:
    """The whole model's name for each module that this rank names otherwise, as it counts from 0."""
    names = dict.fromkeys(_chunks(modules), "")
    experts = _experts_by_owner(modules)
    in_layers = set()
    for name, module in modules:
        above, _, last = name.rpartition(".")
        number = vars(module).get("layer_number")
        if name in names:
            continue
        if isinstance(number, int) and last.isdigit() and above not in in_layers:
            names[name] = join(names.get(above, above), str(number - 1))
            in_layers.add(name)
        elif last.isdigit() and above.endswith(".local_experts") and int(last) < len(experts.get(above, ())):
            names[name] = join(names.get(above, above), str(experts[above][int(last)]))
        elif above in names:
            names[name] = join(names[above], last)
        if above in in_layers:
            in_layers.add(name)
    return names


def _chunks(modules: Sequence[tuple[str, nn.Module]]) -> list[str]:
    """The names of a rank's virtual stages, which together stand for one model. A teacher's are left out."""
    chunks = {
        name: module
        for name, module in modules
        if name
        and "pre_process" in vars(module)
        and getattr(vars(module).get("config"), "virtual_pipeline_model_parallel_size", None)
    }
    inner = {id(child) for _, module in modules for child in module.children() if child is not wrapped_by(module)}
    chunks = {name: module for name, module in chunks.items() if "." not in name and id(module) not in inner}
    trained = [name for name, module in chunks.items() if any(hasattr(one, "main_grad") for one in module.parameters())]
    return trained or list(chunks)


def _experts_by_owner(modules: Sequence[tuple[str, nn.Module]]) -> dict[str, Sequence[int]]:
    """The numbers of a rank's experts in the whole layer, for each child of the module that runs them."""
    return {
        join(name, "experts", key): numbers
        for name, module in modules
        if isinstance(numbers := vars(module).get("local_expert_indices"), list)
        and isinstance(experts := getattr(module, "experts", None), nn.Module)
        for key, _ in experts.named_children()
    }


def _expert_key(key: str, experts: Sequence[int]) -> str:
    """The whole model's key for a grouped layer's `weight0`, `weight1`..., which count the rank's own experts."""
    found = re.fullmatch(r"(weight|bias)(\d+)", key)
    return f"{found[1]}{experts[int(found[2])]}" if found and int(found[2]) < len(experts) else key


def _checkpoint_entries(
    slots: Sequence[TensorSlot], modules: Sequence[tuple[str, nn.Module]], names: dict[str, str]
) -> dict[int, list[Any]]:
    """By each tensor's id, the pieces in which Megatron would save it."""
    describe = _imported("transformer.utils", "sharded_state_dict_default")
    # Describing a model under FSDP may gather it, and a stage that waits for its input would never join in.
    tensors = (slot.tensor() for slot in slots if slot.declared.kind == "parameter")
    if describe is None or any(slot.declared.is_gathered for slot in slots) or any(map(_is_dtensor, tensors)):
        return {}
    entries: dict[int, list[Any]] = {}
    owners, described = {id(slot.owner) for slot in slots}, set[int]()
    for name, module in modules:
        if id(module) in described or wrapped_by(module) or not hasattr(module, "sharded_state_dict"):
            continue
        described.update(inside := set(map(id, module.modules())))
        title = names.get(name, name)
        try:
            with out_of_sight():
                for entry in describe(module, title and f"{title}.").values() if inside & owners else ():
                    if isinstance(tensor := getattr(entry, "data", None), torch.Tensor):
                        entries[id(tensor)] = entry.build() if hasattr(entry, "build") else [entry]
        except Exception:  # A model that cannot be saved may still train, and its attributes still place it.
            continue
    return entries


def _is_dtensor(tensor: torch.Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


@out_of_sight()
def _declare_share(slot: TensorSlot, tensor: torch.Tensor, pieces: Any) -> None:
    share = _share_of(tensor, pieces)
    if share is None:
        slot.declared = replace(slot.declared, partition_dim=None)  # It is not cut in plain blocks.
    elif getattr(tensor, "shared", False):
        slot.declared = replace(slot.declared, share=replace(share, is_tied=True), layer_name=pieces[0].key)
    else:
        slot.declared = replace(slot.declared, share=share)


def _share_of(tensor: torch.Tensor, pieces: Any) -> Share | None:
    """The tensor's share of the whole, if its checkpoint pieces cut it along one dim. Several keys lie in a row."""
    kind = _imported("dist_checkpointing.mapping", "ShardedTensor")
    if not isinstance(pieces, list) or not all(isinstance(piece, kind) for piece in pieces):
        return None
    shapes = {piece.key: tuple(piece.global_shape[piece.prepend_axis_num :]) for piece in pieces}
    if {len(shape) for shape in shapes.values()} != {tensor.ndim}:
        return None
    dims = {dim for shape in shapes.values() for dim, length in enumerate(shape) if length != tensor.shape[dim]}
    if len(dims) != 1:
        return Share(tuple(tensor.shape)) if not dims and len(shapes) == 1 else None
    dim, done = dims.pop(), 0
    lengths = [shape[dim] for shape in shapes.values()]
    spans: list[tuple[int, ...]] = []
    for piece in pieces:
        own = tensor.detach()[(slice(None),) * dim + (slice(done, done + piece.local_shape[dim]),)]
        if (piece.data.data_ptr(), piece.data.shape, piece.data.stride()) != (own.data_ptr(), own.shape, own.stride()):
            return None
        start = sum(lengths[: list(shapes).index(piece.key)]) + piece.global_offset[piece.prepend_axis_num + dim]
        spans.append((start, start + own.shape[dim]))
        done += own.shape[dim]
    shape = (*tensor.shape[:dim], sum(lengths), *tensor.shape[dim + 1 :])
    return Share(shape) if shape == tensor.shape else Share(shape, dim, tuple(spans))
