"""Torch's state-dict utilities and FSDP's extension hooks, for all ranks at once."""

from refshard.arrays.placed import Traits
from refshard.arrays.tensors import empty, place, traits_of
from refshard.state_dict.broadcast import broadcast_state_dict, distribute_state_dict
from refshard.state_dict.companions import (
    CompanionMismatch,
    check_state_dict_similarity,
    copy_state_dict,
    create_cpu_state_dict,
    iterate_state_dict,
)
from refshard.state_dict.gather import all_gather_sharded_tensor, gather_state_dict, offload_state_dict_to_cpu
from refshard.state_dict.nesting import flatten_state_dict, set_element, traverse_state_dict, unflatten_state_dict

__all__ = [
    "CompanionMismatch",
    "Traits",
    "all_gather_sharded_tensor",
    "broadcast_state_dict",
    "check_state_dict_similarity",
    "copy_state_dict",
    "create_cpu_state_dict",
    "distribute_state_dict",
    "empty",
    "flatten_state_dict",
    "gather_state_dict",
    "iterate_state_dict",
    "offload_state_dict_to_cpu",
    "place",
    "set_element",
    "traits_of",
    "traverse_state_dict",
    "unflatten_state_dict",
]
