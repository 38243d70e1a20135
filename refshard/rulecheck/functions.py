"""The function whose rule is checked: on whole arrays and on sharded ones, forward and backward."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard.arrays.autograd import grad
from refshard.arrays.dist_array import DistArray, distribute
from refshard.dtypes import Array, is_floating
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.text import printable, quoted


class ShardedResult(NamedTuple):
    """An output or a gradient, as the ranks hold it. With no layout, each should hold all of it."""

    shards: dict[int, Array]
    layout: Layout | None


class RuleBroken(Exception):
    """Carries what is wrong with a sharded run."""


def as_outputs(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def describe_error(error: Exception) -> str:
    return f"raises {type(error).__name__}: {printable(str(error))}"


class Function(abc.ABC):
    """A user's function in one array library. Gradients are listed by input, with None where there is none.

    The sharded methods raise `RuleBroken` if the run fails, and `UnsupportedError` if the library declines it.
    """

    has_own_backward = False
    """Whether its gradient on a shard can be wrong though its values are right."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(f"{quoted(function)} is not a function. Give the function first, then the rule.")
        self.function = function

    @abc.abstractmethod
    def run(self, arrays: Sequence[Array]) -> list[Array]: ...

    @abc.abstractmethod
    def differentiate(self, arrays: Sequence[Array], grad_outputs: Sequence[Array]) -> list[Array | None]: ...

    @abc.abstractmethod
    def run_sharded(self, inputs: Sequence[DistArray]) -> list[ShardedResult]: ...

    @abc.abstractmethod
    def differentiate_sharded(
        self, inputs: Sequence[DistArray], grad_outputs: Sequence[Array]
    ) -> list[ShardedResult | None]: ...


class NumpyFunction(Function):
    """It is differentiated as a function of `DistArray`s, which on whole arrays are on one rank."""

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return [np.asarray(output) for output in as_outputs(self.function(*(array.copy() for array in arrays)))]

    def differentiate(self, arrays: Sequence[Array], grad_outputs: Sequence[Array]) -> list[Array | None]:
        gradients = self._gradients([distribute(array, Mesh(1), "R") for array in arrays], grad_outputs)
        return [None if gradient is None else gradient.full() for gradient in gradients]

    def run_sharded(self, inputs: Sequence[DistArray]) -> list[ShardedResult]:
        outputs = _refuting(lambda: as_outputs(self.function(*(operand.copy() for operand in inputs))))
        return [_as_result(output, inputs[0].mesh) for output in outputs]

    def differentiate_sharded(
        self, inputs: Sequence[DistArray], grad_outputs: Sequence[Array]
    ) -> list[ShardedResult | None]:
        gradients = _refuting(lambda: self._gradients(inputs, grad_outputs))
        return [None if gradient is None else _as_result(gradient, gradient.mesh) for gradient in gradients]

    def _gradients(self, inputs: Sequence[DistArray], grad_outputs: Sequence[Array]) -> list[DistArray | None]:
        leaves = [operand.detach().requires_grad_() if is_floating(operand.dtype) else operand for operand in inputs]
        outputs = as_outputs(self.function(*(leaf.copy() for leaf in leaves)))
        used = [at for at, output in enumerate(outputs) if getattr(output, "requires_grad", False)]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(grad([outputs[at] for at in used], wanted, [grad_outputs[at] for at in used]))
        return [next(found) if leaf.requires_grad else None for leaf in leaves]


def _refuting(run: Callable[[], list[Any]]) -> list[Any]:
    try:
        return run()
    except UnsupportedError:
        raise
    except Exception as error:
        raise RuleBroken(f"it {describe_error(error)}") from error


def _as_result(value: Any, mesh: Mesh) -> ShardedResult:
    if isinstance(value, DistArray):
        return ShardedResult({rank: value.local(rank) for rank in mesh.members}, value.layout)
    return ShardedResult(dict.fromkeys(mesh.members, np.asarray(value)), None)
