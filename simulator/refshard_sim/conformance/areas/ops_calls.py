"""Each op of area `ops`, once as numpy code and once as a call of torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refshard.arrays import DistArray
from refshard.defects.ops import OpCase
from refshard.dtypes import Array
from refshard.ops.rules.pointwise import ARITIES, UFUNCS
from refshard_sim.bridge.op_calls import DTypeName, Operand, TorchCall

_X, _Y = Operand(0), Operand(1)
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum, "mean": np.mean, "prod": np.prod, "amax": np.max, "amin": np.min, "max": np.max, "min": np.min,
}  # fmt: skip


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
        operands = [x, *arrays[1:], *[case.argument] * (case.argument is not None)]
        return UFUNCS[op.removesuffix("_")](*operands, **({"out": (x,)} if op.endswith("_") else {}))
    if op in _REDUCTIONS:
        return _REDUCTIONS[op](x, case.dim, keepdims=case.keepdim)
    calls: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(("dot", "mm", "bmm", "matmul"), lambda: x @ arrays[1]),
        **dict.fromkeys(("argmax", "max_indices"), lambda: x.argmax(_one_dim(case), keepdims=case.keepdim)),
        "argmin": lambda: x.argmin(_one_dim(case), keepdims=case.keepdim),
        "einsum": lambda: np.einsum(case.argument, *arrays),
        "norm": lambda: np.linalg.vector_norm(x, axis=case.dims, keepdims=case.keepdim, ord=case.argument),
        "permute": lambda: x.transpose(case.dim),
        "reshape": lambda: x.reshape(case.argument),
        "cat": lambda: np.concatenate(arrays, case.dims[0]),
        "slice": lambda: x[_key(case)],
        "to": lambda: x.astype(case.argument),
        "softmax": lambda: _softmax(x, case.dims[0]),
        "embedding": lambda: x[arrays[1]],
        "item": lambda: np.asarray(x.item()),
        "fill_": lambda: _write(x, ..., case.argument),
        "setitem": lambda: _write(x, _key(case), 0),
    }
    return calls[op]()


def torch_calls(case: OpCase) -> list[TorchCall]:
    """The last call gives the result. One before it with another scalar shows whether torch caches the scalar."""
    op, tensors = case.op, tuple(map(Operand, range(len(case.inputs))))
    if op.removesuffix("_") in ARITIES and case.argument is not None:
        scalars = [case.argument] if op.endswith("_") else [case.argument + 1, case.argument]
        return [TorchCall(f"Tensor.{op}", (_X, scalar)) for scalar in scalars]
    over = {} if case.dim is None else {"dim": case.dim, "keepdim": case.keepdim}
    along = {"dim": _one_dim(case), "keepdim": case.keepdim}
    calls: dict[str, Callable[[], TorchCall]] = {
        **dict.fromkeys(("sum", "mean", "amax", "amin"), lambda: TorchCall(op, (_X,), over)),
        **dict.fromkeys(("argmax", "argmin"), lambda: TorchCall(op, (_X,), along)),
        "prod": lambda: TorchCall(op, (_X,), over and along),
        "max_indices": lambda: TorchCall("max", (_X,), along, field="indices"),
        "einsum": lambda: TorchCall(op, (case.argument, *tensors)),
        "norm": lambda: TorchCall("linalg.vector_norm", (_X, case.argument), over),
        "permute": lambda: TorchCall(op, (_X, case.dim)),
        "reshape": lambda: TorchCall(op, (_X, case.argument)),
        "cat": lambda: TorchCall(op, (list(tensors), case.dims[0])),
        "slice": lambda: TorchCall("Tensor.__getitem__", (_X, _key(case))),
        "to": lambda: TorchCall("Tensor.to", (_X, DTypeName(case.argument))),
        "softmax": lambda: TorchCall(op, (_X, case.dims[0])),
        "embedding": lambda: TorchCall("nn.functional.embedding", (_Y, _X)),
        "fill_": lambda: TorchCall("Tensor.fill_", (_X, case.argument)),
        "setitem": lambda: TorchCall("Tensor.__getitem__", (_X, _key(case)), zeroes=True),
    }
    return [calls[op]() if op in calls else TorchCall(f"Tensor.{op}", tensors)]
