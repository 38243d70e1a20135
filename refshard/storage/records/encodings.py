"""The ways in which a record's bytes hold a tensor or a plain value. A format names one for each record."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, problem
from refshard.storage.records.archive import EDGE_BYTES, Archive
from refshard.storage.records.payload import Payload, Shape, StorageView, row_major_strides
from refshard.storage.records.torch_pickle import open_tensor, read_value
from refshard.storage.sources.local import read_file_into
from refshard.storage.sources.source import BLOCK_BYTES, Window
from refshard.text import format_bytes, format_shape


class Encoding:
    """The defaults are those of a tensor's bare elements in row-major order, as safetensors stores them."""

    has_checksum = False
    """If so, the whole record is read to use any part of it."""
    may_overlap = False
    """Whether other records can rightly have the same bytes."""
    most_growth: float = 1
    """The most bytes of tensor that one byte of record can stand for."""

    def unpacked(self, window: Window, nbytes: int | None) -> AbstractContextManager[Window]:
        """The record without its compression. `nbytes` is the metadata's size for a tensor, None for a plain value."""
        return nullcontext(window)

    def stretches(self, length: int) -> list[tuple[int, int]]:
        """The offsets and lengths that reading the record takes, in the order that it takes them."""
        return [(0, length)]

    def open_tensor(self, window: Window, dtype: str, shape: Shape) -> Payload:
        return Payload(StorageView(dtype, shape, row_major_strides(shape)), window)

    def read_value(self, window: Window) -> object:
        raise problem("bad-record", "the record holds a tensor, not a plain value")

    def check_value(self, window: Window) -> bool:
        """Check a plain value's CRCs, and return whether it has any."""
        self.read_value(window)
        return False


class TorchSave(Encoding):
    """A whole `torch.save` archive of one tensor or value."""

    has_checksum = True

    def stretches(self, length: int) -> list[tuple[int, int]]:
        return [(max(0, length - EDGE_BYTES), min(length, EDGE_BYTES)), (0, length)]

    def open_tensor(self, window: Window, dtype: str, shape: Shape) -> Payload:
        payload = open_tensor(window)
        refuse_mismatch(payload.view.dtype, payload.view.shape, dtype, shape)
        return payload

    def read_value(self, window: Window) -> object:
        return read_value(window)

    def check_value(self, window: Window) -> bool:
        archive = Archive(window)
        archive.check_all_but()
        return archive.has_checksums


class Zstd(TorchSave):
    """A `torch.save` archive that went through torch's `ZStandard` transform."""

    most_growth = 2**15  # Four bytes can stand for a block of 128 KiB.
    _HEADER_ALLOWANCE = 2**16
    _VALUE_ALLOWANCE, _VALUE_GROWTH = 2**26, 100
    _IN_MEMORY = 2**25

    def stretches(self, length: int) -> list[tuple[int, int]]:
        return [(0, length)]

    @contextmanager
    def unpacked(self, window: Window, nbytes: int | None) -> Iterator[Window]:
        import zstandard

        is_value = nbytes is None
        limit = max(self._VALUE_ALLOWANCE, self._VALUE_GROWTH * window.length)
        limit = limit if nbytes is None else nbytes + self._HEADER_ALLOWANCE
        stream: Any = _WindowReader(window)
        reader = zstandard.ZstdDecompressor().stream_reader(stream, BLOCK_BYTES, read_across_frames=True)
        # A zip is read from its end, so it must be unpacked whole. A large one waits on disk.
        with tempfile.SpooledTemporaryFile(self._IN_MEMORY) as file:
            try:
                while file.tell() <= limit and (block := reader.read(min(BLOCK_BYTES, limit + 1))):
                    file.write(block)
            except zstandard.ZstdError as error:
                raise problem("bad-record", f"the record's zstd stream is broken: {error}") from None
            if file.tell() > limit:
                kind, why = (UNSUPPORTED, "our limit") if is_value else ("bad-record", "the most that its tensor needs")
                raise problem(kind, f"the record unpacks to more than {format_bytes(limit)}, which is {why}")
            yield Window(functools.partial(read_file_into, file), 0, file.tell())


class _WindowReader:
    def __init__(self, window: Window) -> None:
        self._blocks = window.blocks()

    def read(self, _: int) -> bytes:
        return bytes(next(self._blocks, b""))


class Unreadable(Encoding):
    """A record that is known, before it is opened, to be of no use."""

    may_overlap = True

    def __init__(self, finding: CheckpointFinding) -> None:
        self.finding = finding

    def stretches(self, length: int) -> list[tuple[int, int]]:
        return []

    def unpacked(self, window: Window, nbytes: int | None) -> AbstractContextManager[Window]:
        raise CheckpointError(self.finding)


BARE, TORCH_SAVE, ZSTD = Encoding(), TorchSave(), Zstd()


def refuse_mismatch(held_dtype: str, held_shape: Shape, dtype: str, shape: Shape) -> None:
    if held_dtype != dtype:
        raise problem("dtype", f"the record holds {held_dtype}, but the metadata says {dtype}")
    if held_shape != shape:
        cause = f"the record's shape is {format_shape(held_shape)}, but the metadata says {format_shape(shape)}"
        raise problem("shape", cause)
