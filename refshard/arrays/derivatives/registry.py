"""Which formula differentiates which op, and what all formulas share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from refshard.arrays.dispatch import PlacedOp
from refshard.arrays.dist_array import DistArray
from refshard.arrays.graph import Node
from refshard.cases.op_names import Op
from refshard.errors import UnsupportedError

Backward: TypeAlias = Callable[[Node, Sequence[DistArray | None], Sequence[int]], dict[int, DistArray]]
"""From the gradient of each result to those of the arguments at the given positions."""
Formula: TypeAlias = Callable[[Node, DistArray, int], Any]
"""From the gradient of an op's one result to that of the argument at one position, before broadcasting is undone."""

BACKWARDS: dict[str, Backward] = {}


def derivative(*ops: str) -> Callable[[Formula], Formula]:
    """Decorate the formula for these ops."""

    def register(formula: Formula) -> Formula:
        def backward(node: Node, grads: Sequence[DistArray | None], positions: Sequence[int]) -> dict[int, DistArray]:
            assert grads[0] is not None
            return {at: _fitted(formula(node, grads[0], at), node.args[at]) for at in positions}

        BACKWARDS.update(dict.fromkeys(ops, backward))
        return formula

    return register


def differentiate(node: Node, grads: Sequence[DistArray | None], positions: Sequence[int]) -> dict[int, DistArray]:
    """The gradients of a node's arguments at `positions`."""
    if any(isinstance(value, DistArray) and value.dtype.kind == "c" for value in (*node.args, *node.results)):
        raise UnsupportedError(f"{node.op} on complex numbers has no derivative here. Use real and imaginary parts.")
    if node.op not in BACKWARDS:
        raise UnsupportedError(
            f"{node.op} has no derivative here. Write it in ops that have one, or give it a .detach()ed operand."
        )
    return BACKWARDS[node.op](node, grads, positions)


def sum_to(grad: Any, shape: tuple[int, ...]) -> Any:
    """Undo broadcasting: an element that was used many times gets the sum of their gradients."""
    extra = grad.ndim - len(shape)
    stretched = [extra + dim for dim, length in enumerate(shape) if length == 1 != grad.shape[extra + dim]]
    if not extra and not stretched:
        return grad
    total = grad.sum((*range(extra), *stretched), keepdims=True)
    return total.reshape(shape) if extra else total


def _fitted(grad: Any, argument: DistArray) -> DistArray:
    grad = sum_to(grad, argument.shape)
    fitted: DistArray = grad.detach() if grad.dtype == argument.dtype else grad.astype(argument.dtype)
    return fitted


def pointwise(kernel: Callable[..., Any], *operands: Any) -> Any:
    """An elementwise function that no Partial passes through. It gives the dtype of its first floating array."""
    call = PlacedOp(Op.POINTWISE, operands)
    return call.run(lambda *shards: np.asarray(kernel(*shards)).astype(call.floating_dtype))
