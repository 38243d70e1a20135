"""Checking everything about a checkpoint that its own files can show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import Advance, Entry, StoredTensor, StoredValue, no_progress
from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, problem
from refshard.storage.formats.safetensors import NO_CHECKSUM
from refshard.storage.records.payload import Payload, StorageView
from refshard.storage.sources.source import Span
from refshard.storage.tools.comparing import compare_pieces, same_value
from refshard.text import counted, printable


@dataclass
class Verification:
    """`limits` says what a clean result does not prove; `notes`, what is odd without being damage."""

    findings: list[CheckpointFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    records_checked: int = 0
    records_without_crc: int = 0

    @property
    def is_damaged(self) -> bool:
        return any(finding.kind != UNSUPPORTED for finding in self.findings)


def stored_bytes(checkpoint: Checkpoint) -> int:
    """The bytes of all records, which is the total that `verify` advances by."""
    lengths = checkpoint.store.lengths
    entries = checkpoint.entries.values()
    return sum(int(entry.record_lengths.sum()) + int(lengths[entry.copies[:, 1]].sum()) for entry in entries)


def verify(checkpoint: Checkpoint, advance: Advance = no_progress) -> Verification:
    """Check a checkpoint's layout and every record."""
    result = Verification(list(layout_findings(checkpoint)), list(checkpoint.notes))
    entries = [entry for entry in checkpoint.entries.values() if not entry.problem]
    checks = [_RecordCheck(entry, range(len(entry.records)), result) for entry in entries]
    with checkpoint.store.source.reading_ahead(span for check in checks for span in check.spans()):
        for check in checks:
            check.run(advance)
    _verify_weights_beside(checkpoint, result)
    checkpoint.store.source.confirm_unchanged()
    if checkpoint.unlisted:
        first = printable(checkpoint.unlisted[0][0])
        result.notes.append(f"No chunk uses {counted(len(checkpoint.unlisted), 'record')}, the first of {first}.")
    result.limits = _limits(checkpoint, result)
    return result


def _verify_weights_beside(checkpoint: Checkpoint, result: Verification) -> None:
    try:
        beside = checkpoint.weights_beside()
    except CheckpointError as error:
        result.findings.append(error.finding)
        return
    if beside is not None:
        found = verify(beside)
        result.findings += found.findings
        result.records_checked += found.records_checked
        result.records_without_crc += found.records_without_crc
        result.notes.append("The weights that transformers would load from the folder were checked too.")


def layout_findings(checkpoint: Checkpoint) -> Iterator[CheckpointFinding]:
    """What is wrong with the metadata itself."""
    yield from checkpoint.findings
    for entry in checkpoint.entries.values():
        yield from entry.layout_findings() if isinstance(entry, StoredTensor) else filter(None, [entry.problem])


def refuse_damage(checkpoint: Checkpoint) -> list[str]:
    """Raise at any damage but that which reading each tensor whole will meet, and return the notes.

    A writer calls this first and then reads, so that the bulk of the data is read once.
    """
    result = Verification(list(layout_findings(checkpoint)), list(checkpoint.choice_notes))
    checks = (
        [] if result.findings else [_RecordCheck(e, _unread_chunks(e), result) for e in checkpoint.entries.values()]
    )
    with checkpoint.store.source.reading_ahead(span for check in checks for span in check.spans()):
        for check in checks:
            if not result.findings:
                check.run(no_progress)
    if result.findings:
        raise CheckpointError(result.findings[0])
    return result.notes


def _unread_chunks(entry: Entry) -> list[int]:
    """The chunks that reading a tensor whole passes over, or would fail on only after much work."""
    chunks = np.arange(len(entry.records))
    if isinstance(entry, StoredTensor):
        chunks = chunks[entry.is_unfit(chunks) | ~entry.sizes.all(axis=1)]
    return list(chunks.tolist())


