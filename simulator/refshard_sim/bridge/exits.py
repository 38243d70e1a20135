"""The ways in which a tensor's values pass into Python."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from refshard.dtypes import Array
from refshard.errors import UnsupportedError
from refshard_sim.bridge.training import copy_out

EXITS = ("item", "tolist", "numpy", "__float__", "__int__")
_ON_THE_SCRIPTS_BEHALF = {"__format__", "__array__", "_scalar_str", "_vector_str", "tolist", "numpy"}
"""Torch's functions that use those for a format, an array, a tensor's text, or the result of a collective."""


def reporting(note: Callable[[Any], None], is_hidden: Callable[[str], bool]) -> Callable[..., Any]:
    """A wrapper for an exit, which notes its result unless torch has read it for itself, as an optimizer does."""

    def leave(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, caller = original(*args, **kwargs), sys._getframe(1).f_back
        if caller and (caller.f_code.co_name in _ON_THE_SCRIPTS_BEHALF or not is_hidden(caller.f_code.co_filename)):
            note(result)
        return result

    return leave


def readable(value: object, most_elements: int = 2**26) -> Array | None:
    """This rank's values, if it is a tensor of at most that size that has any. This dispatches no op."""
    if not isinstance(value, torch.Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return None
    if torch.jit.is_tracing() or value.is_nested or value.is_sparse or value.numel() > most_elements:
        return None
    try:
        return copy_out(value)[0]
    except UnsupportedError:
        return None
