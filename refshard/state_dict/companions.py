"""Rebuilding a state dict leaf by leaf, alone or beside a companion of the same structure."""

import copy
import io
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from refshard.arrays.dist_array import DistArray
from refshard.dtypes import Array
from refshard.errors import InputError
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.sharded.placed import Traits, allocate
from refshard.sharded.tensors import Sharded, Tensor, Writes, cast, map_shards, place, traits_of
from refshard.state_dict.nesting import check_nesting, key_of
from refshard.text import format_shape, quoted

_PLAIN_VALUES = (int, float, str, bytes, io.BytesIO, type(None))
Visit: TypeAlias = Callable[[Any, Any, str], Any]
"""Takes a tensor, its companion or None, and its flat key."""
Hook: TypeAlias = Callable[[Any, Any, Any, Any], Any]
"""Torch's callback: takes a tensor, the process group, the device and the companion."""


class CompanionMismatch(InputError):
    """A companion's structure or tensors do not fit the state dict's."""


def map_tensors(root: Any, visit: Visit, companion: Any = None, type_check: bool = True) -> Any:
    """Rebuild `root` with each tensor replaced. As in torch, containers come back as plain dicts, lists and tuples."""
    check_nesting(root)

    def rebuild(value: Any, other: Any, path: tuple[object, ...]) -> Any:
        if isinstance(value, Tensor):
            return visit(value, other, key_of(path))
        if isinstance(value, _PLAIN_VALUES):
            return value
        if isinstance(value, dict | list | tuple):
            _check_structure(value, other, path)
            keys = value if isinstance(value, dict) else range(len(value))
            rebuilt = [rebuild(value[key], None if other is None else other[key], (*path, key)) for key in keys]
            if isinstance(value, dict):
                return dict(zip(value, rebuilt))
            return tuple(rebuilt) if isinstance(value, tuple) else rebuilt
        if type_check:
            raise InputError(
                f"{quoted(key_of(path))} is a {type(value).__name__}, but a state dict holds tensors, numbers, text, "
                "bytes and None, in dicts, lists and tuples. Convert it, or pass type_check=False."
            )
        return copy.deepcopy(value)

    return rebuild(root, companion, ())


def _check_structure(value: Any, other: Any, path: tuple[object, ...]) -> None:
    if other is None:
        return
    name = quoted(key_of(path)) if path else "the state dict"
    if not isinstance(other, dict if isinstance(value, dict) else list | tuple):
        problem = f"{name} is a {type(value).__name__}, but its companion is a {type(other).__name__}"
    elif isinstance(value, dict) and value.keys() != set(other):
        odd = next(key for key in (*value, *other) if (key in value) != (key in other))
        problem = f"{quoted(key_of((*path, odd)))} is only in the {'state dict' if odd in value else 'companion'}"
    elif len(value) != len(other):
        problem = f"{name} has length {len(value)}, but its companion has length {len(other)}"
    else:
        return
    raise CompanionMismatch(f"{problem}. Give both the same structure, as create_cpu_state_dict does.")


def _boxes(tensor: Any) -> object:
    """What must be equal for two tensors to be copied shard by shard."""
    if isinstance(tensor, DistArray):
        return tensor.shape, tensor.mesh.ranks.tolist(), tensor.layout.splits, tensor.placements
    if isinstance(tensor, Sharded):
        boxes = [
            (shard.metadata.rank, shard.metadata.shard_offsets, shard.tensor.shape, _boxes(shard.tensor))
            for shard in tensor.shards
        ]
        return sorted(boxes, key=lambda box: box[:3])
    return None


def _describe(value: object) -> str:
    return f"an array of shape {format_shape(value.shape)}" if isinstance(value, np.ndarray) else quoted(value)


def stage_copy(writes: Writes, target: Any, source: Any, name: str) -> None:
    """Torch's `target.copy_(source)`, which casts, and broadcasts a plain tensor."""
    fits = isinstance(target, Tensor) and _boxes(target) == _boxes(source)
    if fits and isinstance(target, np.ndarray):
        fits = source.ndim <= target.ndim and all(n in (1, m) for n, m in zip(source.shape[::-1], target.shape[::-1]))
    if not fits:
        raise CompanionMismatch(
            f"{quoted(name)} is {_describe(source)}, which cannot be copied into its companion, {_describe(target)}. "
            "Give the companion the same kind, shape and layout."
        )
    if traits_of(target).is_meta:
        return
    check_has_data(source, name)
    if isinstance(target, DistArray):
        for rank in target.mesh.members:
            writes.shard_of(target, rank)[...] = cast(source.local(rank), target.dtype)
    elif isinstance(target, Sharded):
        by_box = {
            (shard.metadata.rank, shard.metadata.shard_offsets, shard.tensor.shape): shard for shard in source.shards
        }
        for shard in target.shards:
            twin = by_box[shard.metadata.rank, shard.metadata.shard_offsets, shard.tensor.shape]
            stage_copy(writes, shard.tensor, twin.tensor, name)
    else:
        writes.copy(target, source, name)


