"""The tensors that a save holds and that may be a model's, each to be copied only when it is asked for."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import nn

from refshard.dtypes import Array, is_floating
from refshard.errors import UnsupportedError
from refshard.storage import StoredTensor, open_checkpoint
from refshard.training.records.schema import Sharding
from refshard_sim.bridge.saving import shards_of
from refshard_sim.bridge.training import copy_out, local_of
from refshard_sim.capture.training.modules import join

_MOST_DEPTH = 8
_OF_AN_OPTIMIZER = "param_groups"
_PLAIN = str, bytes, int, float, complex, type(None), np.generic


class Content(NamedTuple):
    key: str
    nbytes: int
    read: Callable[[], tuple[Array, Sharding | None]]
    offsets: tuple[int, ...] = ()
    whole_shape: tuple[int, ...] = ()


def contents_of_object(value: Any, key: str = "", above: tuple[int, ...] = ()) -> Iterator[Content]:
    """The tensors that `torch.save` was given. Its file is not read: it may be a stream, or another rank's by now."""
    if isinstance(value, torch.Tensor):
        for tensor, offsets, shape in () if nn.parameter.is_lazy(value) else shards_of(value):
            if tensor.is_floating_point():
                size = local_of(tensor).numel() * tensor.element_size()
                yield Content(key, size, functools.partial(copy_out, tensor), offsets, shape)
    elif isinstance(value, np.ndarray) and value.dtype in (np.float16, np.float32, np.float64):
        yield Content(key, value.nbytes, lambda: (np.array(value, order="C"), None))
    elif len(above) < _MOST_DEPTH and id(value) not in above and (children := _children(value)) is not None:
        for name, child in children:
            if not isinstance(child, _PLAIN):
                yield from contents_of_object(child, join(key, str(name)), (*above, id(value)))
    elif not isinstance(value, _PLAIN):
        yield Content(key or "the object", 0, _refuse)


def _refuse() -> NoReturn:
    raise UnsupportedError("it is neither a tensor nor a plain container")


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, nn.Module):  # Its `state_dict` could run the script's hooks, and collectives.
        return [*value.named_parameters(remove_duplicate=False), *value.named_buffers(remove_duplicate=False)]
    if isinstance(value, Mapping):
        return [(name, child) for name, child in value.items() if not (name == "state" and _OF_AN_OPTIMIZER in value)]
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def contents_of_checkpoint(path: Path) -> Iterator[Content]:
    """What our reader finds on disk, which for a distributed checkpoint is not all that the ranks gave."""
    checkpoint = open_checkpoint(path)
    states = tuple({f"{key.partition(_OF_AN_OPTIMIZER)[0]}state." for key in checkpoint if _OF_AN_OPTIMIZER in key})
    for key, tensor in checkpoint.tensors.items():
        # Ranks that write over each other's files leave an index with keys that no file has.
        is_lost = tensor.problem is not None and tensor.problem.kind == "missing-record"
        if not (is_lost or key.startswith(states)) and (tensor.problem or is_floating(tensor.dtype)):
            yield Content(key, tensor.nbytes, functools.partial(_read, tensor))


def _read(tensor: StoredTensor) -> tuple[Array, None]:
    return tensor.read(), None
