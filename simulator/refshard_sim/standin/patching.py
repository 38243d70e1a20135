"""Putting a table's entries in the place of torch's own."""

import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from refshard_sim.standin.replacements import note_lacking

Table: TypeAlias = Mapping[str, object]
"""From a dotted name to what stands in for it: a value that takes its place, or a `Wrap`, `Getter` or `Constructor`."""

_CAN_BE_SUBCLASSED = 1 << 10


@dataclass(frozen=True)
class Wrap:
    """Calls go to `wrapper`, which gets torch's own function first."""

    wrapper: Callable[..., Any]

    def around(self, original: Any) -> Any:
        if isinstance(original, types.BuiltinFunctionType | types.MethodDescriptorType):
            return _WrappedBuiltin(original, self.wrapper)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        return replacement


@dataclass(frozen=True)
class Getter:
    """Reading the attribute gives `read(instance, torch's own value)`."""

    read: Callable[[Any, Any], Any]

    def around(self, original: Any) -> Any:
        return _WrappedAttribute(original, self.read)


@dataclass(frozen=True)
class Constructor:
    """Calling the class goes to `make`, which gets torch's own class first. `isinstance` also asks `includes`."""

    make: Callable[..., Any]
    includes: Callable[[object], bool] = lambda _: False

    def around(self, original: Any) -> Any:
        make, includes = self.make, self.includes

        class Forwarding(type(original) if original.__flags__ & _CAN_BE_SUBCLASSED else type):  # type: ignore[misc]
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                return make(original, *args, **kwargs) if cls is replacement else super().__call__(*args, **kwargs)

            def __instancecheck__(cls, instance: object) -> bool:
                if cls is replacement:
                    return isinstance(instance, original) or includes(instance)
                return type.__instancecheck__(cls, instance)

            def __getattr__(cls, name: str) -> Any:
                return getattr(original, name)

            def __eq__(cls, other: object) -> bool:
                return other is cls or (cls is replacement and other is original)

            def __hash__(cls) -> int:
                return hash(original)

        bases = (original,) if original.__flags__ & _CAN_BE_SUBCLASSED else ()
        replacement = Forwarding(original.__name__, bases, {"__module__": original.__module__.removesuffix("._C")})
        return replacement


class _WrappedBuiltin:
    """Equal to the builtin that it wraps, since torch and tensor subclasses keep tables with builtins as keys."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._wrapper = original, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_bound = instance is not None and isinstance(self._original, types.MethodDescriptorType)
        return types.MethodType(self, instance) if is_bound else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._original, types.MethodDescriptorType):
            return getattr, (torch.Tensor, self._original.__name__)
        return pkgutil.resolve_name, (f"{self.__module__}:{self._original.__name__}",)


class _WrappedAttribute:
    def __init__(self, original: Any, read: Callable[[Any, Any], Any]) -> None:
        self._original, self._read = original, read

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # The class gives torch's own descriptor, which is what `__torch_function__` handlers expect to be passed.
        return self._original if instance is None else self._read(instance, self._original.__get__(instance))


def apply(table: Table) -> list[str]:
    """Install a table. Returns the names that were left out, since this release has nothing there to wrap."""
    lacking = []
    for dotted, entry in table.items():
        path, _, name = dotted.rpartition(".")
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            lacking.append(dotted)
            continue
        original = inspect.getattr_static(owner, name, None)
        if isinstance(entry, Wrap | Getter | Constructor):
            if original is None:
                lacking.append(dotted)
                continue
            entry = entry.around(original)
            _keep_scriptable(original, entry)
        setattr(owner, name, entry)
        # `torch.cuda.memory_allocated` is also `torch.cuda.memory.memory_allocated`.
        if isinstance(original, types.FunctionType | type):
            home = sys.modules.get(original.__module__)
            if home not in (None, torch._C) and vars(home).get(name) is original:
                setattr(home, name, entry)
    return lacking


def _keep_scriptable(original: object, replacement: object) -> None:
    if op := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, op)


_libraries: dict[str, Any] = {}


def register_kernel(op_name: str, kernel: Callable[..., Any], dispatch_key: str) -> None:
    """Run `kernel(op, proceed, *args, **kwargs)` for an op such as `aten::normal_`, if this release of torch has it.

    `proceed` carries on to the kernel that would have run. Unlike a mode, this holds on every thread, and for calls
    made from C++.
    """
    namespace, _, overload_name = op_name.partition("::")
    packet, _, overload = overload_name.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
    if op is None:
        note_lacking([op_name])
        return
    key = getattr(torch._C.DispatchKey, dispatch_key)
    later_keys = torch._C._dispatch_keyset_full_after(key)

    def dispatch(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(op, functools.partial(op.redispatch, keys & later_keys), *args, **kwargs)

    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _libraries[namespace].impl(op, dispatch, dispatch_key, with_keyset=True)


def constant(value: object) -> Callable[..., Any]:
    """A table's entry for a function that always gives `value`."""
    return lambda *_, **__: value


def under(prefix: str, entries: Table) -> Table:
    """A table whose names all lie in one module or class."""
    return {f"{prefix}.{name}": entry for name, entry in entries.items()}


def is_called_from(packages: tuple[str, ...], depth: int) -> bool:
    """Whether the frame `depth` levels above the caller is in a module whose name starts with one of `packages`."""
    return str(sys._getframe(depth + 1).f_globals.get("__name__")).startswith(packages)


do_nothing = constant(None)
