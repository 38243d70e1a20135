"""Recording a rank's parameters and buffers, and replacing them with those of the run that it follows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from refshard.dtypes import Array
from refshard.errors import RefshardError
from refshard.training.following import Leader
from refshard.training.matching.held import digest
from refshard.training.records.schema import START, Declared, RecordedStep, Stored
from refshard.training.records.writer import RankWriter
from refshard_sim.bridge.snapshots import checksum
from refshard_sim.bridge.training import copy_in, local_of, out_of_sight
from refshard_sim.capture.training.adapters import ADAPTERS
from refshard_sim.capture.training.copies import copies_of
from refshard_sim.capture.training.masters import link_masters
from refshard_sim.capture.training.modules import Models, variable_name, walk
from refshard_sim.capture.training.slots import MasterLink, TensorSlot, has_values, itself, slots_of

_LOOKS_FOR_COPIES = 4
"""In how many steps to look for a moving average. One is made before the first step, or soon after it."""


def tensors_of(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    return ((group, tensor) for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"])


class Weights:
    """The tensors that a rank trains, and those that it keeps beside them."""

    def __init__(
        self, writer: RankWriter, leader: Leader | None, only: frozenset[str] | None, is_read_twice: bool
    ) -> None:
        self._writer, self._leader, self._only, self._is_read_twice = writer, leader, only, is_read_twice
        self.models = Models()
        self.slots: dict[str, TensorSlot] = {}
        self._linked: dict[int, list[tuple[TensorSlot, MasterLink]]] = {}
        self._optimized: set[int] = set()
        self._unchanged: dict[str, tuple[object, Stored]] = {}
        self._checksums: dict[str, int | None] = {}
        self._updated: dict[str, int | None] = {}
        self._looks_left = _LOOKS_FOR_COPIES

    def forget(self) -> None:
        self.models.forget()
        self.slots, self._linked, self._optimized, self._checksums = {}, {}, set(), {}

    def take_in(self, called: nn.Module | None, optimizers: Sequence[Optimizer]) -> list[TensorSlot]:
        """Find the tensors of a module's model, of some optimizers, and of spare models. Returns those that are new."""
        optimized = [tensor for optimizer in optimizers for _, tensor in tensors_of(optimizer)]
        optimized = [tensor for tensor in optimized if id(tensor) not in self._optimized]
        behind = [parameter for adapter in ADAPTERS for parameter in adapter.parameters_behind(optimized)]
        self.models.find(called, [*optimized, *behind])
        new = self._new_slots()
        known = {id(link.tensor) for slot in self.slots.values() for link in slot.links}
        optimized = [tensor for tensor in optimized if has_values(tensor)]
        self._optimized.update(map(id, optimized))
        in_use = [slot for slot in self.slots.values() if not slot.declared.is_spare]
        for tensor in link_masters([tensor for tensor in optimized if id(tensor) not in known], in_use):
            name = variable_name(tensor)
            if name is None or name in self.slots:
                name = f"optimizer.{sum(not slot.declared.in_module for slot in self.slots.values())}"
            new.append(
                TensorSlot(name, Declared("parameter", in_module=False), itself(tensor), links=[MasterLink(tensor)])
            )
            self.slots[name] = new[-1]
        self._linked = {}
        for slot in self.slots.values():
            for link in slot.links:
                self._linked.setdefault(id(link.tensor), []).append((slot, link))
        self.update_roles()
        return new

    def take_in_spares(self) -> list[TensorSlot]:
        new = self._new_slots() if self.models.find_spares() else []
        self.update_roles()
        if self._looks_left:
            self._looks_left -= 1
            found = copies_of(list(self.slots.values()), has_trained=self._writer.step > START + 1)
            copies = [slot for slot in found if slot.name not in self.slots]
            self.slots |= {slot.name: slot for slot in copies}
            new += copies
        return new

    def _new_slots(self) -> list[TensorSlot]:
        held = {id(link.tensor) for slot in self.slots.values() for link in slot.links[:1]}
        new = [slot for slot in slots_of(self.models.modules) if slot.name not in self.slots]
        new = [slot for slot in new if not (slot.links and id(slot.links[0].tensor) in held)]
        for adapter in ADAPTERS:
            adapter.describe(new, self.models.modules)
        self.slots |= {slot.name: slot for slot in new}
        return new

    @out_of_sight(ops=False)
    def update_roles(self) -> None:
        """Update what each tensor is for. A model stops being spare once the script calls or optimizes it."""
        never_called = self.models.never_called()
        for slot in self.slots.values():
            is_optimized = any(id(link.tensor) in self._optimized for link in slot.links)
            is_spare = (id(slot.owner) in never_called or slot.is_bare_copy) and not is_optimized
            needs = any(link.tensor.requires_grad for link in slot.links[:1])
            declared = slot.declared
            if (declared.is_optimized, declared.is_spare, declared.needs_gradient) != (is_optimized, is_spare, needs):
                slot.declared = replace(declared, is_optimized=is_optimized, is_spare=is_spare, needs_gradient=needs)

    def is_wanted(self, slot: TensorSlot) -> bool:
        return self._only is None or slot.name in self._only

    def linked_to(self, tensor: torch.Tensor) -> list[tuple[TensorSlot, MasterLink]]:
        """The parameters that an optimizer's tensor stands for."""
        return self._linked.get(id(tensor), [])

    def is_rebuilt_as(self, module: nn.Module) -> bool:
        """Whether a module is the model built again, as by a script that resumes from its own checkpoint."""
        names = [
            name for name, slot in self.slots.items() if not (self.models.is_spare(slot.owner) or slot.is_bare_copy)
        ]
        return [slot.name for slot in slots_of(list(walk(module, "")))] == names

    def is_updated_in_place(self, step: RecordedStep) -> bool:
        """Whether optimizers have stepped every parameter itself, so that no gather or copy is still to come."""
        return all(
            slot.name in step.updates and len(slot.links) == 1 for slot in self.slots.values() if slot.is_trained
        )

    @out_of_sight(ops=False)
    def note_update(self) -> None:
        """Remember the parameters as the optimizer has left them."""
        self._updated = {name: _checksum_of(slot) for name, slot in self.slots.items() if slot.is_trained}

    @out_of_sight(ops=False)
    def touched_since_update(self) -> set[str]:
        updated, self._updated = self._updated, {}
        return {name for name, old in updated.items() if name in self.slots and _checksum_of(self.slots[name]) != old}

    def knows(self, optimizer: Optimizer) -> bool:
        return all(id(tensor) in self._optimized or not has_values(tensor) for _, tensor in tensors_of(optimizer))

    def record(self, slots: Sequence[TensorSlot], step: RecordedStep, number: int) -> None:
        """Record what the rank has, and then take over what the run that it follows had."""
        for _, module in self.models.modules if self._record(slots, step, number) else ():
            if hasattr(module, "_get_fsdp_state"):
                module.reshard()
        for adapter in ADAPTERS if self._leader else ():
            adapter.drop_gathered(slots)

    @out_of_sight(ops=False)
    def _record(self, slots: Sequence[TensorSlot], step: RecordedStep, number: int) -> bool:
        """Record and follow these tensors. Returns whether any was overwritten."""
        has_changed = False
        for slot in filter(self.is_wanted, slots):
            try:
                found = slot.read()
            except RefshardError as error:
                if slot.declared.kind == "parameter" and not slot.declared.is_spare:
                    step.unrecorded[slot.name] = str(error)
                continue
            if found is None:
                continue
            step.values[slot.name] = stored = self._store(slot, *found)
            # What reached the other run late will reach this one late, and must be read before it is replaced.
            is_late = self._leader is not None and self._leader.is_late(slot.name, number)
            has_changed |= not is_late and self._follow(slot, number, stored, found[0])
            if slot.is_trained and number != START:
                self._checksums[slot.name] = _checksum_of(slot)
        return has_changed

    @out_of_sight(ops=False)
    def record_late(self, step: RecordedStep, number: int) -> bool:
        """Read again, after the next backward pass, the parameters that have changed. Returns whether any had."""
        checksums, self._checksums = self._checksums, {}
        for name, before in checksums.items():
            slot = self.slots[name]
            now = _checksum_of(slot)
            is_changed = now not in (before, None)
            is_awaited = self._leader is not None and self._leader.is_late(name, number)
            found = slot.read() if is_changed or (is_awaited and now is not None) else None
            if found is None or found[0].shape != step.values[name].shape:
                continue
            if is_changed:
                step.values[name] = self._writer.store(*found)
                step.late.append(name)
            if is_awaited:
                self._follow(slot, number, step.values[name], found[0])
        return bool(step.late)

    def _store(self, slot: TensorSlot, array: Array, sharding: Any) -> Stored:
        """Store a tensor's values. If it may not have changed since it was last read, it is hashed first."""
        if slot.is_trained and not self._is_read_twice:
            return self._writer.store(array, sharding)
        contents = array.shape, array.dtype, sharding, digest(array)
        if self._unchanged.get(slot.name, (None,))[0] != contents:
            self._unchanged[slot.name] = contents, self._writer.store(array, sharding)
        return self._unchanged[slot.name][1]

    def _follow(self, slot: TensorSlot, number: int, stored: Stored, own: Array) -> bool:
        """Give a tensor the followed run's values. Returns whether it was overwritten."""
        values = self._leader.value(slot.name, number, stored, own) if self._leader else None
        tensor = slot.tensor()
        if values is None or tensor is None or np.array_equal(values, own):
            return False
        local = local_of(tensor)
        if 0 in local.stride() and local.numel() > 1:
            return False
        copy_in(local, values)
        with torch._C._DisableTorchDispatch():
            for link in (link for link in slot.links if link.is_copy):
                master = local_of(link.tensor).view(-1)[link.within or slice(None)]
                new = local.reshape(-1)[link.start : link.start + len(master)].to(master.device)
                # A master weight keeps the digits that the model's copy lacks, wherever the two still agree.
                master.copy_(torch.where(master.to(new.dtype) == new, master, new.to(master.dtype)))
        return True


def _checksum_of(slot: TensorSlot) -> int | None:
    tensor = slot.tensor()
    return None if tensor is None else checksum(tensor)
