"""Other libraries' GPU kernels, each written from its documented meaning in plain torch."""

import sys
from typing import Any

from refshard_sim.standin.libraries import (
    apex_layers,
    apex_optimizers,
    deepspeed,
    flash_attention,
    flash_layers,
    triton,
)
from refshard_sim.standin.libraries.importing import Finder
from refshard_sim.standin.patching import Wrap, apply, is_called_from

_MODULES = {**apex_optimizers.MODULES, **apex_layers.MODULES, **flash_attention.MODULES, **flash_layers.MODULES}
_VERSIONS = {"apex": "0.1", "flash_attn": flash_attention.VERSION}


def stand_in_for_libraries() -> None:
    """Nothing is imported until the script imports it."""
    Finder(_MODULES, _VERSIONS, {**deepspeed.HOOKS, **triton.HOOKS, **apex_layers.HOOKS}).install()
    apply({"multiprocessing.spawn.get_preparation_data": Wrap(_prepare_child)})


class _InstalledOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return stand_in_for_libraries, ()


def _prepare_child(original: Any, name: str) -> Any:
    """A spawned process, such as a DataLoader's worker on a Mac, runs the script's imports again."""
    is_needed = sys.modules.keys() & _VERSIONS.keys() and is_called_from(("multiprocessing.",), depth=2)
    return original(name) | ({"libraries": _InstalledOnArrival()} if is_needed else {})
