"""Which op each numpy function is, and what it does to one rank's shards."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from refshard.arrays import reducing
from refshard.arrays.dispatch import PlacedOp, arrays_in, as_operands, call_registered
from refshard.arrays.dist_array import DistArray
from refshard.arrays.graph import connect
from refshard.arrays.indexing import get_item, item, set_item, take
from refshard.arrays.reducing import softmax
from refshard.cases.op_names import Op
from refshard.dtypes import accumulator, as_dtype, is_integral
from refshard.errors import InputError, UnsupportedError
from refshard.ops import DTensorSpec, OpSchema
from refshard.ops.registry import STRATEGIES, no_rule
from refshard.ops.rules.common import checked_dims
from refshard.ops.rules.pointwise import TORCH_NAMES, UFUNCS
from refshard.text import quoted

__all__ = ["call_function", "call_ufunc", "get_item", "item", "set_item", "softmax"]


def _pointwise(name: str, kernel: Callable[..., Any], *values: Any) -> Any:
    return PlacedOp(name, as_operands(values, keep_scalars=True)).run(kernel)


def _elementwise(
    ufunc: np.ufunc, inputs: Sequence[Any], out: Any = (), dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    operands = as_operands(inputs, out, keep_scalars=True)
    own = TORCH_NAMES.get(ufunc.__name__, ufunc.__name__)
    # Terms cannot pass through a change of dtype that rounds, so such a call takes no rule for Partials.
    exact = dtype is None and not any(is_integral(array.dtype) and array is not operands[0] for array in arrays_in(out))
    name = own if UFUNCS.get(own) is ufunc and exact else Op.POINTWISE
    if not out:
        return PlacedOp(name, operands, {"num_outputs": ufunc.nout}, own).run(
            partial(ufunc, dtype=dtype, casting=casting)
        )
    if len(out) > 1 or not isinstance(out[0], DistArray):
        raise UnsupportedError(f"out={quoted(out)} is not one DistArray, and nothing is gathered unasked. Drop out=.")
    (target,) = out
    in_place = target is operands[0]
    call = PlacedOp(f"{name}_", operands, {}, own) if in_place else PlacedOp(name, operands, {"out": target}, own)

    def write(rank: int) -> Any:
        shard = np.empty(call.choice.outputs[0].local_shape(rank), target.dtype)
        return ufunc(*call.local_arguments(rank)[0], out=shard, dtype=dtype, casting=casting)

    target.assign(call.result(write))
    return target


def _product(op: str, function: Callable[..., Any], equation: list[str], values: Sequence[Any]) -> Any:
    """Narrow floats accumulate in float32, as they do in torch."""
    operands = as_operands(values)
    dtype = np.result_type(*(operand.dtype for operand in operands))

    def kernel(*arguments: Any) -> Any:
        shards = [shard.astype(accumulator(dtype), copy=False) for shard in arguments[len(equation) :]]
        return function(*equation, *shards).astype(dtype, copy=False)

    return PlacedOp(op, [*equation, *operands]).run(kernel)


def _matmul(x1: Any, x2: Any) -> Any:
    return _product(Op.MATMUL, np.matmul, [], [x1, x2])


def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise UnsupportedError("einsum on a DistArray takes its equation as text. Write it like 'mk,kn->mn'.")
    return _product(Op.EINSUM, partial(np.einsum, optimize=optimize), [subscripts], operands)


def _dot(a: Any, b: Any) -> Any:
    if not np.ndim(a) or not np.ndim(b):
        return np.multiply(a, b)
    if np.ndim(b) > 2:
        raise UnsupportedError(f"np.dot with a {np.ndim(b)}-d right operand has no sharding rule. Use @ or np.einsum.")
    return _matmul(a, b)


def _view(result: DistArray) -> DistArray:
    result.is_view = True
    return result


def _transpose(a: DistArray, axes: Any = None) -> DistArray:
    return _view(PlacedOp(Op.PERMUTE, [a], {"dim": axes}).run(lambda shard: shard.transpose(axes)))


def _dims(name: str, array: DistArray, dims: Any) -> tuple[int, ...]:
    return checked_dims(dims, OpSchema(name, [DTensorSpec.from_layout(array.layout)]))


def _swapaxes(a: DistArray, axis1: int, axis2: int) -> DistArray:
    first, second = _dims("swapaxes", a, axis1) + _dims("swapaxes", a, axis2)
    return _transpose(a, [{first: second, second: first}.get(dim, dim) for dim in range(a.ndim)])


def _moveaxis(a: DistArray, source: Any, destination: Any) -> DistArray:
    old, new = _dims("moveaxis", a, source), _dims("moveaxis", a, destination)
    if len(old) != len(new):
        raise InputError(f"cannot move dims {old} of {a!r} to {new}. Give one destination for each.")
    moved = dict(zip(new, old))
    others = (dim for dim in range(a.ndim) if dim not in moved.values())
    return _transpose(a, [moved[dim] if dim in moved else next(others) for dim in range(a.ndim)])


def _reshape(a: DistArray, shape: Any) -> DistArray:
    call = PlacedOp(Op.RESHAPE, [a], {"shape": shape})
    return _view(call.result(lambda rank: call.inputs[0].local(rank).reshape(call.choice.outputs[0].local_shape(rank))))


def _broadcast_to(array: DistArray, shape: Any) -> DistArray:
    call = PlacedOp(Op.EXPAND, [array], {"shape": shape})
    (source,), (layout,) = call.inputs, call.choice.outputs
    return _view(call.result(lambda rank: np.broadcast_to(source.local(rank), layout.local_shape(rank))))


def _expand_dims(a: DistArray, axis: Any) -> Any:
    # An empty stand-in of the same ndim finds where numpy puts the new dims.
    marks = np.expand_dims(np.empty((0,) * a.ndim), axis).shape
    return get_item(a, tuple(None if mark else slice(None) for mark in marks))


def _squeeze(a: DistArray, axis: Any = None) -> Any:
    dims = [dim for dim in range(a.ndim) if a.shape[dim] == 1] if axis is None else _dims("squeeze", a, axis)
    if any(a.shape[dim] != 1 for dim in dims):
        raise InputError(f"cannot squeeze dim {quoted(axis)} of {a!r}. Name a dim of length 1.")
    return get_item(a, tuple(0 if dim in dims else slice(None) for dim in range(a.ndim)))


def _astype(x: DistArray, dtype: Any, copy: bool = True) -> Any:
    # Numpy's reading of `float` and `int` wins here; torch's names, such as `bf16`, are the fallback.
    target = as_dtype(np.dtype(dtype) if dtype in ("float", "int") or isinstance(dtype, type) else dtype)
    return PlacedOp(Op.TO, [x], {"dtype": target}).run(lambda shard: shard.astype(target, copy=False))


def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    operands = as_operands(list(arrays))
    dtype = np.result_type(*(operand.dtype for operand in operands))
    operands = [operand if operand.dtype == dtype else _astype(operand, dtype) for operand in operands]
    operands = [operand.ravel() for operand in operands] if axis is None else operands
    return PlacedOp(Op.CAT, operands, {"dim": axis or 0}).run(lambda *shards: np.concatenate(shards, axis))


def _full_like(a: DistArray, fill_value: Any, dtype: Any = None) -> DistArray:
    shards = {rank: np.empty_like(a.local(rank), dtype) for rank in a.mesh.members}
    result = DistArray(a.layout, shards, a.topology, a.torch)
    result.fill(fill_value)
    return result


def _truth(name: str) -> Callable[..., Any]:
    """`any` is a sum of booleans and `all` is a product."""
    reduce = reducing.accumulating(name)
    return lambda a, axis=None, *, keepdims=False: reduce(a, axis, bool, keepdims=keepdims)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return _pointwise(Op.CLAMP, np.clip, a, min if a_min is None else a_min, max if a_max is None else a_max)


def _round(a: DistArray, decimals: int = 0) -> Any:
    return _pointwise(Op.ROUND, lambda shard: np.round(shard, decimals), a)


def _copy(a: DistArray) -> DistArray:
    copy = a.detach()
    connect(Op.CLONE, [a], {}, [copy])
    return copy


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    np.matmul: _matmul,
    np.linalg.matmul: _matmul,
    np.dot: _dot,
    np.einsum: _einsum,
    np.where: lambda condition, x, y: _pointwise(Op.WHERE, np.where, condition, x, y),
    np.clip: _clip,
    np.round: _round,
    np.sum: reducing.accumulating(Op.SUM),
    np.prod: reducing.accumulating(Op.PROD),
    np.mean: reducing.accumulating(Op.MEAN),
    **dict.fromkeys((np.max, np.amax), reducing.extremum("max")),
    **dict.fromkeys((np.min, np.amin), reducing.extremum("min")),
    np.argmax: reducing.position_of("max"),
    np.argmin: reducing.position_of("min"),
    np.any: _truth(Op.SUM),
    np.all: _truth(Op.PROD),
    np.var: reducing.variance,
    np.std: reducing.standard_deviation,
    np.linalg.norm: reducing.norm,
    np.linalg.vector_norm: reducing.vector_norm,
    np.transpose: _transpose,
    np.matrix_transpose: lambda x: _swapaxes(x, -1, -2),
    np.swapaxes: _swapaxes,
    np.moveaxis: _moveaxis,
    np.reshape: _reshape,
    np.ravel: lambda a: _reshape(a, -1),
    np.broadcast_to: _broadcast_to,
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
    np.astype: _astype,
    np.concatenate: _concatenate,
    np.stack: lambda arrays, axis=0: _concatenate(
        [_expand_dims(array, axis) for array in as_operands(list(arrays))], axis
    ),
    np.take: take,
    np.copy: _copy,
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}
_UFUNC_REDUCTIONS: dict[object, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_signature = cache(inspect.signature)


def _call(implementation: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = {key: value for key, value in kwargs.items() if value is not None or key not in ("out", "dtype")}
    try:
        _signature(implementation).bind(*args, **given)
    except TypeError as error:
        taken = ", ".join(_signature(implementation).parameters)
        raise UnsupportedError(f"{name} on a DistArray takes only ({taken}): {error}.") from None
    return implementation(*args, **given)


def call_function(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A user's rule for the function, or else ours."""
    if function in STRATEGIES:
        return call_registered(function, args, kwargs)
    name = f"{getattr(function, '__module__', 'numpy')}.{function.__name__}"
    if function not in _FUNCTIONS:
        raise no_rule(name)
    return _call(_FUNCTIONS[function], name, args, kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if method == "reduce" and ufunc in _UFUNC_REDUCTIONS:
        return call_function(_UFUNC_REDUCTIONS[ufunc], inputs, {"axis": 0, **kwargs})
    if method != "__call__":
        bound = getattr(ufunc, method)
        if bound not in STRATEGIES:
            raise no_rule(f"numpy.{ufunc.__name__}.{method}")
        return call_registered(bound, inputs, kwargs)
    if ufunc in STRATEGIES or ufunc.signature is not None:
        return call_function(ufunc, inputs, kwargs)
    return _call(_elementwise, f"numpy.{ufunc.__name__}", (ufunc, inputs), kwargs)
