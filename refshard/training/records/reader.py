"""Reading a record, one tensor at a time. Nothing in it is run or imported."""

import bisect
import itertools
import json
import math
import os
import threading
from collections import OrderedDict
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from refshard.dtypes import Array, as_dtype
from refshard.errors import InputError
from refshard.storage.findings import CheckpointFinding
from refshard.storage.formats.safetensors_header import read_headers
from refshard.storage.sources.local import LocalFolder
from refshard.text import counted, format_bytes, quoted
from refshard.training.records.decoding import decode
from refshard.training.records.schema import (
    FORMAT,
    START,
    TAIL,
    VERSION,
    Header,
    RecordedStep,
    Stored,
    channel_file,
    header_file,
    rank_folder,
    step_file,
    tensor_file,
)

MAX_RANKS = 65_536
MAX_JSON_BYTES = 2**28
MAX_ELEMENTS = 2**34
# The pages of an open file stay in memory.
_OPEN_FILES, _OPEN_BYTES = 4096, 2**28
_LARGE_BYTES = 2**22
T = TypeVar("T")


class RecordEnding(Enum):
    """Why a record has no more steps."""

    COMPLETE = "it has the steps that were asked for"
    FINISHED = "the script came to its end"
    CUT_SHORT = "the job crashed or was killed"
    UNKNOWN = "the record does not say"


def has_every_rank(folder: Path, world_size: int) -> bool:
    return all(header_file(rank_folder(folder, rank)).is_file() for rank in range(world_size))


def whole_steps(folder: Path) -> int:
    """How many steps one rank has written whole."""
    return next(step for step in itertools.count(1) if not step_file(folder, step).is_file()) - 1


def _read_large(path: Path, key: str) -> Array:
    """Read a large tensor with numpy, which uses huge pages and releases the GIL. Safetensors does neither."""
    header = read_headers(LocalFolder(path.parent), {path.name: 0})[path.name]
    if isinstance(header, CheckpointFinding) or key not in header.tensors:
        raise ValueError("its header does not list that tensor")
    listed = header.tensors[key]
    array = np.empty(listed.sizes, as_dtype(listed.dtype))
    with path.open("rb") as file:
        file.seek(listed.start)
        if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise ValueError("it is cut short")
    return array


