"""A model as its tensors' shapes and dtypes, from a mapping or a JSON file."""

import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refshard.dtypes import DType, as_dtype
from refshard.errors import InputError
from refshard.layout.integers import as_shape
from refshard.layout.notation import parse_shape
from refshard.text import quoted

FORMAT_VERSION = 1
MAX_TENSORS = 1_000_000
MAX_FILE_BYTES = 256 * 2**20


class TensorShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


def tensor_shapes(model: Mapping[str, Any] | str | os.PathLike[str], dtype: object) -> dict[str, TensorShape]:
    """Each key's shape and dtype. A value is a shape, an array, or a mapping with `shape` and perhaps `dtype`."""
    if not isinstance(model, Mapping | str | os.PathLike):
        raise InputError(
            f"shapes is {quoted(model)}. Give a mapping like {{'weight': (13, 6)}}, or a JSON file's path."
        )
    described = model if isinstance(model, Mapping) else _read_file(Path(model))
    shapes = {}
    for key, value in described.items():
        try:
            shapes[str(key)] = _tensor_shape(value, dtype)
        except InputError as error:
            raise InputError(f"tensor {quoted(key)}: {error}") from None
    return shapes


def _tensor_shape(value: Any, dtype: object) -> TensorShape:
    if isinstance(value, Mapping):
        shape, dtype = value.get("shape"), value.get("dtype", dtype)
    else:
        shape, dtype = getattr(value, "shape", value), getattr(value, "dtype", dtype)
    if not isinstance(shape, Sequence):
        raise InputError(f'{quoted(value)} has no shape. Write [13, 6], or {{"shape": [13, 6], "dtype": "bfloat16"}}.')
    return TensorShape(parse_shape(shape) if isinstance(shape, str) else as_shape(shape), as_dtype(dtype))


def _read_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError("it is larger than the limit of 256 MiB")
        document = json.loads(path.read_bytes(), object_pairs_hook=_unique)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {quoted(str(path))} as a JSON file of shapes: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f'{quoted(str(path))} must hold an object from keys to shapes, like {{"weight": [13, 6]}}.')
    if not isinstance(document.get("version"), int | float):
        return document
    if document["version"] != FORMAT_VERSION or not isinstance(document.get("tensors"), dict):
        raise InputError(
            f"{quoted(str(path))} has version {document['version']}. This refshard reads version {FORMAT_VERSION}, "
            'with the shapes in an object under "tensors".'
        )
    pairs: list[tuple[str, Any]] = []
    for pattern, value in document["tensors"].items():
        pairs += [(key, value) for key in _expand(pattern, MAX_TENSORS - len(pairs))]
    return _unique(pairs)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        raise InputError(
            f"key {quoted(Counter(key for key, _ in pairs).most_common(1)[0][0])} is given twice. Keep one."
        )
    return merged


def _expand(pattern: str, room: int) -> list[str]:
    """`layers.{0..2}.{wq,wk}` stands for six keys."""
    choices: list[Sequence[object]] = []
    for index, part in enumerate(re.split(r"\{([^{}]*)\}", pattern)):
        span = re.fullmatch(r"(\d{1,9})\.\.(\d{1,9})", part)
        choices.append([part] if index % 2 == 0 else range(int(span[1]), int(span[2]) + 1) if span else part.split(","))
    count = math.prod(map(len, choices))
    if not 0 < count <= room:
        raise InputError(
            f"key {quoted(pattern)} must expand to 1 key or more, and the file to {MAX_TENSORS:,} at most."
        )
    return ["".join(map(str, parts)) for parts in itertools.product(*choices)]
