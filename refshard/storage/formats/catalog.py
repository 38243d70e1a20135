"""Gathering what a checkpoint's metadata files or headers declare, into arrays per key."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refshard.dtypes import IntArray
from refshard.layout.segments import expand_ranges
from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, brief
from refshard.storage.records.element_types import MOST_DIMS, MOST_ELEMENTS
from refshard.storage.records.encodings import Encoding
from refshard.storage.records.payload import Shape
from refshard.text import format_shape

NO_RECORD = -1

KeyPath: TypeAlias = tuple[str | int, ...]
WholeRecord: TypeAlias = tuple[str, Shape, Shape, int, int, Encoding]
"""A chunk's key, offsets and sizes, and its record's start, length and encoding."""


@dataclass(slots=True)
class Declaration:
    """What a key is. `dtype` is None for a plain value; `shape` is None where the format stores none."""

    dtype: str | None
    shape: tuple[int, ...] | None
    ndim: int
    source: str
    """The file that says so."""
    path: KeyPath | None = None
    problem: CheckpointFinding | None = None
    is_per_rank: bool = False
    """Whether each rank saved its own metadata, and so gets its own copy back."""
    saved_as: str | None = None
    """The key in the files, where that is another."""
    unflattened_shape: Shape | None = None
    """The true shape of a tensor that Megatron stored as flattened ranges."""

    def agrees_with(self, other: "Declaration") -> bool:
        return (self.dtype, self.shape, self.ndim) == (other.dtype, other.shape, other.ndim)

    def describe(self) -> str:
        if self.dtype is None:
            return "a plain value"
        return f"{self.dtype} of " + (f"{self.ndim} dims" if self.shape is None else format_shape(self.shape))


class Chunks(NamedTuple):
    """One key's chunks. A plain value has one, of no dims."""

    offsets: IntArray
    sizes: IntArray
    records: IntArray
    """Each chunk's row in the store, or NO_RECORD."""
    copies: IntArray
    """Rows of (chunk, record) for the further copies that other ranks saved."""


