"""What forward passes drew and put out, to hold to it whatever a backward pass computes again."""

import zlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from refshard_sim.bridge.draws import is_plain, unobserved
from refshard_sim.bridge.training import is_in_backward, local_of
from refshard_sim.capture.training.nests import tensors_in

_KEPT_ELEMENTS = 512
_MOST_KEPT = 2**15
_TOLERANCE = 0.1
"""Far above rounding, which differs where a kernel or a cast depends on whether gradients are on."""


def is_recomputing() -> bool:
    return is_in_backward() and torch.is_grad_enabled()


def _is_readable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return is_dense and is_plain(tensor)


def inputs_key(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Equal for calls of one module with the very same arguments. None if they cannot be read."""
    tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
    plain = tuple(one for one in (*args, *kwargs.values()) if isinstance(one, bool | int | float | str))
    with unobserved():
        if not tensors or not all(map(_is_readable, tensors)):
            return None
        flat = (local_of(tensor).resolve_conj().resolve_neg().cpu().reshape(-1) for tensor in tensors)
        copies = (one if one.stride() == (1,) else torch.empty(len(one), dtype=one.dtype).copy_(one) for one in flat)
        return id(module), plain, tuple(zlib.crc32(one.view(torch.uint8).numpy()) for one in copies)


def _some_of(result: object) -> np.ndarray[Any, Any]:
    with unobserved():
        tensor = next((one for _, one in tensors_in(result) if one.is_floating_point() and _is_readable(one)), None)
        if tensor is None:
            return np.zeros(0)
        flat = local_of(tensor).reshape(-1)
        return np.array(flat[:: len(flat) // _KEPT_ELEMENTS | 1].cpu().double().numpy())


class ForwardPasses:
    """The forward passes of this step and the last, since another optimizer may step before a backward pass."""

    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self._by_step: dict[int, dict[Hashable, list[Any]]] = {}
        self._counts: dict[int, int] = {}

    def has_other_generator(self, site: Hashable, generators: Hashable) -> bool:
        known = self._note((site,), generators)
        return bool(known) and generators not in known

    def has_other_draw(self, site: Hashable, state: str) -> bool:
        known = self._note(site, state)
        return bool(known) and state not in known

    def has_other_output(self, inputs: Hashable, result: object) -> bool:
        ours = _some_of(result)
        known = [theirs for theirs in self._note(inputs, ours) if theirs.shape == ours.shape]
        with np.errstate(all="ignore"):
            gaps = [np.linalg.norm(ours - theirs) > _TOLERANCE * np.linalg.norm(theirs) for theirs in known]
        return bool(gaps) and all(gaps)

    def _note(self, key: Hashable, value: object) -> list[Any]:
        """In a forward pass, keep the value. In a recomputation, give those that were kept, if all were."""
        step = self._step()
        if is_in_backward():
            is_whole = all(self._counts[at] <= _MOST_KEPT for at in self._by_step) and is_recomputing()
            return [one for kept in self._by_step.values() for one in kept.get(key, ())] if is_whole else []
        self._by_step = {at: self._by_step.get(at, {}) for at in (step - 1, step)}
        self._counts = {at: self._counts.get(at, 0) + (at == step) for at in self._by_step}
        if self._counts[step] <= _MOST_KEPT:
            self._by_step[step].setdefault(key, []).append(value)
        return []
