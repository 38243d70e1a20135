"""Tracing an optimizer's own tensors to the model's: master weights, and the flat shards of ZeRO.

A view is traced by its address. A copy is traced by its values, before any step has changed them. Constants, such
as zero biases, are told apart by their order.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from refshard.dtypes import Array
from refshard_sim.bridge.snapshots import view_as_numpy
from refshard_sim.bridge.training import local_of
from refshard_sim.capture.training.adapters import ADAPTERS
from refshard_sim.capture.training.slots import MasterLink, TensorSlot, link_by_address, trained_parameters

_MOST_ANCHORS = 4096


class _Stretch(NamedTuple):
    """`length` elements from `at` in the optimizer's tensor are those from `start` in that parameter."""

    at: int
    parameter: int
    start: int
    length: int


def link_masters(tensors: Sequence[torch.Tensor], slots: Sequence[TensorSlot]) -> list[torch.Tensor]:
    """Add links to the slots, and return the tensors that stand for nothing in them."""
    for adapter in ADAPTERS:
        linked = set(map(id, adapter.link(tensors, slots)))
        tensors = [tensor for tensor in tensors if id(tensor) not in linked]
    trained = trained_parameters(slots)
    copies = [tensor for tensor in tensors if not link_by_address(tensor, slots)]
    if not copies or not trained:
        return copies
    tracer, loose = _MasterTracer([_flat(local_of(tensor)) for _, tensor in trained]), []
    dtype = trained[0][1].dtype
    named = {id(adapter.master_of(tensor)): at for at, (_, tensor) in enumerate(trained) for adapter in ADAPTERS}
    for tensor in copies:
        values = _flat(local_of(tensor).to(dtype))
        stretches = tracer.trace(values, named.get(id(tensor)))
        for at, index, start, length in stretches:
            slot, parameter = trained[index]
            is_whole = local_of(parameter).shape == local_of(tensor).shape and length == values.size
            slot.links.append(MasterLink(tensor, None if is_whole else slice(at, at + length), start, is_copy=True))
        loose += [] if stretches else [tensor]
    return [tensor for tensor in loose if not _link_near_copy(tensor, trained)]


def _link_near_copy(tensor: torch.Tensor, trained: Sequence[tuple[TensorSlot, torch.Tensor]]) -> bool:
    """Link a master that nearly equals a parameter. A step on zeros may have decayed it by under a 16-bit digit."""
    ours = local_of(tensor)
    for slot, parameter in trained:
        theirs = local_of(parameter)
        is_free = len(slot.links) == 1 and theirs.shape == ours.shape
        if is_free and np.allclose(_flat(ours), _flat(theirs), rtol=2**-8, atol=0):
            slot.links.append(MasterLink(tensor, None, 0, is_copy=True))
            return True
    return False


def _flat(local: torch.Tensor) -> Array:
    return view_as_numpy(local.cpu().reshape(-1).to(torch.promote_types(local.dtype, torch.float32)))


class _MasterTracer:
    def __init__(self, parameters: list[Array]) -> None:
        self._parameters = parameters
        self._is_constant = [bool(np.all(parameter == parameter[:1])) for parameter in parameters]
        self._fillers = {
            0,
            *(parameter[0] for parameter, is_so in zip(parameters, self._is_constant) if is_so and parameter.size),
        }
        self._taken: set[int] = set()
        self._last, self._direction = -1, 1
        self._chunks: list[int] = []
        """For each tensor so far that was one even chunk of a parameter, which chunk."""

    def trace(self, values: Array, index: int | None) -> list[_Stretch]:
        """The stretches of parameters that make up `values`. None at all, unless the rest is padding."""
        stretches: list[_Stretch] = []
        at = gap = 0
        while at < len(values):
            if found := self._varied(values, at, index):
                self._direction = -1 if stretches and found.parameter < stretches[-1].parameter else 1
                stretches += self._constants(values, gap, at, found.parameter if not stretches else None, index)
                stretches.append(found)
                self._take(found)
                at = gap = at + found.length
            elif values[at] in self._fillers:
                at += int(np.argmax(np.append(values[at:] != values[at], True)))
            else:
                return []
        stretches += self._constants(values, gap, at, None, index)
        if len(stretches) == 1 and not self._is_constant[stretches[0].parameter]:
            self._chunks.append(stretches[0].start // len(values))
        return stretches

    def _take(self, stretch: _Stretch) -> None:
        self._last = stretch.parameter
        self._taken.add(stretch.parameter)

    def _in_turn(self, last: int, direction: int, index: int | None) -> list[int]:
        """The parameters from the one after `last` on, round the end, with those that are not yet traced first."""
        count = len(self._parameters)
        order = [(last + direction * step) % count for step in range(1, count + 1)]
        return sorted(order, key=lambda position: position in self._taken) if index is None else [index]

    def _varied(self, values: Array, at: int, only: int | None) -> _Stretch | None:
        """The stretch of a varied parameter at `at`, up to its end or the tensor's. Only the first can start midway."""
        for index in (
            position for position in self._in_turn(self._last, self._direction, only) if not self._is_constant[position]
        ):
            parameter = self._parameters[index]
            starts = [0] if at else np.flatnonzero(parameter == values[0])[:_MOST_ANCHORS].tolist()
            for start in starts:
                length = min(len(parameter) - start, len(values) - at)
                ours, theirs = values[at : at + length], parameter[start : start + length]
                if ours[-1] == theirs[-1] and ours.any() and np.array_equal(ours, theirs):
                    return _Stretch(at, index, start, length)
        return None

    def _constants(
        self, values: Array, first: int, past: int, following: int | None, only: int | None
    ) -> list[_Stretch]:
        """Fill a gap with the constants next to it: backwards from `following` at the tensor's start, else forwards."""
        stretches = []
        last, direction = (self._last, self._direction) if following is None else (following, -self._direction)
        for index in self._in_turn(last, direction, only):
            parameter = self._parameters[index]
            length = min(len(parameter), past - first)
            at = first if following is None else past - length
            is_next = abs(index - last) == 1 or length == len(parameter) or length == len(values)
            if not (length and is_next and self._is_constant[index]) or index in self._taken:
                continue
            if np.any(values[at : at + length] != parameter[0]):
                continue
            start = len(parameter) - length if following is not None else 0
            if length == len(values) < len(parameter) and self._chunks:
                start = min(statistics.mode(self._chunks) * length, len(parameter) - 1)
            stretches.append(_Stretch(at, index, start, min(length, len(parameter) - start)))
            self._take(stretches[-1])
            first, past, last = (first + length, past, index) if following is None else (first, at, index)
        return stretches
