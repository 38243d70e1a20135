"""What fused kernels have in common: they compute in float32 whatever autocast says, and round once."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F

from refshard_sim.standin.replacements import note_replaced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def kernel(name: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Mark a function as the stand-in for what the report is to call `name`."""

    def mark(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            note_replaced(name)
            with torch.autocast("cuda", enabled=False):
                return function(*args, **kwargs)

        return call

    return mark


def precise(tensor: Any) -> Any:
    """The tensor in float32 at least.

    Cast back with `type_as`, since under `compare` our `dtype` is the widened one.
    """
    return tensor if tensor is None or tensor.dtype is torch.float64 else tensor.float()


@contextlib.contextmanager
def updating(*tensors: Any) -> Iterator[list[Any]]:
    """Yield precise copies to change in place, and write them back. As with a kernel, autograd sees no write."""
    targets = [tensor.data for tensor in tensors]
    working = [precise(target) for target in targets]
    with torch.no_grad():
        yield working
        for target, values in zip(targets, working):
            if values is not target:
                target.copy_(values)


def normalized(input: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float, is_rms: bool) -> Any:
    """A layer norm or an RMS norm, not yet rounded. The tensors' dtypes may differ."""
    if not is_rms:
        return F.layer_norm(precise(input), tuple(shape), precise(weight), precise(bias), eps)
    result = F.rms_norm(precise(input), tuple(shape), precise(weight), eps)
    return result if bias is None else result + precise(bias)
