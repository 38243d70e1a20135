"""Whole-world arguments: one state dict that all ranks share, or a list with one per rank."""

from collections.abc import Mapping
from typing import Any

from refshard.arrays.dist_array import DistArray
from refshard.errors import InputError
from refshard.layout.integers import as_int
from refshard.layout.mesh import MAX_RANKS
from refshard.sharded.tensors import Sharded
from refshard.state_dict.nesting import CONTAINERS, check_nesting, key_of, slots
from refshard.text import counted, quoted


def is_per_rank(state_dict: object) -> bool:
    return isinstance(state_dict, list) and bool(state_dict) and all(isinstance(own, Mapping) for own in state_dict)


def ranks_needed(value: object) -> int:
    """The size of the smallest world that holds a value."""
    if isinstance(value, DistArray):
        return value.mesh.world_size
    return max(value.process_group) + 1 if isinstance(value, Sharded) else 1


def per_rank(state_dict: Any, world_size: int | None = None, at_least: int = 1) -> list[Any]:
    """Each rank's state dict. Unless it is given, the world is the smallest that holds every distributed value."""
    if world_size is not None and not 1 <= as_int(world_size, "world_size") <= MAX_RANKS:
        raise InputError(f"world_size is {world_size}. Use 1 to {MAX_RANKS:,}.")
    listed = is_per_rank(state_dict)
    if listed and world_size not in (None, len(state_dict)):
        raise InputError(
            f"there are {counted(len(state_dict), 'state dict')} for a world of {world_size}. Give one per rank."
        )
    fixed, needed = len(state_dict) if listed else world_size, at_least
    for own in distinct(state_dict if listed else [state_dict]):
        check_nesting(own)
        for path, container, key in slots(own if isinstance(own, CONTAINERS) else [own]):
            needed = max(needed, ranks_needed(container[key]))
            if fixed is not None and ranks_needed(container[key]) > fixed:
                raise InputError(
                    f"{quoted(key_of(path))} spans {counted(needed, 'rank')}, but the world has {fixed}. "
                    "Give one state dict per rank, or one dict for all."
                )
    return list(state_dict) if listed else [state_dict] * (fixed or needed)


def distinct(values: list[Any]) -> list[Any]:
    """Each object once."""
    return list({id(value): value for value in values}.values())
