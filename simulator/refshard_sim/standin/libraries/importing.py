"""Providing packages that need a GPU to install, and changing others as they are imported."""

import importlib
import importlib.metadata
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from refshard_sim.standin.missing import is_left_out, no_stand_in

Modules: TypeAlias = Mapping[str, Mapping[str, object]]
"""From a module's name to what is in it. The packages above it come with it."""
Hooks: TypeAlias = Mapping[str, Callable[[Any], None]]
"""From a module's name to what is called with it once it has been imported."""


class Finder:
    """An importer for the front of `sys.meta_path`. A provided package takes the place of an installed one."""

    def __init__(self, modules: Modules, versions: Mapping[str, str], hooks: Hooks) -> None:
        self._modules, self._versions, self._hooks = modules, versions, hooks

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._hooks.keys() & sys.modules.keys():
            self._hooks[name](sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._provides(name) and not _is_beside_the_script(name.partition(".")[0]):
            return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]
        if name not in self._hooks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _HookedLoader(spec.loader, self._hooks[name])  # type: ignore[assignment]
        return spec

    def _provides(self, name: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for module in self._modules)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def submodule(name: str) -> ModuleType:
            dotted = f"{module.__name__}.{name}"
            if not (self._provides(dotted) or is_left_out(dotted)):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return importlib.import_module(dotted)

        vars(module).update(self._modules.get(module.__name__, {}), __getattr__=submodule)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Libraries also ask a package's metadata whether it is there, and in which version."""
        wanted = re.sub(r"[-.]", "_", getattr(context, "name", None) or "").lower()
        if getattr(context, "path", sys.path) is sys.path:
            yield from (_Distribution(*package) for package in self._versions.items() if wanted in ("", package[0]))


def _is_beside_the_script(package: str) -> bool:
    """Whether the script has its own module of this name. A folder with no `__init__.py` is only a checkout."""
    spec = PathFinder.find_spec(package, sys.path[:1])
    return bool(spec and spec.origin)


class _HookedLoader:
    def __init__(self, loader: Any, hook: Callable[[Any], None]) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._hook(module)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: str, version: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        self._files = {"METADATA": metadata, "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def lacking(library: str, *names: str) -> dict[str, object]:
    """Entries for what a library has and we don't. Each can be imported and subclassed, and is refused when called."""

    def refuse(cls: Any, /, *_: object, **__: object) -> Any:
        raise no_stand_in(f"{library}'s {cls.__name__}")

    return {name: type(name, (), {"__new__": refuse, "apply": classmethod(refuse)}) for name in names}
