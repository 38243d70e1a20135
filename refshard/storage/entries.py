"""A checkpoint's tensors and plain values, read on demand."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from refshard.dtypes import Array, DType, IntArray
from refshard.errors import UnavailableError
from refshard.layout.boxes import TilingFault, tiling_faults
from refshard.layout.segments import distinct_rows
from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, format_region
from refshard.storage.formats.catalog import Chunks, Declaration
from refshard.storage.records.element_types import ELEMENT_TYPES, is_shape
from refshard.storage.records.payload import Payload, Piece, blocks
from refshard.storage.selection import Selection, select
from refshard.storage.sources.source import Span, Window
from refshard.storage.store import Store
from refshard.text import counted, format_bytes, format_shape, printable

MOST_FAULTS = 10
MOST_CUT_DIMS = 8
"""The search for gaps takes memory that doubles with each dim that is cut. A whole grid needs no search."""

Advance: TypeAlias = Callable[[int], object]
"""Told of each further count of bytes done."""


def no_progress(_: int) -> None:
    """The `Advance` of a caller that shows no progress."""


class Entry:
    """One key's place in the files."""

    is_tensor = False

    def __init__(self, key: str, declared: Declaration, chunks: Chunks, store: Store) -> None:
        self.key, self.path, self.source, self.problem = key, declared.path or (key,), declared.source, declared.problem
        self.offsets, self.sizes, self.records, self.copies = chunks
        self.is_per_rank, self.store = declared.is_per_rank, store

    @property
    def files(self) -> IntArray:
        """Each chunk's file, as an index into the checkpoint's `files`; -1 where the metadata gives none."""
        files: IntArray = self.store.files[self.records]
        return files

    @property
    def record_lengths(self) -> IntArray:
        """The bytes of each chunk's record, headers included."""
        lengths: IntArray = self.store.lengths[self.records]
        return lengths

    def place_of(self, chunk: int, record: int | None = None) -> tuple[str | None, str]:
        """A chunk's region, and the file of its record."""
        file = self.store.name_of(self.record_of(chunk, record)) or self.source
        return format_region(self.offsets[chunk].tolist(), self.sizes[chunk].tolist()) or None, file

    def locate(self, finding: CheckpointFinding, chunk: int, record: int | None = None) -> CheckpointFinding:
        region, file = self.place_of(chunk, record)
        return finding.at(key=self.key, region=region, file=file)

    def record_of(self, chunk: int, copy: int | None = None) -> int:
        return int(self.records[chunk]) if copy is None else copy

    def spans(self) -> Iterator[Span]:
        """What reading all of it takes from the files, in order."""
        return (span for record in self.records.tolist() for span in self.store.spans(record))

    def _nbytes_of(self, chunk: int) -> int | None:
        return None

    @contextmanager
    def open_record(self, chunk: int, record: int | None = None) -> Iterator[Window]:
        """A chunk's record, or another rank's copy of it. Errors inside the block learn their place."""
        if self.problem:
            raise CheckpointError(self.problem)
        try:
            with self.store.open(self.record_of(chunk, record), self._nbytes_of(chunk)) as window:
                yield window
        except CheckpointError as error:
            raise CheckpointError(self.locate(error.finding, chunk, record)) from None


class StoredValue(Entry):
    """A plain value: anything that is not a tensor."""

    def read(self, record: int | None = None) -> object:
        with self.open_record(0, record) as window:
            return self.store.encoding_of(self.record_of(0, record)).read_value(window)


