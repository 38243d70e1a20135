"""Unpickling `.metadata`, with its chunks and records read straight into columns of integers.

A large checkpoint's metadata is almost wholly two kinds of entry, each some thirty opcodes in a fixed pattern. We
match runs of whole entries and build no object for them. Anything that departs from the pattern, as an entry does when
a frame ends inside it, goes through the general unpickler, so the shortcut changes speed and not meaning.
"""

import bisect
import itertools
import pickle
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refshard.dtypes import IntArray
from refshard.storage.formats.catalog import Catalog
from refshard.storage.records.unpickle import PLAIN_CLASSES, Opaque, PickleError, Unpickler

METADATA_MODULE = "torch.distributed.checkpoint.metadata"
CHUNK_CLASS = f"{METADATA_MODULE}.ChunkStorageMetadata"
INDEX_CLASS = f"{METADATA_MODULE}.MetadataIndex"
RECORD_CLASS = "torch.distributed.checkpoint.filesystem._StorageInfo"

# A <name> that is not one of these parts is a reference to the memo entry for that class or attribute name.
_PARTS = {
    b"<NEW>": rb"\)\x81\x94\}\x94\(",
    b"<SIZE>": rb"(<torch.Size>(?:<INT>(?:\x85|<INT>(?:\x86|<INT>\x87))|\((?:<INT>){4,32}t)\x94\x85\x94R\x94|<GET>)",
    b"<TEXT>": rb"(\x8c(?:%b)\x94|<GET>)" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256)),
    b"<INT>": rb"(?:K.|M..|J...[\x00-\x7f]|\x8a\x05....[\x00-\x7f]|\x8a\x06.....[\x00-\x7f])",
    b"<GET>": rb"h.|j....",
}
_PATTERNS = {
    CHUNK_CLASS: f"<{CHUNK_CLASS}><NEW><offsets><SIZE><sizes><SIZE>ub".encode(),
    INDEX_CLASS: (
        f"<{INDEX_CLASS}><NEW><fqn><TEXT><index>(?:<INT>|N)<offset><SIZE>ub"
        f"<{RECORD_CLASS}><NEW><relative_path><TEXT><offset>(<INT>)<length>(<INT>)ub"
    ).encode(),
}
_SLOTS_BEFORE = {CHUNK_CLASS: (2, 0), INDEX_CLASS: (2, 0, 2)}
"""For each SIZE or TEXT of a pattern, the memo entries made since the last: two for each NEW."""
_LONGEST_RUN = 2**16
_LONGEST_GET = 5
_BINGET, _SHORT_TEXT = pickle.BINGET[0], pickle.SHORT_BINUNICODE[0]
_SIZE_SLOTS, _TEXT_SLOTS = 3, 1


@dataclass(eq=False, slots=True)
class EntryRun:
    """Stands for consecutive entries: in a list for chunks, and as a dict's key for records."""

    kind: str
    rows: range
    first_slot: int


class Unpickled(NamedTuple):
    """`chunks` has rows of (offsets, sizes), and `records` of (key, offsets, file, start, length).

    Strings and tuples appear in them as the numbers that the catalog gives.
    """

    root: Any
    chunks: IntArray
    records: IntArray


class _NotBuiltError(Exception):
    """The pickle refers back to an object that the shortcut did not build. Torch's own writer never does."""


def unpickle_metadata(data: bytes, catalog: Catalog) -> Unpickled:
    try:
        return _MetadataUnpickler(data, _PATTERNS).read(catalog)
    except _NotBuiltError:
        return _MetadataUnpickler(data, {}).read(catalog)


def _integers(opcodes: Iterable[bytes]) -> list[Any]:
    """Decode what the INT and SIZE patterns matched. That is only integers and tuples, so pickle can run nothing."""
    decoded: list[Any] = []
    remaining = iter(opcodes)
    while batch := b"".join(itertools.islice(remaining, 4096)):
        decoded += pickle.loads(b"(%bl." % batch)
    return decoded


def _lengths(size: bytes) -> bytes:
    return size[2 if size[0] == _BINGET else _LONGEST_GET : -5]


class _Codes(dict[bytes, int]):
    """Numbers each distinct SIZE or TEXT. A code's low two bits count the memo entries that the token makes."""

    def __init__(self) -> None:
        self.tokens: list[bytes] = []

    def __missing__(self, token: bytes) -> int:
        slots = _TEXT_SLOTS if token[0] == _SHORT_TEXT else _SIZE_SLOTS if len(token) > _LONGEST_GET else 0
        self[token] = code = len(self) << 2 | slots
        self.tokens.append(token)
        return code


