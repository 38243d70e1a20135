"""A folder of transformers. Where it holds several sets of weights, the one that counts is the one that is loaded."""

from refshard.storage.findings import CheckpointError
from refshard.storage.formats import torch_save
from refshard.storage.formats.catalog import Catalog
from refshard.storage.formats.format import Format
from refshard.storage.formats.safetensors import INDEX_SUFFIX, SAFETENSORS, read_files, read_indexed
from refshard.storage.formats.safetensors_header import LARGEST_HEADER, json_object
from refshard.storage.formats.weight_index import WeightIndex
from refshard.storage.sources.source import Source

CONFIG = "config.json"
WEIGHT_FILES = "model.safetensors", f"model{INDEX_SUFFIX}", "pytorch_model.bin", "pytorch_model.bin.index.json"
"""In the order in which `from_pretrained` looks for them."""
WEIGHT_SUFFIXES = ".safetensors", INDEX_SUFFIX, ".bin.index.json"


def loaded_weights(source: Source, names: list[str]) -> str | None:
    """The file of weights that `from_pretrained` would load from the folder, or their index."""
    named = _named_by_config(source) if CONFIG in names else None
    loaded = named or next((name for name in WEIGHT_FILES if name in names), None)
    index = f"{loaded}.index.json"
    return index if index in names and _lists_only(source, index, loaded) else loaded


def read_weights(source: Source, name: str) -> tuple[Format, Catalog]:
    """One file of weights, or an index and its files."""
    if name.endswith(INDEX_SUFFIX):
        return SAFETENSORS, read_indexed(source, name)
    if name.endswith(".safetensors"):
        return SAFETENSORS, read_files(source, [name])
    read = torch_save.read_indexed if name.endswith(".index.json") else torch_save.read_file
    return torch_save.TORCH_SAVE_FILE, read(source, name)


def _named_by_config(source: Source) -> str | None:
    try:
        name = json_object(source.read(CONFIG, LARGEST_HEADER)).get("transformers_weights")
    except (ValueError, CheckpointError):  # Any program may have a config.json, and it is no part of a checkpoint.
        return None
    is_valid = isinstance(name, str) and (name.endswith((".safetensors", INDEX_SUFFIX)) or name == "adapter_model.bin")
    return name if is_valid else None


def _lists_only(source: Source, index: str, name: str | None) -> bool:
    """Then the two are one set, and the index also shows which keys the file should have."""
    try:
        return WeightIndex(source, index).files == [name]
    except CheckpointError:
        return False
