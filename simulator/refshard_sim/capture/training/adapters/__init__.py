"""What each framework knows of its own tensors and steps. No other part of the recorder names a framework."""

from refshard_sim.capture.training.adapters.base import Adapter
from refshard_sim.capture.training.adapters.deepspeed import DeepSpeed
from refshard_sim.capture.training.adapters.megatron import Megatron

ADAPTERS: tuple[Adapter, ...] = (
    DeepSpeed(),
    Megatron(),
)
