"""The shapes file: a model as its tensors' shapes and dtypes, and placements by name."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refshard.documents import is_version, read_at_most, refuse_repeats, without_repeats
from refshard.dtypes import dtype_name, same_size_dtype
from refshard.errors import InputError
from refshard.layout.braces import MAX_KEYS, Choices, compact, count_keys, expand, respelling, split_braces
from refshard.layout.integers import as_shape
from refshard.layout.notation import parse_shape
from refshard.models.fields import Doubts, is_dtype, meant_field, read_fields
from refshard.text import counted, quoted

FORMAT_VERSION = 1
MAX_FILE_BYTES = 256 * 2**20
_FILE_FIELDS = ("version", "description", "dtype", "tensors", "placements")
_LIKE_MANY_KEYS = re.compile(r"[{}*…]|\.\.|[\[(<]\s*\d+\s*[-–:,]\s*\d+\s*[\])>]|(?:^|\.)\d+[-–:]\d+(?:\.|$)")


class TensorShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * same_size_dtype(self.dtype).itemsize


class Described(NamedTuple):
    tensors: dict[str, TensorShape]
    placements: dict[str, Any]
    """As they are written. They are read when they are asked for."""


def load_json(path: Path) -> dict[str, Any]:
    """The object in a file."""
    try:
        document = json.loads(read_at_most(path, MAX_FILE_BYTES), object_pairs_hook=without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        at = f", at {quoted(error.doc[error.pos :][:20])}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"cannot read {quoted(str(path))} as a JSON file of shapes: {error}{at}") from None
    if not isinstance(document, dict):
        raise InputError(f'{quoted(str(path))} must hold an object from keys to shapes, like {{"weight": [13, 6]}}.')
    return document


def is_transformers_config(document: Mapping[str, Any]) -> bool:
    return isinstance(kind := document.get("model_type"), str) and kind[:1].isalpha()


def read_document(document: Mapping[Any, Any], dtype: object, name: str) -> Described:
    """A file's object, or a mapping from keys to shapes or arrays. `dtype` is for tensors that are given none."""
    if is_transformers_config(document):
        raise InputError(f"{name} is a transformers config. Make a shapes file from it with `refshard shapes`.")
    doubts = Doubts()
    read = _read_versioned if _is_versioned(document) else _read_bare
    described = read(document, dtype, name, doubts)
    doubts.warn()
    return described


def _is_versioned(document: Mapping[Any, Any]) -> bool:
    """Whether the object holds a file's fields, and is not a bare one that has tensors with such names."""
    return isinstance(document.get("version"), int | float) or any(
        not _is_like_a_tensor(value) and meant_field(str(key), _FILE_FIELDS)[0] == "tensors"
        for key, value in document.items()
    )


def _is_like_a_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        return isinstance(value.get("shape"), Sequence)
    return not isinstance(value, list) or not any(isinstance(item, Mapping | list) for item in value)


def _read_bare(document: Mapping[Any, Any], dtype: object, name: str, doubts: Doubts) -> Described:
    entries = {str(key): value for key, value in document.items()}
    for key in [key for key, value in entries.items() if isinstance(value, str) and value[:1].isalpha()]:
        if meant_field(key, _FILE_FIELDS) == ("dtype", True) and is_dtype(entries[key]):
            dtype = entries.pop(key)
    if isinstance(entries.get("version"), str):
        doubts.add(name, '"version" counts as a tensor. For a version, put the tensors in an object under "tensors".')
    for key in filter(_LIKE_MANY_KEYS.search, entries):
        doubts.add(f"key {quoted(key)}", 'it counts as one tensor. Braces expand only under "tensors", as in {0..125}.')
    return Described({key: _tensor_shape(key, value, dtype, doubts) for key, value in entries.items()}, {})


def _read_versioned(document: Mapping[Any, Any], dtype: object, name: str, doubts: Doubts) -> Described:
    fields = read_fields(document, _FILE_FIELDS, name, doubts)
    version = fields.get("version", FORMAT_VERSION)
    if not is_version(version, FORMAT_VERSION):
        raise InputError(f"{name} has version {quoted(version)}. This refshard reads version {FORMAT_VERSION}.")
    if not isinstance(fields.get("tensors"), Mapping):
        raise InputError(f'{name} needs its shapes in an object under "tensors", like {{"weight": [13, 6]}}.')
    if is_dtype(fields.get("dtype", dtype)):
        dtype = fields.get("dtype", dtype)
    elif "dtype" in fields:
        doubts.add(name, f"its dtype is ignored, since {quoted(fields['dtype'])} is none. Write one like bfloat16.")
    if not isinstance(placements := fields.get("placements", {}), Mapping):
        doubts.add(name, "its placements are ignored. They must be an object, with a name for each.")
        placements = {}
    written = {str(key): _tensor_shape(key, value, dtype, doubts) for key, value in fields["tensors"].items()}
    tensors = _expand_keys(written)
    for pattern in filter(_LIKE_MANY_KEYS.search, written):
        _reread_key(pattern, written[pattern], tensors, doubts)
    return Described(tensors, dict(placements))