def check_has_data(tensor: Any, name: str) -> None:
    if traits_of(tensor).is_meta:
        raise InputError(
            f"{quoted(name)} is on the meta device, so it has no data to copy. Load or initialise it first."
        )


def on_cpu(tensor: Any, name: str) -> Any:
    """Torch's `.to("cpu")`: the tensor itself if it is there already, or else a copy."""
    check_has_data(tensor, name)
    shards = [shard.tensor for shard in tensor.shards] if isinstance(tensor, Sharded) else [tensor]
    if all(traits_of(shard).device == "cpu" for shard in shards):
        return tensor
    return map_shards(place(tensor, "cpu"), lambda shard, _: shard.copy())


def iterate_state_dict(
    iter_object: Any,
    sharded_tensor_func: Hook,
    dtensor_func: Hook,
    tensor_func: Hook,
    *,
    pg: object = None,
    device: str | None = None,
    cpu_offload: bool = False,
    companion_obj: Any = None,
    type_check: bool = True,
) -> Any:
    """Pass each tensor through the function for its kind, then copy it into its companion or offload it."""
    writes = Writes()

    def visit(tensor: Any, companion: Any, name: str) -> Any:
        plain_or_distributed = dtensor_func if isinstance(tensor, DistArray) else tensor_func
        result = (sharded_tensor_func if isinstance(tensor, Sharded) else plain_or_distributed)(
            tensor, pg, device, companion
        )
        if not isinstance(result, Tensor):
            return result
        if companion is None:
            return on_cpu(result, name) if cpu_offload else result
        stage_copy(writes, companion, result, name)
        return companion

    rebuilt = map_tensors(iter_object, visit, companion_obj, type_check)
    writes.commit()
    return rebuilt


def identity_func(obj: Any, pg: object, device: object, companion_obj: object) -> Any:
    return obj


def copy_state_dict(state_dict: Any, copy_state_dict: Any, non_blocking: bool = False, type_check: bool = True) -> Any:
    """Overwrite the companion's tensors. The result holds them, beside the source's other values.

    The model's copies are finished on return, so `non_blocking` changes nothing.
    """
    same = identity_func
    return iterate_state_dict(state_dict, same, same, same, companion_obj=copy_state_dict, type_check=type_check)


def create_cpu_state_dict(
    state_dict: Any, pin_memory: bool = False, share_memory: bool = False, *, torch: str = DEFAULT_RELEASE
) -> Any:
    """A companion on the CPU, filled with zeros. As in torch, a 0-d tensor is neither pinned nor shared."""
    is_recent = get_release(torch).cpu_copy_allocates_sharded

    def blank(shard: Array, traits: Traits) -> Array:
        can_pin = not is_recent or (shard.size > 0 and not traits.is_meta)
        wanted = Traits("cpu", pin_memory and can_pin, share_memory) if shard.ndim else Traits()
        return allocate(shard.shape, shard.dtype, wanted)

    def visit(tensor: Any, companion: None, name: str) -> Any:
        is_kept = (isinstance(tensor, DistArray) and not tensor.ndim) or (isinstance(tensor, Sharded) and not is_recent)
        return tensor if is_kept else map_shards(tensor, blank)

    return map_tensors(state_dict, visit, type_check=False)


def check_state_dict_similarity(state_dict: Any, compared_state_dict: Any) -> bool:
    """Whether both have one structure, and tensors of equal kind, shape, layout and dtype. Neither is changed."""

    def visit(tensor: Any, other: Any, name: str) -> None:
        described = [(side.shape, side.dtype, _boxes(side)) for side in (tensor, other) if isinstance(side, Tensor)]
        if described != described[:1] * 2:
            raise CompanionMismatch(name)

    try:
        map_tensors(state_dict, visit, compared_state_dict, type_check=False)
    except CompanionMismatch:
        return False
    return True
