"""Telling samples and datasets apart by their contents."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from refshard_sim.bridge.draws import unobserved
from refshard_sim.bridge.training import local_of
from refshard_sim.capture.training.randomness import generators_kept

_PROBES = 8
_MOST_DEPTH = 4


def _fields(value: Any, depth: int = 0) -> Iterator[np.ndarray[Any, Any]]:
    """The arrays, numbers and texts in a sample or a batch."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta):
            with unobserved():
                local = local_of(value).cpu()
                array = (local.float() if local.is_floating_point() and local.itemsize < 4 else local).numpy()
            yield array
    elif isinstance(value, list | tuple) and value and all(isinstance(item, str | int | float) for item in value):
        yield np.array([_hashed(repr(item).encode()) for item in value])
    elif isinstance(value, Mapping | list | tuple):
        for item in (value.values() if isinstance(value, Mapping) else value) if depth < _MOST_DEPTH else ():
            yield from _fields(item, depth + 1)
    elif isinstance(value, np.ndarray | np.generic | str | bytes | int | float) and np.asarray(value).dtype != object:
        yield np.asarray(value)


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:7])


def row_hashes(batch: Any) -> tuple[int, ...]:
    """A hash of each sample, over all the fields that are as long as the largest."""
    fields = [field for field in _fields(batch) if field.ndim]
    count = len(max(fields, key=np.size)) if fields else 0
    columns = [field for field in fields if len(field) == count]
    return tuple(_hashed(b"".join(column[row].tobytes() for column in columns)) for row in range(count))


def contents_of(batch: Any) -> str:
    return f"{_hashed(b''.join(repr(field.shape).encode() + field.tobytes() for field in _fields(batch))):x}"


def is_only_tensors(batch: Any) -> bool:
    if isinstance(batch, Mapping | list | tuple):
        return all(map(is_only_tensors, batch.values() if isinstance(batch, Mapping) else batch))
    return isinstance(batch, torch.Tensor)


def fingerprint(dataset: Any) -> str:
    """A hash of a few samples, each augmented from one seed. Empty if the index does not decide a sample."""
    samples = []
    with generators_kept():
        for index in sorted({len(dataset) * probe // _PROBES for probe in range(_PROBES)}):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            samples.append([field.tobytes() for field in _fields(dataset[index])])
    if len({max(fields, key=len, default=b"") for fields in samples}) < 2:
        return ""
    return f"{len(dataset)}:{_hashed(b''.join(field for fields in samples for field in fields)):x}"
