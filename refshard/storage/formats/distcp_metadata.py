"""The metadata of torch's own format: `.metadata`, or one `__N.metadata` for each rank."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from refshard.dtypes import IntArray
from refshard.layout.segments import expand_ranges
from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, brief, problem
from refshard.storage.formats.catalog import NO_RECORD, Catalog, Declaration
from refshard.storage.formats.metadata_pickle import (
    CHUNK_CLASS,
    INDEX_CLASS,
    METADATA_MODULE,
    RECORD_CLASS,
    EntryRun,
    unpickle_metadata,
)
from refshard.storage.records.element_types import ELEMENT_TYPES, MOST_ELEMENTS, is_shape
from refshard.storage.records.encodings import TORCH_SAVE, ZSTD, Encoding, Unreadable
from refshard.storage.records.unpickle import Opaque, PickleError
from refshard.storage.sources.source import Source, Span
from refshard.text import printable

LARGEST_METADATA = 4 * 2**30
_LONGEST_PATH = 1000


def read_metadata(source: Source, rank_of: Mapping[str, int | None]) -> Catalog:
    """The catalog of the named metadata files, merged. The rank is None for the one file that is for all ranks."""
    catalog = Catalog()
    source.look_up(rank_of)
    with source.reading_ahead(Span(name, 0, source.size_if_present(name)) for name in rank_of):
        for name, rank in rank_of.items():
            try:
                _MetadataFile(source, name, rank, catalog).add_to_catalog()
            except (PickleError, ValueError) as error:
                raise CheckpointError(CheckpointFinding("bad-metadata", str(error), file=name)) from None
            except CheckpointError as error:
                raise CheckpointError(error.finding.at(file=name)) from None
    return catalog


def _fields(value: object, class_name: str, *names: str) -> list[Any]:
    """The named attributes of an instance of `class_name`; None for any that it lacks."""
    if not isinstance(value, Opaque) or value.name != class_name or not isinstance(value.state, dict):
        raise ValueError(f"{brief(value)} stands where a {class_name.rpartition('.')[2]} should")
    return [value.state.get(name) for name in names]


class _Table:
    """Rows that the unpickler matched in runs, and then those added one at a time."""

    def __init__(self, matched: IntArray) -> None:
        self._matched, self._added = matched, array("q")

    def add(self, *row: int) -> range:
        number = len(self._matched) + len(self._added) // len(row)
        self._added.extend(row)
        return range(number, number + 1)

    def row(self, number: int) -> list[int]:
        width, added = self._matched.shape[1], number - len(self._matched)
        return list(self._matched[number] if added < 0 else self._added[added * width : (added + 1) * width])

    def take(self, runs: list[range]) -> IntArray:
        rows = expand_ranges(*np.array([(run.start, len(run)) for run in runs], np.int64).reshape(-1, 2).T)[1]
        return np.concatenate([self._matched, np.asarray(self._added).reshape(-1, self._matched.shape[1])])[rows]


class _MetadataFile:
    def __init__(self, source: Source, name: str, rank: int | None, catalog: Catalog) -> None:
        self._name, self._rank, self._catalog = name, rank, catalog
        self._root, chunks, records = unpickle_metadata(source.read(name, LARGEST_METADATA), catalog)
        self._own_keys: dict[int, int] = {}
        """The keys that this rank's entries go by instead, since they disagree with an earlier rank's."""
        self._chunks, self._records = _Table(chunks), _Table(records)
        # Lists can be shared between keys, but a true chunk costs the file dozens of bytes for its record alone.
        self._chunk_allowance = source.size(name) // 8

    def add_to_catalog(self) -> None:
        names = "state_dict_metadata", "storage_data", "planner_data", "version"
        entries, storage, paths, version = _fields(self._root, f"{METADATA_MODULE}.Metadata", *names)
        if isinstance(version, str) and not version.startswith("1."):
            raise problem(UNSUPPORTED, f"the format's version is {brief(version)}, and we read only version 1")
        if not isinstance(entries, dict):
            raise ValueError("it has no table of keys")
        if not isinstance(storage, dict):
            raise problem(UNSUPPORTED, f"its storage_data is {brief(storage)}, which no FileSystemWriter makes")
        chunks = self._read_entries(entries, paths if isinstance(paths, dict) else {})
        records, encodings = self._read_storage(storage)
        chunks = np.column_stack([chunks, self._join(chunks, records)])
        for key, own_key in self._own_keys.items():
            chunks[chunks[:, 0] == key, 0] = own_key
        self._catalog.add(chunks, np.column_stack([records[:, 2:], encodings]))
        own = (*names, "storage_meta")
        self._catalog.other_fields |= {name: value for name, value in self._root.state.items() if name not in own}

    def _read_entries(self, entries: dict[Any, Any], paths: dict[Any, Any]) -> IntArray:
        """Declare each key, and return its chunks as rows of (key, offsets, sizes)."""
        keys, counts, runs = array("q"), array("q"), []
        for key, entry in entries.items():
            number = self._catalog.text_number(key)
            try:
                declared, own_runs = self._read_entry(key, entry)
            except ValueError as error:
                raise CheckpointError(CheckpointFinding("bad-metadata", str(error), key)) from None
            path = paths.get(key)
            if type(path) is tuple and 0 < len(path) <= _LONGEST_PATH and all(type(p) in (str, int) for p in path):
                declared.path = path
            declared.is_per_rank = self._rank is not None
            if self._catalog.declare(self._key_for(key, declared, own_runs), declared):
                keys.append(number)
                counts.append(sum(map(len, own_runs)))
                runs += own_runs
        chunks = self._chunks.take(runs)
        return np.column_stack([np.repeat(np.asarray(keys), np.asarray(counts)), chunks])

    def _key_for(self, key: str, declared: Declaration, runs: list[range]) -> str:
        """Ranks may save whole tensors of unlike shapes under one key, since each gets its own back."""
        catalog = self._catalog
        if catalog.declarations.get(key, declared).agrees_with(declared) or sum(map(len, runs)) != 1:
            return key
        if self._chunks.row(runs[0].start)[1] != catalog.tuple_number(declared.shape):
            return key
        own_key = f"{key}@rank{self._rank}"
        self._own_keys[catalog.text_number(key)] = catalog.text_number(own_key)
        declared.saved_as, declared.path = key, None
        note = f"{printable(key)} has another shape or dtype on some ranks. Theirs is under {printable(key)}@rankN."
        catalog.notes += [] if note in catalog.notes else [note]
        return own_key

    def _read_entry(self, key: str, entry: object) -> tuple[Declaration, list[range]]:
        if isinstance(entry, Opaque) and entry.name == f"{METADATA_MODULE}.BytesStorageMetadata":
            return Declaration(None, (), 0, self._name), [self._chunks.add(*map(self._catalog.tuple_number, ((), ())))]
        tensor_class = f"{METADATA_MODULE}.TensorStorageMetadata"
        properties, shape, chunks = _fields(entry, tensor_class, "properties", "size", "chunks")
        if not is_shape(shape):
            raise ValueError(f"{brief(shape)} is not a shape of at most 32 dims and 2**56 elements")
        if not isinstance(chunks, list):
            raise ValueError("it has no list of chunks")
        runs = list(map(self._rows_of_chunk, chunks))
        self._chunk_allowance -= sum(map(len, runs))
        if self._chunk_allowance < 0:
            raise ValueError("it lists more chunks than the file could describe")
        dtype = _dtype_name(properties)
        declared = Declaration(dtype, tuple(shape), len(shape), self._name)
        if dtype not in ELEMENT_TYPES:
            declared.problem = CheckpointFinding(
                UNSUPPORTED, f"we cannot read the dtype {brief(dtype)}", key, file=self._name
            )
        return declared, runs

    def _rows_of_chunk(self, chunk: object) -> range:
        if type(chunk) is EntryRun and chunk.kind == CHUNK_CLASS:
            return chunk.rows
        return self._chunks.add(*map(self._catalog.tuple_number, _fields(chunk, CHUNK_CLASS, "offsets", "sizes")))

    def _read_storage(self, storage: dict[Any, Any]) -> tuple[IntArray, IntArray]:
        """Rows of (key, offsets, file, start, length), and the number of each one's encoding."""
        catalog, runs, transformed, number = self._catalog, [], {}, 0
        for index, record in storage.items():
            if type(index) is EntryRun and index.kind == INDEX_CLASS:
                runs.append(index.rows)
                number += len(index.rows)
                continue
            if isinstance(record, Opaque) and record.name != RECORD_CLASS:
                raise problem(UNSUPPORTED, f"its records are described by {brief(record)}, from another storage writer")
            key, offsets = _fields(index, INDEX_CLASS, "fqn", "offset")
            names = "relative_path", "offset", "length", "transform_descriptors"
            file, start, length, transforms = _fields(record, RECORD_CLASS, *names)
            if not all(type(part) is int and 0 <= part <= MOST_ELEMENTS for part in (start, length)):
                raise ValueError(f"a record of {brief(key)} starts at {brief(start)} and has {brief(length)} bytes")
            if isinstance(transforms, list | tuple) and transforms:
                transformed[number] = catalog.encoding_number(_encoding_for(transforms))
            place = catalog.text_number(key), catalog.tuple_number(() if offsets is None else offsets)
            runs.append(self._records.add(*place, catalog.text_number(file), start, length))
            number += 1
        encodings = np.full(number, catalog.encoding_number(TORCH_SAVE))
        encodings[list(transformed)] = list(transformed.values())
        return self._records.take(runs), encodings

    def _join(self, chunks: IntArray, records: IntArray) -> IntArray:
        """Each chunk's record, found by key and offsets. As in torch, the last of two equal entries wins."""
        catalog = self._catalog
        if not len(records):
            return np.full(len(chunks), NO_RECORD)
        wanted, stored = (rows[:, 0] * len(catalog.tuples) + rows[:, 1] for rows in (chunks, records))
        order = np.argsort(stored, kind="stable")
        found = order[np.searchsorted(stored[order], wanted, side="right") - 1]
        matched = stored[found] == wanted
        unused = np.ones(len(records), bool)
        unused[found[matched]] = False
        if unused.any():
            texts, tuples = list(catalog.texts), list(catalog.tuples)
            for row in np.flatnonzero(unused).tolist():
                catalog.unlisted.append((texts[records[row, 0]], tuples[records[row, 1]], catalog.record_count + row))
        return np.where(matched, found + catalog.record_count, NO_RECORD)


def _encoding_for(transforms: list[Any] | tuple[Any, ...]) -> Encoding:
    if len(transforms) == 1 and isinstance(transforms[0], str) and transforms[0].split(".")[:2] == ["stream", "zstd/1"]:
        return ZSTD
    cause = f"it was written through the stream transforms {brief(transforms)}, and we can undo only zstd"
    return Unreadable(CheckpointFinding(UNSUPPORTED, cause))


def _dtype_name(properties: object) -> str:
    """The dtype is first in a state that has grown from release to release, and was once a dict."""
    state = properties.state if isinstance(properties, Opaque) else None
    dtype = state.get("dtype") if isinstance(state, dict) else state[0] if isinstance(state, tuple) and state else None
    if not isinstance(dtype, Opaque) or not dtype.name.startswith("torch."):
        raise ValueError(f"{brief(dtype)} stands where a dtype should")
    return dtype.name.removeprefix("torch.")
