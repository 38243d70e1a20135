"""The uncompressed zip that `torch.save` writes, read in place inside a larger file.

`zipfile` cannot read into a given buffer or tell a checksum that was switched off from a wrong one, and it takes
several times as long over a small record.
"""

import functools
import struct
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeAlias

from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, brief, problem
from refshard.storage.sources.source import BLOCK_BYTES, Window
from refshard.text import format_bytes

ZIP_SIGNATURE = b"PK\x03\x04"
LEGACY_SIGNATURE = b"\x80\x02\x8a\nl\xfc\x9cF"
EDGE_BYTES = 2048
"""All of a record but its tensor's data lies this near one end or the other, so two reads fetch it."""

_LOCAL = struct.Struct("<4s22xHH")
_CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")
_END = struct.Struct("<4s6xHII2x")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR_BYTES = 20
_IN_ZIP64_FIELD = 0xFFFFFFFF
_LARGEST_DIRECTORY = 2**26


ReadingAhead: TypeAlias = Callable[[list[tuple[int, int]]], AbstractContextManager[object]]
"""Told the offsets and lengths that are about to be read."""


class Member(NamedTuple):
    """`crc` is None where `torch.serialization.set_crc32_options(False)` has switched it off."""

    name: str
    start: int
    size: int
    crc: int | None

    def check_crc(self, crc: int) -> None:
        if self.crc is not None and crc != self.crc:
            cause = f"the CRC of {self.name} is {crc:08x}, not {self.crc:08x}"
            raise problem("crc", f"the bytes have changed since they were saved: {cause}")

    def check(self, contents: Window, block_bytes: int = BLOCK_BYTES) -> None:
        """Read the member's bytes, of any size, to check them."""
        if self.crc is not None:
            self.check_crc(functools.reduce(lambda crc, block: zlib.crc32(block, crc), contents.blocks(block_bytes), 0))


class NotTorchSaveError(CheckpointError):
    """A sound zip of something else."""


class _Listed(NamedTuple):
    name: bytes
    header: int
    size: int
    crc: int


