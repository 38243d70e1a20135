"""Checks for the integers and shapes that callers pass."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from refshard.errors import InputError
from refshard.text import format_shape, quoted

MAX_TENSOR_DIMS = 32
MAX_ELEMENTS = 2**62


def as_int(value: Any, what: str) -> int:
    """`value` as a Python int. Floats and booleans are refused, since they are usually slips."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise InputError(f"{what} must be an integer, not {quoted(value)}.")
    return operator.index(value)


def as_ints(values: object, what: str) -> tuple[int, ...]:
    """A sequence of integers, or a lone one, as a tuple."""
    is_0d = getattr(values, "ndim", None) == 0
    if isinstance(values, Iterable) and not isinstance(values, (str, bytes, set)) and not is_0d:
        return tuple([as_int(value, what) for value in values])
    return (as_int(values, what),)


def as_shape(shape: object) -> tuple[int, ...]:
    """A valid tensor shape."""
    sizes = as_ints(shape, "each size in a shape")
    if len(sizes) > MAX_TENSOR_DIMS:
        raise InputError(f"the shape has {len(sizes)} dims, and the limit is {MAX_TENSOR_DIMS}. Merge some dims.")
    if sizes and min(sizes) < 0:
        raise InputError(
            f"shape {format_shape(sizes)} has the negative size {min(sizes)}. Sizes are 0 or more: give the length."
        )
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise InputError(f"shape {quoted(sizes)} has more than the limit of 2**62 elements. Use a smaller shape.")
    return sizes


def check_byte_count(count: int) -> None:
    """Refuse a per-rank byte count that would overflow the int64 arrays that hold such counts."""
    if count >= 2**63:
        raise InputError(f"one rank could move {count:.2e} bytes, above the limit of 2**63. Use a smaller shape.")
