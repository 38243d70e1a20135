"""Recording what optimizers receive and keep, and replacing their gradients with those of the run that is followed."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from refshard.errors import RefshardError
from refshard.numerics.noise import working
from refshard.training.following import Leader
from refshard.training.records.schema import MASTER, OptimizerState, RecordedStep, Stored, Update, sample_stride
from refshard.training.records.writer import RankWriter
from refshard_sim.bridge.training import copy_in, copy_out, local_of, out_of_sight
from refshard_sim.capture.training.adapters import ADAPTERS
from refshard_sim.capture.training.modules import caller
from refshard_sim.capture.training.slots import MasterLink, TensorSlot, is_plain_parameter
from refshard_sim.capture.training.weights import Weights, tensors_of

# Not every key of a parameter group: scripts also keep their ranks and shard sizes there.
_SETTINGS = (
    "lr", "weight_decay", "decoupled_weight_decay", "momentum", "dampening", "nesterov", "betas", "beta", "beta1",
    "beta2", "eps", "alpha", "rho", "amsgrad", "centered", "maximize", "lr_decay", "momentum_decay", "ns_steps",
    "bias_correction", "correct_bias", "clip_threshold", "max_grad_norm", "trust_coefficient",
)  # fmt: skip
# Past the first size, state is recorded only for tensors within the second. A fault in the rest shows in their updates.
_SMALL_MODEL, _SMALL_TENSOR = 2**22, 2**16


class Optimizers:
    """The optimizers' side of each step."""

    def __init__(self, writer: RankWriter, weights: Weights, leader: Leader | None, with_masters: bool) -> None:
        self._writer, self._weights, self._leader, self._with_masters = writer, weights, leader, with_masters
        self._first_seen: set[tuple[int, int]] = set()
        self._own_gradients: dict[str, list[torch.Tensor]] = {}
        self._hooks: dict[str, Any] = {}
        self._stepped: dict[tuple[int, int], tuple[Optimizer, torch.Tensor]] = {}
        """What has had its turn in the open step. An optimizer may be given its tensors a few at a time."""

    def begin_step(self) -> None:
        self._stepped = {}

    def has_new_tensors(self, optimizer: Optimizer) -> bool:
        """Whether it holds some, and has stepped none of them in the open step."""
        keys = {(id(optimizer), id(tensor)) for _, tensor in tensors_of(optimizer)}
        return bool(keys) and keys.isdisjoint(self._stepped)

    def shares_tensors(self, optimizer: Optimizer) -> bool:
        """Whether another optimizer has stepped any of its tensors in the open step."""
        others = {id(tensor) for other, tensor in self._stepped.values() if other is not optimizer}
        return any(id(tensor) in others for _, tensor in tensors_of(optimizer))

    def watch(self) -> None:
        """Sample what autograd gives each parameter, before anything reduces it."""
        for slot in self._weights.slots.values():
            if slot.name not in self._hooks and is_plain_parameter(tensor := slot.tensor()) and tensor is not None:
                self._hooks[slot.name] = tensor.register_hook(functools.partial(self._sample_gradient, slot.name))

    def stop_watching(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks, self._own_gradients = {}, {}

    @out_of_sight(ops=False)
    def _sample_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and type(gradient) is torch.Tensor and not gradient.is_sparse:
            sample = gradient.detach().reshape(-1)[:: sample_stride(gradient.numel())]
            sample = sample.to(torch.promote_types(sample.dtype, torch.float32), copy=True)
            self._own_gradients.setdefault(name, []).append(sample)

    def _linked(self, optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], torch.Tensor, TensorSlot, MasterLink]]:
        for group, tensor in tensors_of(optimizer):
            yield from ((group, tensor, slot, link) for slot, link in self._weights.linked_to(tensor))

    def should_skip(self, optimizer: Optimizer, has_overflowed: bool) -> bool:
        """Whether to skip the step. A following run skips where its leader did, as overflow depends on the plan."""
        names = [slot.name for _, _, slot, _ in self._linked(optimizer)]
        is_skipped = self._leader.is_skipped(names, self._writer.step) if self._leader else None
        return has_overflowed if is_skipped is None else is_skipped

    def record_gradients(
        self, optimizer: Optimizer, step: RecordedStep, has_overflowed: bool, is_skipped: bool, factor: float
    ) -> None:
        """Record the gradients that an optimizer is about to use. It will multiply them by `factor`."""
        self._stepped |= {(id(optimizer), id(tensor)): (optimizer, tensor) for _, tensor in tensors_of(optimizer)}
        kind, rate = type(optimizer).__name__, _base_rate(optimizer)
        update = Update(caller(), {}, (), kind, is_custom(optimizer), has_overflowed, is_skipped, rate)
        with out_of_sight(ops=False):
            scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales gradients itself.
            self._record_updates(optimizer, step, update, (1 if scale is None else float(scale)) / (factor or 1))

    def _record_updates(self, optimizer: Optimizer, step: RecordedStep, update: Update, scale: float) -> None:
        settings: dict[int, dict[str, str]] = {}
        for group, tensor, slot, link in self._linked(optimizer):
            if id(group) not in settings:
                settings[id(group)] = {key: _format_setting(group[key]) for key in _SETTINGS if key in group}
            gradients = step.updates[slot.name].gradients if slot.name in step.updates else ()
            try:
                is_wanted = self._weights.is_wanted(slot) and not update.is_skipped
                if is_wanted and (gradient := _gradient_of(tensor)) is not None:
                    gradients += (self._record_gradient(slot, link, gradient, scale),)
            except RefshardError as error:
                step.unrecorded[slot.name] = f"its gradient cannot be copied, as {error}"
                continue
            is_premade = any(adapter.premakes_update(group, tensor) for adapter in ADAPTERS)
            step.updates[slot.name] = replace(
                update, settings=settings[id(group)], gradients=gradients, is_premade=is_premade
            )
        for name, samples in self._own_gradients.items():
            terms = copy_out(torch.stack(samples))[0]
            step.own_gradients[name] = self._writer.store(terms.sum(axis=0))
            if len(terms) > 1:
                step.gradient_terms[name] = self._writer.store(terms)
        self._own_gradients = {}

    def _record_gradient(self, slot: TensorSlot, link: MasterLink, gradient: torch.Tensor, scale: float) -> Stored:
        gradient = _part_for(link, gradient)
        array, sharding = copy_out(gradient, may_borrow=True)
        if scale != 1:
            array = working(array) / scale
        stored = self._writer.store(array, sharding or slot.stretch(link))
        if self._leader and not gradient.is_sparse and array.size:
            values = self._leader.gradient(slot.name, self._writer.step, stored, array)
            if values is not None:
                copy_in(local_of(gradient), working(values) if scale == 1 else working(values) * scale)
        return stored

    def record_states(self, step: RecordedStep) -> None:
        step.states = {}
        self._record_states(list(self._stepped.values()), step)

    def record_first_state(self, optimizer: Optimizer, start: RecordedStep) -> bool:
        """Record the state of the tensors that are about to be stepped for the first time. Returns whether any are."""
        new = [tensor for _, tensor in tensors_of(optimizer) if (id(optimizer), id(tensor)) not in self._first_seen]
        self._first_seen.update((id(optimizer), id(tensor)) for tensor in new)
        self._record_states([(optimizer, tensor) for tensor in new], start)
        return bool(new)

    @out_of_sight(ops=False)
    def _record_states(self, tensors: Sequence[tuple[Optimizer, torch.Tensor]], step: RecordedStep) -> None:
        """Record these tensors' state.

        Any of another shape, such as a factored moment, has no place and is left out.
        """
        size = sum(local_of(tensor).numel() for _, tensor in tensors)
        for optimizer, tensor in tensors:
            for slot, link in self._weights.linked_to(tensor):
                kept = getattr(optimizer, "state", {}).get(tensor)
                kept = dict(kept) if isinstance(kept, dict) else {}
                kept |= {MASTER: tensor} if self._with_masters and link.is_copy else {}
                for key, value in kept.items():
                    state = step.states.setdefault(slot.name, OptimizerState({}, {}))
                    if key == "step":
                        state.counts[key] = int(value)
                    elif (size <= _SMALL_MODEL or _size_of(link) <= _SMALL_TENSOR) and (
                        stored := self._record_state(slot, link, value)
                    ):
                        state.tensors[str(key)] = (*state.tensors.get(str(key), ()), stored)

    def _record_state(self, slot: TensorSlot, link: MasterLink, value: Any) -> Stored | None:
        if not (torch.is_tensor(value) and value.is_floating_point() and value.shape == link.tensor.shape):
            return None
        is_alike = isinstance(value, DTensor) == isinstance(link.tensor, DTensor)
        if not is_alike or local_of(value).shape != local_of(link.tensor).shape:
            return None
        try:
            array, sharding = copy_out(_part_for(link, value))
        except RefshardError:  # As for quantised state: the updates that it leads to are compared.
            return None
        return self._writer.store(array, sharding or slot.stretch(link))


