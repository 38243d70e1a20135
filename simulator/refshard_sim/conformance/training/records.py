"""On the ranks: running the program, and writing what it does as the records that `compare` judges.

A script's recorder must patch torch for good to find its way around. This one is told where things are, so it
patches nothing, and the ranks stay fit for the next case.
"""

import contextlib
import logging
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from refshard.cases.training import Plan, TrainingCase
from refshard.layout import Mesh
from refshard.parallel.collectives import Issued
from refshard.training.following import Following, Leader
from refshard.training.records.schema import FORMAT, START, VERSION, Header, ModuleCall, RecordedStep, rank_folder
from refshard.training.records.writer import RankWriter
from refshard_sim.bridge.aten_calls import forget_strategies
from refshard_sim.bridge.collective_log import CollectiveLog
from refshard_sim.bridge.meshes import device_mesh
from refshard_sim.bridge.training import process_groups
from refshard_sim.capture.training.jitter import JitterMode
from refshard_sim.capture.training.modules import walk
from refshard_sim.capture.training.optimizers import Optimizers
from refshard_sim.capture.training.settings import Jitter
from refshard_sim.capture.training.weights import Weights
from refshard_sim.conformance.training.program import saving
from refshard_sim.conformance.training.program.trainer import Trainer
from refshard_sim.conformance.worlds import BOTH_BACKENDS
from refshard_sim.ranks.worker import hang_up

LOGGED_STEP = 1
_NARROW_TYPES = {"float32": "float32", "bfloat16": "bfloat16", "autocast": "bfloat16"}


class _Record:
    """One rank's record of one plan's steps."""

    def __init__(self, trainer: Trainer, folder: Path, steps: int, leader: Leader | None = None) -> None:
        self._trainer, self._rank, self._steps = trainer, dist.get_rank(), steps
        shutil.rmtree(rank_folder(folder, self._rank), ignore_errors=True)  # A call that seemed to hang is made again.
        self._writer = RankWriter(folder, self._rank)
        self._writer.step = START + 1
        self._weights = Weights(self._writer, leader, None, is_read_twice=False)
        self._optimizers = Optimizers(self._writer, self._weights, leader, with_masters=False)
        self._weights.models.modules = [pair for model in trainer.models for pair in walk(model, "")]
        slots, start = self._weights.take_in(None, trainer.optimizers), RecordedStep()
        for slot in slots:
            slot.declared = replace(slot.declared, is_watched=False)
        self._weights.record(slots, start, START)
        self._writer.write_step(START, start)

    def take_step(self, number: int, computing: Any, updating: Any) -> None:
        """Take and record one step. `computing` is a context for the passes, and `updating` for the update."""
        trainer, step = self._trainer, RecordedStep()
        with computing:
            trainer.compute_gradients(number)
        with updating:
            trainer.before_update(number)
        for optimizer in trainer.optimizers:
            self._optimizers.record_gradients(optimizer, step, has_overflowed=False, is_skipped=False, factor=1)
        with updating:
            trainer.update()
        self._write(step, number)
        trainer.after_update(number)

    def _write(self, step: RecordedStep, number: int) -> None:
        trainer, slots = self._trainer, self._weights.slots
        self._weights.record(list(slots.values()), step, self._writer.step)
        self._optimizers.record_states(step)
        self._optimizers.begin_step()
        modules = [name for name, _ in self._weights.models.modules]
        for tokens, _ in trainer.samples(number).numpy():
            step.calls.append(ModuleCall("", {"tokens": self._writer.store(tokens)}, modules))
        step.groups = process_groups([trainer.mesh]) if trainer.mesh is not None else {}
        step.groups = {name: ranks for name, ranks in step.groups.items() if not name.startswith("#")}
        step.narrow_types = [_NARROW_TYPES[trainer.case.precision]] if trainer.case.precision else []
        self._writer.write_step(self._writer.step, step)
        self._writer.step += 1
        tensors = {name: slot.declared for name, slot in slots.items()}
        run = FORMAT, VERSION, self._rank, dist.get_world_size(), str(torch.__version__), False
        self._writer.write_header(Header(*run, tensors, self._steps))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def train_on_ranks(case: TrainingCase, folders: Sequence[Path], logs_collectives: bool) -> Counter[Issued]:
    """Writes a record for each plan. Returns the collectives of one step's passes, if they are wanted."""

    def make_mesh(shape: tuple[int, ...], names: tuple[str, ...]) -> Any:
        return device_mesh(Mesh(shape, names), case.device, BOTH_BACKENDS if case.device == "cuda" else None)

    log, plain, checkpoint = CollectiveLog(), contextlib.nullcontext(), str(folders[0].with_name("checkpoint"))
    with _quietly(), contextlib.ExitStack() as stack, contextlib.ExitStack() as on_failure:
        if any(plan.stages > 1 for plan in case.plans):
            on_failure.callback(hang_up)
        if any(plan.compiles for plan in case.plans):
            # Tracing leaves fake tensors in DTensor's cached placements, and trips over real ones there.
            forget_strategies()
            stack.callback(forget_strategies)
            torch.compiler.reset()
        for leg, ((plan, steps), folder) in enumerate(zip(case.legs, folders)):
            trainer = Trainer(case, plan, make_mesh, seed=leg)
            if leg:
                saving.load(trainer, checkpoint)
            record = _Record(trainer, folder, len(steps))
            for step in steps:
                record.take_step(step, log if logs_collectives and step == LOGGED_STEP else plain, plain)
            if case.save and not leg:
                saving.save(trainer, checkpoint)
        on_failure.pop_all()
    return Counter(issued for issued in log.issued if len(issued[1]) > 1)


def train_densely(
    case: TrainingCase, folders: Sequence[Path], followed: Sequence[Following] = (), jitter: Jitter | None = None
) -> None:
    """Train one plain model through all steps, with no save. With nothing to follow, it takes one for each record."""
    trainer, mode = Trainer(case, Plan(), lambda *_: None), JitterMode(jitter) if jitter else None
    for leg, ((_, steps), folder) in enumerate(zip(case.legs, folders)):
        leader = Leader(followed[leg], dist.get_rank(), is_disturbed=bool(jitter)) if followed else None
        record = _Record(trainer, folder, len(steps), leader)
        for step in steps if followed else steps[:1]:
            record.take_step(step, _Disturbing(mode, is_in_optimizer=False), _Disturbing(mode, is_in_optimizer=True))


class _Disturbing:
    def __init__(self, mode: JitterMode | None, is_in_optimizer: bool) -> None:
        self._mode, self._is_in_optimizer = mode, is_in_optimizer

    def __enter__(self) -> None:
        if self._mode:
            self._mode.is_active, self._mode.is_in_optimizer = True, self._is_in_optimizer
            self._mode.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._mode:
            self._mode.__exit__(*error)
