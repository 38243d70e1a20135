"""One rank's record while it is being made: the start, the step that is open, and when a step is over.

    forward, backward | optimizer.step() | forward, backward | optimizer.step()
    <------------- step 1 ------------->  ^                  ^
                                          its weights        those that have changed since are read again

A step ends when the next forward pass begins, since ZeRO and mixed precision bring the updated weights to the model
only after `step()` returns. Some bring them later still, layer by layer as that pass goes.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from refshard.training.following import Leader
from refshard.training.records.schema import FORMAT, START, TAIL, VERSION, Header, RecordedStep, StartOrigin
from refshard.training.records.writer import RankWriter
from refshard_sim.bridge.cuda import allows_tf32
from refshard_sim.bridge.snapshots import DTYPE_NAMES
from refshard_sim.bridge.training import process_groups
from refshard_sim.capture.training.activations import Activations
from refshard_sim.capture.training.data import DataRecorder
from refshard_sim.capture.training.jitter import JitterMode
from refshard_sim.capture.training.optimizers import Optimizers
from refshard_sim.capture.training.origins import Origins
from refshard_sim.capture.training.settings import Leg, Recording
from refshard_sim.capture.training.slots import TensorSlot
from refshard_sim.capture.training.weights import Weights

MAX_SKIPPED_STEPS = 48
"""A gradient scaler halves its scale at each skip, so one that has skipped this often will never stop."""
_USE_CUDNN = (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)


class Host(Protocol):
    """What has launched the rank."""

    @property
    def has_real_gpu(self) -> bool: ...

    def note_progress(self) -> None: ...

    def complete(self, has_met_choices: bool) -> None:
        """This rank's record is whole. Other ranks may still need it to run on."""

    def stop(self) -> NoReturn:
        """No other rank needs this one any more."""

    def fail(self, error: BaseException) -> NoReturn: ...