def has_no_gradient(optimizer: Optimizer) -> bool:
    gradients = (_gradient_of(tensor) for _, tensor in tensors_of(optimizer))
    return not any(gradient.is_sparse or local_of(gradient).any() for gradient in gradients if gradient is not None)


def is_custom(optimizer: Optimizer) -> bool:
    """Whether its step is not torch's, and so may communicate or draw."""
    return not getattr(type(optimizer).step, "__module__", "").startswith("torch.optim")


def is_wrapper(optimizer: Optimizer) -> bool:
    """Whether it only steps other optimizers. It may first reduce, unscale or clip, so the inner ones are recorded."""
    values = [item for value in vars(optimizer).values() for item in (value if isinstance(value, list) else [value])]
    inner = [value for value in values if isinstance(value, Optimizer) and value is not optimizer]
    return bool(inner) and not _keeps_some_groups(optimizer, inner)


def _keeps_some_groups(optimizer: Optimizer, inner: Sequence[Optimizer]) -> bool:
    """Whether it hands on only some of its groups and steps the rest itself, as Muon may with an Adam inside."""
    handed_on = {id(group) for one in inner for group in getattr(one, "param_groups", ())}
    own = set(map(id, getattr(optimizer, "param_groups", ())))
    shares_state = "state" in vars(optimizer) and any(vars(one).get("state") is optimizer.state for one in inner)
    return not own <= handed_on and (shares_state or not own.isdisjoint(handed_on))


def _base_rate(optimizer: Optimizer) -> str:
    """The learning rate of its first group, before any schedule."""
    group: dict[str, Any] = next(iter(optimizer.param_groups), {})
    is_one_group = len(optimizer.param_groups) == 1
    rate = group.get("initial_lr", getattr(optimizer, "defaults", {}).get("lr") if is_one_group else group.get("lr"))
    return _format_setting(rate) if isinstance(rate, float) or torch.is_tensor(rate) else ""


def _gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.grad is not None:
        return tensor.grad
    return next((found for adapter in ADAPTERS if (found := adapter.gradient_of(tensor)) is not None), None)


def _size_of(link: MasterLink) -> int:
    return int(local_of(link.tensor).numel() if link.within is None else link.within.stop - link.within.start)


def _part_for(link: MasterLink, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if link.within is None else local_of(tensor).reshape(-1)[link.within]


def _format_setting(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_format_setting, value))})"
    is_number = isinstance(value, float) or (torch.is_tensor(value) and value.numel() == 1)
    return f"{float(value):.6g}" if is_number else str(value)
