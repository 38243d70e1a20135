"""Each op of area `ops`, once as numpy code and once as a call of torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refshard.arrays import DistArray
from refshard.cases.aten import Constant
from refshard.cases.op_names import Op
from refshard.cases.ops import OpCase, scalar_before
from refshard.dtypes import Array
from refshard.ops.rules.pointwise import ARITIES, UFUNCS
from refshard_sim.bridge.op_calls import OperandIndex, TorchCall

_X, _Y = OperandIndex(0), OperandIndex(1)
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    Op.SUM: np.sum,
    Op.MEAN: np.mean,
    Op.PROD: np.prod,
    Op.AMAX: np.max,
    Op.AMIN: np.min,
    Op.MAX: np.max,
    Op.MIN: np.min,
}


def _softmax(x: DistArray | Array, axis: int) -> Any:
    if isinstance(x, DistArray):
        return x.softmax(axis)
    powers = np.exp(x)
    return powers / powers.sum(axis, keepdims=True)


def _key(case: OpCase) -> tuple[slice, ...]:
    return (*[slice(None)] * case.dims[0], slice(*case.argument))


def _one_dim(case: OpCase) -> int | None:
    return None if case.dim is None else case.dim[0]


def _write(x: Any, key: object, value: object) -> Any:
    x[key] = value
    return x


def run_numpy(case: OpCase, arrays: list[Any]) -> Any:
    """The op on whole arrays, or on `DistArray`s."""
    op, x = case.op, arrays[0].copy()
    if op.removesuffix("_") in UFUNCS:
        operands = [x, *arrays[1:], *([case.argument] if case.argument is not None else [])]
        return UFUNCS[op.removesuffix("_")](*operands, **({"out": (x,)} if op.endswith("_") else {}))
    if op in _REDUCTIONS:
        return _REDUCTIONS[op](x, case.dim, keepdims=case.keepdim)
    calls: dict[str, Callable[[], Any]] = {
        **dict.fromkeys((Op.DOT, Op.MM, Op.BMM, Op.MATMUL), lambda: x @ arrays[1]),
        **dict.fromkeys((Op.ARGMAX, Op.MAX_INDICES), lambda: x.argmax(_one_dim(case), keepdims=case.keepdim)),
        Op.ARGMIN: lambda: x.argmin(_one_dim(case), keepdims=case.keepdim),
        Op.EINSUM: lambda: np.einsum(case.argument, *arrays),
        Op.NORM: lambda: np.linalg.vector_norm(x, axis=case.dims, keepdims=case.keepdim, ord=case.argument),
        Op.PERMUTE: lambda: x.transpose(case.dim),
        Op.RESHAPE: lambda: x.reshape(case.argument),
        Op.CAT: lambda: np.concatenate(arrays, case.dims[0]),
        Op.SLICE: lambda: x[_key(case)],
        Op.TO: lambda: x.astype(case.argument),
        Op.SOFTMAX: lambda: _softmax(x, case.dims[0]),
        Op.EMBEDDING: lambda: x[arrays[1]],
        Op.ITEM: lambda: np.asarray(x.item()),
        Op.FILL_: lambda: _write(x, ..., case.argument),
        Op.SETITEM: lambda: _write(x, _key(case), 0),
    }
    return calls[op]()


def torch_calls(case: OpCase) -> list[TorchCall]:
    """The last call gives the result."""
    op, tensors = case.op, tuple(map(OperandIndex, range(len(case.inputs))))
    if op.removesuffix("_") in ARITIES and case.argument is not None:
        scalars = [case.argument] if op.endswith("_") else [scalar_before(case.argument), case.argument]
        return [TorchCall(f"Tensor.{op}", (_X, scalar)) for scalar in scalars]
    over = {} if case.dim is None else {"dim": case.dim, "keepdim": case.keepdim}
    along = {"dim": _one_dim(case), "keepdim": case.keepdim}
    calls: dict[str, Callable[[], TorchCall]] = {
        **dict.fromkeys((Op.SUM, Op.MEAN, Op.AMAX, Op.AMIN), lambda: TorchCall(op, (_X,), over)),
        **dict.fromkeys((Op.ARGMAX, Op.ARGMIN), lambda: TorchCall(op, (_X,), along)),
        Op.PROD: lambda: TorchCall(op, (_X,), over and along),
        Op.MAX_INDICES: lambda: TorchCall("max", (_X,), along, field="indices"),
        Op.EINSUM: lambda: TorchCall(op, (case.argument, *tensors)),
        Op.NORM: lambda: TorchCall("linalg.vector_norm", (_X, case.argument), over),
        Op.PERMUTE: lambda: TorchCall(op, (_X, case.dim)),
        Op.RESHAPE: lambda: TorchCall(op, (_X, case.argument)),
        Op.CAT: lambda: TorchCall(op, (list(tensors), case.dims[0])),
        Op.SLICE: lambda: TorchCall("Tensor.__getitem__", (_X, _key(case))),
        Op.TO: lambda: TorchCall("Tensor.to", (_X, Constant(case.argument))),
        Op.SOFTMAX: lambda: TorchCall(op, (_X, case.dims[0])),
        Op.EMBEDDING: lambda: TorchCall("nn.functional.embedding", (_Y, _X)),
        Op.FILL_: lambda: TorchCall("Tensor.fill_", (_X, case.argument)),
        Op.SETITEM: lambda: TorchCall("Tensor.__getitem__", (_X, _key(case)), zeroes=True),
    }
    return [calls[op]() if op in calls else TorchCall(f"Tensor.{op}", tensors)]