@dataclass
class Catalog:
    """Strings and tuples are numbered, so that millions of chunks are joined and sorted as integers."""

    declarations: dict[str, Declaration] = field(default_factory=dict)
    findings: list[CheckpointFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    choice: str | None = None
    """The note that says which set of weights was read, where the folder has several."""
    indexes: list[str] = field(default_factory=list)
    """The index files that were read."""
    other_fields: dict[Any, Any] = field(default_factory=dict)
    """What a framework added to torch's metadata."""
    unlisted: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)
    """(key, offsets, record) for records that no chunk uses."""
    texts: dict[str, int] = field(default_factory=dict)
    tuples: dict[tuple[int, ...], int] = field(default_factory=lambda: {(): 0})
    encodings: list[Encoding] = field(default_factory=list)
    record_count: int = 0
    _encoding_numbers: dict[Encoding, int] = field(default_factory=dict)
    _source_count: int = 0
    _records: list[IntArray] = field(default_factory=list)
    _chunks: list[IntArray] = field(default_factory=list)

    def text_number(self, text: object) -> int:
        if type(text) is not str:
            raise ValueError(f"{brief(text)} stands where a string should")
        return self.texts.setdefault(text, len(self.texts))

    def tuple_number(self, numbers: object) -> int:
        if not isinstance(numbers, tuple | list) or len(numbers) > MOST_DIMS:
            raise ValueError(f"{brief(numbers)} is not an offset or a size of at most {MOST_DIMS} dims")
        for number in numbers:
            if type(number) is not int or abs(number) > MOST_ELEMENTS:
                raise ValueError(f"{brief(numbers)} is not an offset or a size of at most 2**56")
        return self.tuples.setdefault(tuple(numbers), len(self.tuples))

    def encoding_number(self, encoding: Encoding) -> int:
        if encoding not in self._encoding_numbers:
            self._encoding_numbers[encoding] = len(self.encodings)
            self.encodings.append(encoding)
        return self._encoding_numbers[encoding]

    def declare(self, key: str, declared: Declaration) -> bool:
        """Record what `key` is. False if another file has said otherwise, which makes the key unreadable."""
        first = self.declarations.setdefault(key, declared)
        if first.agrees_with(declared):
            return True
        cause = f"it is {declared.describe()} here, but {first.describe()} in {first.source}"
        first.problem = first.problem or CheckpointFinding("conflict", cause, key, file=declared.source)
        return False

    def declare_unreadable(self, key: str, finding: CheckpointFinding) -> None:
        """Make `key` a key with a problem, which costs the others nothing. A whole file goes by its name."""
        declared = self.declarations.setdefault(key, Declaration("unknown", (), 0, finding.file or ""))
        declared.problem = finding if key == finding.file else finding.at(key=key)

    def add(self, chunks: IntArray, records: IntArray) -> None:
        """Add one metadata file's chunks, as (key, offsets, sizes, record), and its records, as (file, start, length,
        encoding). The chunks count records from `record_count`.
        """
        self._chunks.append(np.column_stack([chunks, np.full(len(chunks), self._source_count)]))
        self._records.append(records)
        self.record_count += len(records)
        self._source_count += 1

    def add_file(self, name: str, listed: Iterable[WholeRecord]) -> None:
        """Add a file that lists its own contents."""
        chunks, records = [], []
        for number, (key, offsets, sizes, start, length, encoding) in enumerate(listed, self.record_count):
            chunks.append((self.text_number(key), self.tuple_number(offsets), self.tuple_number(sizes), number))
            records.append((self.text_number(name), start, length, self.encoding_number(encoding)))
        self.add(np.array(chunks, np.int64).reshape(-1, 4), np.array(records, np.int64).reshape(-1, 4))

    def merge(self, part: "Catalog", name: str, level: str | None = None, folder: str = "") -> None:
        """Take in a part of the checkpoint whose files are in `folder`, with its keys under `level`.

        A key that is taken already goes under the part's `name`.
        """
        keys, first_record = {}, self.record_count
        for key, declared in part.declarations.items():
            own_level = level or (name.rstrip("/") if key in self.declarations else None)
            keys[key] = new = f"{own_level}.{key}" if own_level else key
            declared.path = (own_level, *(declared.path or (key,))) if own_level else declared.path
            declared.source = folder + declared.source
            declared.problem = declared.problem and _moved(declared.problem, new, folder)
            if self.declarations.setdefault(new, declared) is not declared:
                raise CheckpointError(
                    CheckpointFinding(UNSUPPORTED, "two parts of the checkpoint have this key", new, file=name)
                )
        chunks, records, texts = part.chunk_rows(), part.record_rows(), list(part.texts)
        _renumber(chunks[:, 0], lambda number: self.text_number(keys[texts[number]]))
        tuples = np.array([self.tuples.setdefault(numbers, len(self.tuples)) for numbers in part.tuples], np.int64)
        chunks[:, 1:3] = tuples[chunks[:, 1:3]]
        chunks[chunks[:, 3] != NO_RECORD, 3] += first_record
        chunks[:, 4] += self._source_count
        _renumber(records[:, 0], lambda number: self.text_number(folder + texts[number]))
        _renumber(records[:, 3], lambda number: self.encoding_number(part.encodings[number]))
        self._chunks.append(chunks)
        self._records.append(records)
        self.record_count += len(records)
        self._source_count += part._source_count
        self.findings += [_moved(found, found.key and keys.get(found.key), folder) for found in part.findings]
        self.other_fields |= part.other_fields
        self.notes += [note for note in part.notes if note not in self.notes]
        self.unlisted += [(keys.get(key, key), at, first_record + record) for key, at, record in part.unlisted]

    def chunk_rows(self) -> IntArray:
        """Every chunk as (key, offsets, sizes, record, number of its metadata file). Changes to it last."""
        return _joined(self._chunks, 5)

    def record_rows(self) -> IntArray:
        """Every record as (file, start, length, encoding). Changes to it last."""
        return _joined(self._records, 4)

    def records(self) -> tuple[list[str], IntArray]:
        """The files' names, and every record with the index of its file among them."""
        records = self.record_rows().copy()
        texts = list(self.texts)
        numbers = np.flatnonzero(np.bincount(records[:, 0])).tolist()
        numbers.sort(key=lambda number: (len(texts[number]), texts[number]))  # Shorter first puts rank 2 before 10.
        index_of = np.zeros(len(texts), np.int64)
        index_of[numbers] = np.arange(len(numbers))
        records[:, 0] = index_of[records[:, 0]]
        return [texts[number] for number in numbers], records

    def chunks(self) -> Iterator[tuple[str, Chunks]]:
        """Each key's chunks, in the order of their declaration."""
        rows = self.chunk_rows()
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        rows, copies = _split_copies(rows) if self._source_count > 1 else (rows, np.empty((0, 2), np.int64))
        lengths = np.fromiter(map(len, self.tuples), np.int64, len(self.tuples))
        numbers = np.fromiter(itertools.chain.from_iterable(self.tuples), np.int64)
        firsts = np.cumsum(lengths) - lengths
        keys = np.array([self.text_number(key) for key in self.declarations], np.int64)
        self._check_dims(rows, keys, lengths)
        spans = np.searchsorted(rows[:, 0], np.column_stack([keys, keys + 1]))
        copy_spans = np.searchsorted(copies[:, 0], spans)
        # All chunks' offsets end to end, and likewise their sizes, so that a key's are a slice.
        ndims = lengths[rows[:, 1]]
        offsets, sizes = (numbers[expand_ranges(firsts[rows[:, column]], ndims)[1]] for column in (1, 2))
        flat_spans, records = np.append(0, np.cumsum(ndims))[spans], rows[:, 3].copy()
        for key, (low, high, start, end, copy_low, copy_high) in zip(
            self.declarations, np.hstack([spans, flat_spans, copy_spans]).tolist()
        ):
            shape = high - low, self.declarations[key].ndim
            own_copies = copies[copy_low:copy_high] - (low, 0) if copy_high > copy_low else copies[:0]
            yield (
                key,
                Chunks(
                    offsets[start:end].reshape(shape), sizes[start:end].reshape(shape), records[low:high], own_copies
                ),
            )

    def _check_dims(self, rows: IntArray, keys: IntArray, lengths: IntArray) -> None:
        ndims = np.zeros(len(self.texts), np.int64)
        ndims[keys] = [declared.ndim for declared in self.declarations.values()]
        wrong = (lengths[rows[:, 1:3]] != ndims[rows[:, :1]]).any(axis=1)
        if wrong.any():
            key = list(self.texts)[rows[wrong.argmax(), 0]]
            cause = "a chunk has another number of dims than its tensor"
            raise CheckpointError(CheckpointFinding("bad-metadata", cause, key, file=self.declarations[key].source))


