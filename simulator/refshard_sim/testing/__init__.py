"""Testing your own sharded code on local ranks. notes/guides/testing.md is the manual."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refshard_sim.testing.conforms import assert_conforms as assert_conforms
    from refshard_sim.testing.dense import assert_matches_dense as assert_matches_dense
    from refshard_sim.testing.ranked import ranks as ranks
    from refshard_sim.testing.rules import check_rule as check_rule
    from refshard_sim.testing.training import assert_trains_alike as assert_trains_alike

# Loaded on first use: pytest imports this package for its plugin, in runs that have no use for torch.
_MODULES = {
    "assert_conforms": "conforms",
    "assert_matches_dense": "dense",
    "assert_trains_alike": "training",
    "check_rule": "rules",
    "ranks": "ranked",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
