"""Other libraries' GPU kernels, each written from its documented meaning in plain torch."""

from refshard_sim.standin.libraries import (
    apex_layers,
    apex_optimizers,
    deepspeed,
    flash_attention,
    flash_layers,
    triton,
)
from refshard_sim.standin.libraries.importing import Finder

_MODULES = {**apex_optimizers.MODULES, **apex_layers.MODULES, **flash_attention.MODULES, **flash_layers.MODULES}
_VERSIONS = {"apex": "0.1", "flash_attn": flash_attention.VERSION}


def stand_in_for_libraries() -> None:
    """Nothing is imported until the script imports it."""
    Finder(_MODULES, _VERSIONS, {**deepspeed.HOOKS, **triton.HOOKS, **apex_layers.HOOKS}).install()