class _RecordCheck:
    """Checks the records of some of an entry's chunks, and every further copy of any."""

    def __init__(self, entry: Entry, chunks: Sequence[int], result: Verification) -> None:
        self._entry, self._chunks, self._result = entry, chunks, result
        self._originals: dict[int, tuple[StorageView, int | None] | None] = {}
        """For a chunk that has copies, its view and CRC. None if it is damaged."""

    def spans(self) -> Iterator[Span]:
        store, records = self._entry.store, (self._entry.record_of(*place) for place in self._places())
        return (span for record in records if store.encoding_of(record).has_checksum for span in store.spans(record))

    def run(self, advance: Advance) -> None:
        entry, result = self._entry, self._result
        for chunk, copy in self._places():
            try:
                if isinstance(entry, StoredTensor):
                    self._check_chunk(entry, chunk, copy)
                elif isinstance(entry, StoredValue):
                    self._check_value(entry, copy)
            except CheckpointError as error:
                result.findings.append(error.finding)
                self._originals |= {chunk: None} if copy is None else {}
            result.records_checked += 1
            advance(int(entry.store.lengths[entry.record_of(chunk, copy)]))

    def _places(self) -> list[tuple[int, int | None]]:
        return [*((chunk, None) for chunk in self._chunks), *self._entry.copies.tolist()]

    def _check_value(self, value: StoredValue, copy: int | None) -> None:
        with value.open_record(0, copy) as window:
            self._result.records_without_crc += not value.store.encoding_of(value.record_of(0, copy)).check_value(
                window
            )
        if copy is not None and self._result.notes[-1:] != [self._difference_note]:
            try:
                self._result.notes += [] if same_value(value.read(), value.read(copy)) else [self._difference_note]
            except CheckpointError:
                self._result.notes.append(f"The ranks' copies of {printable(value.key)} could not be compared.")

    def _check_chunk(self, tensor: StoredTensor, chunk: int, copy: int | None) -> None:
        with tensor.open_chunk(chunk, copy) as payload:
            self._result.records_without_crc += not payload.check()
            if copy is None:
                self._originals |= {chunk: (payload.view, payload.crc)} if len(tensor.copies) else {}
            elif not tensor.is_per_rank and self._differs(tensor, chunk, payload):
                original = tensor.store.name_of(tensor.record_of(chunk))
                raise problem("replica", f"this copy differs from the one in {original}, which is the one that is read")
            elif tensor.is_per_rank and self._result.notes[-1:] != [self._difference_note]:
                self._result.notes += [self._difference_note] if self._differs(tensor, chunk, payload) else []

    @property
    def _difference_note(self) -> str:
        """It is no damage where each rank saved its own metadata, since torch gives each its own back."""
        return f"{printable(self._entry.key)} differs between ranks; the lowest rank's value is the one that is read."

    def _differs(self, tensor: StoredTensor, chunk: int, copy: Payload) -> bool:
        if chunk not in self._originals:
            with tensor.open_chunk(chunk) as original:
                self._originals[chunk] = original.view, original.crc
        if self._originals[chunk] is None or (copy.crc is not None and self._originals[chunk] == (copy.view, copy.crc)):
            return False
        with tensor.open_chunk(chunk) as original:
            whole = original.read()
        return bool(compare_pieces(whole, copy.pieces(), None).count)


def _limits(checkpoint: Checkpoint, result: Verification) -> list[str]:
    limits = list(checkpoint.format_record.limits)
    if result.records_without_crc and NO_CHECKSUM not in limits:
        unchecked = counted(result.records_without_crc, "record")
        limits.append(
            f"{unchecked} had CRCs switched off or were saved as safetensors, so changed values there cannot be seen."
        )
    if not all(tensor.shape_is_stored for tensor in checkpoint.tensors.values()):
        limits.append("Shards store no global shape, so a lost file can shrink a tensor, or drop it, unseen.")
    return [*limits, "Values that were already wrong when saved cannot be seen. `diff` against a good copy shows all."]
