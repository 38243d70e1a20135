"""What an aten op's schema says about its arguments and results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_OVERWRITES_FIRST = frozenset(
    {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "_foreach_copy_", "_foreach_zero_"}
)


@dataclass(frozen=True)
class OpFacts:
    """One overload, such as `aten.add_.Tensor`, whose `family` is `add_`."""

    name: str
    namespace: str
    family: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    written: frozenset[str]
    """The parameters that it changes."""
    unread: frozenset[str]
    """The parameters whose values it ignores."""
    returns_argument: bool
    is_view: bool
    reshapes_in_place: bool
    is_pointwise: bool
    is_seeded: bool
    is_uninitialised: bool

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The given arguments by parameter name."""
        return dict(zip(self.parameters, args), **kwargs)

    def is_random(self, arguments: dict[str, Any]) -> bool:
        """Whether this call draws random numbers. Attention does only with dropout."""
        return self.is_seeded and arguments.get("dropout_p", self.defaults.get("dropout_p", 1)) != 0

    def outputs(self, arguments: dict[str, Any], result: object) -> list[Any]:
        """What a call produced: the arguments that it changed, then its results, with lists flattened."""
        changed = [arguments[name] for name in self.parameters if name in self.written and name in arguments]
        return list(leaves(changed if self.returns_argument else [changed, result]))


def leaves(value: object) -> Iterator[Any]:
    """The items of nested lists and tuples."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def cache_by_identity(function: Callable[[Any], _Result]) -> Callable[[Any], _Result]:
    """Cache a function of an op by the op's id, since its own hash is a slow call of Python's."""
    known: dict[int, tuple[_Result, Any]] = {}

    @wraps(function)
    def cached(op: Any) -> _Result:
        return (known.get(id(op)) or known.setdefault(id(op), (function(op), op)))[0]

    return cached


@cache_by_identity
def facts_of(op: Any) -> OpFacts:
    """The facts of an op overload."""
    schema, family = op._schema, op.overloadpacket.__name__
    parameters = tuple(argument.name for argument in schema.arguments)
    written = {argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write}
    unread = {argument.name for argument in schema.arguments if argument.is_out}
    if family in _OVERWRITES_FIRST or family.endswith("_like") or family.startswith("new_"):
        unread.update(parameters[:1])
    aliases = [result.alias_info for result in schema.returns]
    return OpFacts(
        name=str(op),
        namespace=op.namespace,
        family=family,
        parameters=parameters,
        defaults={
            argument.name: argument.default_value for argument in schema.arguments if argument.has_default_value()
        },
        written=frozenset(written),
        unread=frozenset(unread),
        returns_argument=all(alias and alias.is_write for alias in aliases),
        is_view=any(alias and not alias.is_write for alias in aliases),
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        is_pointwise=torch.Tag.pointwise in op.tags or family.startswith(("_foreach_", "_fused_")),
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags,
        is_uninitialised=family in _UNINITIALISED,
    )


def find_op(name: str) -> Any | None:
    """The overload that prints as `name`, or None if this process has not registered it."""
    namespace, family, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), family, None), overload, None)
