"""The tensors inside a module's arguments or results, or a batch, each under a dotted path."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from refshard.dtypes import Array
from refshard_sim.bridge.convert import to_torch

_MOST_DEPTH = 4
_MOST_ITEMS = 64


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return list(items) if len(value) <= _MOST_ITEMS else []
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def tensors_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(path), value
    elif len(path) < _MOST_DEPTH:
        for key, child in _children(value):
            yield from tensors_in(child, (*path, str(key)))


def with_tensors(value: Any, arrays: Mapping[str, Array], path: tuple[str, ...] = ()) -> Any:
    """A copy of `value` with other tensors at these paths, each on the device and in the dtype of the old one."""
    if isinstance(value, torch.Tensor):
        array = arrays.get(".".join(path))
        if array is None or type(value) is not torch.Tensor:
            return value
        return to_torch(array).to(value.device, value.dtype).requires_grad_(value.requires_grad)
    children = _children(value) if len(path) < _MOST_DEPTH else []
    new = {key: with_tensors(child, arrays, (*path, str(key))) for key, child in children}
    if all(new[key] is child for key, child in children):
        return value
    if isinstance(value, tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else tuple(new.values())
    if not isinstance(value, Mapping | list):
        return dataclasses.replace(value, **new)
    replaced: Any = copy.copy(value)
    for key, child in new.items():
        replaced[key] = child
    return replaced
