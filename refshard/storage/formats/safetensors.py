"""Safetensors files: whole tensors, with or without an index, or the shards of torch's HuggingFaceStorageWriter."""

import re
from collections.abc import Iterable, Mapping

from refshard.errors import InputError
from refshard.storage.findings import CheckpointError, CheckpointFinding, brief
from refshard.storage.formats.catalog import Catalog, Declaration
from refshard.storage.formats.file_names import first_absent, numbered
from refshard.storage.formats.format import Format
from refshard.storage.formats.safetensors_header import SafetensorsHeader, read_headers
from refshard.storage.formats.weight_index import WeightIndex
from refshard.storage.records.encodings import BARE
from refshard.storage.sources.source import Source

INDEX_SUFFIX = ".safetensors.index.json"
NO_CHECKSUM = "Safetensors files have no checksum, so changed values, names or dtypes cannot be seen."
_SHARD = re.compile(r"shard-(\d{1,9})-model-\d+-of-\d+\.safetensors")
_NUMBERED = re.compile(r"(?!shard-)(.+)-(\d{1,5})-of-(\d{1,5})\.safetensors")


def _recognises(_: Source, names: list[str]) -> bool:
    return any(
        name == "model.safetensors"
        or name.endswith(INDEX_SUFFIX)
        or _SHARD.fullmatch(name)
        or _NUMBERED.fullmatch(name)
        for name in names
    )


def _read(source: Source, names: list[str]) -> Catalog:
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise InputError(f"the folder has several indexes. Give one of them: {', '.join(map(repr, indexes))}.")
    if indexes:
        return read_indexed(source, indexes[0])
    if shards := numbered(_SHARD, names):
        catalog = read_files(source, shards)
        if absent := first_absent(set(shards.values()), 1):
            numbers = ", ".join(map(str, absent))
            catalog.notes.append(f"No file has shard number {numbers}: it is lost, or that rank had nothing to save.")
        return catalog
    if series := [match for name in names if (match := _NUMBERED.fullmatch(name))]:
        return _read_series(source, series)
    return read_files(source, [name for name in names if name.endswith(".safetensors")])


def read_files(source: Source, names: Iterable[str]) -> Catalog:
    """The catalog of the named files. Any of them may hold a part of any tensor, so all must be readable."""
    catalog = Catalog()
    for name, header in read_headers(source, dict.fromkeys(names, 0)).items():
        if isinstance(header, CheckpointFinding):
            raise CheckpointError(header)
        _add_file(catalog, name, header, {})
    return catalog


def _read_series(source: Source, series: list[re.Match[str]]) -> Catalog:
    if len({(match[1], match[3]) for match in series}) > 1:
        raise InputError("the folder mixes series of numbered files, and has no index. Move one elsewhere.")
    stem, number, total = series[0].groups()
    expected = {f"{stem}-{part:0{len(number)}}-of-{total}.safetensors" for part in range(1, int(total) + 1)}
    present = [match[0] for match in series]
    catalog, cause = read_files(source, present), "the file is missing, and without an index its keys are unknown"
    if len(present) < len(expected):
        catalog.findings += [
            CheckpointFinding("missing-file", cause, file=name) for name in sorted(expected - {*present})
        ]
    return catalog


def read_indexed(source: Source, name: str) -> Catalog:
    """A file that cannot be read costs only its own keys."""
    index, catalog = WeightIndex(source, name), Catalog()
    headers = read_headers(source, dict.fromkeys(index.files, 0))
    failures = {file: header for file, header in headers.items() if isinstance(header, CheckpointFinding)}
    for file, header in headers.items():
        if isinstance(header, SafetensorsHeader):
            _add_file(catalog, file, header, index.file_of)
    index.declare_lost_keys(catalog, failures)
    # Shards store no global shape, so the index's total is the only sign that some are lost.
    held, has_shards = (
        int(catalog.record_rows()[:, 2].sum()),
        any(d.shape is None for d in catalog.declarations.values()),
    )
    if has_shards and not failures and index.total_size > held:
        cause = (
            f"it promises {brief(index.total_size)} bytes of tensors, and the files hold {held}. "
            "Without save_distributed=True, ranks overwrite each other's files"
        )
        catalog.findings.append(CheckpointFinding("missing-record", cause, file=name))
    return catalog


def _add_file(catalog: Catalog, name: str, header: SafetensorsHeader, file_of: Mapping[str, str]) -> None:
    catalog.findings += header.findings
    records = []
    for key, tensor in header.tensors.items():
        if not header.holds_shards and file_of.get(key, name) != name:
            continue  # A stale copy: the index says which one counts.
        shape = None if header.holds_shards else tensor.sizes
        if catalog.declare(key, Declaration(tensor.dtype, shape, len(tensor.sizes), name)):
            records.append((key, tensor.offsets, tensor.sizes, tensor.start, tensor.length, BARE))
    catalog.add_file(name, records)


SAFETENSORS = Format(
    "safetensors",
    _recognises,
    _read,
    usual_names=("model.safetensors", f"model{INDEX_SUFFIX}"),
    limits=(NO_CHECKSUM,),
    holds_values=False,
    loads_whole_records=False,
)
