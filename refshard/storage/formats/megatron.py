"""Megatron-Core's `torch_dist`: torch's files, `metadata.json`, and `common.pt` for what is not sharded."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, brief
from refshard.storage.formats.catalog import Catalog, Declaration
from refshard.storage.formats.distcp import DISTCP
from refshard.storage.formats.safetensors_header import json_object
from refshard.storage.formats.torch_save import merge_file
from refshard.storage.records.element_types import is_shape
from refshard.storage.records.payload import Shape
from refshard.storage.sources.source import Source

_CONFIG, _COMMON = "metadata.json", "common.pt"
_COMMON_OBJECT = "common_state/shard_0_1"
"""Later releases keep the common state under this key, and write no `common.pt`."""
_LARGEST_CONFIG = 2**16
_NUMBERS = r"(\d{1,9}(?:\.\d{1,9}){0,7})"
_OBJECT_SHARD = re.compile(rf"(.+)/shard_{_NUMBERS}_{_NUMBERS}")


def _config(source: Source) -> dict[str, Any] | CheckpointFinding:
    try:
        config = json_object(source.read(_CONFIG, _LARGEST_CONFIG))
    except ValueError as error:
        return CheckpointFinding("bad-metadata", str(error), file=_CONFIG)
    except CheckpointError as error:
        cause = f"{error.finding.cause}, and Megatron loads no folder without it. It is written last"
        return CheckpointFinding("missing-metadata", cause, file=_CONFIG)
    return (
        config
        if "sharded_backend" in config
        else CheckpointFinding("bad-metadata", "it has no sharded_backend", file=_CONFIG)
    )


def _recognises(source: Source, names: list[str]) -> bool:
    if _COMMON in names and DISTCP.recognises(source, names):
        return True
    return _CONFIG in names and isinstance(_config(source), dict)


def _read(source: Source, names: list[str]) -> Catalog:
    config = _config(source)
    backend = config["sharded_backend"] if isinstance(config, dict) else "torch_dist"
    if backend != "torch_dist" and not DISTCP.recognises(source, names):
        cause = f"it is a Megatron checkpoint in the format {brief(backend)}, and we read only torch_dist"
        raise CheckpointError(CheckpointFinding(UNSUPPORTED, cause, file=_CONFIG))
    catalog = DISTCP.read(source, names)
    if isinstance(config, CheckpointFinding):
        catalog.declare_unreadable(_CONFIG, config)
    for key, finding in list(_missing_object_shards(catalog)):
        catalog.declare_unreadable(key, finding)
    flattened = catalog.other_fields.get("mcore_data")
    for key, fields in flattened.items() if isinstance(flattened, dict) else ():
        shape = fields.get("nd_reformulated_orig_global_shape") if isinstance(fields, dict) else None
        if shape is not None and key in catalog.declarations:
            _declare_flattened(key, catalog.declarations[key], shape)
    if _COMMON in names or (backend == "torch_dist" and _COMMON_OBJECT not in catalog.declarations):
        merge_file(catalog, source, _COMMON)
    return catalog


def _missing_object_shards(catalog: Catalog) -> Iterator[tuple[str, CheckpointFinding]]:
    """A `ShardedObject` is a grid of plain values, each under a key that gives its place and the grid's shape."""
    places: dict[tuple[str, Shape], set[Shape]] = defaultdict(set)
    for match in filter(None, map(_OBJECT_SHARD.fullmatch, catalog.declarations)):
        place, grid = (tuple(map(int, numbers.split("."))) for numbers in match.groups()[1:])
        if len(place) == len(grid):
            places[match[1], grid].add(place)
    for (name, grid), saved in places.items():
        # A missing place is met within this many steps along any dim, however large the grid says it is.
        cells = itertools.product(*(range(min(length, len(saved) + 1)) for length in grid))
        if (first := next((cell for cell in cells if cell not in saved), None)) is not None:
            cause = f"the sharded object has only {len(saved):,} of its {math.prod(grid):,} shards, and not this one"
            key = f"{name}/shard_{'.'.join(map(str, first))}_{'.'.join(map(str, grid))}"
            yield key, CheckpointFinding("gap", cause, file=".metadata")


def _declare_flattened(key: str, declared: Declaration, shape: Any) -> None:
    """A tensor of X by Y in blocks of x by y is stored as X/x by Y/y by x*y."""
    *grid, block_size = declared.shape or (-1,)
    fits = is_shape(shape) and len(grid) == len(shape) and all(n and size % n == 0 for size, n in zip(shape, grid))
    if fits and math.prod(grid) * block_size == math.prod(shape):
        declared.unflattened_shape = tuple(shape)
    else:
        cause = f"mcore_data gives it the shape {brief(shape)}, which does not flatten to {declared.describe()}"
        declared.problem = CheckpointFinding("bad-metadata", cause, key, file=declared.source)


MEGATRON = replace(
    DISTCP,
    recognises=_recognises,
    read=_read,
    usual_names=(_CONFIG, _COMMON),
    framework="Megatron-Core",
    side_files=(_CONFIG, _COMMON),
)