class Record:
    """A run's folder. Its steps are those that every rank wrote whole."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not header_file(rank_folder(self.folder, 0)).is_file():
            raise InputError(
                f"{quoted(str(folder))} is not the record of a training run: it has no rank-00000/header.json. "
                "Write one with: torchrun ... -m refshard record --out DIR script.py"
            )
        self.world_size = self._header(0).world_size
        if not 1 <= self.world_size <= MAX_RANKS:
            raise self.damaged(f"it claims {self.world_size:,} ranks, and the limit is {MAX_RANKS:,}")
        self.ranks = range(self.world_size)
        if missing := [rank for rank in self.ranks if not header_file(rank_folder(self.folder, rank)).is_file()]:
            raise InputError(
                f"{quoted(str(folder))} lacks {counted(len(missing), 'rank')} of {self.world_size}, the first being "
                f"{missing[0]}. Copy the rank-* folders of every host into it."
            )
        self.headers = [self._header(rank) for rank in self.ranks]
        self.steps_by_rank = [whole_steps(rank_folder(self.folder, rank)) for rank in self.ranks]
        self.steps = min(self.steps_by_rank)
        self._loaded: dict[int, list[RecordedStep]] = {}
        self._channels: dict[str, list[list[Any]]] = {}
        self._open_files: OrderedDict[tuple[int, int, int], tuple[Any, int]] = OrderedDict()
        self._open_bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Record, (self.folder,)

    def step(self, number: int) -> list[RecordedStep]:
        """Each rank's part of a step."""
        if number not in self._loaded:
            files = [step_file(rank_folder(self.folder, rank), number) for rank in self.ranks]
            self._loaded[number] = [self._decoded(RecordedStep, self._parsed(file), file) for file in files]
        return self._loaded[number]

    def channel(self, name: str, kind: type[T]) -> list[list[T]]:
        """Each rank's entries, in order. A record that is older than the channel has none."""
        if name not in self._channels:
            files = [channel_file(rank_folder(self.folder, rank), name) for rank in self.ranks]
            self._channels[name] = [
                [self._decoded(kind, entry, file) for entry in self._parsed(file)] if file.is_file() else []
                for file in files
            ]
        return self._channels[name]

    def parts_of(self, rank: int) -> list[RecordedStep]:
        """One rank's part of every step, and of what came after the last."""
        return [*(self.step(step)[rank] for step in range(1, self.steps + 1)), *self.channel(TAIL, RecordedStep)[rank]]

    @property
    def start(self) -> list[RecordedStep]:
        return self.step(START)

    @cached_property
    def has_updates(self) -> bool:
        """Whether an optimizer took a step. If none did, step 1 holds the whole run."""
        return self.steps > 0 and any(part.updates for part in self.step(1))

    @cached_property
    def taken_steps(self) -> list[int]:
        """The steps that no gradient scaler skipped."""
        return [step for step in range(1, self.steps + 1) if not any(part.is_skipped for part in self.step(step))]

    def taken_through(self, step: int) -> int:
        """The value of --steps that reaches this step."""
        return bisect.bisect_right(self.taken_steps, step)

    @cached_property
    def modules_run(self) -> list[set[str]]:
        """For each rank, the modules that were a part of any training step."""
        steps = [self.step(step) for step in range(1, self.steps + 1)]
        return [{name for parts in steps for call in parts[rank].calls for name in call.modules} for rank in self.ranks]

    @cached_property
    def touched_last(self) -> list[set[str]]:
        return [set(part.touched_last) for part in self.step(self.steps)]

    @cached_property
    def ending(self) -> RecordEnding:
        if not self.headers[0].steps_asked:
            return RecordEnding.UNKNOWN
        if len(self.taken_steps) >= self.headers[0].steps_asked:
            return RecordEnding.COMPLETE
        has_finished = any(header.final_step == self.steps for header in self.headers)
        return RecordEnding.FINISHED if has_finished else RecordEnding.CUT_SHORT

    def bytes_per_step(self) -> int:
        """The bytes of the last step's trained weights, gradients and activations."""
        tensors: set[tuple[int, Stored]] = set()
        for rank, part in enumerate(self.step(self.steps)):
            tensors.update((rank, stored) for name, stored in part.values.items() if name in part.updates)
            tensors.update((rank, stored) for update in part.updates.values() for stored in update.gradients)
            pairs = ((activation.value, activation.gradient) for activation in part.activations)
            tensors.update((rank, stored) for pair in pairs for stored in pair if stored)
        return sum(math.prod(stored.shape) * as_dtype(stored.dtype).itemsize for _, stored in tensors)

    def load(self, rank: int, stored: Stored) -> Array:
        dtype = as_dtype(stored.dtype)  # This also teaches numpy bfloat16, which the reader asks for by name.
        try:
            if math.prod(stored.shape) * dtype.itemsize >= _LARGE_BYTES:
                array = _read_large(tensor_file(rank_folder(self.folder, rank), stored.step, stored.file), stored.key)
            else:
                with self._lock:
                    array = self._opened(rank, stored.step, stored.file).get_tensor(stored.key)
            if array.shape != stored.shape + ((2,) if dtype.kind == "c" else ()):
                raise TypeError("it holds a tensor of another shape than its step says")
        except (SafetensorError, OSError, TypeError, AttributeError, ValueError) as error:
            path = tensor_file(rank_folder(Path(), rank), stored.step, stored.file)
            raise self.damaged(f"{path} cannot be read: {error}") from error
        return np.asarray(array[..., 0] + 1j * array[..., 1] if dtype.kind == "c" else array, dtype)

    def damaged(self, why: str) -> InputError:
        return InputError(f"The record {quoted(str(self.folder))} is damaged: {why}.")

    def _opened(self, rank: int, step: int, file: int) -> Any:
        key = rank, step, file
        if key not in self._open_files:
            while self._open_bytes > _OPEN_BYTES or len(self._open_files) >= _OPEN_FILES:
                self._open_bytes -= self._open_files.popitem(last=False)[1][1]
            path = tensor_file(rank_folder(self.folder, rank), step, file)
            self._open_files[key] = safe_open(path, framework="numpy"), path.stat().st_size
            self._open_bytes += self._open_files[key][1]
        self._open_files.move_to_end(key)
        return self._open_files[key][0]

    def _header(self, rank: int) -> Header:
        file = header_file(rank_folder(self.folder, rank))
        document = self._parsed(file)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise self.damaged(f"{file.relative_to(self.folder)} is not a record's header")
        if document.get("version") != VERSION:
            raise InputError(
                f"{quoted(str(self.folder))} is a record of version {quoted(document.get('version'))}, and this "
                f"refshard reads version {VERSION}. Upgrade refshard."
            )
        header = self._decoded(Header, document, file)
        if rank and (header.rank, header.world_size) != (rank, self.world_size):
            raise self.damaged(f"{file.parent.name} was written by rank {header.rank} of {header.world_size}")
        return header

    def _parsed(self, file: Path) -> Any:
        try:
            if file.stat().st_size > MAX_JSON_BYTES:
                raise ValueError(f"it is above the limit of {format_bytes(MAX_JSON_BYTES)}")
            if file.suffix == ".jsonl":
                # A rank that was ended in mid-line has left no newline after it.
                return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]
            return json.loads(file.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.damaged(f"{file.relative_to(self.folder)} cannot be read: {error}") from error

    def _decoded(self, kind: type[T], document: object, file: Path) -> T:
        try:
            return decode(kind, document)
        except TypeError as error:
            raise self.damaged(f"in {file.relative_to(self.folder)}, {error}") from error
