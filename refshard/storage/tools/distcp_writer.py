"""Writing torch's own checkpoint format, as torch 2.13 writes it."""

import functools
import math
import uuid
import zipfile
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from refshard.dtypes import Array, IntArray, as_bytes
from refshard.storage.entries import StoredTensor, StoredValue
from refshard.storage.formats.metadata_pickle import CHUNK_CLASS, INDEX_CLASS, METADATA_MODULE, RECORD_CLASS
from refshard.storage.records.element_types import STORAGE_CLASSES
from refshard.storage.records.encodings import TorchSave
from refshard.storage.records.payload import Shape, blocks, box, row_major_strides
from refshard.storage.records.pickling import PERSISTENT, Items, Pickler, pickle_builtins
from refshard.storage.records.unpickle import Opaque


@dataclass
class _Written:
    entry: StoredTensor | StoredValue
    offsets: IntArray
    sizes: IntArray
    places: "array[int]" = field(default_factory=lambda: array("q"))
    """For each chunk in turn: its rank, and its record's start and length."""


class DistcpWriter:
    """Appends records to one file for each rank, and writes the metadata last."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._written: list[_Written] = []

    def add_tensor(
        self, source: StoredTensor, whole: Array, offsets: IntArray, sizes: IntArray, ranks: IntArray
    ) -> None:
        """Write each box of `whole` to its rank's file."""
        written = _Written(source, offsets, sizes)
        for at, shape, rank in zip(offsets.tolist(), sizes.tolist(), ranks.tolist()):
            with self._append(rank) as file:
                start = file.tell()
                chunk = whole[box(at, shape)]
                _write_record(file, _tensor_pickle(source.dtype_name, chunk.shape, chunk.nbytes), chunk)
                written.places.extend((rank, start, file.tell() - start))
        self._written.append(written)

    def add_value(self, source: StoredValue) -> bool:
        """Copy a plain value's record as it is, so that objects of any class carry over.

        A value with no record of its own is pickled anew. False if it cannot be, and so was not written.
        """
        has_record = isinstance(source.store.encoding_of(source.record_of(0)), TorchSave)
        pickled = None if has_record else pickle_builtins(source.read())
        if not has_record and pickled is None:
            return False
        with source.open_record(0) as window, self._append(0) as file:
            start = file.tell()
            if pickled is None:
                file.writelines(window.blocks())
            else:
                _write_record(file, pickled, None)
            places = array("q", (0, start, file.tell() - start))
        self._written.append(_Written(source, source.offsets, source.sizes, places))
        return True

    def finish(self, other_fields: Mapping[str, object]) -> None:
        """Write the metadata, with these fields of a framework's beside torch's own."""
        meta: dict[str, object] = {"checkpoint_id": None, "save_id": str(uuid.uuid4()), "load_id": None, "modules": []}
        metadata = _instance(
            f"{METADATA_MODULE}.Metadata",
            state_dict_metadata=Items((written.entry.key, _describe(written)) for written in self._written),
            planner_data={written.entry.key: written.entry.path for written in self._written},
            storage_data=Items(pair for written in self._written for pair in _locate(written)),
            storage_meta=_instance(f"{METADATA_MODULE}.StorageMeta", **meta),
            version="1.0.0",
            **other_fields,
        )
        (self._folder / ".metadata").write_bytes(Pickler(4).dumps(metadata))

    def _append(self, rank: int) -> IO[bytes]:
        # Opened anew for each record, because a mesh can have more ranks than a process may have open files.
        return (self._folder / _file_name(rank)).open("ab")


def _file_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _instance(name: str, /, **state: object) -> Opaque:
    return Opaque(name, (), state)


def _size(numbers: Any) -> Opaque:
    return Opaque("torch.Size", (tuple(numbers),))


def _describe(written: _Written) -> Opaque:
    if isinstance(written.entry, StoredValue):
        return _instance(f"{METADATA_MODULE}.BytesStorageMetadata")
    layout = Opaque("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Opaque(f"{METADATA_MODULE}._MEM_FORMAT_ENCODING", (0,))
    properties = Opaque(f"torch.{written.entry.dtype_name}"), layout, False, contiguous, False
    boxes = zip(written.offsets.tolist(), written.sizes.tolist())
    return _instance(
        f"{METADATA_MODULE}.TensorStorageMetadata",
        properties=Opaque(f"{METADATA_MODULE}.TensorProperties", (), properties),
        size=_size(written.entry.shape),
        chunks=(_instance(CHUNK_CLASS, offsets=_size(offsets), sizes=_size(sizes)) for offsets, sizes in boxes),
    )


def _locate(written: _Written) -> Iterator[tuple[Opaque, Opaque]]:
    key = written.entry.key
    for chunk, offsets in enumerate(written.offsets.tolist()):
        rank, start, length = written.places[3 * chunk : 3 * chunk + 3]
        is_value = isinstance(written.entry, StoredValue)
        index = {"index": None} if is_value else {"index": chunk, "offset": _size(offsets)}
        record = _instance(RECORD_CLASS, relative_path=_file_name(rank), offset=start, length=length)
        yield _instance(INDEX_CLASS, fqn=key, **index), record


class _UnseekableFile:
    """Hides the file's position from `zipfile`, which then counts offsets from the record's own start."""

    def __init__(self, file: IO[bytes]) -> None:
        self.write = file.write

    def flush(self) -> None:
        pass


def _write_record(file: IO[bytes], pickled: bytes, chunk: Array | None) -> None:
    """Write what `torch.save` would."""
    with zipfile.ZipFile(cast(IO[bytes], _UnseekableFile(file)), "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickled)
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), "little")
        if chunk is not None:
            data = zipfile.ZipInfo("archive/data/0")
            data.file_size = chunk.nbytes  # From this, zipfile knows whether it needs zip64.
            with archive.open(data, "w") as member:
                for at, sizes in blocks(chunk.shape, chunk.itemsize):
                    member.write(as_bytes(chunk[box(at, sizes)]).reshape(-1).data)
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")


@functools.lru_cache(maxsize=64)
def _tensor_pickle(dtype: str, shape: Shape, nbytes: int) -> bytes:
    is_typed = dtype in STORAGE_CLASSES
    storage_class = Opaque(f"torch.{STORAGE_CLASSES[dtype]}" if is_typed else "torch.storage.UntypedStorage")
    storage = Opaque(PERSISTENT, ("storage", storage_class, "0", "cpu", math.prod(shape) if is_typed else nbytes))
    args = storage, 0, shape, row_major_strides(shape), False, Opaque("collections.OrderedDict", ())
    if is_typed:
        return Pickler(2).dumps(Opaque("torch._utils._rebuild_tensor_v2", args))
    return Pickler(2).dumps(Opaque("torch._utils._rebuild_tensor_v3", (*args, Opaque(f"torch.{dtype}"))))
