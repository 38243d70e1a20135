"""A checkpoint on disk or at a URL, as a lazy mapping."""

import copy
import difflib
import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from refshard.errors import InputError
from refshard.layout.globs import KeyGlob
from refshard.storage.entries import StoredTensor, StoredValue
from refshard.storage.flattened import FlattenedTensor
from refshard.storage.formats.locate import Located, locate
from refshard.storage.formats.pretrained import read_weights
from refshard.storage.sequential import SequentialReads
from refshard.storage.sources.opening import DEFAULT_TIMEOUT
from refshard.storage.store import Store
from refshard.text import counted, quoted, shown_url


class MissingKeyError(InputError, KeyError):
    """The checkpoint has no such key."""

    def __init__(self, key: object, keys: Mapping[str, object]) -> None:
        super().__init__(key, keys)

    def __str__(self) -> str:  # The search is slow, and most of these errors are caught unread.
        key, keys = self.args
        nearest = difflib.get_close_matches(str(key)[:200], keys, n=1)
        guess = f"Did you mean {nearest[0]!r}?" if nearest else "Keys are flat, with dots between the levels."
        return f"the checkpoint has no key {quoted(key)}. {guess}"

    def __repr__(self) -> str:
        return f"MissingKeyError({self.args[0]!r})"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Opening makes many containers and no garbage, so collections would only walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Checkpoint(Mapping[str, Any]):
    """Flat key -> a `StoredTensor`, or a plain value. Only the metadata has been read, and no file stays open.

    `tensors` has the tensors alone, and `files` the data files' names. `format` is "distcp", "safetensors" or
    "torch.save", and `framework` names the one that laid the folder out, if that shows.
    """

    @_collector_paused()
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.path = os.fspath(path)
        self._take(locate(self.path, storage_options or {}, timeout))

    def _take(self, located: Located) -> None:
        source, known, catalog, self.is_one_file, self._other_weights = located
        self.format, self.framework, self.format_record = known.name, known.framework, known
        self.entries: dict[str, StoredTensor | StoredValue] = {}
        self.all_entries = self.entries
        """Under the keys in the files, whichever have been chosen since."""
        self.store, self.is_subset = Store(source, catalog, SequentialReads(source, self.entries)), False
        self.files = self.store.names
        source.pin(self.files)
        self.findings, self.notes, self.unlisted = catalog.findings, catalog.notes, catalog.unlisted
        self.choice_notes, self.other_fields = [catalog.choice] if catalog.choice else [], catalog.other_fields
        for key, chunks in catalog.chunks():
            declared = catalog.declarations[key]
            tensor_kind = StoredTensor if declared.unflattened_shape is None else FlattenedTensor
            kind = StoredValue if declared.dtype is None else tensor_kind
            self.entries[key] = kind(key, declared, chunks, self.store)
        for key, offsets, record in self.unlisted:
            if isinstance(tensor := self.entries.get(key), StoredTensor) and len(offsets) == tensor.stored.ndim:
                tensor.stored.unlisted[offsets] = record

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, StoredTensor)}

    def __getitem__(self, key: str) -> Any:
        if key not in self.entries:
            raise MissingKeyError(key, self.entries)
        entry = self.entries[key]
        if isinstance(entry, StoredTensor):
            return entry
        with self.store.sequential.reading(entry.key):
            return entry.read()

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        held = f"{counted(len(self), 'key')} in {counted(len(self.files), 'file')}"
        return f"<Checkpoint {shown_url(self.path)!r}: {held}>"

    def weights_beside(self) -> "Checkpoint | None":
        """What transformers would load from the same folder, if that is no part of this checkpoint."""
        if self._other_weights is None:
            return None
        beside = copy.copy(self)
        beside._take(Located(self.store.source, *read_weights(self.store.source, self._other_weights)))
        return beside

    def matching(self, patterns: Sequence[str]) -> "Checkpoint":
        """The keys that equal one of the patterns, or match it as a shell's wildcards do. No pattern keeps all."""
        matched = {key for pattern in patterns for key in KeyGlob(pattern).select(self.entries)}
        return self.with_keys({key: key for key in self.entries if not patterns or key in matched})

    def with_keys(self, new_names: Mapping[str, str]) -> "Checkpoint":
        """Only these keys, under their new names. Each entry's own `key` stays the one in the files."""
        chosen = copy.copy(self)
        chosen.entries = {new: self.entries[key] for key, new in new_names.items()}
        chosen.is_subset = list(chosen.entries) != list(self.entries) or self.is_subset
        return chosen


def open_checkpoint(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None, timeout: float = DEFAULT_TIMEOUT
) -> Checkpoint:
    """Open a distributed checkpoint, safetensors or a torch.save file, without torch and without running any of it.

    `numpy.asarray(ckpt[key])` reads a tensor, and `ckpt[key][4:7]` only the records that the slice needs. Damage
    that a read meets raises `CheckpointError`.

    `path` may be a URL. `storage_options` then go to fsspec, and `timeout` is the seconds to wait for any one answer.
    A store that cannot be reached raises `UnavailableError`, and so does a read of a file that has changed since.
    """
    return Checkpoint(path, storage_options=storage_options, timeout=timeout)
