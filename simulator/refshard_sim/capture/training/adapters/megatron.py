"""Megatron-Core, and code that marks its tensors as Megatron does."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from refshard_sim.capture.training.adapters.base import Adapter
from refshard_sim.capture.training.modules import join
from refshard_sim.capture.training.slots import Slot


class Megatron(Adapter):
    def describe(self, slots: Sequence[Slot], modules: Sequence[tuple[str, nn.Module]]) -> None:
        layers = _layer_names(modules)
        for slot in slots:
            owner, _, key = slot.name.rpartition(".")
            if owner in layers:
                slot.declared = replace(slot.declared, layer_name=join(layers[owner], key))
            tensor = slot.tensor()
            dim = getattr(tensor, "partition_dim", None) if getattr(tensor, "tensor_model_parallel", True) else None
            if isinstance(dim, int) and dim >= 0:
                stride = int(getattr(tensor, "partition_stride", 1))
                slot.declared = replace(slot.declared, partition_dim=dim, partition_stride=stride)

    def master_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return getattr(parameter, "main_param", None)

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        found = (getattr(tensor, key, None) for key in ("decoupled_grad", "main_grad"))
        return next((gradient for gradient in found if gradient is not None), None)


def _layer_names(modules: Sequence[tuple[str, nn.Module]]) -> dict[str, str]:
    """Stages list their layers from 0, and keep each one's number in the whole model, from 1, beside it."""
    names: dict[str, str] = {}
    for name, module in modules:
        above, _, last = name.rpartition(".")
        number = vars(module).get("layer_number")
        if isinstance(number, int) and last.isdigit() and above not in names:
            names[name] = join(above, str(number - 1))
        elif above in names and name not in names:
            names[name] = join(names[above], last)
    return names
