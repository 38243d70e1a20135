"""Sending a call to another process.

dill sends closures and the functions of `__main__` by value, and everything else by name. A name is of no use if its
module is not on the import path, as with test modules under `--import-mode=importlib`, so the modules' files go too.
"""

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


class _Pickler(dill.Pickler):
    """Notes the modules that a pickle needs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL, recurse=True)
        self._modules: set[str] = set()
        self._attributes: set[str] = set()

    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.FunctionType | type):
            self._modules.add(value.__module__)
        elif isinstance(value, types.ModuleType):
            self._modules.add(value.__name__)
        elif isinstance(value, types.CodeType):
            self._attributes.update(value.co_names)
        return NotImplemented

    def module_files(self) -> dict[str, str | None]:
        """Each needed module's file. Code that says `a.b.f()` needs `a.b`, though it holds only `a`."""
        names = sorted(name for name in self._modules - {"__main__"} if name in sys.modules)
        for name in names:
            names.extend(child for word in self._attributes if (child := f"{name}.{word}") in sys.modules)
        return {name: getattr(sys.modules[name], "__file__", None) for name in names}


def pack_call(function: Callable[..., object], arguments: tuple[object, ...]) -> bytes:
    """The call as bytes, with the import path and the working directory that it expects."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((function, arguments))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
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
        import_from(name, file)
    function, arguments = dill.loads(call)
    return function, arguments


def import_from(name: str, file: str | None) -> types.ModuleType:
    """The module `name`, loaded from `file` if an ordinary import finds none, or finds another."""
    if name not in sys.modules and _is_on_path(name, file):
        return importlib.import_module(name)
    if file is None or _same_file(getattr(sys.modules.get(name), "__file__", None), file):
        return sys.modules.setdefault(name, types.ModuleType(name))
    import_parents(name)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_parents(name: str) -> None:
    """Import the packages above module `name`, with empty stand-ins for those that are not on the path."""
    parent = name.rpartition(".")[0]
    if parent:
        import_parents(parent)
        import_from(parent, None)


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
        return bytes(dill.dumps(value, recurse=True))


def unpack_value(packed: bytes) -> Any:
    """The inverse of `pack_value`."""
    return dill.loads(packed)
