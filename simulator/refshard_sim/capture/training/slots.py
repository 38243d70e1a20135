"""A rank's parameters and buffers, and the way from an optimizer's tensors to them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import nn

from refshard.dtypes import Array
from refshard.training.records.schema import Declared, Sharding
from refshard_sim.bridge.training import (
    copy_out,
    flat_pieces,
    is_persistent,
    local_of,
    out_of_sight,
    sharded_parameters,
)
from refshard_sim.capture.training.modules import join


class MasterLink(NamedTuple):
    """An optimizer's tensor that stands for a parameter, or that has a stretch which stands for a stretch of one."""

    tensor: torch.Tensor
    within: slice | None = None
    """The stretch, in the flattened `tensor`."""
    start: int = 0
    """Where that stretch begins in the rank's flattened part of the parameter."""
    is_copy: bool = False
    """Whether it has memory of its own, as master weights do."""


@dataclass(eq=False)
class TensorSlot:
    name: str
    declared: Declared
    tensor: Callable[[], torch.Tensor | None]
    sharding: Sharding | None = None
    """Set for FSDP1 and ZeRO-3, whose tensors do not say how they are sharded."""
    links: list[MasterLink] = field(default_factory=list)
    owner: nn.Module | None = None

    @property
    def is_trained(self) -> bool:
        return not self.declared.is_spare and any(link.tensor.requires_grad or link.is_copy for link in self.links)

    @property
    def is_bare_copy(self) -> bool:
        """Whether neither a module nor an optimizer holds it."""
        return self.owner is None and not self.links

    def read(self) -> tuple[Array, Sharding | None] | None:
        """The tensor's values and sharding. The array may share its memory, so store it before the tensor changes."""
        tensor = self.tensor()
        if tensor is None:
            return None
        array, sharding = copy_out(tensor, may_borrow=True)
        return array, self.sharding or sharding

    def stretch(self, link: MasterLink) -> Sharding | None:
        """Which part of this parameter a link stands for."""
        if link.within is None or (parameter := self.tensor()) is None:
            return self.sharding
        whole = self.sharding or Sharding(tuple(parameter.shape), span=(0, 0))
        start = whole.span[0] + link.start
        return replace(whole, span=(start, start + link.within.stop - link.within.start))


def trained_parameters(slots: Sequence[TensorSlot]) -> list[tuple[TensorSlot, torch.Tensor]]:
    found = ((slot, slot.tensor()) for slot in slots if slot.declared.kind == "parameter")
    return [(slot, tensor) for slot, tensor in found if tensor is not None and tensor.requires_grad]


def link_by_address(tensor: torch.Tensor, slots: Sequence[TensorSlot], copy_of: torch.Tensor | None = None) -> bool:
    """Link a tensor to the parameters that share memory with it, or with its original. Returns whether any do."""
    is_linked, is_copy = False, copy_of is not None
    with out_of_sight():
        ours = local_of(tensor if copy_of is None else copy_of)
        for slot, parameter in trained_parameters(slots):
            theirs = local_of(parameter)
            if theirs.dtype == ours.dtype and theirs.is_contiguous() and ours.is_contiguous():
                shift = (theirs.data_ptr() - ours.data_ptr()) // ours.itemsize
                first, past = max(0, shift), min(ours.numel(), shift + theirs.numel())
                if first < past:
                    is_whole = not shift and ours.shape == theirs.shape
                    slot.links.append(
                        MasterLink(tensor, None if is_whole else slice(first, past), first - shift, is_copy)
                    )
                    is_linked = True
    return is_linked


def has_values(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def is_plain_parameter(tensor: torch.Tensor | None) -> bool:
    """Whether autograd gives this tensor a plain gradient. A scripted module's parameters are bare tensors."""
    return tensor is not None and type(tensor) in (nn.Parameter, torch.Tensor) and tensor.requires_grad


def itself(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: tensor


def slots_of(modules: Sequence[tuple[str, nn.Module]]) -> list[TensorSlot]:
    """The modules' parameters and buffers, in the model's order. A tied tensor has one slot, under its first name."""
    gathered = {(id(owner), key): shard for _, module in modules for owner, key, shard in sharded_parameters(module)}
    pieces = [piece for _, module in modules for piece in flat_pieces(module)]
    flattened: dict[int, dict[str, int]] = {}
    for at, piece in enumerate(pieces):
        for owner, key in piece.owners:
            flattened.setdefault(id(owner), {})[key] = at
    flats = {id(piece.flat) for piece in pieces}
    found: dict[object, TensorSlot] = {}

    def add(identity: object, slot: TensorSlot) -> None:
        first = found.setdefault(identity, slot)
        if slot.name not in (first.name, *first.declared.aliases):
            first.declared = replace(first.declared, aliases=(*first.declared.aliases, slot.name))

    for name, module in modules:
        own = flattened.get(id(module), {})
        for key, at in own.items():
            piece = pieces[at]
            link = MasterLink(piece.flat, piece.within) if piece.view is None else MasterLink(piece.view)
            declared = Declared("parameter", is_gathered=True)
            add(("flat", at), TensorSlot(join(name, key), declared, piece.local, piece.sharding, [link], module))
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            tensor = gathered.get((id(module), key), parameter)
            if key not in own and id(tensor) not in flats and has_values(tensor):
                is_gathered = (id(module), key) in gathered
                declared = Declared("parameter", is_watched=is_plain_parameter(tensor), is_gathered=is_gathered)
                add(
                    id(tensor),
                    TensorSlot(join(name, key), declared, itself(tensor), None, [MasterLink(tensor)], module),
                )
        for key, buffer in module.named_buffers(recurse=False):
            if has_values(buffer):
                declared = Declared("buffer", persistent=is_persistent(module, key))
                read = functools.partial(getattr, module, key, None)
                add(id(buffer), TensorSlot(join(name, key), declared, read, owner=module))
    return list(found.values())