class StoredTensor(Entry):
    """A tensor on disk. `numpy.asarray(tensor)` reads it whole, and `tensor[4:7]` only the records that it needs.

    `offsets` and `sizes` are (chunks, ndim) arrays; `files` and `record_lengths` have one element for each chunk.
    """

    is_tensor = True

    def __init__(self, key: str, declared: Declaration, chunks: Chunks, store: Store) -> None:
        super().__init__(key, declared, chunks, store)
        self.dtype_name = declared.dtype or ""
        self.unlisted: dict[tuple[int, ...], int] = {}
        """Records of this key that no chunk uses, by their offsets."""
        self.shape_is_stored = declared.shape is not None
        extent = declared.shape if declared.shape is not None else (self.offsets + self.sizes).max(axis=0).tolist()
        self.shape: tuple[int, ...] = tuple(extent)
        if not self.shape_is_stored and not is_shape(self.shape):
            cause = f"its shards reach to {format_shape(self.shape)}, which is more than 2**56 elements"
            self.problem = CheckpointFinding("bounds", cause, key, file=self.source)

    @property
    def dtype(self) -> DType:
        if self.problem and self.dtype_name not in ELEMENT_TYPES:
            raise CheckpointError(self.problem)
        return ELEMENT_TYPES[self.dtype_name]

    @property
    def stored(self) -> "StoredTensor":
        """The tensor whose shape and chunks are those in the files. That is this one, unless Megatron flattened it."""
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize if self.dtype_name in ELEMENT_TYPES else 0

    def __repr__(self) -> str:
        chunks = counted(len(self.records), "chunk")
        return f"<StoredTensor {self.key!r}: {format_shape(self.shape)} {printable(self.dtype_name)} in {chunks}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.read() if dtype is None else self.read().astype(dtype, copy=False)

    def __getitem__(self, index: Any) -> Any:
        selection = select(index, self.shape)
        return self.read()[index] if selection is None else self._read(selection, no_progress)[selection.finish]

    def read(self, advance: Advance = no_progress) -> Array:
        """The whole tensor."""
        with self.store.sequential.reading(self.key):
            return self._read(self._everything, advance)

    def pieces(self) -> Iterator[Piece]:
        """The whole tensor as blocks, in the order stored. Each is valid until the next; a wrong CRC raises late."""
        return self._pieces(self._checked_chunks(self._everything), self._everything)

    def spans(self) -> Iterator[Span]:
        chunks = np.flatnonzero(self.sizes.all(axis=1)).tolist()
        return (span for chunk in chunks for span in self.store.spans(int(self.records[chunk])))

    @contextmanager
    def open_chunk(self, chunk: int, record: int | None = None) -> Iterator[Payload]:
        """A chunk's record, once its dtype and shape are seen to be those that the metadata gives."""
        encoding, stored = self.store.encoding_of(self.record_of(chunk, record)), self.stored
        with stored.open_record(chunk, record) as window:
            yield encoding.open_tensor(window, self.dtype_name, tuple(stored.sizes[chunk].tolist()))

    def layout_findings(self, selection: Selection | None = None) -> list[CheckpointFinding]:
        """What the chunks' boxes alone show to be wrong, in the whole tensor or in a part of it."""
        if self.problem:
            return [self.problem]
        selection = selection or self._everything
        if self._out_of_bounds:
            return self._out_of_bounds
        if len(self.records) == 1 and tuple(self.sizes[0].tolist()) == self.shape:
            return []
        if (self.sizes != self.shape).any(axis=0).sum() > MOST_CUT_DIMS:
            if self.grid_edges() is not None or not self.size:
                return []
            cause = f"it is cut along more than {MOST_CUT_DIMS} dims and not as a whole grid, which is our limit"
            return [CheckpointFinding(UNSUPPORTED, cause, self.key, file=self.source)]
        faults = tiling_faults(selection.shape, *selection.clip(self.offsets, self.sizes), MOST_FAULTS + 1)
        findings = [self._describe(fault, selection) for fault in faults]
        if len(findings) > MOST_FAULTS:
            findings[-1] = CheckpointFinding(findings[-1].kind, "more regions than these are wrong", self.key)
        return findings

    def grid_edges(self) -> list[IntArray] | None:
        """Where the chunks start and end along each dim, if those that are not empty tile the tensor as a grid."""
        is_solid = self.sizes.all(axis=1)
        offsets, sizes, edges = self.offsets[is_solid], self.sizes[is_solid], []
        for dim, length in enumerate(self.shape):
            starts, inverse = np.unique(offsets[:, dim], return_inverse=True)
            edges.append(np.append(starts, length))
            if edges[-1][0] != 0 or (np.diff(edges[-1])[inverse] != sizes[:, dim]).any():
                return None
        cells = math.prod(len(along) - 1 for along in edges)
        return edges if cells == len(offsets) == len(distinct_rows(offsets)[0]) else None

    def is_unfit(self, chunks: IntArray) -> Array:
        """For each of these chunks, whether its record cannot be opened or is too small for it. Nothing is read."""
        records = self.records[chunks]
        too_small = self.store.most_bytes(records) < self.sizes[chunks].prod(axis=1) * self.dtype.itemsize
        unfit: Array = too_small | self.store.will_not_open(records)
        return unfit

    def _nbytes_of(self, chunk: int) -> int:
        return math.prod(self.sizes[chunk].tolist()) * self.dtype.itemsize

    def _describe(self, fault: TilingFault, selection: Selection) -> CheckpointFinding:
        offsets, sizes = selection.bounds(fault.offsets, fault.sizes)
        region = format_region(offsets, sizes) or None
        if fault.boxes:
            (one, file), (other, other_file) = map(self.place_of, fault.boxes[:2])
            cause = f"it is in both chunk {one or '[]'} here and chunk {other or '[]'} in {other_file}"
            return CheckpointFinding("overlap", cause, self.key, region, file)
        cause = "no chunk holds this region"
        if (record := self.unlisted.get(tuple(offsets))) is not None:
            cause += f", though the file has a record for it: {self.source} has lost the chunk"
            return CheckpointFinding("gap", cause, self.key, region, self.store.name_of(record))
        if self.shape_is_stored and not self.is_per_rank:
            return CheckpointFinding("gap", cause, self.key, region, self.source)
        return CheckpointFinding("gap", f"{cause}, so a rank's file is probably missing", self.key, region)

    @property
    def _everything(self) -> Selection:
        return Selection(tuple(map(range, self.shape)))

    @functools.cached_property
    def _out_of_bounds(self) -> list[CheckpointFinding]:
        # An empty chunk holds nothing, and torch's subsystems disagree on its offsets.
        outside = ((self.offsets < 0) | (self.offsets + self.sizes > self.shape)).any(axis=1) & self.sizes.all(axis=1)
        finding = CheckpointFinding(
            "bounds", f"the chunk does not lie inside the tensor's shape, {format_shape(self.shape)}"
        )
        return [
            self.locate(finding, chunk) for chunk in np.flatnonzero(outside | (self.sizes < 0).any(axis=1)).tolist()
        ]

    def _checked_chunks(self, selection: Selection) -> list[int]:
        """The chunks that hold `selection`, once it is known that they tile it and that the files are big enough."""
        if findings := self.layout_findings(selection):
            raise CheckpointError(findings[0])
        chunks = np.flatnonzero(selection.clip(self.offsets, self.sizes)[1].all(axis=1))
        for chunk in chunks[self.is_unfit(chunks)].tolist():
            with self.open_chunk(chunk):  # Opening it raises, with the precise cause.
                pass
        return list(chunks.tolist())

    def _read(self, selection: Selection, advance: Advance) -> Array:
        chunks = self._checked_chunks(selection)
        try:
            result = np.empty(selection.shape, self.dtype)
        except MemoryError:
            needed = format_bytes(math.prod(selection.shape) * self.dtype.itemsize)
            raise UnavailableError(f"{self.key!r} needs {needed} of memory, which is not free. Read a slice.") from None
        for at, block in self._pieces(chunks, selection):
            if indices := selection.meet(at, block.shape):
                result[indices[0]] = block[indices[1]]
                advance(block.nbytes)
        return result

    def _pieces(self, chunks: list[int], selection: Selection) -> Iterator[Piece]:
        with self.store.source.reading_ahead(span for chunk in chunks for span in self._chunk_spans(chunk, selection)):
            for chunk in chunks:
                yield from self._chunk_pieces(chunk, selection)

    def _chunk_spans(self, chunk: int, selection: Selection) -> Iterator[Span]:
        record = int(self.records[chunk])
        is_whole = self.store.encoding_of(record).has_checksum
        return self.store.spans(record, None if is_whole else self._selected_stretches(chunk, selection))

    def _selected_stretches(self, chunk: int, selection: Selection) -> Iterator[tuple[int, int]]:
        """The offsets and lengths of the blocks that a selection meets, in a record of bare elements."""
        origin, position = self.offsets[chunk].tolist(), 0
        for at, sizes in blocks(tuple(self.sizes[chunk].tolist()), self.dtype.itemsize):
            length = math.prod(sizes) * self.dtype.itemsize
            if selection.meet(tuple(map(int.__add__, origin, at)), sizes):
                yield position, length
            position += length

    def _chunk_pieces(self, chunk: int, selection: Selection) -> Iterator[Piece]:
        """A chunk's blocks, with their offsets in the whole tensor. Those that `selection` misses may be left out."""
        origin = self.offsets[chunk].tolist()

        def placed(at: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(map(int.__add__, origin, at))

        with self.open_chunk(chunk) as payload:
            for at, block in payload.pieces(lambda at, sizes: selection.meet(placed(at), sizes)):
                yield placed(at), block
