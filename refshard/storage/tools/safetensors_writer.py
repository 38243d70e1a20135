"""Writing one safetensors file, a tensor at a time. The library would want them all in memory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from refshard.dtypes import Array, as_bytes
from refshard.errors import InputError
from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import Advance, StoredTensor
from refshard.storage.formats.safetensors_header import LARGEST_HEADER
from refshard.storage.records.element_types import ELEMENT_TYPES, SAFETENSORS_CODES
from refshard.storage.sources.source import BLOCK_BYTES, Span
from refshard.storage.tools.casting import cast_target, is_castable
from refshard.text import format_bytes, quoted


@dataclass
class ExportedTensor:
    name: str
    source: StoredTensor
    dtype_name: str
    overflows: int = 0
    """How many finite values the cast has made infinite."""

    @property
    def itemsize(self) -> int:
        return ELEMENT_TYPES[self.dtype_name].itemsize

    @property
    def nbytes(self) -> int:
        return self.source.size * self.itemsize

    def write(self, file: IO[bytes], advance: Advance) -> None:
        flat = self.source.read(advance).reshape(-1)
        step = BLOCK_BYTES // flat.itemsize
        for start in range(0, len(flat), step):
            block = flat[start : start + step]
            file.write(as_bytes(block if self.dtype_name == self.source.dtype_name else self._cast(block)).ravel().data)

    def _cast(self, block: Array) -> Array:
        with np.errstate(all="ignore"):
            # As torch does, go through float32 to a narrower type.
            wide = block.astype(np.float32, copy=False) if self.itemsize < 4 else block
            cast: Array = wide.astype(ELEMENT_TYPES[self.dtype_name])
            self.overflows += int(np.count_nonzero(np.isinf(cast)) - np.count_nonzero(np.isinf(block)))
        return cast


def exported_tensors(source: Checkpoint, dtype: str | None) -> list[ExportedTensor]:
    """Every tensor, with the floating ones to be cast to `dtype`."""
    cast_to = cast_target(source, dtype)
    return [
        ExportedTensor(name, tensor, cast_to if cast_to and is_castable(tensor) else tensor.dtype_name)
        for name, tensor in source.tensors.items()
    ]


class SafetensorsFile:
    def __init__(self, name: str, tensors: list[ExportedTensor]) -> None:
        # Widest elements first, so that every tensor is aligned for those who map the file.
        self.name, self.tensors = name, sorted(tensors, key=lambda tensor: -tensor.itemsize)
        self._header = _header(self.tensors)
        self.size = len(self._header) + sum(tensor.nbytes for tensor in tensors)

    def spans(self) -> Iterator[Span]:
        """What writing it reads."""
        return (span for tensor in self.tensors for span in tensor.source.spans())

    def write(self, path: Path, advance: Advance) -> None:
        with path.open("xb") as file:
            file.write(self._header)
            for tensor in self.tensors:
                tensor.write(file, advance)


def _header(tensors: list[ExportedTensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for tensor in tensors:
        code, shape = SAFETENSORS_CODES.get(tensor.dtype_name), list(tensor.source.shape)
        is_unicode = not any("\ud800" <= char <= "\udfff" for char in tensor.name)
        if code is None or (code == "F4" and not shape) or tensor.name in entries or not is_unicode:
            raise InputError(
                f"safetensors cannot hold a {tensor.dtype_name} tensor named {quoted(tensor.name)}. "
                "Choose the other keys with --key, or use `refshard ckpt reshard`."
            )
        if code == "F4":
            shape[-1] *= 2
        entries[tensor.name] = {"dtype": code, "shape": shape, "data_offsets": [position, position + tensor.nbytes]}
        position += tensor.nbytes
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    if len(text) > LARGEST_HEADER:
        raise InputError(
            f"the header needs {format_bytes(len(text))}, over safetensors' limit. Export less with --key."
        )
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
