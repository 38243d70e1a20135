"""A `torch.save` file of a whole state dict. It gets the flat keys that torch's distributed format would give it."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, brief, problem
from refshard.storage.formats.catalog import Catalog, Declaration, KeyPath, WholeRecord
from refshard.storage.formats.format import Format
from refshard.storage.formats.weight_index import WeightIndex
from refshard.storage.records.archive import Archive
from refshard.storage.records.payload import StorageView
from refshard.storage.records.shared_archive import SharedArchive, TensorInArchive, ValueInArchive, parts_of
from refshard.storage.records.torch_pickle import (
    LARGEST_VALUE,
    refuse_large_expansion,
    storage_of,
    unpickle_saved,
    unreadable_tensor,
)
from refshard.storage.records.unpickle import Opaque
from refshard.storage.sources.source import Source, Span

_WEIGHTS, _INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_TENSOR_MAKERS = "torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.distributed._shard.sharded_tensor."
MOST_LEVELS = 100


def read_file(source: Source, name: str) -> Catalog:
    """Only the zip's directory and the pickle are read."""

    def reading_ahead(stretches: list[tuple[int, int]]) -> Any:
        return source.reading_ahead(Span(name, *stretch) for stretch in stretches)

    catalog = Catalog()
    with source.window(name, 0, source.size(name)) as window:
        archive = Archive(window, reading_ahead)
        pickled = archive.read("data.pkl", LARGEST_VALUE)
        archive.check_all_but({member for member in archive.members if member.startswith("data/")})
        shared, walk = SharedArchive(source, name, archive), _Walk(len(pickled))
        leaves = walk.leaves(unpickle_saved(pickled, lambda view: view), ())
        records = [_declare(catalog, path or (PurePath(name).stem,), leaf, shared, walk) for path, leaf in leaves]
    catalog.add_file(name, filter(None, records))
    return catalog


def merge_file(catalog: Catalog, source: Source, name: str, level: str | None = None) -> None:
    """Add a file's keys to those of the checkpoint around it. One that cannot be read is a key with a problem."""
    try:
        catalog.merge(read_file(source, name), name, level)
    except CheckpointError as error:
        catalog.declare_unreadable(name, error.finding)


def _declare(catalog: Catalog, path: KeyPath, leaf: object, shared: SharedArchive, walk: "_Walk") -> WholeRecord | None:
    key = ".".join(map(str, path))
    try:
        if key in catalog.declarations:
            raise problem(UNSUPPORTED, "two of the file's entries have this flat key")
        if isinstance(leaf, StorageView):
            member = storage_of(leaf, shared.members)
            refuse_large_expansion(leaf)
            catalog.declare(key, Declaration(leaf.dtype, leaf.shape, len(leaf.shape), shared.name, path))
            return key, (0,) * len(leaf.shape), leaf.shape, member.start, member.size, TensorInArchive(shared, leaf)
        if _is_tensor(leaf) and isinstance(leaf, Opaque):
            raise unreadable_tensor(leaf)
        storages = {storage_of(part, shared.members) for part in walk.parts(leaf) if isinstance(part, StorageView)}
    except CheckpointError as error:
        catalog.declare_unreadable(key, error.finding.at(file=shared.name))
        return None
    catalog.declare(key, Declaration(None, (), 0, shared.name, path))
    return key, (), (), 0, sum(member.size for member in storages), ValueInArchive(shared, leaf, storages)


def _is_tensor(value: object) -> bool:
    return isinstance(value, StorageView) or (isinstance(value, Opaque) and value.name.startswith(_TENSOR_MAKERS))


def _items(value: object) -> list[tuple[object, object]] | None:
    """A mapping's items. A subclass, such as a `defaultdict` or Lightning's `AttributeDict`, is opaque but has them."""
    if isinstance(value, Opaque) and value.name.lower().endswith("dict") and value.items:
        return list(zip(value.items[::2], value.items[1::2]))
    return list(value.items()) if isinstance(value, dict) else None


class _Walk:
    """Goes through a saved object. Its parts can be shared or cyclic, so the work is held to the pickle's size."""

    def __init__(self, pickle_bytes: int) -> None:
        self._allowance = 64 * pickle_bytes + 2**16

    def leaves(self, value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
        """As in torch, mappings are opened, and so are lists with a tensor or a mapping in them."""
        self._spend(16 + sum(len(str(level)) for level in path), len(path))
        if (items := _items(value)) is not None:
            for key, inner in items:
                yield from self.leaves(inner, (*path, key if isinstance(key, str) else brief(key)))
        elif self._is_opened(value, len(path)):
            for position, inner in enumerate(value):
                yield from self.leaves(inner, (*path, position))
        else:
            yield path, value

    def parts(self, value: object) -> Iterator[object]:
        """Everything inside a value, once."""
        pending, seen = [value], set()
        while pending:
            if id(part := pending.pop()) not in seen:
                seen.add(id(part))
                pending += (inner := parts_of(part))
                self._spend(len(inner), 0)
                yield part

    def _is_opened(self, value: object, depth: int) -> bool:
        if not isinstance(value, list):
            return False
        self._spend(len(value), depth)
        return any(_is_tensor(part) or _items(part) is not None or self._is_opened(part, depth + 1) for part in value)

    def _spend(self, steps: int, depth: int) -> None:
        self._allowance -= steps
        if depth > MOST_LEVELS or self._allowance < 0:
            cause = f"it nests more than {MOST_LEVELS} deep, or repeats itself to many times its own size"
            raise problem(UNSUPPORTED, cause)


def read_indexed(source: Source, index_name: str) -> Catalog:
    """The files that transformers shards a model over when it does not use safetensors."""
    index, catalog = WeightIndex(source, index_name), Catalog()
    failures: dict[str, CheckpointFinding] = {}
    for name in index.files:
        try:
            catalog.merge(read_file(source, name), name)
        except CheckpointError as error:
            failures[name] = error.finding
    index.declare_lost_keys(catalog, failures)
    return catalog


TORCH_SAVE_FILE = Format(
    "torch.save",
    lambda _, names: _WEIGHTS in names or _INDEX in names,
    lambda source, names: read_file(source, _WEIGHTS) if _WEIGHTS in names else read_indexed(source, _INDEX),
    usual_names=(_WEIGHTS, _INDEX),
    limits=(),
)
