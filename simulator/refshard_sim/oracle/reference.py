"""The rounding policy of `refshard.numerics`, applied to torch's functions and to assembled tensors."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from refshard.dtypes import Array
from refshard.errors import CheckerError
from refshard.numerics import reference
from refshard.numerics.reference import EXACT_COMPARISON, Computation, Unchecked
from refshard_sim.bridge.snapshots import view_as_numpy, view_as_torch
from refshard_sim.oracle.assembly import Sharded

__all__ = ["EXACT_COMPARISON", "Computation", "TorchReference", "Unchecked", "torch_may_refuse"]

_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError)


@contextlib.contextmanager
def torch_may_refuse() -> Iterator[None]:
    """Goes around a computation's calls to torch. An exception from anywhere else in it is a fault of ours."""
    try:
        yield
    except _REFUSALS as error:
        raise Unchecked(f"it raises {type(error).__name__} on whole inputs") from error


class TorchReference:
    """The right outputs of a computation on torch tensors. Constructing it may raise `Unchecked`."""

    def __init__(self, computation: Computation, inputs: Sequence[Sharded]) -> None:
        def run(arrays: list[Array]) -> list[Any]:
            try:
                results = computation.run([view_as_torch(array) for array in arrays])
                return [view_as_numpy(result) if isinstance(result, torch.Tensor) else result for result in results]
            except _REFUSALS:
                raise CheckerError("while computing on whole tensors", traceback.format_exc()) from None

        operands = [operand.operand for operand in inputs]
        self._reference = reference.Reference(dataclasses.replace(computation, run=run), operands)
        self.outputs = self._reference.outputs

    def wrong_elements(self, position: int, output: Sharded) -> Array | None:
        """Where an output of the right shape and dtype is not what rounding can explain, or None if nowhere."""
        return self._reference.wrong_elements(position, output.operand)