class Archive:
    """`members` is keyed by name, less the archive's top folder."""

    def __init__(self, window: Window, reading_ahead: ReadingAhead = nullcontext) -> None:
        self.window = window
        self._checked: set[str] = set()
        self._tail_start = max(0, window.length - EDGE_BYTES)
        self._tail = window.read(self._tail_start, window.length - self._tail_start)
        self._head = window.read(0, EDGE_BYTES) if self._tail_start else self._tail
        if not self._head.startswith(ZIP_SIGNATURE):
            raise _not_a_zip(self._head)
        try:
            listed = list(self._read_directory())
            self.has_checksums = any(entry.crc for entry in listed)
            with reading_ahead([(entry.header, _LOCAL.size + len(entry.name)) for entry in listed]):
                self.members = {member.name: member for member in self._read_headers(listed)}
        except struct.error:
            raise problem("bad-record", "the record's zip directory is cut short") from None
        if "data.pkl" not in self.members or not {"version", ".data/version"} & self.members.keys():
            raise NotTorchSaveError(
                CheckpointFinding("bad-record", "it is a zip, but lacks the data.pkl or version of torch.save")
            )
        if "byteorder" in self.members and self.read("byteorder", 16) != b"little":
            raise problem(UNSUPPORTED, "the record was written on a big-endian machine")

    def read(self, name: str, limit: int) -> bytes:
        """A whole member of at most `limit` bytes, checked against its CRC."""
        member = self.members[name]
        if member.size > limit:
            cause = f"the record's {name} has {format_bytes(member.size)}, and we read at most {format_bytes(limit)}"
            raise problem(UNSUPPORTED, cause)
        data = self._read(member.start, member.size)
        member.check_crc(zlib.crc32(data))
        self._checked.add(name)
        return data

    def check_all_but(self, left_out: Container[str] = ()) -> None:
        """Check each member that has not been read yet against its CRC."""
        for name, member in self.members.items():
            if name in left_out or name in self._checked:
                continue
            if member.size <= EDGE_BYTES:
                self.read(name, EDGE_BYTES)
            else:
                member.check(self.window.part(member.start, member.size))

    def _read(self, start: int, count: int) -> bytes:
        if start + count <= len(self._head):
            return self._head[start : start + count]
        if self._tail_start <= start <= self.window.length - count:
            return self._tail[start - self._tail_start : start - self._tail_start + count]
        return self.window.read(start, count)

    def _find_directory(self) -> tuple[int, bytes]:
        signature, count, size, start = _END.unpack(self._tail[-_END.size :])
        if signature != b"PK\x05\x06":
            raise problem("bad-record", "the record does not end as a zip does: its length or its bytes are wrong")
        locator = len(self._tail) - _END.size - _LOCATOR_BYTES
        if locator >= _END64.size and self._tail.startswith(b"PK\x06\x07", locator):
            signature, count, size, start = _END64.unpack_from(self._tail, locator - _END64.size)
        if signature not in (b"PK\x05\x06", b"PK\x06\x06") or size > _LARGEST_DIRECTORY:
            raise problem("bad-record", "the record's zip directory is malformed")
        return count, self._read(start, size)

    def _read_directory(self) -> Iterator[_Listed]:
        count, directory = self._find_directory()
        position = 0
        for _ in range(count):
            signature, method, crc, packed, size, *lengths, header = _CENTRAL.unpack_from(directory, position)
            name_start = position + _CENTRAL.size
            name, position = directory[name_start : name_start + lengths[0]], name_start + sum(lengths)
            if _IN_ZIP64_FIELD in (size, packed, header):
                extra = directory[name_start + lengths[0] :][: lengths[1]]
                size, packed, header = _widened(extra, (size, packed, header))
            if method and size != packed:
                raise problem(UNSUPPORTED, "the zip is compressed, which torch.save never does. Unpack it first")
            if (signature, method, size) != (b"PK\x01\x02", 0, packed) or header + size > self.window.length:
                raise _malformed_entry(name)
            yield _Listed(name, header, size, crc)
        if position != len(directory):
            raise problem("bad-record", "the record's zip directory miscounts its entries")

    def _read_headers(self, listed: list[_Listed]) -> Iterator[Member]:
        free = 0
        for name, header, size, crc in listed:
            local = self._read(header, _LOCAL.size + len(name))
            signature, name_length, padding = _LOCAL.unpack_from(local)
            start = header + len(local) + padding
            is_same_entry = (signature, name_length, local[_LOCAL.size :]) == (ZIP_SIGNATURE, len(name), name)
            if not is_same_entry or not free <= header <= start + size <= self.window.length:
                raise _malformed_entry(name)
            free = start + size
            yield Member(name.partition(b"/")[2].decode("latin1"), start, size, crc if self.has_checksums else None)


def _malformed_entry(name: bytes) -> Exception:
    return problem("bad-record", f"the record's zip has a malformed entry for {brief(name)}")


def _widened(extra: bytes, numbers: tuple[int, ...]) -> list[int]:
    """`numbers`, with each that overflowed 32 bits taken from the zip64 field."""
    position = 0
    while (header := struct.unpack_from("<HH", extra, position))[0] != 1:
        position += 4 + header[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64_FIELD)}Q", extra, position + 4))
    return [next(wide) if number == _IN_ZIP64_FIELD else number for number in numbers]


def _not_a_zip(head: bytes) -> Exception:
    if head.startswith(LEGACY_SIGNATURE):
        return problem(UNSUPPORTED, "the record is in the legacy torch.save format, from before zip archives")
    if head and not head.strip(b"\0"):
        return problem("bad-record", "the record starts with zeros, as a write that never finished leaves it")
    return problem("bad-record", "the record does not start as a zip does: its offset or its bytes are wrong")