def _joined(tables: list[IntArray], columns: int) -> IntArray:
    if len(tables) != 1:
        tables[:] = [np.concatenate([np.empty((0, columns), np.int64), *tables])]
    return tables[0]


def _renumber(column: IntArray, new_number: Callable[[int], int]) -> None:
    numbers, inverse = np.unique(column, return_inverse=True)
    column[:] = np.array(list(map(new_number, numbers.tolist())), np.int64)[inverse]


def _moved(finding: CheckpointFinding, key: str | None, folder: str) -> CheckpointFinding:
    return replace(finding, key=key, file=finding.file and folder + finding.file)


def _split_copies(rows: IntArray) -> tuple[IntArray, IntArray]:
    """Set apart each chunk that an earlier source has too, as (that chunk's row, record)."""
    order = np.lexsort(rows[:, :3].T)
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (np.diff(rows[order, :3], axis=0) != 0).any(axis=1)
    original = np.empty(len(rows), np.int64)
    original[order] = order[is_new][np.cumsum(is_new) - 1]
    is_copy = rows[:, 4] != rows[original, 4]
    copies = np.column_stack([(np.cumsum(~is_copy) - 1)[original[is_copy]], rows[is_copy, 3]])
    return rows[~is_copy], copies[np.argsort(copies[:, 0], kind="stable")]
