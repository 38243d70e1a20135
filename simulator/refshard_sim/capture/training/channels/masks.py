"""Recording dropout's masks, the mode in which modules train, and whether recomputation repeats the forward pass."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from refshard.training.records.masks import MASKS, MODES, RECOMPUTATIONS, Mask, Mode, Recomputation
from refshard_sim.bridge.draws import DROPOUTS, intercept_attention, intercept_dropout, intercept_op
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.training import is_in_backward, on_module_call
from refshard_sim.capture.training import randomness
from refshard_sim.capture.training.journal import Journal
from refshard_sim.capture.training.modules import caller
from refshard_sim.capture.training.recomputation import ForwardPasses, inputs_key, is_recomputing

_MOST_MASKS = 256
_DRAWING_FUNCTIONS = ("rand", "rand_like", "randn", "randn_like", "bernoulli", "normal")
_DRAWING_METHODS = ("bernoulli", "bernoulli_", "uniform_", "normal_")


def record_masks(journal: Journal) -> None:
    if not journal.recording.jitter:
        _MaskWatcher(journal).install()


class _MaskWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._stack: list[nn.Module] = []
        self._is_training = False
        """Whether the outermost call has gradients on. A checkpoint turns them off inside it."""
        self._modes: dict[int, dict[str, bool]] = defaultdict(dict)
        self._passes: ForwardPasses | None = None
        """The forward passes, kept only once the script has been seen to recompute, or if there is no second step."""
        self._may_compare = journal.recording.following is None
        self._has_recomputed = False
        self._masks = 0

    def install(self) -> None:
        on_module_call(self._call)
        intercept(torch.enable_grad, "__enter__", self._enable_grad)
        register_optimizer_step_post_hook(self._after_step)
        randomness.rate_listeners.append(self._note_rate)
        if self._journal.recording.keeps_dropout:
            for name in DROPOUTS:
                intercept_dropout(name, self._dropout)
            intercept_attention(self._dropout)
        if self._journal.recording.keeps_dropout or self._journal.recording.steps == 1:
            self._begin_comparing()

    def _enable_grad(self, original: Callable[..., None], context: object) -> None:
        self._has_recomputed |= is_in_backward()
        original(context)

    def _begin_comparing(self) -> None:
        if self._passes is None and self._may_compare:
            self._passes = ForwardPasses(lambda: self._journal.number)
            for name in _DRAWING_FUNCTIONS:
                intercept_op(torch, name, self._draw)
            for name in _DRAWING_METHODS:
                intercept(torch.Tensor, name, self._draw)

    @property
    def _module(self) -> str:
        """The name of the innermost module that is running, or else of the last model that was called."""
        names = map(self._journal.weights.models.name_of, reversed(self._stack))
        last = "".join(call.module for call in self._journal.step.calls[-1:])
        return next((name for name in names if name is not None), last)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        journal = self._journal
        if not journal.is_recording or torch.jit.is_tracing():
            return original(module, *args, **kwargs)
        if not self._stack:
            self._is_training = torch.is_grad_enabled()
        with journal.guard():
            key = self._passes and inputs_key(module, args, kwargs)
            is_dropout = journal.recording.keeps_dropout and randomness.draws_its_own_masks(module)
        self._stack.append(module)
        try:
            if is_dropout:
                result = self._dropout(original, module, *args, **kwargs)
            else:
                result = original(module, *args, **kwargs)
            with journal.guard():
                self._after_call(module, key, result)
            return result
        finally:
            self._stack.pop()
            self._has_recomputed |= is_in_backward()

    def _after_call(self, module: nn.Module, key: Hashable, result: object) -> None:
        name = self._journal.weights.models.name_of(module)
        if self._is_training and name is not None:
            modes = self._modes[self._journal.number]
            modes[name] = modes.get(name, False) or module.training
        if self._passes and key and self._passes.has_other_output(key, result):
            self._report(is_draw=False)

    def _note_rate(self, rate: float) -> None:
        """Note a rate during recomputation.

        A reentrant checkpoint's forward pass looks like evaluation, and is missed.
        """
        if self._journal.is_recording and is_recomputing():
            self._journal.step.dropout.setdefault(self._module, f"{rate:g}")

    def _after_step(self, *_: object) -> None:
        modes, self._modes = self._modes, defaultdict(dict)
        for step, training in modes.items() if self._journal.is_recording else ():
            if evaluating := tuple(name for name, is_training in training.items() if not is_training):
                with self._journal.guard():
                    self._journal.writer.append(MODES, Mode(step, evaluating))
        if self._has_recomputed:
            self._begin_comparing()

    def _dropout(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, state = self._drawn(original, args, kwargs)
        if state and self._journal.step.calls and not is_in_backward() and self._masks < _MOST_MASKS:
            self._masks += 1
            with self._journal.guard():
                self._journal.writer.append(MASKS, Mask(self._journal.number, self._module, caller(), state))
        return result

    def _draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._drawn(original, args, kwargs)[0]

    def _drawn(self, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, str]:
        """The result, and a hash of the generator's state before, if anything was drawn."""
        journal = self._journal
        is_watched = journal.is_recording and (self._stack or journal.weights.slots) and not journal.is_guarded
        if not is_watched or torch.jit.is_tracing():
            return original(*args, **kwargs), ""
        before, result = _states(args, kwargs), None
        try:
            result = original(*args, **kwargs)
        finally:
            # A checkpoint stops recomputing with an exception, once it has the last tensor that it needs.
            moved = {at: old for at, (old, new) in enumerate(zip(before, _states(args, kwargs))) if old != new}
            tensor = next((one for one in (*args, result) if isinstance(one, torch.Tensor)), None)
            state = f"{zlib.crc32(b''.join(moved.values())):x}{_offset(tensor)}" if moved else ""
            site = caller(), original, getattr(tensor, "shape", None)
            if state and self._passes and self._passes.has_other_generator(site, tuple(moved)):
                # The stand-in for CUDA draws on the device of the loss throughout a backward pass.
                self._passes, self._may_compare = None, False
            if state and self._passes and self._passes.has_other_draw(site, state):
                with journal.guard():
                    self._report(is_draw=True)
        return result, state

    def _report(self, is_draw: bool) -> None:
        self._journal.writer.append(
            RECOMPUTATIONS, Recomputation(self._journal.number, self._module, caller(), is_draw)
        )
        self._passes, self._may_compare = None, False


def _states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[bytes]:
    """The states of the generators that a call may draw from."""
    if (generator := kwargs.get("generator")) is not None:
        return [randomness.state_bytes(generator.get_state())]
    gpus = (one.device for one in args if isinstance(one, torch.Tensor) and one.is_cuda)
    return randomness.generator_states(next(gpus, "cuda"))


def _offset(tensor: torch.Tensor | None) -> str:
    """Which shard a DTensor is, if on a GPU. Each shard draws from its own stretch of the generator there."""
    if not (isinstance(tensor, DTensor) and tensor.is_cuda):
        return ""
    coordinate = tensor.device_mesh.get_coordinate() or ()
    return "".join(f":{at}" for at, placement in zip(coordinate, tensor.placements) if placement.is_shard())
