"""Recording which samples a rank's loaders hand out for training.

An epoch is mostly longer than a record, so the rest of it is read from the sampler. That and all else that runs the
script's code waits until the record is complete, when it can change nothing that is compared.
"""

import contextlib
import itertools
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from refshard.training.records.split import EPOCHS, TRAFFIC, CollectivesSeen, Epoch
from refshard_sim.bridge.loaders import count_collectives, follow_loaders
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.training import on_module_call
from refshard_sim.capture.training.journal import Journal
from refshard_sim.capture.training.samples import contents_of, fingerprint, is_only_tensors, row_hashes

_MOST_EPOCHS = 4
_MOST_INDICES = 2**21
_MOST_ITEMS = 2**12
"""Of an `IterableDataset`: batches that are hashed, and items that are counted."""
_SECONDS = 5.0
T = TypeVar("T")


def record_split(journal: Journal) -> None:
    if not (journal.recording.jitter or journal.recording.keeps_dropout):
        _Loaders(journal).install()


class _Loaders:
    """Follows all loaders. A batch is trained on if an optimizer steps before the next batch or an evaluation."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._pending: dict[_LoaderPass, None] = {}
        self._has_run = False
        self._trained: dict[_LoaderPass, None] = {}
        self._told_their_epoch: set[int] = set()
        self._depth = 0
        self._collectives: dict[int, int | None] = {}
        """How many collectives there had been by each step."""

    def install(self) -> None:
        follow_loaders(self._begin)
        on_module_call(self._call)
        intercept(DistributedSampler, "set_epoch", self._set_epoch)
        register_optimizer_step_pre_hook(self._before_step)
        self.journal.before_complete.append(self._write)

    def note_fetch(self, source: "_LoaderPass", has_batch: bool) -> None:
        if self._has_run:
            self._pending, self._has_run = {}, False
        if has_batch:
            self._pending[source] = None

    def _begin(self, loader: DataLoader[Any], ahead: Callable[[], Iterator[Any]]) -> "_LoaderPass | None":
        return _LoaderPass(self, loader, ahead) if self.journal.is_recording else None

    def _set_epoch(self, original: Callable[..., None], sampler: object, *args: Any, **kwargs: Any) -> None:
        self._told_their_epoch.add(id(sampler))
        original(sampler, *args, **kwargs)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._pending and not self._depth and next(module.parameters(), None) is not None:
            self._has_run = True
            if not (torch.is_grad_enabled() or module.training) and self._is_trained(module):
                self._pending = {}
        self._depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self._depth -= 1

    def _is_trained(self, module: nn.Module) -> bool:
        """Whether an optimizer trains the module. A teacher also runs without gradients, and is no evaluation."""
        name = self.journal.weights.models.name_of(module)
        slots = self.journal.weights.slots.values()
        return name is not None and any(slot.is_trained and slot.name.startswith(name) for slot in slots)

    def _before_step(self, *_: object) -> None:
        if not self.journal.is_recording:
            return
        if self.journal.number not in self._collectives:
            self._collectives[self.journal.number] = count_collectives()
        for source in self._pending:
            source.steps.setdefault(self.journal.number, source.fetched)
            self._trained[source] = None
        self._has_run = True

    def _write(self) -> None:
        journal, counts = self.journal, list(self._collectives.values())[:2]
        by_dataset: dict[int, list[_LoaderPass]] = {}
        for source in self._trained:
            by_dataset.setdefault(id(source.base), []).append(source)
        # Batches that are fetched once and kept, as for evaluation, seem to belong to the step that follows.
        regular = [
            passes
            for passes in by_dataset.values()
            if 2 * len({step for source in passes for step in source.steps}) > len(self._collectives)
        ]
        with journal.guard():
            if len(counts) == 2 and None not in counts:
                journal.writer.append(TRAFFIC, CollectivesSeen(counts[0] != counts[1]))
            for number, passes in enumerate(regular):
                mark = "" if passes[0].is_iterable else _attempt(fingerprint, passes[0].base) or ""
                for source in passes[:_MOST_EPOCHS]:
                    journal.writer.append(
                        EPOCHS, source.entry(number, mark, self._told_their_epoch, source is passes[-1])
                    )


class _LoaderPass:
    """One pass over a loader."""

    def __init__(self, loaders: _Loaders, loader: DataLoader[Any], ahead: Callable[[], Iterator[Any]]) -> None:
        self._loaders, self._ahead, self._dataset = loaders, ahead, loader.dataset
        self._workers, self._batch_size = loader.num_workers, loader.batch_size or 1
        self._collate = None if loader.batch_sampler is None else loader.collate_fn
        self._samplers = list(
            _samplers_within(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        )
        self.is_iterable = isinstance(loader.dataset, IterableDataset)
        self.base: Any = loader.dataset
        self._subsets: list[Any] = []
        while isinstance(self.base, Subset):
            self._subsets.append(self.base.indices)
            self.base = self.base.dataset
        self.steps: dict[int, int] = {}
        """How many batches had been fetched by each step that trained on one."""
        self.fetched, self._has_ended = 0, False
        self._indices: list[Any] = []
        self._rows: list[tuple[int, ...]] = []

    def note_indices(self, indices: Any) -> None:
        if not self.is_iterable and self._loaders.journal.is_recording:
            self._indices.append(list(indices) if isinstance(indices, list) else indices)

    def note_batch(self, batch: Any) -> None:
        if self._loaders.journal.is_recording:
            self.fetched += 1
            self._loaders.note_fetch(self, has_batch=True)
            if self.is_iterable and len(self._rows) < _MOST_ITEMS:
                with self._loaders.journal.guard():
                    self._rows.append(row_hashes(batch))
            elif self._collate and not (self._collate is default_collate and is_only_tensors(batch)):
                with self._loaders.journal.guard():
                    self._note_samples(batch)

    def _note_samples(self, batch: Any) -> None:
        """Note the batch's indices, so that the reference can collate the samples of several ranks itself."""
        batches, indices = self._loaders.journal.step.batches, self._indices[self.fetched - 1 : self.fetched]
        listed = indices[0] if indices and isinstance(indices[0], list) else []
        if batches and all(isinstance(index, numbers.Integral) and int(index) >= 0 for index in listed):
            batches[-1] = replace(batches[-1], indices=tuple(map(int, listed)), contents=contents_of(batch))

    def note_end(self) -> None:
        self._has_ended = True
        self._loaders.note_fetch(self, has_batch=False)

    def entry(self, dataset: int, mark: str, told_their_epoch: set[int], is_latest: bool) -> Epoch:
        journal, fetched = self._loaders.journal, list(self.steps.values())
        per_step = max(1, *(later - earlier for earlier, later in itertools.pairwise([0, *fetched])))
        known = dataset, min(self.steps), self._batch_size, per_step, self._workers
        if self.is_iterable:
            is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1 and not journal.recording.following
            length = _attempt(_count_items, self._dataset) if is_alone and self.steps.keys() & {1} else 0
            is_whole = self._has_ended and len(self._rows) == self.fetched
            return Epoch(*known, is_whole, rows=tuple(self._rows), length=length or 0)
        # What is left of a pass that was broken off may have been shuffled again since, unless the sampler is torch's.
        is_readable = is_latest or self._has_ended or type(self._samplers[-1]).__module__.startswith("torch.")
        if not is_readable or (read := _attempt(self._read_indices)) is None:
            return Epoch(*known, is_whole=False)
        indices, batch_size, length, is_shuffled = read
        awaits = any(type(one) is DistributedSampler and id(one) not in told_their_epoch for one in self._samplers)
        stored = journal.writer.store(indices)
        return Epoch(
            *known[:2], batch_size, *known[3:], True, stored, (), length, mark, is_shuffled, is_shuffled and awaits
        )

    def _read_indices(self) -> tuple[np.ndarray[Any, Any], int, int, bool] | None:
        """The whole pass's indices, its largest batch, the dataset's length, and whether it is shuffled."""
        length, flat, largest = len(self._dataset), list[Any](), 1
        for batch in itertools.chain(self._indices[:], self._ahead()):
            own = [batch] if isinstance(batch, numbers.Integral) else np.asarray(batch).reshape(-1).tolist()
            flat += own if np.ndim(batch) <= 1 else [None]
            largest = max(largest, len(own))
            if len(flat) > min(_MOST_INDICES, 64 * length):
                return None
        indices = np.array(flat)
        if indices.dtype.kind not in "iu":
            return None
        is_shuffled = any(map(_shuffles, self._samplers)) and bool((np.diff(indices) < 0).sum() > 1)
        for chosen in self._subsets:
            indices = np.asarray(chosen)[indices]
        return indices.astype(np.int64), largest, length, is_shuffled


def _samplers_within(sampler: object) -> Iterator[object]:
    for _ in range(8):
        if sampler is not None:
            yield sampler
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))


def _shuffles(sampler: object) -> bool:
    """Whether a sampler says that it shuffles. The order cannot tell: one sorted by length looks shuffled too."""
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler)
    return is_random or bool(getattr(sampler, "shuffle", hasattr(sampler, "set_epoch")))


def _count_items(dataset: Any) -> int:
    deadline = time.monotonic() + _SECONDS / 5
    items = itertools.takewhile(lambda _: time.monotonic() < deadline, dataset)
    return sum(1 for _ in itertools.islice(items, _MOST_ITEMS))


def _attempt(work: Callable[..., T], *args: object) -> T | None:
    """Call the script's code out of turn, in a thread. None if it fails or blocks, as it then may."""
    results: list[T] = []

    def run() -> None:
        with contextlib.suppress(Exception):
            results.append(work(*args))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    return results[0] if results else None
