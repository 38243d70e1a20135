"""On the path of every Python that a rank starts, which gets the stand-in once it imports torch."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


class _AtFirstImport:
    def __init__(self, gpus: int) -> None:
        self._gpus = gpus

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in ("torch", "apex", "flash_attn"):
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        if name != "torch":
            self._install()
            return importlib.util.find_spec(name)
        # A mere search for torch gets a spec too, so ours stays until one of them is loaded.
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # type: ignore[arg-type]
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                sys.meta_path.remove(self)  # type: ignore[arg-type]
                load(module)
                self._install()

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec

    def _install(self) -> None:
        importlib.import_module("refshard_sim.standin").install(self._gpus)


if __name__ == "sitecustomize":
    _gpus, _, _prefix = os.environ.get("REFSHARD_STAND_IN", "").partition(" ")
    if _prefix == sys.prefix:  # Another installation may have no refshard.
        sys.meta_path.insert(0, _AtFirstImport(int(_gpus)))  # type: ignore[arg-type]
    # The next one on the path, which this file hides.
    _spec = importlib.machinery.PathFinder.find_spec(
        __name__, sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    )
    if _spec and _spec.loader:
        _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
