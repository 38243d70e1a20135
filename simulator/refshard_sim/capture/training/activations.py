"""Recording what enters and leaves each module, and the gradients that come back."""

import functools
import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from refshard.errors import RefshardError
from refshard.training.records.schema import Activation, Place, RecordedStep, Stored
from refshard.training.records.writer import RankWriter
from refshard_sim.bridge.training import copy_out, out_of_sight, version_of
from refshard_sim.capture.training.nests import tensors_in

MAX_STEP_BYTES = 2**29
MAX_TENSOR_BYTES = 2**26
_MOST_RESULTS = 8


class Activations:
    """One step's activations. They only locate a finding, so inner ones are dropped when they grow too large."""

    def __init__(
        self, writer: RankWriter, step: RecordedStep, guard: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._writer, self._step, self._guard = writer, step, guard
        self._bytes = 0
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int | None, list[Activation]]] = {}
        self._backward_order = itertools.count(1)
        self.is_open = True

    def store(self, tensor: torch.Tensor) -> Stored | None:
        try:
            array, sharding = copy_out(tensor)
        except RefshardError:
            return None
        self._bytes += array.nbytes
        return self._writer.store(array, sharding)

    @out_of_sight(ops=False)
    def record(self, module: str, point: str, value: Any, place: Place | None, is_top: bool) -> None:
        """Record all results of a top-level module, and otherwise the first floating tensor that is no scalar."""
        tensors = list(itertools.islice(tensors_in(value), _MOST_RESULTS))
        is_result = is_top and point == "output"
        if not is_result:
            tensors = [("", tensor) for _, tensor in tensors if tensor.is_floating_point() and tensor.ndim][:1]
        if self._bytes > MAX_STEP_BYTES and not self._step.is_trimmed:
            self._step.is_trimmed = True
            self._step.activations[:] = [
                activation
                for activation in self._step.activations
                if activation.is_top and activation.point == "output"
            ]
        for path, tensor in tensors:
            if is_result or not (self._step.is_trimmed or tensor.numel() * tensor.itemsize > MAX_TENSOR_BYTES):
                self._record(
                    tensor, functools.partial(Activation, module, point, path, len(self._step.calls) - 1, is_top, place)
                )

    def _record(self, tensor: torch.Tensor, activation: Callable[[Stored], Activation]) -> None:
        """Record one tensor. One module's output is often the next one's input, and is then stored once."""
        known, version, uses = self._seen.get(id(tensor), (None, None, []))
        if known is None or known() is not tensor or version is None or version != version_of(tensor):
            stored, uses = self.store(tensor), []
            if stored is None:
                return
            self._seen[id(tensor)] = weakref.ref(tensor), version_of(tensor), uses
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(self._record_gradient, uses))
        else:
            stored = uses[0].value
        uses.append(activation(stored))
        self._step.activations.append(uses[-1])

    def _record_gradient(self, uses: list[Activation], gradient: torch.Tensor | None) -> None:
        if self.is_open and gradient is not None and uses[0].gradient is None:
            with self._guard():
                stored, order = self.store(gradient), next(self._backward_order)
                for use in uses:
                    use.gradient, use.backward_order = stored, order
