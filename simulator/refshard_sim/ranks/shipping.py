"""Sending a call to another process.

dill sends closures and the functions of `__main__` by value, and everything else by name. A name is of no use if its
module is not on the import path, as with test modules under `--import-mode=importlib`, so the modules' files go too.
"""

import dis
import functools
import importlib
import importlib.util
import io
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import dill

from refshard.errors import InputError

# What pytest and Hypothesis hang on a test. It is of no use to a rank, and seldom picklable.
_RUNNER_ATTRIBUTES = ("pytestmark", "hypothesis", "_hypothesis")


class _Pickler(dill.Pickler):
    """Notes the modules that a pickle needs."""

    def __init__(self, file: io.BytesIO, share_globals: bool) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL, recurse=False)
        self._copies: dict[types.FunctionType, types.FunctionType] = {}
        self._share_globals = share_globals
        self._modules: set[str] = set()
        self._attributes: set[str] = set()

    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.FunctionType | type):
            self._modules.add(value.__module__)
            if isinstance(value, types.FunctionType) and not _has_a_name(value):
                return self._reduce_function(value)
        elif isinstance(value, types.ModuleType) and _is_importable(value):
            self._modules.add(value.__name__)
            # dill would send a copy of the contents of any module that is not installed.
            return importlib.import_module, (value.__name__,)
        elif isinstance(value, types.CodeType):
            self._attributes.update(value.co_names)
        elif type(value).__module__ in ("torch._ops", "torch._library.custom_ops"):
            from refshard_sim.bridge.custom_ops import reduce_op

            return reduce_op(value)
        return NotImplemented

    def _reduce_function(self, function: types.FunctionType) -> object:
        """Have dill send a copy with the right globals. Its own search for them never ends on mutual recursion."""
        if function not in self._copies:
            copy = _portable_copy(function, self._share_globals)
            self._copies[function] = self._copies[copy] = copy
        return NotImplemented if self._copies[function] is function else (_same, (self._copies[function],))

    def module_files(self) -> dict[str, str | None]:
        """Each needed module's file. Code that says `a.b.f()` needs `a.b`, though it holds only `a`."""
        names = sorted(name for name in self._modules - {"__main__"} if name in sys.modules)
        for name in names:
            names.extend(child for word in self._attributes if (child := f"{name}.{word}") in sys.modules)
        return {name: getattr(sys.modules[name], "__file__", None) for name in names}


def _is_importable(module: types.ModuleType) -> bool:
    return module.__name__ != "__main__" and sys.modules.get(module.__name__) is module


def _has_a_name(function: types.FunctionType) -> bool:
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function and function.__module__ != "__main__"


def _same(value: object) -> object:
    return value


def _portable_copy(function: types.FunctionType, share_globals: bool) -> types.FunctionType:
    """The function with only the globals that it uses, unless it can share its module's."""
    names = function.__globals__
    module = sys.modules.get(names.get("__name__", ""))
    is_shared = share_globals and module is not None and vars(module) is names and _is_importable(module)
    if not is_shared:
        names = {name: names[name] for name in _global_names(function.__code__) if name in names}
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    for name in ("__qualname__", "__doc__", "__kwdefaults__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    # dill sends globals by name only if they are those of the function's own module.
    copy.__module__ = names["__name__"] if is_shared else function.__module__
    vars(copy).update(
        {name: value for name, value in vars(function).items() if not name.startswith(_RUNNER_ATTRIBUTES)}
    )
    return copy


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    own = frozenset(
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    )
    return own.union(*(_global_names(const) for const in code.co_consts if isinstance(const, types.CodeType)))


def pack_call(function: Callable[..., object], arguments: tuple[object, ...], share_globals: bool = False) -> bytes:
    """The call as bytes, with the import path and the working directory that it expects.

    A function that is sent by value takes copies of the globals that it uses. With `share_globals` it uses those of
    its module, as imported at the other end.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, share_globals)
    try:
        pickler.dump((function, arguments))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot send {getattr(function, '__name__', 'the function')} to the ranks: {error}. A function, its "
            "arguments and what it closes over must be picklable. Create that object inside the function."
        ) from error
    return pickle.dumps((sys.path, os.getcwd(), pickler.module_files(), file.getvalue()))


def unpack_call(packed: bytes) -> tuple[Callable[..., object], tuple[object, ...]]:
    """The function and its arguments, in a process made ready for them."""
    sys.path[:], directory, module_files, call = pickle.loads(packed)
    os.chdir(directory)
    for name, file in module_files.items():
        _import_from(name, file)
    function, arguments = dill.loads(call)
    return function, arguments


def _import_from(name: str, file: str | None) -> types.ModuleType:
    """The module `name`, loaded from `file` if an ordinary import finds none, or finds another."""
    if name not in sys.modules:
        _import_parent(name)
    if name not in sys.modules and _is_on_path(name, file):
        return importlib.import_module(name)
    if file is None or _same_file(getattr(sys.modules.get(name), "__file__", None), file):
        if name not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = []
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_parent(name: str) -> None:
    """Import the package above module `name`, or make an empty stand-in if it is not on the path."""
    if parent := name.rpartition(".")[0]:
        _import_from(parent, None)


def _is_on_path(name: str, file: str | None) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and (file is None or _same_file(spec.origin, file))


def _same_file(found: str | None, wanted: str) -> bool:
    return found == wanted or (found is not None and os.path.realpath(found) == os.path.realpath(wanted))


def pack_value(value: object) -> bytes:
    """A result as bytes. The standard pickler is tried first, being some thirty times faster than dill's."""
    try:
        return pickle.dumps(value, protocol=pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        file = io.BytesIO()
        _Pickler(file, share_globals=False).dump(value)
        return file.getvalue()


def unpack_value(packed: bytes) -> Any:
    """The inverse of `pack_value`."""
    return dill.loads(packed)
