"""Tensors and plain values that lie together in one large `torch.save` archive, and may share its storages."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, problem
from refshard.storage.records.archive import Archive, Member
from refshard.storage.records.encodings import Encoding
from refshard.storage.records.payload import Payload, Shape, StorageView
from refshard.storage.records.torch_pickle import LARGEST_EXPANSION, inner_tensor
from refshard.storage.records.unpickle import Opaque
from refshard.storage.sources.source import BLOCK_BYTES, Source, Window


class SharedArchive:
    """A storage can hold thousands of tensors, so its CRC is checked once and the verdict kept."""

    def __init__(self, source: Source, name: str, archive: Archive) -> None:
        self._source, self.name = source, name
        self.members, self.has_checksums = archive.members, archive.has_checksums
        self._verdicts: dict[str, CheckpointFinding | None] = {}

    def check(self, member: Member) -> None:
        if member.name not in self._verdicts:
            try:
                with self._source.window(self.name, member.start, member.size) as window:
                    member.check(window, 8 * BLOCK_BYTES)
                self._verdicts[member.name] = None
            except CheckpointError as error:
                self._verdicts[member.name] = error.finding
        if finding := self._verdicts[member.name]:
            raise CheckpointError(finding)

    def inner_tensor(self, view: StorageView) -> object:
        member = self.members[view.storage]
        self.check(member)
        with self._source.window(self.name, member.start + view.stretch.start, len(view.stretch)) as window:
            return inner_tensor(replace(view, offset=0, storage=""), window.read(0, window.length))


class TensorInArchive(Encoding):
    """Its record is its whole storage."""

    has_checksum = may_overlap = True
    most_growth = LARGEST_EXPANSION

    def __init__(self, archive: SharedArchive, view: StorageView) -> None:
        self._archive, self._view = archive, view

    def stretches(self, length: int) -> list[tuple[int, int]]:
        return [(self._view.stretch.start, len(self._view.stretch))]

    def open_tensor(self, window: Window, dtype: str, shape: Shape) -> Payload:
        archive, view = self._archive, self._view
        member = archive.members[view.storage]
        if len(view.stretch) == member.size:
            return Payload(view, window, member if archive.has_checksums else None)
        archive.check(member)
        own_bytes = window.part(view.stretch.start, len(view.stretch))
        return Payload(replace(view, offset=0), own_bytes, was_checked=archive.has_checksums)


class ValueInArchive(Encoding):
    """A value that was unpickled with the rest. Its record has only a length: that of the `storages` that it uses."""

    may_overlap = True

    def __init__(self, archive: SharedArchive, value: object, storages: Collection[Member]) -> None:
        self._archive, self._value, self._storages = archive, value, storages

    def stretches(self, length: int) -> list[tuple[int, int]]:
        return []

    def read_value(self, window: Window) -> object:
        try:
            return _copied(self._value, functools.cache(self._archive.inner_tensor), {})
        except RecursionError:
            raise problem(UNSUPPORTED, "the value is nested too deeply") from None

    def check_value(self, window: Window) -> bool:
        for member in self._storages:
            self._archive.check(member)
        return self._archive.has_checksums


def parts_of(value: object) -> list[Any]:
    """What an unpickled value holds, one level down."""
    if isinstance(value, Opaque):
        return [value.args, value.state, value.items]
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, list | tuple | set | frozenset) else []


def _copied(value: Any, make_tensor: Callable[[StorageView], object], copies: dict[int, Any]) -> Any:
    """A copy of `value` that the reader may change, with its tensors read."""
    if id(value) in copies:
        return copies[id(value)]
    copy_of = functools.partial(_copied, make_tensor=make_tensor, copies=copies)
    if isinstance(value, StorageView):
        return make_tensor(value)
    if isinstance(value, tuple):
        copies[id(value)] = tuple(map(copy_of, value))
    elif isinstance(value, list):
        copies.setdefault(id(value), []).extend(map(copy_of, value))
    elif isinstance(value, dict):
        copies.setdefault(id(value), {}).update(zip(value, map(copy_of, value.values())))
    elif isinstance(value, Opaque):
        copies[id(value)] = copy = Opaque(value.name)
        copy.args, copy.state, copy.items = map(copy_of, parts_of(value))
    elif isinstance(value, set | bytearray):
        copies[id(value)] = value.copy()
    return copies.get(id(value), value)
