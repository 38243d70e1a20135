"""Giving the ranks the custom ops and sharding rules that a user has registered in this process."""

import dataclasses
import functools
import operator
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

_REGISTERED_FUNCTIONS = ("_abstract_fn", "_setup_context_fn", "_backward_fn")

Registration = tuple[str, Any, Any]
"""One entry of DTensor's sharding propagator: the table's name, the op and the value."""


def reduce_op(op: Any) -> Any:
    """How to pickle an op, its packet of overloads, or a `custom_op`, none of which torch can pickle."""
    if isinstance(op, CustomOpDef):
        functions = {name: getattr(op, name) for name in _REGISTERED_FUNCTIONS}
        return _custom_op, (op._namespace, op._name, op._schema, op._init_fn), functions
    if isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        definition = OPDEFS.get(getattr(op, "overloadpacket", op)._qualified_op_name)
        return _find_op, (str(op), None if definition is None or _is_torchs(definition._init_fn) else definition)
    return NotImplemented


def _custom_op(namespace: str, name: str, schema: str, kernel: Any) -> Any:
    """The op that importing its module has defined, or else a new one."""
    defined = OPDEFS.get(f"{namespace}::{name}")
    if defined is None or getattr(defined._init_fn, "__code__", None) != getattr(kernel, "__code__", None):
        defined = CustomOpDef(namespace, name, schema, kernel)
        defined.register_kernel(None)(kernel)
    return defined


def _find_op(name: str, definition: object) -> Any:
    """The op of this name. `definition` is passed only so that it is unpickled first."""
    return operator.attrgetter(name)(torch.ops)


class OpLog(TorchDispatchMode):
    """While entered, `ops` gains each op that runs on plain tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: dict[Any, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops[func] = None
        return func(*args, **(kwargs or {}))


def _is_torchs(value: object, depth: int = 4) -> bool:
    """Whether `value` holds no function of a user's. Torch wraps those in partials, closures and records."""
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args]
    elif isinstance(value, types.FunctionType):
        if not (value.__module__ or "").startswith("torch."):
            return False
        parts = [cell.cell_contents for cell in value.__closure__ or ()]
    else:
        parts = list(vars(value).values()) if dataclasses.is_dataclass(value) else []
    return not depth or all(_is_torchs(part, depth - 1) for part in parts)


def _tables() -> dict[str, dict[Any, Any]]:
    propagator = DTensor._op_dispatcher.sharding_propagator
    return {
        name: table for name, table in vars(propagator).items() if name.startswith("op_") and isinstance(table, dict)
    }


def users_rules(ops: Iterable[Any]) -> list[Registration]:
    """The sharding rules that torch did not register itself for these ops, with their schema info."""
    found: list[Registration] = []
    for op in ops:
        entries = [(name, op, table[op]) for name, table in _tables().items() if op in table]
        if not all(_is_torchs(value) for _, _, value in entries):
            found += [entry for entry in entries if "schema_info" in entry[0] or not _is_torchs(entry[2])]
    return found


def register(rules: Iterable[Registration]) -> None:
    """On a rank, enter the rules that `users_rules` found."""
    for name, op, value in rules:
        _tables()[name][op] = value
