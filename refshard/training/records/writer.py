"""Writing one rank's files, so that a killed job leaves its whole steps readable."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from refshard.dtypes import Array, is_floating
from refshard.training.records.schema import (
    START,
    Header,
    RecordedStep,
    Sharding,
    Stored,
    channel_file,
    header_file,
    rank_folder,
    step_file,
    tensor_file,
)

WRITTEN_AT_ONCE = 2**21
"""The bytes from which an array is on disk as soon as it is stored."""
_FILE_BYTES = 2**25
# Opening a file costs a look at each of its tensors.
_FILE_TENSORS = 256


class RankWriter:
    """Tensors go to disk as they come, a few at a time. A step exists once its JSON file does."""

    def __init__(self, record: Path, rank: int) -> None:
        self._folder = rank_folder(record, rank)
        self._folder.mkdir(parents=True)
        self.step = START
        self._file = 0
        self._pending: dict[str, Array] = {}
        self._pending_bytes = self.bytes_stored = 0

    def store(self, array: Array, sharding: Sharding | None = None) -> Stored:
        """Take an array that nothing else will change, unless it is large enough to be written at once."""
        key = str(len(self._pending))
        stored = Stored(self.step, self._file, key, array.shape, array.dtype.name, sharding)
        self._pending[key] = np.asarray(_as_written(array), order="C")  # The library writes raw memory.
        self._pending_bytes += array.nbytes
        self.bytes_stored += array.nbytes
        is_full = self._pending_bytes >= _FILE_BYTES or len(self._pending) >= _FILE_TENSORS
        if is_full or array.nbytes >= WRITTEN_AT_ONCE:
            self._flush()
        return stored

    def write_step(self, number: int, step: RecordedStep) -> None:
        self._flush()
        _write_whole(step_file(self._folder, number), step)

    def write_header(self, header: Header) -> None:
        _write_whole(header_file(self._folder), header)

    def append(self, channel: str, entry: object) -> None:
        """Add a dataclass to a channel: what happens at any time, and belongs to no one step."""
        self._flush()
        with channel_file(self._folder, channel).open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry, default=vars) + "\n")

    def _flush(self) -> None:
        if self._pending:
            save_file(self._pending, tensor_file(self._folder, self.step, self._file))
            self._pending, self._pending_bytes = {}, 0
            self._file += 1


def _as_written(array: Array) -> Array:
    """The safetensors library has no numpy reader for 8-bit floats or for every complex type."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return array.astype(np.float32) if is_floating(array.dtype) and array.itemsize == 1 else array


def _write_whole(path: Path, document: object) -> None:
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(document, default=vars), encoding="utf-8")
    unfinished.replace(path)
