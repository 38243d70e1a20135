"""Writing a checkpoint's whole tensors as safetensors: one file, or a folder that transformers loads."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from refshard.dtypes import as_dtype
from refshard.errors import InputError
from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import Advance, no_progress
from refshard.storage.formats.safetensors import INDEX_SUFFIX
from refshard.storage.tools.casting import config_for_dtype
from refshard.storage.tools.renaming import naming_notes
from refshard.storage.tools.safetensors_writer import ExportedTensor, SafetensorsFile, exported_tensors
from refshard.storage.tools.staging import refusing_damage, staged
from refshard.storage.tools.verify import refuse_damage
from refshard.text import counted, printable, quoted, shown_url

DEFAULT_SHARD_SIZE = "5GB"
_MOST_SHARDS = 99_999


@dataclass(frozen=True)
class Exported:
    tensors: int
    bytes: int
    left_out: list[str]
    """The keys of plain values, which safetensors cannot hold."""
    files: list[str]
    notes: list[str]


def export(
    source: Checkpoint, target: str | os.PathLike[str], advance: Advance = no_progress, *, dtype: str | None = None
) -> Exported:
    """Write each tensor under its key to one file, with one in memory at a time. `dtype` is for the floating ones."""
    if not os.fspath(target).endswith(".safetensors"):
        raise InputError(f"{quoted(os.fspath(target))} must end in .safetensors. To write a folder, add --format hf.")
    with refusing_damage(source):
        notes = refuse_damage(source)
        file = SafetensorsFile(Path(target).name, exported_tensors(source, dtype))
        with staged(target, source, file.size) as path, source.store.source.reading_ahead(file.spans()):
            file.write(path, advance)
    return _result(source, [file], notes)


def export_folder(
    source: Checkpoint,
    target: str | os.PathLike[str],
    advance: Advance = no_progress,
    *,
    dtype: str | None = None,
    max_shard_size: str = DEFAULT_SHARD_SIZE,
    config: Path | None = None,
) -> Exported:
    """Write safetensors files and their index as `save_pretrained` does, and `config`, with any new dtype, beside."""
    if os.fspath(target).endswith(".safetensors"):
        shown = quoted(os.fspath(target))
        raise InputError(f"--format hf writes a folder, and {shown} is a file's name. Drop one of them.")
    limit, extras = parse_size(max_shard_size), {} if config is None else {"config.json": _read_config(config)}
    with refusing_damage(source):
        notes = refuse_damage(source)
        files = _shards(exported_tensors(source, dtype), limit)
        if config is not None and dtype is not None:
            extras["config.json"] = config_for_dtype(extras["config.json"], source, as_dtype(dtype).name)
        extras[f"model{INDEX_SUFFIX}"] = _index(files)
        spans = (span for file in files for span in file.spans())
        with staged(target, source, sum(file.size for file in files)) as path, source.store.source.reading_ahead(spans):
            path.mkdir()
            for file in files:
                file.write(path / file.name, advance)
            for name, data in extras.items():
                (path / name).write_bytes(data)
    if config is None:
        notes.append("from_pretrained needs the model's config.json too: copy it in, or give --config.")
        if dtype is not None:
            notes.append(f"It casts the weights to that file's dtype, so set that to {as_dtype(dtype).name}.")
    return _result(source, files, notes)


def parse_size(text: str) -> int:
    """Bytes, with units as transformers reads them: 5GB is 5 * 10**9, and 5GiB is 5 * 2**30."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?) *(?:([KMGT])(I?))?B?", text.strip().upper())
    unit = (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1) if match and match[2] else 1
    if not match or (size := round(float(match[1]) * unit)) < 1:
        raise InputError(f"--max-shard-size {quoted(text)} is not a size. Write it like 5GB, 500MB or 2GiB.")
    return int(size)


def _read_config(path: Path) -> bytes:
    path = path.expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"--config {shown_url(str(path))!r} is not a file. Give the model's config.json.")
    return path.read_bytes()


def _shards(tensors: list[ExportedTensor], limit: int) -> list[SafetensorsFile]:
    """Tensors in order, in files of at most `limit` bytes of data. A larger tensor has a file to itself."""
    if not tensors:
        raise InputError("there are no tensors to export. `refshard ckpt inspect` lists what the checkpoint holds.")
    groups: list[list[ExportedTensor]] = []
    room = -1
    for tensor in tensors:
        if tensor.nbytes > room:
            groups.append([])
            room = limit
        groups[-1].append(tensor)
        room -= tensor.nbytes
    if len(groups) > _MOST_SHARDS:
        raise InputError(f"that takes {len(groups):,} files, and their names have five digits. Raise --max-shard-size.")
    if len(groups) == 1:
        return [SafetensorsFile("model.safetensors", tensors)]
    names = (f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1))
    return list(map(SafetensorsFile, names, groups))


def _index(files: list[SafetensorsFile]) -> bytes:
    total = sum(tensor.nbytes for file in files for tensor in file.tensors)
    weight_map = {tensor.name: file.name for file in files for tensor in file.tensors}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return f"{json.dumps(index, indent=2, sort_keys=True)}\n".encode()


def _result(source: Checkpoint, files: list[SafetensorsFile], notes: list[str]) -> Exported:
    tensors, kept = [tensor for file in files for tensor in file.tensors], source.tensors
    if lost := [tensor for tensor in tensors if tensor.overflows]:
        count = counted(sum(tensor.overflows for tensor in lost), "value")
        notes.append(f"{count} did not fit {lost[0].dtype_name} and became inf, first in {printable(lost[0].name)}.")
    size, left_out = sum(file.size for file in files), [key for key in source if key not in kept]
    return Exported(len(tensors), size, left_out, [file.name for file in files], naming_notes(source) + notes)