class _MetadataUnpickler(Unpickler):
    def __init__(self, data: bytes, sources: dict[str, bytes]) -> None:
        super().__init__(data, PLAIN_CLASSES)
        self._sources = sources
        self._patterns: dict[str, re.Pattern[bytes] | None] = {}
        self._codes = _Codes()
        self._columns = {kind: [array("q") for _ in slots] for kind, slots in _SLOTS_BEFORE.items()}
        self._starts, self._lengths = array("q"), array("q")
        self._runs: list[EntryRun] = []
        self._recent: dict[int, int] = {}

    def read(self, catalog: Catalog) -> Unpickled:
        root = self.load()
        self.data = b""
        try:
            offsets, sizes, keys, places, files = self._numbered(catalog)
        except ValueError as error:
            raise PickleError(f"the pickle is malformed: {error}") from None
        records = np.column_stack([keys, places, files, np.asarray(self._starts), np.asarray(self._lengths)])
        return Unpickled(root, np.column_stack([offsets, sizes]), records)

    def recall(self, index: int) -> None:
        value = self.memo[index] if index in self.memo else self._skipped(index)
        if type(value) is not Opaque or value.name not in self._sources or not self._read_run(value.name, index):
            self.stack.append(value)

    def _read_run(self, kind: str, index: int) -> bool:
        start = self.position - (2 if index < 256 else _LONGEST_GET)
        end = min(start + _LONGEST_RUN, len(self.data))
        pattern = self._patterns[kind] if kind in self._patterns else self._compile(kind)
        entries = pattern.findall(self.data, start, end) if pattern else None
        if entries and entries[-1][-1]:
            end -= len(entries.pop()[-1])
        if not entries:
            return False
        tokens, columns = list(zip(*entries)), self._columns[kind]
        run = EntryRun(kind, range(len(columns[0]), len(columns[0]) + len(entries)), self.memo_size)
        self._runs.append(run)
        self.memo_size += sum(_SLOTS_BEFORE[kind]) * len(entries)
        for column, texts in zip(columns, tokens):
            codes = list(map(self._codes.__getitem__, texts))
            column.fromlist(codes)
            self.memo_size += sum([code & 3 for code in codes])
        if kind == INDEX_CLASS:
            self._starts.fromlist(_integers(tokens[3]))
            self._lengths.fromlist(_integers(tokens[4]))
        self.stack += (run,) if kind == CHUNK_CLASS else (run, None)
        self.position = end
        return True

    def _skipped(self, index: int) -> object:
        """A memo entry that a matched run would have made."""
        if index >= self.memo_size:
            raise ValueError(f"memo entry {index} was never stored")
        if index not in self._recent:
            # A reference is seldom far behind what it refers to, so the last run's table serves the next ones too.
            run = self._runs[bisect.bisect_right(self._runs, index, key=lambda run: run.first_slot) - 1]
            codes = np.column_stack([column[run.rows.start : run.rows.stop] for column in self._columns[run.kind]])
            last_slots = run.first_slot - 1 + np.cumsum((codes & 3) + _SLOTS_BEFORE[run.kind]).reshape(codes.shape)
            is_built = (codes & 3) > 0
            self._recent = dict(zip(last_slots[is_built].tolist(), codes[is_built].tolist()))
        if index not in self._recent:
            raise _NotBuiltError
        self.memo[index] = value = self._value(self._codes.tokens[self._recent[index] >> 2])
        return value

    def _value(self, token: bytes) -> object:
        if token[0] == _SHORT_TEXT:
            return token[2:-1].decode("utf-8", "surrogatepass")
        if len(token) > _LONGEST_GET:
            return _integers([_lengths(token)])[0]
        index = int.from_bytes(token[1:], "little")
        return self.memo[index] if index in self.memo else self._skipped(index)

    def _numbered(self, catalog: Catalog) -> list[IntArray]:
        """Every column, with the catalog's numbers in place of our codes."""
        tokens, known = self._codes.tokens, catalog.tuples
        is_size = (np.fromiter(self._codes.values(), np.int64) & 3) == _SIZE_SLOTS
        self._codes.clear()
        numbers, is_text = np.empty(len(tokens), np.int64), np.zeros(len(tokens), bool)
        for code in np.flatnonzero(~is_size).tolist():
            value = self._value(tokens[code])
            is_text[code] = type(value) is str
            numbers[code] = catalog.text_number(value) if type(value) is str else catalog.tuple_number(value)
        sizes = _integers(map(_lengths, itertools.compress(tokens, is_size.tolist())))
        tokens.clear()
        numbers[is_size] = [known.setdefault(size, len(known)) for size in sizes]
        columns = [np.asarray(column) >> 2 for kind in (CHUNK_CLASS, INDEX_CLASS) for column in self._columns[kind]]
        if any((is_text[codes] != wanted).any() for codes, wanted in zip(columns, (False, False, True, False, True))):
            raise ValueError("a string stands where a size should, or a size where a string should")
        return [numbers[codes] for codes in columns]

    def _compile(self, kind: str) -> re.Pattern[bytes] | None:
        """The pattern for entries of this class. One has been unpickled by now, so its names are in the memo."""
        source = self._sources[kind]
        for part, expansion in _PARTS.items():
            source = source.replace(part, expansion)
        references = self._references(set(re.findall(r"<([\w.]+)>", source.decode())))
        source = re.sub(rb"<([\w.]+)>", lambda name: b"(?:%b)" % b"|".join(references[name[1].decode()]), source)
        # The last group takes all that follows the run, which keeps `findall` from searching further.
        self._patterns[kind] = re.compile(source + b"|(.+)", re.DOTALL) if all(references.values()) else None
        return self._patterns[kind]

    def _references(self, names: set[str]) -> dict[str, list[bytes]]:
        references: dict[str, list[bytes]] = {name: [] for name in names}
        for index, value in self.memo.items():
            is_class = type(value) is Opaque and value.args is None
            name = value.name if is_class else value
            if type(name) is str and name in names and is_class == ("." in name) and len(references[name]) < 8:
                opcode = b"h" + bytes([index]) if index < 256 else b"j" + index.to_bytes(4, "little")
                references[name].append(re.escape(opcode))
        return references
