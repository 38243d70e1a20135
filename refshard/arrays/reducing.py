"""Reductions of a `DistArray`, right on uneven and empty shards."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refshard.arrays.dispatch import PlacedOp
from refshard.arrays.dist_array import DistArray
from refshard.cases.op_names import Op
from refshard.dtypes import DTYPES, Array, DType, accumulator, as_dtype, is_integral
from refshard.errors import UnsupportedError
from refshard.execution.steps import run_steps
from refshard.ops.rules.reductions import reduced_dims
from refshard.text import quoted


def _start(op: str, array: DistArray, axis: Any, keepdims: bool, **more: Any) -> tuple[PlacedOp, tuple[int, ...]]:
    call = PlacedOp(op, [array], {"dim": axis, "keepdim": keepdims, **more})
    return call, reduced_dims(call.choice.op_schema)


def accumulating(name: str) -> Callable[..., Any]:
    """`sum`, `prod` or `mean`. Narrow floats accumulate in float32 on each rank."""

    def reduce(a: DistArray, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        array = a if dtype is None else a.astype(as_dtype(np.dtype(dtype)))
        call, dims = _start(name, array, axis, keepdims)
        wide = accumulator(array.dtype)

        def kernel(shard: Array) -> Any:
            result = getattr(np, name)(shard.astype(wide, copy=False), dims, dtype and wide, keepdims=keepdims)
            return result if wide == array.dtype else result.astype(array.dtype)

        return call.run(kernel)

    return reduce


def _local_extremum(name: str, shard: Array, dims: tuple[int, ...], keepdims: bool) -> Any:
    """An empty shard gives the value that loses to every other."""
    return getattr(np, name)(shard, dims, keepdims=keepdims, initial=_bounds(shard.dtype)[name == "min"])


def _bounds(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind == "c":
        raise UnsupportedError(f"{dtype} has no order, so torch has no max or min of it. Take abs() first.")
    if is_integral(dtype):
        return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if np.isinf(np.float32(np.inf).astype(dtype)):
        return -np.inf, np.inf
    import ml_dtypes

    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return limits.min, limits.max


def extremum(name: str) -> Callable[..., Any]:
    """`max` or `min`."""

    def reduce(a: DistArray, axis: Any = None, *, keepdims: bool = False) -> Any:
        call, dims = _start(f"a{name}", a, axis, keepdims)
        return call.run(lambda shard: _local_extremum(name, shard, dims, keepdims))

    return reduce


def position_of(name: str) -> Callable[..., Any]:
    """`argmax` or `argmin`: all-reduce the peak, then the least global position that holds it."""

    def find(a: DistArray, axis: int | None = None, *, keepdims: bool = False) -> DistArray:
        call, dims = _start(f"arg{name}", a, axis, keepdims)
        (array,), (reduce_peaks, reduce_positions) = call.inputs, call.inner_plans
        peaks = {rank: np.asarray(_local_extremum(name, array.local(rank), dims, keepdims)) for rank in call.ranks}
        positions = {}
        for rank, peak in run_steps(reduce_peaks.steps, peaks).items():
            shard, grid = array.local(rank), np.ix_(*array.layout.indices(rank))
            flat: Any = 0
            for dim in dims:
                flat = flat * array.shape[dim] + grid[dim]
            # A NaN is the peak wherever there is one, and equals nothing.
            found = (shard == (peak if keepdims else np.expand_dims(peak, dims))) | (shard != shard)
            held = np.where(found, flat, array.size).astype(np.int64)
            positions[rank] = np.asarray(_local_extremum("min", held, dims, keepdims))
        return call.result(run_steps(reduce_positions.steps, positions).__getitem__)

    return find


def vector_norm(x: DistArray, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> DistArray:
    """Each rank sums its powers, one all-reduce adds them up, and then comes the root."""
    if not isinstance(ord, int | float | np.number):
        raise UnsupportedError(f"the order of a vector norm is a number, not {quoted(ord)}. Try 1, 2 or np.inf.")
    call, dims = _start(Op.NORM, x, axis, keepdims, ord=ord)
    (array,), (all_reduce,) = call.inputs, call.inner_plans

    def powers(shard: Array) -> Array:
        sizes = np.abs(shard if shard.dtype.kind == "c" else shard.astype(all_reduce.dtype))
        if math.isinf(ord):
            return np.asarray(
                (np.max if ord > 0 else np.min)(sizes, dims, keepdims=keepdims, initial=0 if ord > 0 else np.inf)
            )
        return np.asarray(np.sum(sizes != 0 if ord == 0 else sizes**ord, dims, all_reduce.dtype, keepdims=keepdims))

    totals = run_steps(all_reduce.steps, {rank: powers(array.local(rank)) for rank in call.ranks})
    root = 1 if ord == 0 or math.isinf(ord) else 1 / ord
    dtype = array.dtype if accumulator(array.dtype) != array.dtype else all_reduce.dtype
    return call.result(lambda rank: (totals[rank] ** root).astype(dtype))


def norm(x: DistArray, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """Numpy's `linalg.norm`, less the matrix norms that need singular values."""
    dims = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    if ord is None or (ord == "fro" and len(dims) == 2):
        return vector_norm(x, axis=dims, keepdims=keepdims)
    if len(dims) == 1:
        return vector_norm(x, axis=dims, keepdims=keepdims, ord=ord)
    if len(dims) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise UnsupportedError(
            f"the norm of order {quoted(ord)} over {len(dims)} dims of {x!r} has no sharding rule. Use "
            "np.linalg.vector_norm, or a matrix norm of order 'fro', 1 or inf."
        )
    sums = vector_norm(x, axis=dims[math.isinf(ord)], keepdims=True, ord=1)
    reduce = extremum("min") if ord < 0 else extremum("max") if x.size else accumulating(Op.SUM)
    return reduce(sums, dims, keepdims=keepdims)


def variance(a: DistArray, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    """Two sums, so that uneven shards need no gathering."""
    wide = a.astype(DTYPES["float64"] if is_integral(a.dtype) else accumulator(a.dtype))
    total = wide.sum(axis, keepdims=True)
    count = a.size // max(total.size, 1)
    result = (abs(wide - total / count) ** 2).sum(axis, keepdims=keepdims) / max(count - ddof, 0)
    return result if accumulator(a.dtype) == a.dtype else result.astype(a.dtype)


def standard_deviation(a: DistArray, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    """As in torch, its gradient is 0 where it is 0, and not the infinite slope of the root."""
    return PlacedOp("sqrt", [variance(a, axis, ddof=ddof, keepdims=keepdims)], like=Op.STD).run(np.sqrt)


def softmax(array: DistArray, axis: int = -1) -> Any:
    dtype = DTYPES["float64"] if is_integral(array.dtype) else array.dtype

    def kernel(shard: Array) -> Any:
        wide = shard.astype(accumulator(dtype))
        powers = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
        return (powers / powers.sum(axis, keepdims=True)).astype(dtype)

    return PlacedOp(Op.SOFTMAX, [array], {"dim": axis}).run(kernel)
