"""Where each tensor is said to be: on the host, or on one of the GPUs.

The location is kept on the storage, which views share. Functions that take a device set it, and a function mode hands
it from an op's inputs to its results. What neither sees, such as a gradient made by autograd, is taken to be on the
rank's usual GPU. That is a guess, as is the location of what is computed from it alone, and nothing is refused on one.
"""

import gc
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from refshard_sim.standin.gpus import GPUS

HOST = -1
"""The location of a CPU tensor. Any other location is a GPU's index."""

# Tensor subclasses that keep their values in another tensor: DTensor and AsyncCollectiveTensor.
_INNER_TENSORS = ("_local_tensor", "elem")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = frozenset({int, float, bool, type(None)})
_SEQUENCES = (list, tuple)
_CPU = torch.device("cpu")
# Looked up once, since these run for every op.
_untyped_storage, _is_shared = torch._C.TensorBase.untyped_storage, torch._C.StorageBase.is_shared
_NO_FUNCTION_HOOKS = torch._C.DisableTorchFunction


class _Running(threading.local):
    location: int | None = None
    """Where the op that this thread is inside runs, if that is known."""


RUNNING = _Running()


def location_named(device: Any) -> int | None:
    """The location that a `device=` argument names, or None for another kind of device, such as meta."""
    if isinstance(device, int):
        return GPUS.checked(device)
    device = torch.device(device)
    if device.type == "cuda":
        return GPUS.checked(device.index)
    return HOST if device.type == "cpu" else None


def gpu_named(device: Any) -> int:
    """The GPU that an argument of `torch.cuda` names. None is the current one."""
    location = GPUS.current if device is None else location_named(getattr(device, "idx", device))
    if location is None or location == HOST:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return location


def storage_of(tensor: Any) -> Any:
    """The host memory that holds a tensor's values, or None if it has none of its own, as with a meta tensor."""
    while type(tensor) not in _PLAIN_TYPES:
        if hasattr(tensor, "_local_shards"):  # A ShardedTensor asks its shards for their device by itself.
            return None
        inner = next((getattr(tensor, name) for name in _INNER_TENSORS if hasattr(tensor, name)), None)
        if not isinstance(inner, torch.Tensor):
            break
        tensor = inner
    try:
        with _NO_FUNCTION_HOOKS():
            storage = _untyped_storage(tensor)
    except RuntimeError:  # Sparse tensors and those of `vmap` have no storage.
        return None
    return storage if hasattr(storage, "_refshard_location") or storage.device == _CPU else None


def location_of(tensor: torch.Tensor) -> int | None:
    """Where a tensor is, or None if it is not in host memory at all."""
    storage = storage_of(tensor)
    if storage is None:
        return None
    location: int | None = getattr(storage, "_refshard_location", None)
    return _guessed_location(storage) if location is None else location


def _guessed_location(storage: Any) -> int:
    # A DataLoader's workers hand over their batches in shared memory.
    return HOST if GPUS.usual is None or _is_shared(storage) else GPUS.usual


def known_location(tensor: torch.Tensor) -> int | None:
    """Where a tensor is, if that is no guess."""
    return getattr(storage_of(tensor), "_refshard_location", None)


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether a tensor is known to be a CPU tensor."""
    return known_location(tensor) == HOST


def set_location(storage: Any, location: int) -> None:
    """Put a storage, and so every tensor that views it, at a location."""
    if storage is not None:
        storage._refshard_location = location


def run_at(location: int, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function`, with random numbers from that location's generator."""
    outer, RUNNING.location = RUNNING.location, location
    try:
        return function(*args, **kwargs)
    finally:
        RUNNING.location = outer


def location_of_op(arguments: Iterable[object], known: set[int]) -> int | None:
    """The GPU of the first tensor that is on one, or else the host. None if a tensor's location cannot be told.

    The locations that are no guess are added to `known`.
    """
    with _NO_FUNCTION_HOOKS():
        return _location_among(arguments, known)


def _location_among(arguments: Iterable[Any], known: set[int]) -> int | None:
    found: int | None = HOST
    for argument in arguments:
        if type(argument) in _NUMBERS:
            continue
        if isinstance(argument, torch.Tensor):
            try:
                storage = _untyped_storage(argument) if type(argument) in _PLAIN_TYPES else storage_of(argument)
            except RuntimeError:
                storage = None
            location = getattr(storage, "_refshard_location", None)
            if location is not None:
                known.add(location)
            elif storage is not None and storage.device == _CPU:
                location = _guessed_location(storage)
        elif isinstance(argument, _SEQUENCES) and argument and type(argument[0]) not in _NUMBERS:
            location = _location_among(argument, known)
        else:
            continue
        if found == HOST:
            found = location
    return found


def locate_results(result: object, location: int) -> None:
    """Give a location to the new tensors among an op's results."""
    if isinstance(result, torch.Tensor):
        storage = storage_of(result)
        if not hasattr(storage, "_refshard_location"):
            set_location(storage, location)
    elif isinstance(result, _SEQUENCES) and result and isinstance(result[0], torch.Tensor):
        for tensor in result:
            locate_results(tensor, location)


def locate_existing_tensors() -> None:
    """Note that every tensor made before the first use of a GPU is on the host."""
    for found in gc.get_objects():
        if issubclass(type(found), torch.Tensor):
            locate_results(found, HOST)
