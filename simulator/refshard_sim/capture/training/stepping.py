"""What is recorded as the script steps its optimizers, directly or through a gradient scaler."""

import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from refshard.training.records.schema import START
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.training import on_scaled_step
from refshard_sim.capture.training.adapters import ADAPTERS
from refshard_sim.capture.training.journal import Journal
from refshard_sim.capture.training.optimizers import has_no_gradient, is_wrapper
from refshard_sim.capture.training.randomness import generator_state
from refshard_sim.capture.training.weights import tensors_of


class Stepping:
    """`take_in` finds the models of optimizers that the journal does not know yet."""

    def __init__(self, journal: Journal, take_in: Callable[[], None]) -> None:
        self._journal, self._take_in = journal, take_in
        self.living: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.current: Optimizer | None = None
        """The optimizer whose step is running."""
        self._factor = 1.0
        """What that one multiplies its gradients by."""
        self._own_rates: list[tuple[dict[str, Any], Any]] = []
        self._overflowed: set[int] = set()
        self._skipped: set[int] = set()
        """Fused optimizers that are about to be called, only to do nothing."""

    def install(self) -> None:
        on_scaled_step(self.decide_skip)
        intercept(Optimizer, "__init__", self._new_optimizer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def innermost(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.living.values() if not is_wrapper(optimizer)]

    def holding(self, tensors: list[nn.Parameter]) -> list[Optimizer]:
        wanted = set(map(id, tensors))
        return [one for one in self.innermost() if any(id(tensor) in wanted for _, tensor in tensors_of(one))]

    def _new_optimizer(self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.living[id(optimizer)] = optimizer
        # What ran before there was an optimizer was a trial, and the model may have been sharded or loaded since.
        self._journal.is_start_final &= self._journal.number > START + 1 or bool(self._journal.stepped)

    def _has_stepped(self, optimizer: Optimizer) -> bool:
        """Whether this call begins a new step. ZeRO calls one optimizer several times in a step, on other tensors."""
        optimizers = self._journal.optimizers
        has_been_called = any(other is optimizer for other in self._journal.stepped)
        return optimizers.shares_tensors(optimizer) or (has_been_called and not optimizers.has_new_tensors(optimizer))

    def decide_skip(self, scaled: Optimizer, has_overflowed: bool, scale: float) -> bool:
        """Whether a scaler skips this step.

        It stays in the record, so that both runs number steps and batches alike.
        """
        journal = self._journal
        if not journal.is_recording:
            return has_overflowed
        with journal.guard():
            inner = self.holding([tensor for _, tensor in tensors_of(scaled)])
            if any(map(self._has_stepped, inner)):
                journal.end_step()
            journal.step.loss_scale = f"{scale:g}"
            is_skipped = journal.optimizers.should_skip(scaled, has_overflowed)
            self._overflowed = set(map(id, inner)) if has_overflowed else set()
            for optimizer in inner if is_skipped else ():
                self._receive_gradients(optimizer, is_skipped=True)
            self._skipped = set(map(id, inner)) if is_skipped and hasattr(scaled, "found_inf") else set()
        return is_skipped

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        journal = self._journal
        journal.host.note_progress()
        if self.current is not None or is_wrapper(optimizer) or not journal.is_own_process:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with journal.guard():
            if id(optimizer) in self._skipped or (not closure and self._is_empty_step(optimizer)):
                return None
            if journal.is_recording and journal.stepped and (closure or self._has_stepped(optimizer)):
                journal.end_step()
        self.current = optimizer
        self._factor = math.prod(adapter.factor_on_gradients(kwargs) for adapter in ADAPTERS)
        if journal.is_complete or not callable(closure):
            self._begin_update(optimizer)
            return None

        def closure_then_record() -> Any:
            loss = closure()
            self._begin_update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_record, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_record}

    def _is_empty_step(self, optimizer: Optimizer) -> bool:
        """Whether it is a step on zeros with no forward pass, which only makes state to be saved or loaded."""
        journal = self._journal
        has_own_pass = journal.step.calls and journal.weights.knows(optimizer) and not self._has_stepped(optimizer)
        return journal.is_recording and not has_own_pass and has_no_gradient(optimizer)

    def _begin_update(self, optimizer: Optimizer) -> None:
        journal = self._journal
        if not (journal.is_complete or self._has_stepped(optimizer)):
            with journal.guard():
                self._scale_rates(optimizer)
                self._receive_gradients(optimizer, is_skipped=False)
        if journal.is_complete:
            journal.host.stop()
        if journal.jitter:
            journal.jitter.is_in_optimizer = True

    def _scale_rates(self, optimizer: Optimizer) -> None:
        """Scale the learning rates for the length of this step. Schedules go on from the rate that they left."""
        following = self._journal.recording.following
        if following and following.feed and following.feed.rate_factor != 1:
            self._own_rates = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group]
            for group, rate in self._own_rates:
                group["lr"] = rate * following.feed.rate_factor

    def _receive_gradients(self, optimizer: Optimizer, is_skipped: bool) -> None:
        journal = self._journal
        journal.settle_previous_step()
        if not journal.is_recording:
            return
        self.living[id(optimizer)] = optimizer
        if not journal.weights.knows(optimizer):
            self._take_in()
        journal.trace_origins(False)
        for call in () if journal.stepped else journal.before_update:
            call()
        journal.record_loaded_state(optimizer)
        if journal.step.calls and (state := generator_state()) != journal.first_generator_state:
            journal.step.drawn_to = f"{zlib.crc32(state):x}"
        has_overflowed = id(optimizer) in self._overflowed
        journal.optimizers.record_gradients(optimizer, journal.step, has_overflowed, is_skipped, self._factor)
        self._overflowed.discard(id(optimizer))
        journal.stepped.append(optimizer)
        journal.is_start_final = True

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._skipped.discard(id(optimizer))
        if optimizer is not self.current:
            return
        self.current = None
        while self._own_rates:
            group, group["lr"] = self._own_rates.pop()
        if self._journal.jitter:
            self._journal.jitter.is_in_optimizer = False
        with self._journal.guard():
            self._journal.after_update()
