"""The tables of what maps to what, and when each takes effect."""

import torch
import torch._dynamo  # It takes torch's own functions as it loads, and refuses ours.

from refshard_sim.standin import (
    autocast,
    backward,
    collectives,
    generators,
    kernels,
    messages,
    process_groups,
    reductions,
    runtime,
    streams,
    tensors,
)
from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.libraries import stand_in_for_libraries
from refshard_sim.standin.locations import locate_existing_tensors
from refshard_sim.standin.mode import follow_locations
from refshard_sim.standin.patching import apply
from refshard_sim.standin.replacements import note_lacking

# The ways in which a script can ask for a GPU.
_AT_ONCE = (
    runtime.TABLE,
    streams.TABLE,
    tensors.TABLE,
    generators.TABLE,
    autocast.TABLE,
    process_groups.TABLE,
    messages.TABLE,
)
# What would slow or change a script that never does.
_ON_FIRST_USE = (
    runtime.TABLE_ON_FIRST_USE,
    tensors.TABLE_ON_FIRST_USE,
    backward.TABLE,
    kernels.TABLE,
    process_groups.TABLE_ON_FIRST_USE,
    reductions.TABLE,
)


def install_tables() -> None:
    """Open the ways to a GPU, and leave the rest for when one is taken."""
    for table in _AT_ONCE:
        note_lacking(apply(table))
    stand_in_for_libraries()
    GPUS.on_first_use.append(_start)


def _start() -> None:
    locate_existing_tensors()
    for table in _ON_FIRST_USE:
        note_lacking(apply(table))
    generators.draw_from_gpu_generators()
    collectives.stand_in_for_nccl()
    reductions.note_functional_reductions()
    autocast.cast_as_cuda_does()
    kernels.use_cuda_ops()
    torch.compiler.set_stance("force_eager")  # Inductor would write Triton kernels.
    follow_locations()
