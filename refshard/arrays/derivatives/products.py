"""Derivatives of matmul and einsum. Each operand's gradient is another product."""

import string
from typing import Any

import numpy as np

from refshard.arrays.derivatives.registry import derivative, sum_to
from refshard.arrays.dispatch import PlacedOp
from refshard.arrays.dist_array import DistArray
from refshard.arrays.graph import Node
from refshard.arrays.meta import MetaArray
from refshard.cases.op_names import Op
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE
from refshard.ops import OpSchema
from refshard.ops.rules.products import Equation, matmul_equation, parse_equation


@derivative(Op.MATMUL, Op.MM, Op.BMM, Op.DOT)
def _matmul(node: Node, grad: DistArray, at: int) -> Any:
    left, right = node.args
    if left.ndim == right.ndim == 1:
        return grad * node.args[1 - at]
    if left.ndim == right.ndim:
        return _transposed(left) @ grad if at else grad @ _transposed(right)
    return _contracted(matmul_equation(OpSchema(node.op, [left.layout, right.layout])), [left, right], grad, at)


def _transposed(operand: DistArray) -> Any:
    return PlacedOp(Op.T, [operand]).run(np.transpose) if operand.ndim == 2 else operand.mT


@derivative(Op.EINSUM)
def _einsum(node: Node, grad: DistArray, at: int) -> Any:
    text, *operands = node.args
    equation = parse_equation(text, OpSchema(node.op, [operand.layout for operand in operands]))
    return _contracted(equation, operands, grad, at - 1)


def _identity(length: int, like: DistArray) -> Any:
    if not isinstance(like, MetaArray):
        return np.eye(length, dtype=like.dtype)
    layout = Layout((length, length), like.mesh, [REPLICATE] * like.mesh.ndim)
    return MetaArray(layout, like.dtype, like.topology, like.torch)


def _contracted(equation: Equation, operands: list[Any], grad: DistArray, at: int) -> Any:
    """Swap one operand with the result: the gradient of `mk,kn->mn` for its first operand is `mn,kn->mk`."""
    terms, arrays, shape = list(equation.inputs), list(operands), operands[at].shape
    own, terms[at], arrays[at] = list(terms[at]), equation.output, grad
    spare = (letter for letter in string.ascii_letters if letter not in "".join(equation.inputs))
    for dim, letter in enumerate(own):
        if letter in own[:dim]:  # Only the diagonal was read.
            own[dim] = next(spare)
            terms.append(letter + own[dim])
            arrays.append(_identity(shape[dim], grad))
    known = "".join(terms)
    product = np.einsum(f"{','.join(terms)}->{''.join(letter for letter in own if letter in known)}", *arrays)
    if product.ndim < len(own):  # A letter that only this operand has was summed.
        product = product[tuple(slice(None) if letter in known else None for letter in own)]
    product = sum_to(product, shape)
    return product if product.shape == shape else np.broadcast_to(product, shape)
