"""Which reduction a collective was asked for.

A kernel gets it as an object that shows no PREMUL_SUM's factor, and in older releases of torch nothing at all. So each
request is noted on its way to the kernel.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp
from torch.distributed import distributed_c10d as c10d

from refshard_sim.standin.patching import Table, register_kernel

_FUNCTIONAL_OPS = (
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
)


class NamedReduceOp(NamedTuple):
    """A `ReduceOp`, by name. Torch's C++ asks only for sums, which is why that is the default."""

    name: str = "SUM"
    factor: Any = 1.0


class _Noted(threading.local):
    reduction = NamedReduceOp()


_NOTED = _Noted()


def take_reduction(opaque: Any) -> NamedReduceOp:
    """The reduction of the collective that this thread is dispatching. Call it once for each."""
    noted, _NOTED.reduction = _NOTED.reduction, NamedReduceOp()
    return noted._replace(name=ReduceOp.RedOpType(opaque.op()).name) if hasattr(opaque, "op") else noted


class _NotingAttribute:
    """The `reduceOp` of a collective's options."""

    def __init__(self, options: type[Any]) -> None:
        self._original = options.reduceOp

    def __get__(self, options: object, owner: type | None = None) -> Any:
        return self._original.__get__(options, owner)

    def __set__(self, options: object, reduce_op: Any) -> None:
        self._original.__set__(options, reduce_op)
        stored = self.__get__(options)
        _NOTED.reduction = NamedReduceOp(stored.op.name, stored.__getstate__()[1])


def _note_functional(op: Any, proceed: Any, tensors: Any, name: str, *args: Any) -> Any:
    _NOTED.reduction = NamedReduceOp(name.upper())
    return proceed(tensors, name, *args)


def note_functional_reductions() -> None:
    """The functional collectives fill in their options in C++."""
    if torch.__version__ < "2.11":
        for name in _FUNCTIONAL_OPS:
            register_kernel(f"_c10d_functional::{name}", _note_functional, "BackendSelect")


TABLE: Table = {
    f"torch.distributed.distributed_c10d.{name}.reduceOp": _NotingAttribute(getattr(c10d, name))
    for name in ("AllreduceOptions", "AllreduceCoalescedOptions", "ReduceOptions", "ReduceScatterOptions")
}
