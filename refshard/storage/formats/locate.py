"""From the path or URL that someone typed to a checkpoint's source, format and catalog."""

import contextlib
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from refshard.errors import InputError, UnavailableError
from refshard.storage.formats import torch_save
from refshard.storage.formats.accelerate import ACCELERATE
from refshard.storage.formats.catalog import Catalog
from refshard.storage.formats.distcp import DISTCP, has_metadata
from refshard.storage.formats.file_names import MOST_LISTED, natural_order
from refshard.storage.formats.format import Format
from refshard.storage.formats.lightning import LIGHTNING
from refshard.storage.formats.megatron import MEGATRON
from refshard.storage.formats.pretrained import CONFIG, WEIGHT_SUFFIXES, loaded_weights, read_weights
from refshard.storage.formats.safetensors import SAFETENSORS
from refshard.storage.formats.torch_save import TORCH_SAVE_FILE
from refshard.storage.records.archive import LEGACY_SIGNATURE, ZIP_SIGNATURE, NotTorchSaveError
from refshard.storage.sources.opening import open_source
from refshard.storage.sources.source import Source
from refshard.text import counted, printable, shown_url

FORMATS = (MEGATRON, LIGHTNING, DISTCP, *ACCELERATE, SAFETENSORS, TORCH_SAVE_FILE)
"""The first that recognises a folder reads it, so a framework comes before the format that it builds on."""

_USUAL_NAMES = [CONFIG, *(name for known in FORMATS for name in known.usual_names)]
_SAVED_SUFFIXES = ".pt", ".pth", ".bin", ".pkl", ".ckpt"
_DEEPEST_SEARCH = 3


class Located(NamedTuple):
    source: Source
    format: Format
    catalog: Catalog
    is_one_file: bool = False
    other_weights: str | None = None
    """What transformers would load from the folder, where that is no part of the checkpoint."""


def locate(path: str, storage_options: Mapping[str, Any], timeout: float) -> Located:
    """The checkpoint at `path`: a folder, its metadata or index file, or one safetensors or torch.save file."""
    source, name = open_source(path, storage_options, timeout)
    path = shown_url(path)
    if name is None or has_metadata([name]) or name.endswith(".distcp"):
        return _read_folder(source, path)
    if name.endswith(WEIGHT_SUFFIXES):
        return Located(source, *read_weights(source, name), is_one_file=not name.endswith(".json"))
    return Located(source, TORCH_SAVE_FILE, _read_torch_save(source, name, path), is_one_file=True)


def _read_torch_save(source: Source, name: str, path: str) -> Catalog:
    """People give these files any suffix, so the first bytes decide."""
    with source.window(name, 0, min(source.size(name), len(LEGACY_SIGNATURE))) as window:
        start = window.read(0, window.length)
    if start.startswith((ZIP_SIGNATURE, LEGACY_SIGNATURE)):
        with contextlib.suppress(NotTorchSaveError):
            return torch_save.read_file(source, name)
    advice = "Fetch it with `git lfs pull`" if start.startswith(b"version ") else "Unpack an archive first"
    raise InputError(
        f"{path!r} is not a checkpoint's folder, a .safetensors file or a torch.save file. "
        f"{advice if start else 'It is empty'}."
    )


def _visible_names(source: Source) -> list[str]:
    """A folder's names, less hidden ones such as the `._` twins that macOS leaves."""
    return [name for name in source.listing(_USUAL_NAMES) if name == ".metadata" or not name.startswith(".")]


def _format_of(source: Source, names: list[str]) -> Format | None:
    if not has_metadata(names) and SAFETENSORS.recognises(source, names):  # Then any .distcp files are strays.
        names = [name for name in names if not name.endswith(".distcp")]
    return next((known for known in FORMATS if known.recognises(source, names)), None)


def _read_folder(source: Source, path: str) -> Located:
    names = _visible_names(source)
    known, loaded = _format_of(source, names), loaded_weights(source, names)
    if loaded and known in (None, SAFETENSORS, TORCH_SAVE_FILE):
        known, catalog = read_weights(source, loaded)
        _note_unread(catalog, names, loaded)
        return Located(source, known, catalog)
    if known is None:
        is_loose = any(name.endswith(".safetensors") for name in names)
        saved = [name for name in names if name.endswith(_SAVED_SUFFIXES)]
        inner = _checkpoints_under(source, names) or ([] if is_loose else saved)
        if inner or not is_loose:
            raise _not_a_checkpoint(path, sorted(inner, key=natural_order))
        known = SAFETENSORS
    catalog = known.read(source, names)
    _note_unread(catalog, names, None)
    return Located(source, known, catalog, other_weights=loaded if loaded and _unread(catalog, [loaded]) else None)


def _unread(catalog: Catalog, names: list[str]) -> list[str]:
    if not names:
        return []
    read = {*catalog.texts, *catalog.indexes, *(declared.source for declared in catalog.declarations.values())}
    return [name for name in names if name not in read]


def _note_unread(catalog: Catalog, names: list[str], loaded: str | None) -> None:
    unread = _unread(catalog, [name for name in names if name.endswith((*_SAVED_SUFFIXES, *WEIGHT_SUFFIXES))])
    is_rival = {name: name.endswith(WEIGHT_SUFFIXES) or name.startswith("pytorch_model") for name in unread}
    rivals = sorted((name for name in unread if loaded and is_rival[name]), key=lambda name: not name.endswith(".json"))
    if rivals:
        catalog.choice = printable(
            f"Read {loaded}, which is what transformers loads, and not {_first_few(rivals)}. "
            "To read another file or index, give its path."
        )
        catalog.notes.append(catalog.choice)
    if others := [name for name in unread if not (loaded and is_rival[name])]:
        catalog.notes.append(printable(f"Not read, as no part of this format: {_first_few(others)}."))


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _not_a_checkpoint(path: str, inner: list[str]) -> InputError:
    if not inner:
        return InputError(f"{path!r} is not a checkpoint: it has no .metadata, __N.metadata or .safetensors file.")
    folder, query = (path[:-4], path[-4:]) if path.endswith("?***") else (path, "")
    listed = "".join(f"\n  {folder.rstrip('/') + '/' + name.rstrip('/') + query!r}" for name in inner[:MOST_LISTED])
    more = f"\n  and {len(inner) - MOST_LISTED:,} more" if len(inner) > MOST_LISTED else ""
    held = counted(len(inner), "checkpoint")
    return InputError(f"{path!r} is not a checkpoint, but holds {held}. Choose one:{listed}{more}")


def _checkpoints_under(source: Source, names: list[str]) -> list[str]:
    pending, found = deque((source, "", name) for name in names if name.endswith("/")), []
    for _ in range(source.most_listings):
        if not pending:
            break
        parent, above, name = pending.popleft()
        with contextlib.suppress(OSError, UnavailableError):  # A folder that we may not list holds nothing for us.
            folder = parent.child(name)
            if _format_of(folder, inner := _visible_names(folder)):
                found.append(above + name)
            elif above.count("/") + 1 < _DEEPEST_SEARCH:
                pending += [(folder, above + name, entry) for entry in inner if entry.endswith("/")]
    return found
