"""A rank's side of a training record: what is recorded as the script calls modules, loaders and loss functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

from refshard.training.records.schema import START, ModuleCall, Stored
from refshard_sim.bridge.cuda import keep_backward_on_this_thread
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.training import (
    initialise_lazily,
    is_in_backward,
    is_inferring_shapes,
    is_lazy_module,
    is_loss,
    keep_mode,
    on_batch,
    on_module_call,
)
from refshard_sim.capture.training import randomness
from refshard_sim.capture.training.adapters import ADAPTERS
from refshard_sim.capture.training.channels.logged import record_logged
from refshard_sim.capture.training.channels.masks import record_masks
from refshard_sim.capture.training.channels.saved import record_saved
from refshard_sim.capture.training.channels.split import record_split
from refshard_sim.capture.training.data import LOSSES
from refshard_sim.capture.training.inputs import Inputs
from refshard_sim.capture.training.interrupting import Interruption, KeepFiles
from refshard_sim.capture.training.journal import Host, Journal
from refshard_sim.capture.training.modules import caller
from refshard_sim.capture.training.origins import Origins
from refshard_sim.capture.training.settings import Leg, Recording
from refshard_sim.capture.training.slots import TensorSlot
from refshard_sim.capture.training.stepping import Stepping

MAX_CALLS = 4096
"""Top-level calls that are recorded in one step. A script with no optimizer ends there."""
_MOST_CALLS_LEFT_OUT = 16 * MAX_CALLS
_FEW_ELEMENTS = 8
_OTHER_SEEDS = 2**20


class TrainingRecorder:
    """Records for the rest of the process's life, up to the last step that was asked for."""

    def __init__(self, recording: Recording, host: Host) -> None:
        self._journal = Journal(recording, host)
        self._weights = self._journal.weights
        self._stepping = Stepping(self._journal, lambda: self._take_in(None))
        self._inputs = Inputs(self._journal, lambda: not self._stack and self._stepping.current is None)
        self._path_rates: dict[str, float] = {}
        self._stack: list[str | None] = []
        self._is_in_loss = False
        self._calls_left_out = 0

    def install(self) -> None:
        journal = self._journal
        # A job that is launched again does not get its old seeds by chance.
        randomness.seed(journal.rank + (_OTHER_SEEDS if journal.recording.leg is Leg.RESUMED else 0))
        if not journal.recording.keeps_dropout:
            randomness.turn_dropout_off(self._note_dropout)
        torch.compiler.set_stance("force_eager")
        keep_backward_on_this_thread()
        self._weights.models.install()
        on_module_call(self._call)
        on_batch(self._batch)
        intercept(DataLoader, "__len__", lambda length, loader: journal.data.length(loader.dataset, length(loader)))
        intercept(DeviceMesh, "__init__", self._new_mesh)
        for name in LOSSES:
            intercept(F, name, self._loss)
        for name in ("all_reduce", "reduce_scatter_tensor"):
            intercept(dist, name, self._reduce)
        self._stepping.install()
        channels = record_logged, record_masks, record_saved, record_split
        for record_channel in () if journal.recording.leg else channels:
            record_channel(journal)
        if journal.recording.traces_inputs:
            self._inputs.install()
        if journal.recording.traces_origins:
            journal.origins = Origins()
            journal.trace_origins(True)
            nn.modules.module.register_module_parameter_registration_hook(self._new_parameter)
        if journal.jitter:
            keep_mode(journal.jitter, True)

    def is_our_own_work(self) -> bool:
        return self._journal.is_guarded

    def interrupt_after_a_save(self, keep_files: KeepFiles) -> None:
        Interruption(self._journal, keep_files).install()

    def finish(self) -> None:
        """The script has ended well."""
        self._journal.finish()

    def abandon(self) -> None:
        """The script has failed. End the step that it had just taken, if no weights were still to come."""
        journal = self._journal
        has_stepped = journal.is_recording and journal.stepped and self._stepping.current is None
        if has_stepped and self._weights.is_updated_in_place(journal.step):
            journal.end_step()

    def _new_parameter(self, *_: object) -> None:
        if self._journal.is_recording and not self._stack and not is_in_backward():
            self._journal.trace_origins(True)

    def _new_mesh(self, original: Callable[..., None], mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        if kwargs.get("_init_backend", True):
            self._journal.meshes.append(mesh)

    def _reduce(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note the dtype in which gradients travel, which may be narrower than their own. A logged loss is left out."""
        tensor = next(iter([*args, *kwargs.values()]), None)
        if isinstance(tensor, torch.Tensor) and self._journal.step.calls and tensor.numel() > _FEW_ELEMENTS:
            self._journal.note_type(tensor.dtype)
        return original(*args, **kwargs)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        journal, is_top = self._journal, not self._stack
        journal.host.note_progress()
        self._weights.models.note_call(module)
        is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
        is_aside = is_in_backward() or is_traced or (is_top and not self._is_model(module))
        if is_aside or not journal.is_recording:
            return original(module, *args, **kwargs)
        with journal.guard():
            if not is_top:
                name = None if self._stack[0] is None else self._weights.models.name_of(module)
            elif (name := self._enter_model(module)) is not None:
                journal.step.calls.append(ModuleCall(name))
                self._inputs.meet_model((args, kwargs))
                args, kwargs = journal.data.arguments(module, journal.step, args, kwargs, journal.number, self._store)
            elif journal.is_recording:
                self._inputs.meet_model((args, kwargs))
        # A wrapper has the name of the module inside it, and stands for it.
        is_recorded = name not in self._stack[-1:]
        self._stack.append(name)
        try:
            if is_lazy_module(module) and journal.is_recording:
                self._materialise(module, args, kwargs)
            if name is None or not is_recorded:
                return original(module, *args, **kwargs)
            if name in self._path_rates:
                self._note_dropout(self._path_rates[name] if module.training else 0.0)
            return self._recorded(name, is_top, functools.partial(original, module), args, kwargs)
        finally:
            self._stack.pop()

    def _store(self, argument: torch.Tensor) -> Stored | None:
        is_data = not argument.requires_grad or self._inputs.is_data(argument)
        return self._journal.activations.store(argument) if is_data else None

    def _materialise(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Make a lazy module's parameters now, so that they are recorded and replaced before their first use."""
        self._journal.trace_origins(True)
        initialise_lazily(module, args, kwargs)
        with self._journal.guard():
            self._take_in(None)
            self._journal.trace_origins(not self._journal.is_start_final)

    def _recorded(self, name: str, is_top: bool, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        journal = self._journal
        with journal.guard():
            place = caller()
            journal.step.calls[-1].modules.append(name)
            journal.activations.record(name, "input", (args, kwargs), place, is_top)
            # The innermost module that draws is the first to end, and the only one to be noted.
            state = None if journal.step.random_modules else self._draws_so_far()
        result = forward(*args, **kwargs)
        with journal.guard():
            journal.activations.record(name, "output", result, place, is_top)
            if state and not journal.step.random_modules and state != self._draws_so_far():
                journal.step.random_modules.append(name)
        return result

    def _draws_so_far(self) -> tuple[bytes, int]:
        """A value that changes with each draw, from a script's own generators too if inputs are traced."""
        return randomness.generator_state(), self._inputs.draws

    def _note_dropout(self, rate: float) -> None:
        step = self._journal.step
        if self._journal.is_recording and step.calls and torch.is_grad_enabled() and not is_in_backward():
            name = next((name for name in reversed(self._stack) if name is not None), step.calls[-1].module)
            step.dropout[name] = f"{max(rate, float(step.dropout.get(name, 0))):g}"

    def _is_model(self, module: nn.Module) -> bool:
        """Whether a top-level call is of a model, and not of a loss or an activation function by itself."""
        has_parameters = next(module.parameters(), None) is not None
        return has_parameters or not (self._stepping.living or any(map(is_loss, module.modules())))

    def _enter_model(self, module: nn.Module) -> str | None:
        """Begin a top-level call. It has no name if it is a dry run, or an evaluation between training steps."""
        journal, has_optimizers = self._journal, bool(self._stepping.living)
        self._calls_left_out = self._calls_left_out + 1 if len(journal.step.calls) >= MAX_CALLS else 0
        is_endless = self._calls_left_out > (_MOST_CALLS_LEFT_OUT if has_optimizers else 0)
        if (journal.stepped and self._stepping.current is None) or is_endless:
            journal.end_step()
        if not journal.is_recording or len(journal.step.calls) >= MAX_CALLS or is_inferring_shapes():
            return None
        is_training = torch.is_grad_enabled()
        if not journal.is_start_final and (is_training or not self._weights.slots):
            if has_optimizers:
                journal.restart()
            journal.is_start_final = is_training and has_optimizers
        is_new = self._weights.models.name_of(module) is None
        if is_new and is_training and journal.number > START + 1 and self._weights.is_rebuilt_as(module):
            self._take_rebuilt(module)
        elif is_new:
            self._take_in(module)
        if is_training and not journal.step.calls:
            self._record_start(self._weights.take_in_spares())
            journal.first_generator_state = randomness.generator_state()
        if journal.is_start_final and is_training:
            journal.trace_origins(False)
        return self._weights.models.name_of(module) if is_training or not has_optimizers else None

    def _take_rebuilt(self, module: nn.Module) -> None:
        """Take in a model that was built again, under the old one's names and without the old one's optimizers."""
        journal = self._journal
        journal.forget_models()
        slots = self._weights.take_in(module, self._stepping.holding(list(module.parameters())))
        origins = journal.origins_of(slots).values()
        journal.step.is_redrawn = any("drawn" in origin.kinds and not origin.restored_at for origin in origins)
        journal.optimizers.watch()
        self._keep_every_path()

    def _take_in(self, module: nn.Module | None) -> None:
        self._record_start(self._weights.take_in(module, self._stepping.innermost()))
        for adapter in ADAPTERS:
            adapter.watch_skips(self._stepping.decide_skip)

    def _record_start(self, new: Sequence[TensorSlot]) -> None:
        if new:
            self._keep_every_path()
            self._inputs.add_weights(tensor for slot in new if (tensor := slot.tensor()) is not None)
            self._journal.record_start(new)

    def _keep_every_path(self) -> None:
        for name, module in () if self._journal.recording.keeps_dropout else self._weights.models.modules:
            if rate := randomness.keep_every_path(module):
                self._path_rates[name] = rate

    def _batch(self, dataset: object, next_batch: Callable[[], Any]) -> Any:
        journal = self._journal
        journal.host.note_progress()
        if not journal.is_recording:
            return next_batch()
        was_paused, self._inputs.is_paused = self._inputs.is_paused, True
        try:
            batch = journal.data.fetch(dataset, next_batch)
        finally:
            self._inputs.is_paused = was_paused
        with journal.guard():
            batch = journal.data.batch(dataset, batch, journal.step, journal.activations.store)
            self._inputs.add_data(batch)
        return batch

    def _loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        journal = self._journal
        is_for_call = (
            journal.step.calls
            and not (self._stack or journal.stepped or self._calls_left_out)
            and torch.is_grad_enabled()
        )
        if self._is_in_loss or not (journal.is_recording and is_for_call):
            return original(*args, **kwargs)
        with journal.guard():
            target = args[1] if len(args) > 1 else kwargs.get("target")
            target = journal.data.target(target, journal.step.calls[-1], journal.activations.store)
            args, kwargs = (
                ((args[0], target, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"target": target})
            )
        self._is_in_loss = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_in_loss = False