def _tensor_shape(key: str, value: Any, dtype: object, doubts: Doubts) -> TensorShape:
    if isinstance(value, Mapping):
        fields = read_fields(value, ("shape", "dtype"), f"tensor {quoted(key)}", doubts)
        shape, dtype = fields.get("shape"), fields.get("dtype", dtype)
    else:
        shape, dtype = getattr(value, "shape", value), getattr(value, "dtype", dtype)
    try:
        if not isinstance(shape, Sequence):
            raise InputError(
                f'{quoted(value)} has no shape. Write [13, 6], or {{"shape": [13, 6], "dtype": "bfloat16"}}.'
            )
        sizes = parse_shape(shape) if isinstance(shape, str) else as_shape([*map(_as_size, shape)])
        return TensorShape(sizes, dtype_name(dtype))
    except InputError as error:
        raise InputError(f"tensor {quoted(key)}: {error}") from None


def _as_size(size: object) -> object:
    """Other programs write 1024 as 1024.0 or "1024"."""
    found = isinstance(size, float | str) and re.fullmatch(r"([0-9]{1,19})(\.0)?", str(size))
    return int(found[1]) if found else size


def _expand_keys(written: dict[str, TensorShape]) -> dict[str, TensorShape]:
    """Keys read to the letter. This alone decides whether a file is refused."""
    tensors: dict[str, TensorShape] = {}
    for pattern, tensor in written.items():
        parts, before = split_braces(pattern, loose=False), len(tensors)
        if not 0 < count_keys(parts) <= MAX_KEYS - before:
            raise InputError(
                f"key {quoted(pattern)} must expand to 1 key or more, and the file to {MAX_KEYS:,} at most."
            )
        keys = expand(parts)
        tensors.update(zip(keys, itertools.repeat(tensor)))
        if len(tensors) < before + len(keys):
            refuse_repeats([*itertools.islice(tensors, before), *keys])
    return tensors


def _reread_key(pattern: str, tensor: TensorShape, tensors: dict[str, TensorShape], doubts: Doubts) -> None:
    """Replace a key's tensors if its braces are spelt in another way, and note any doubt about it."""
    strict, loose, spelt = split_braces(pattern, loose=False), split_braces(pattern), respelling(pattern)
    place, count = f"key {quoted(pattern)}", count_keys(strict)
    if spelt and count_keys(loose) <= MAX_KEYS - len(tensors) + count:
        for key in expand(strict):
            del tensors[key]
        fresh = {key: tensor for key in expand(loose) if key not in tensors}
        tensors |= fresh
        added = counted(len(fresh), "tensor")
        doubts.add(place, f"it is read as {quoted(spelt)}, which adds {added}. Write that, if it is what you mean.")
    elif spelt or _has_stray_notation(strict):
        doubts.add(place, f"it counts as {counted(count, 'tensor')}. For others, write {{0..125}} or {{wq,wk}}.")
    elif re.search(r"[{,]0\d+\.\.", pattern):
        doubts.add(place, "a range gives numbers with no leading zeros. To keep them, list them: {00,01,02}.")


def _has_stray_notation(parts: list[Choices]) -> bool:
    """Whether braces hold one word, or anything is left that looks as if it stood for several keys."""
    words = [choice for choices in parts for choice in choices if isinstance(choice, str)]
    has_lone_word = any(len(choices) == 1 and isinstance(choices[0], str) for choices in parts[1::2])
    return has_lone_word or any(map(_LIKE_MANY_KEYS.search, words))


def format_document(described: Described, description: str | None = None) -> str:
    """The text of a shapes file, with a line for each run of like tensors."""
    alike: dict[TensorShape, list[str]] = defaultdict(list)
    for key, tensor in described.tensors.items():
        alike[tensor].append(key)
    # Only a bare object takes braces in a key as they are.
    is_bare = any(re.search("[{}]", key) for key in described.tensors)
    if is_bare and described.placements:
        raise InputError("a file with placements expands the braces in its keys, and a key here has one. Rename it.")
    lines = sorted(
        f"{json.dumps(key)}: {json.dumps({'shape': tensor.shape, 'dtype': tensor.dtype})}"
        for tensor, keys in alike.items()
        for key in (keys if is_bare else compact(keys))
    )
    if is_bare:
        return _braced(lines) + "\n"
    fields = [f'"version": {FORMAT_VERSION}']
    fields += [f'"description": {json.dumps(description)}'] if description else []
    fields += [f'"tensors": {_braced(lines)}']
    fields += [f'"placements": {json.dumps(described.placements, indent=2)}'] if described.placements else []
    return _braced(fields) + "\n"


def _braced(fields: list[str]) -> str:
    return "{\n  " + ",\n".join(fields).replace("\n", "\n  ") + "\n}"
