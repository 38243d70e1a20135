"""Makes the modules that ABSENT_MODULES lists look as if they were not installed, in every process of a run."""

import os
from importlib.machinery import PathFinder

_ABSENT = os.environ["ABSENT_MODULES"].split()
_find_spec = PathFinder.find_spec
PathFinder.find_spec = staticmethod(
    lambda name, path=None, target=None: None if name in _ABSENT else _find_spec(name, path, target)
)
