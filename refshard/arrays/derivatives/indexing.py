"""Derivatives of the ops that only move elements. Each puts the gradient back where the elements came from."""

from typing import Any

import numpy as np

from refshard.arrays.derivatives.registry import derivative
from refshard.arrays.dispatch import PlacedOp
from refshard.arrays.dist_array import DistArray
from refshard.arrays.graph import Node
from refshard.arrays.indexing import local_key
from refshard.cases.op_names import Op
from refshard.dtypes import Array, accumulator
from refshard.ops import OpSchema
from refshard.ops.rules.common import checked_dim, checked_dims


def _schema(node: Node) -> OpSchema:
    return OpSchema(node.op, [node.args[0].layout], node.kwargs)


@derivative(Op.PERMUTE)
def _permute(node: Node, grad: DistArray, at: int) -> Any:
    order = node.kwargs.get("dim")
    return grad.T if order is None else grad.transpose(np.argsort(checked_dims(order, _schema(node))).tolist())


@derivative(Op.RESHAPE)
def _reshape(node: Node, grad: DistArray, at: int) -> Any:
    return grad.reshape(node.args[0].shape)


@derivative(Op.EXPAND, Op.CLONE)
def _copy(node: Node, grad: DistArray, at: int) -> Any:
    return grad


@derivative(Op.CAT)
def _cat(node: Node, grad: DistArray, at: int) -> Any:
    dim = checked_dim(_schema(node), 0)
    start = sum(argument.shape[dim] for argument in node.args[:at])
    return grad[(*[slice(None)] * dim, slice(start, start + node.args[at].shape[dim]))]


@derivative(Op.SLICE)
def _slice(node: Node, grad: DistArray, at: int) -> Any:
    source, key = node.args[0], node.kwargs.get("key", ...)
    call = PlacedOp(Op.SLICE_BACKWARD, [grad], {"key": key, "shape": source.shape})

    def padded(rank: int) -> Array:
        shard = np.zeros(call.choice.outputs[0].local_shape(rank), grad.dtype)
        shard[local_key(key, source)] = call.inputs[0].local(rank)
        return shard

    return call.result(padded)


@derivative(Op.EMBEDDING)
def _embedding(node: Node, grad: DistArray, at: int) -> Any:
    (table, ids), dim = node.args, checked_dim(_schema(node), 0)
    call = PlacedOp(Op.EMBEDDING_BACKWARD, [grad, ids], {"dim": dim, "shape": table.shape})

    def scattered(rank: int) -> Array:
        shard = np.zeros(call.choice.outputs[0].local_shape(rank), accumulator(grad.dtype))
        rows, wanted = (operand.local(rank) for operand in call.inputs)
        index: Any = (*[slice(None)] * dim, wanted)
        if rows.size:
            np.add.at(shard, index, rows.astype(shard.dtype))
        return shard.astype(grad.dtype)

    return call.result(scattered)


@derivative(Op.SETITEM)
def _setitem(node: Node, grad: DistArray, at: int) -> Any:
    """What was overwritten gets none of the gradient, and the new value gets it all."""
    if at:
        return grad[node.kwargs["key"]]
    kept = grad.copy()
    kept[node.kwargs["key"]] = 0
    return kept
