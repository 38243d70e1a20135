"""Comparing two checkpoints by global value, whatever their formats and shardings."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import Advance, Entry, StoredTensor, StoredValue, no_progress
from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, brief
from refshard.storage.records.payload import Piece
from refshard.storage.sources.source import Span
from refshard.storage.tools.comparing import DiffTolerance, UnequalElements, compare_pieces, same_value
from refshard.text import counted, format_shape, printable


@dataclass(frozen=True)
class Difference:
    """`kind` is only-in-a, only-in-b, type, shape, dtype, values, damaged or unsupported."""

    kind: str
    key: str | None
    message: str
    mismatch: UnequalElements | None = None

    def to_json(self) -> dict[str, object]:
        document: dict[str, object] = {"kind": self.kind, "key": self.key, "message": self.message}
        if self.mismatch:
            error = self.mismatch.largest_error
            document |= {
                "count": self.mismatch.count,
                "first_index": self.mismatch.first_index,
                "largest_error": "inf" if error == math.inf else error,
                "largest_error_index": self.mismatch.largest_error_index,
            }
        return document


@dataclass
class CheckpointDiff:
    differences: list[Difference] = field(default_factory=list)
    equal_keys: int = 0
    not_compared: list[str] = field(default_factory=list)
    """Plain values on one side, when the other is safetensors and so cannot hold any."""

    @property
    def found_any(self) -> bool:
        """Whether there is a difference other than a key that we could not read."""
        return any(difference.kind != UNSUPPORTED for difference in self.differences)


class _UnreadableError(Exception):
    """Carries the difference that one side's damage makes."""


def diff(
    a: Checkpoint, b: Checkpoint, tolerance: DiffTolerance | None = None, advance: Advance = no_progress
) -> CheckpointDiff:
    """Compare every key. One tensor of `a` is in memory at a time, and a block of `b`."""
    result = CheckpointDiff(
        [_damage("A", found) for found in a.findings] + [_damage("B", found) for found in b.findings]
    )
    keys = list(a.entries | b.entries)
    with a.store.source.reading_ahead(_spans(a, b, keys)), b.store.source.reading_ahead(_spans(b, a, keys)):
        for key in keys:
            if key in a and key in b:
                found = _differences(key, a.entries[key], b.entries[key], tolerance, advance)
                result.differences += found
                result.equal_keys += not found
                continue
            side, entry, other = ("A", a.entries[key], b) if key in a else ("B", b.entries[key], a)
            if isinstance(entry, StoredValue) and not other.format_record.holds_values:
                result.not_compared.append(key)
            elif entry.problem:
                result.differences.append(_damage(side, entry.problem))
            else:
                result.differences.append(_difference(f"only-in-{side.lower()}", key, f"only in {side}"))
    for checkpoint in (a, b):
        checkpoint.store.source.confirm_unchanged()
    return result


def _spans(own: Checkpoint, other: Checkpoint, keys: list[str]) -> Iterator[Span]:
    return (span for key in keys if key in own and key in other for span in own.entries[key].spans())


def _differences(key: str, a: Entry, b: Entry, tolerance: DiffTolerance | None, advance: Advance) -> list[Difference]:
    found: list[Difference] = []
    try:
        for difference in _compare_entries(key, a, b, tolerance, advance):
            found.append(difference)
        if not found:
            found += itertools.islice(_compare_copies(key, a, b, tolerance), 1)
    except _UnreadableError as error:
        found.append(error.args[0])
    except CheckpointError as error:
        found.append(_damage("A", error.finding))
    return found


def _difference(kind: str, key: str, text: str, mismatch: UnequalElements | None = None) -> Difference:
    return Difference(kind, key, printable(f"{key}: {text}"), mismatch)


def _damage(side: str, finding: CheckpointFinding) -> Difference:
    kind, verb = (UNSUPPORTED, "cannot be read") if finding.kind == UNSUPPORTED else ("damaged", "is damaged")
    return Difference(kind, finding.key, f"{side} {verb}: {finding.message}")


@contextmanager
def _reading_b() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise _UnreadableError(_damage("B", error.finding)) from None


def _compare_entries(
    key: str, a: Entry, b: Entry, tolerance: DiffTolerance | None, advance: Advance
) -> Iterator[Difference]:
    if a.problem or b.problem:
        yield from (_damage(side, entry.problem) for side, entry in (("A", a), ("B", b)) if entry.problem)
    elif isinstance(a, StoredTensor) and isinstance(b, StoredTensor):
        yield from _compare_tensors(key, a, b, tolerance, advance)
    elif isinstance(a, StoredValue) and isinstance(b, StoredValue):
        first = a.read()
        with _reading_b():
            second = b.read()
        if not same_value(first, second, tolerance):
            yield _difference("values", key, f"{brief(first)} in A, {brief(second)} in B")
    else:
        tensor, value = "AB" if isinstance(a, StoredTensor) else "BA"
        yield _difference("type", key, f"a tensor in {tensor}, a plain value in {value}")


def _compare_tensors(
    key: str, a: StoredTensor, b: StoredTensor, tolerance: DiffTolerance | None, advance: Advance
) -> Iterator[Difference]:
    if a.dtype != b.dtype:
        yield _difference("dtype", key, f"{a.dtype_name} in A, {b.dtype_name} in B")
    if a.shape != b.shape:
        yield _difference("shape", key, f"shape {format_shape(a.shape)} in A, {format_shape(b.shape)} in B")
    if a.shape != b.shape or (a.dtype != b.dtype and (a.dtype.names or b.dtype.names)):
        return
    found = compare_pieces(a.read(), _pieces_of_b(b, advance), tolerance)
    if found.count:
        first, second = found.first_values
        text = f"{found.count:,} of {counted(a.size, 'element')} differ, first at {list(found.first_index)}"
        text += f" ({first} in A, {second} in B)"
        if found.largest_error_index is not None:
            text += f"; largest error {found.largest_error:.6g} at {list(found.largest_error_index)}"
        yield _difference("values", key, text, found)


def _pieces_of_b(b: StoredTensor, advance: Advance) -> Iterator[Piece]:
    with _reading_b():
        for at, block in b.pieces():
            yield at, block
            advance(block.nbytes)


def _compare_copies(key: str, a: Entry, b: Entry, tolerance: DiffTolerance | None) -> Iterator[Difference]:
    """Where the same ranks each saved their own copy on both sides, compare them rank by rank."""
    alike = (a.copies[:, 0], b.copies[:, 0]), (a.offsets, b.offsets), (a.sizes, b.sizes)
    if a.is_per_rank and b.is_per_rank and all(np.array_equal(*pair) for pair in alike):
        for (chunk, in_a), (_, in_b) in zip(a.copies.tolist(), b.copies.tolist()):
            first = _read_copy(a, chunk, in_a)
            with _reading_b():
                second = _read_copy(b, chunk, in_b)
            if not same_value(first, second, tolerance):
                yield _difference(
                    "values", key, f"the lowest rank's are equal, but not those in {a.store.name_of(in_a)}"
                )


def _read_copy(entry: Entry, chunk: int, record: int) -> object:
    if isinstance(entry, StoredTensor):
        with entry.open_chunk(chunk, record) as payload:
            return payload.read()
    return entry.read(record) if isinstance(entry, StoredValue) else None
