"""On the path of every Python that a run starts, so that its children send nothing out either.

That Python may be another installation, without refshard, so this loads the guard from its file.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, folders: "list[str]") -> object:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)
    vars(_load("outgoing", [os.path.dirname(_here)]))["refuse_uploads"]()
    # The next one on the path, which this file hides.
    _load("sitecustomize", sys.path[sys.path.index(_here) + 1 :])
