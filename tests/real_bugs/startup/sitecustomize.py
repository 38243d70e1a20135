"""Makes the modules that ABSENT_MODULES lists look as if they were not installed, in every process of a run."""

import os
import typing
from importlib.machinery import ModuleSpec, PathFinder

_ABSENT = os.environ["ABSENT_MODULES"].split()
# PyPI's torchvision has ops for a CUDA build of torch, and beside a CPU build these fail. No driver needs the ops.
_EMPTY = ("torchvision._meta_registrations", "torchvision._autograd_registrations")
_find_spec, _find_distributions = PathFinder.find_spec, PathFinder.find_distributions


def find_spec(name, path=None, target=None):
    if name in _EMPTY:
        return ModuleSpec(name, None, is_package=True)
    return None if name in _ABSENT else _find_spec(name, path, target)


def find_distributions(*context):
    return () if context and context[0].name in _ABSENT else _find_distributions(*context)


PathFinder.find_spec, PathFinder.find_distributions = staticmethod(find_spec), staticmethod(find_distributions)
# Late releases of Megatron-Core declare Python 3.12, for the sake of this decorator.
vars(typing).setdefault("override", lambda method: method)