class Journal:
    def __init__(self, recording: Recording, host: Host) -> None:
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.recording, self.host, self._pid = recording, host, os.getpid()
        self.writer = RankWriter(recording.folder, self.rank)
        self.writer.step = START + 1
        leader = Leader(recording.following, self.rank, bool(recording.jitter)) if recording.following else None
        self.weights = Weights(self.writer, leader, recording.only, is_read_twice=recording.may_be_killed)
        self.optimizers = Optimizers(self.writer, self.weights, leader, with_masters=recording.leg is not None)
        self.data = DataRecorder(recording.following.feed if recording.following else None)
        self.jitter = recording.jitter and JitterMode(recording.jitter)
        self.origins: Origins | None = None
        self.meshes: list[DeviceMesh] = []
        self.step = RecordedStep()
        self.activations = Activations(self.writer, self.step, self.guard)
        self.stepped: list[Optimizer] = []
        """The optimizers that have had their turn in the open step."""
        self.first_generator_state = b""
        """The generators' state when the open step's first call began."""
        self.before_complete: list[Callable[[], None]] = []
        """Called at the end, for channels that have something left to write."""
        self.before_update: list[Callable[[], None]] = []
        """Called before the first optimizer of each step has its turn."""
        self.steps_asked = recording.steps
        self.is_start_final = self.is_complete = self.is_guarded = False
        self._start, self._is_start_written = RecordedStep(), False
        self._previous: RecordedStep | None = None
        """The step before, while its weights may still be on their way."""
        self._late: set[str] = set()
        """The parameters that have come late in any step."""
        self._always_touched: set[str] | None = None
        """The parameters that the script has written to after the optimizer, in every step so far."""
        self._unusual: set[str] = set()
        """The parameters that it has written to after the last step, but not after every step."""
        self.taken, self._has_every_step = 0, False

    @property
    def number(self) -> int:
        return self.writer.step

    @property
    def last_update(self) -> int:
        """The latest step in which an optimizer has had its turn."""
        return self.number - (not self.stepped)

    @property
    def is_own_process(self) -> bool:
        """False in a fork, such as a `DataLoader`'s worker."""
        return os.getpid() == self._pid

    @property
    def is_recording(self) -> bool:
        return not (self.is_complete or self._has_every_step) and self.is_own_process

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Do our own work inside this. An error there is not the script's, and jitter is off."""
        was_active = bool(self.jitter and self.jitter.is_active)
        was_guarded, self.is_guarded = self.is_guarded, True
        try:
            if self.jitter:
                self.jitter.is_active = False
            yield
        except Exception as error:
            self.is_complete = True  # Leaving must not pass for the script's own end.
            self.host.fail(error)
        self.is_guarded = was_guarded
        if self.jitter and not was_guarded:
            self.jitter.is_active = was_active or bool(self.weights.slots)

    def note_type(self, dtype: torch.dtype) -> None:
        if dtype in (torch.float16, torch.bfloat16) and DTYPE_NAMES[dtype] not in self.step.narrow_types:
            self.step.narrow_types.append(DTYPE_NAMES[dtype])

    def trace_origins(self, is_on: bool) -> None:
        if self.origins:
            self.origins.trace(is_on)

    def origins_of(self, slots: Sequence[TensorSlot]) -> dict[str, StartOrigin]:
        """How these tensors got their values. Ops are not traced in training, so "loaded" means nothing by then."""
        tensors = {slot.name: tensor for slot in slots if (tensor := slot.tensor()) is not None}
        found = {name: self.origins and self.origins.origin_of(tensor) for name, tensor in tensors.items()}
        is_start = self.number == START + 1
        return {name: origin for name, origin in found.items() if origin and (is_start or "loaded" not in origin.kinds)}

    def forget_models(self) -> None:
        self.optimizers.stop_watching()
        self.weights.forget()

    def restart(self) -> None:
        """Forget all that has run so far, which was only a trial."""
        self.forget_models()
        self._start = RecordedStep()
        for noted in (self.step.calls, self.step.activations, self.step.random_modules, self.step.dropout):
            noted.clear()

    def record_start(self, new: Sequence[TensorSlot]) -> None:
        self.optimizers.watch()
        if self.origins:
            self._start.origins |= self.origins_of(new)
            self._start.unused_draws = self.origins.unused_draws(self._start.origins.values())
        self.weights.record(new, self._start, START)
        self._is_start_written = False

    def record_loaded_state(self, optimizer: Optimizer) -> None:
        if self.recording.leg is Leg.RESUMED and self.optimizers.record_first_state(optimizer, self._start):
            self._is_start_written = False

    def after_update(self) -> None:
        if self.weights.is_updated_in_place(self.step):
            self.weights.note_update()
            if self.recording.may_be_killed:
                self._write_step()

    def end_step(self) -> None:
        self.activations.is_open = False
        self.taken += not self.step.is_skipped
        is_stuck = self.number - self.taken >= MAX_SKIPPED_STEPS
        self._has_every_step = self.taken >= self.steps_asked or is_stuck or not self.stepped
        touched = self._note_touched()
        self._write_step()
        # Only a job that may bring weights late runs one more pass, to see them come.
        is_whole = self.weights.is_updated_in_place(self.step) and not (self._late or touched)
        is_over = self._has_every_step and (is_whole or is_stuck or not self.stepped)
        self.writer.step, self._previous, self.step, self.stepped = self.number + 1, self.step, RecordedStep(), []
        self.optimizers.begin_step()
        self.activations = Activations(self.writer, self.step, self.guard)
        if is_over:
            self._complete()

    def _note_touched(self) -> set[str]:
        touched = self.weights.touched_since_update()
        self._unusual = set() if self._always_touched is None else touched - self._always_touched
        if not self.step.is_skipped:
            self._always_touched = touched - self._unusual
        return touched

    def settle_previous_step(self) -> None:
        """Record weights that came late. A backward pass is over, so all that its forward pass needed have come."""
        previous, self._previous = self._previous, None
        if previous is not None and self.weights.record_late(previous, self.number - 1):
            self.writer.write_step(self.number - 1, previous)
            self._late.update(previous.late)
        if self._has_every_step:
            self._complete()

    def finish(self) -> None:
        """The script has ended well."""
        if self.is_complete or not self.is_own_process:
            return
        if not self._has_every_step and (self.stepped or self.number == START + 1):
            self._note_touched()
            self._write_step()
            self.writer.step, self._previous = self.number + 1, self.step
        if (last := self._previous) is not None and (self._late or self._unusual):
            pending = self._late - self._unusual  # No pass is left to bring them.
            last.values = {name: stored for name, stored in last.values.items() if name not in pending}
            last.late, last.touched_last = sorted(pending), sorted(self._unusual)
            self.writer.write_step(self.number - 1, last)
        if self.step is not self._previous and (self.step.batches or self.step.inputs):
            self.writer.append(TAIL, RecordedStep(batches=self.step.batches, inputs=self.step.inputs))
        self._write_header(final_step=self.number - 1)
        self._complete()

    def _write_step(self) -> None:
        number, step = self.number, self.step
        self.weights.update_roles()
        self.weights.record(list(self.weights.slots.values()), step, number)
        self.optimizers.record_states(step)
        step.groups = process_groups(self.meshes) if number == START + 1 else {}
        for dtype in self.jitter.dtypes if self.jitter else ():
            self.note_type(dtype)
        step.has_meshes = bool(self.meshes)
        if not self._is_start_written:
            self.writer.write_step(START, self._start)
            self._is_start_written = True
        self.writer.write_step(number, step)
        self._write_header()

    def _write_header(self, final_step: int | None = None) -> None:
        tensors = {name: slot.declared for name, slot in self.weights.slots.items()}
        uses_cudnn = any(isinstance(module, _USE_CUDNN) for _, module in self.weights.models.modules)
        tf32 = self.host.has_real_gpu and (allows_tf32() or (uses_cudnn and allows_tf32(for_convolutions=True)))
        run = FORMAT, VERSION, self.rank, self.world_size, str(torch.__version__), tf32
        loaders = tuple(map(tuple, self.data.epoch_ends)), tuple(self.data.loader_lengths)
        self.writer.write_header(Header(*run, tensors, self.steps_asked, final_step, *loaders))

    def _complete(self) -> None:
        if not self.is_complete:
            for write in self.before_complete:
                write()
            self.is_complete = True
            self.optimizers.stop_watching()
            self.trace_origins(False)
            self.host.complete(bool(self.jitter and self.jitter.has_met_choices))
