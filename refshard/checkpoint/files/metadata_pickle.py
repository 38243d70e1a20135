"""Unpickling `.metadata`, with its chunks and records read straight into columns of integers.

A large checkpoint's metadata is almost wholly two kinds of entry, each some thirty opcodes in a fixed pattern. We
match a whole entry at once and build no object for it. Anything that departs from the pattern, as an entry does when
a frame ends inside it, goes through the general unpickler, so the shortcut changes speed and never meaning.
"""

import bisect
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from refshard.checkpoint.files.catalog import Catalog
from refshard.checkpoint.files.unpickle import PLAIN_CLASSES, Opaque, Unpickler

METADATA_MODULE = "torch.distributed.checkpoint.metadata"
CHUNK_CLASS = f"{METADATA_MODULE}.ChunkStorageMetadata"
INDEX_CLASS = f"{METADATA_MODULE}.MetadataIndex"
RECORD_CLASS = "torch.distributed.checkpoint.filesystem._StorageInfo"

# Each <name> is a reference to the memo entry for that class or attribute name.
_PARTS = {
    b"<NEW>": rb"\)\x81\x94\}\x94\(",
    b"<SIZE>": rb"(<torch.Size>(?:<INT>(?:\x85|<INT>(?:\x86|<INT>\x87))|\((?:<INT>){4,32}t)\x94\x85\x94R\x94|<GET>)",
    b"<TEXT>": rb"(\x8c..{0,255}?\x94|<GET>)",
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
_INTEGER = re.compile(_PARTS[b"<INT>"], re.DOTALL)
_LONG1, _SHORT_TEXT = 0x8A, 0x8C
_LONGEST_GET = 5


@dataclass(frozen=True)
class ChunkRun:
    """Stands in a list for consecutive chunks: these rows of `MetadataUnpickler.chunks`."""

    rows: range


@dataclass(frozen=True)
class RecordRun:
    """Stands in a dict, as a key, for consecutive items: these rows of `MetadataUnpickler.records`."""

    rows: range


class _Decoded(dict[bytes, int]):
    def __init__(self, decode: Callable[[bytes], int]) -> None:
        self._decode = decode

    def __missing__(self, token: bytes) -> int:
        self[token] = number = self._decode(token)
        return number


def _integer(token: bytes) -> int:
    return int.from_bytes(token[2 if token[0] == _LONG1 else 1 :], "little")


class MetadataUnpickler(Unpickler):
    """`chunks` has rows of (offsets, sizes), and `records` of (key, offsets, file, start, length).

    Strings and tuples appear in them as the numbers that the catalog gives.
    """

    def __init__(self, data: bytes, catalog: Catalog) -> None:
        super().__init__(data, PLAIN_CLASSES)
        self.chunks, self.records = array("q"), array("q")
        self._catalog = catalog
        self._patterns: dict[str, re.Pattern[bytes] | None] = {}
        self._texts, self._tuples = _Decoded(self._decode_text), _Decoded(self._decode_tuple)
        # Where each matched entry began, in the memo and in the file.
        self._skipped_memo, self._skipped_bytes = array("q"), array("q")
        self._replaying = False

    def load(self) -> Any:
        try:
            return super().load()
        finally:  # These are most of the peak memory, and the caches' cycles would keep them for the collector.
            del self.data, self.memo, self._texts, self._tuples, self._skipped_memo, self._skipped_bytes

    def recall(self, index: int) -> None:
        value = self.memo[index] if index in self.memo else self._replay(index)
        if type(value) is Opaque and value.name in _PATTERNS and not self._replaying:
            start = self.position - (2 if index < 256 else _LONGEST_GET)
            pattern = self._pattern(value.name)
            read = self._read_chunks if value.name == CHUNK_CLASS else self._read_records
            if pattern is not None and read(pattern, start):
                return
        self.stack.append(value)

    def _read_chunks(self, pattern: re.Pattern[bytes], position: int) -> bool:
        first, tuples, data = len(self.chunks) // 2, self._tuples, self.data
        while match := pattern.match(data, position):
            offsets, sizes = match.groups()
            try:
                self.chunks.extend((tuples[offsets], tuples[sizes]))
            except ValueError:
                break
            self._skipped_memo.append(self.memo_size)
            self._skipped_bytes.append(position)
            self.memo_size += 2 + 3 * ((len(offsets) > _LONGEST_GET) + (len(sizes) > _LONGEST_GET))
            self.position = position = match.end()
        rows = range(first, len(self.chunks) // 2)
        self.stack += [ChunkRun(rows)] if rows else []
        return bool(rows)

    def _read_records(self, pattern: re.Pattern[bytes], position: int) -> bool:
        first, tuples, texts, data = len(self.records) // 5, self._tuples, self._texts, self.data
        while match := pattern.match(data, position):
            key, offsets, file, start, length = match.groups()
            try:
                self.records.extend((texts[key], tuples[offsets], texts[file], _integer(start), _integer(length)))
            except ValueError:
                break
            self._skipped_memo.append(self.memo_size)
            self._skipped_bytes.append(position)
            self.memo_size += 4 + 3 * (len(offsets) > _LONGEST_GET) + (key[0] == _SHORT_TEXT) + (file[0] == _SHORT_TEXT)
            self.position = position = match.end()
        rows = range(first, len(self.records) // 5)
        self.stack += [RecordRun(rows), None] if rows else []
        return bool(rows)

    def _decode_text(self, token: bytes) -> int:
        if token[0] != _SHORT_TEXT:
            return self._catalog.text_number(self._referenced(token))
        if token[1] != len(token) - 3:
            raise ValueError("the pattern stopped inside the string")
        return self._catalog.text_number(token[2:-1].decode("utf-8", "surrogatepass"))

    def _decode_tuple(self, token: bytes) -> int:
        if len(token) <= _LONGEST_GET:
            return self._catalog.tuple_number(self._referenced(token))
        lengths = _INTEGER.findall(token, 2 if token[:1] == b"h" else _LONGEST_GET)
        return self._catalog.tuple_number(tuple(map(_integer, lengths)))

    def _referenced(self, token: bytes) -> object:
        index = _integer(token)
        return self.memo[index] if index in self.memo else self._replay(index)

    def _replay(self, index: int) -> object:
        """A memo entry that a matched entry would have stored: unpickle that one entry in full."""
        if index >= self.memo_size or self._replaying:
            raise ValueError(f"memo entry {index} was never stored")
        entry = bisect.bisect_right(self._skipped_memo, index) - 1
        start = self._skipped_bytes[entry]
        matches = (pattern.match(self.data, start) for pattern in self._patterns.values() if pattern)
        end = next(match.end() for match in matches if match)
        saved = self.position, self.memo_size, self.stack
        self.position, self.memo_size, self.stack, self._replaying = start, self._skipped_memo[entry], [], True
        self.run(end)
        (self.position, self.memo_size, self.stack), self._replaying = saved, False
        return self.memo[index]

    def _pattern(self, name: str) -> re.Pattern[bytes] | None:
        """The pattern for entries of this class. One has been unpickled by now, so its names are in the memo."""
        if name not in self._patterns:
            source = _PATTERNS[name]
            for part, expansion in _PARTS.items():
                source = source.replace(part, expansion)
            references = self._references(set(re.findall(r"<([\w.]+)>", source.decode())))
            if all(references.values()):
                source = re.sub(rb"<([\w.]+)>", lambda m: b"(?:%b)" % b"|".join(references[m[1].decode()]), source)
            self._patterns[name] = re.compile(source, re.DOTALL) if all(references.values()) else None
        return self._patterns[name]

    def _references(self, names: set[str]) -> dict[str, list[bytes]]:
        references: dict[str, list[bytes]] = {name: [] for name in names}
        for index, value in self.memo.items():
            is_class = type(value) is Opaque and value.args is None
            name = value.name if is_class else value
            if type(name) is str and name in names and is_class == ("." in name) and len(references[name]) < 8:
                opcode = b"h" + bytes([index]) if index < 256 else b"j" + index.to_bytes(4, "little")
                references[name].append(re.escape(opcode))
        return references
