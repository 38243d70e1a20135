"""What a framework can tell the recorder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from refshard_sim.capture.training.slots import TensorSlot

DecideSkip: TypeAlias = Callable[[Optimizer, bool, float], bool]
"""Says whether an optimizer is to skip its step, given whether its gradients have overflowed, and the loss's scale."""


class Adapter:
    """The base class knows nothing, and leaves the tensors to be found by value.

    Every adapter is asked about every script. So it goes by what it finds on the tensors, and imports no framework.
    """

    def describe(self, slots: Sequence[TensorSlot], modules: Sequence[tuple[str, nn.Module]]) -> None:
        """Complete new slots: their names in the whole model, their regions, and where their values are."""

    def parameters_behind(self, masters: Sequence[torch.Tensor]) -> Iterable[torch.Tensor]:
        """The parameters that an optimizer's own tensors stand for. They lead to models that are not yet called."""
        return ()

    def link(self, masters: Sequence[torch.Tensor], slots: Sequence[TensorSlot]) -> Iterable[torch.Tensor]:
        """Link an optimizer's own tensors to the parameters that they stand for. Returns those that it knew."""
        return ()

    def master_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """An optimizer's copy of a parameter, or of some stretch of it that is then found by value."""
        return None

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The gradient of an optimizer's tensor, where the framework keeps it elsewhere than in `grad`."""
        return None

    def premakes_update(self, group: Mapping[str, Any], tensor: torch.Tensor) -> bool:
        """Whether the `grad` of an optimizer's tensor is no gradient, but the update that was made of one."""
        return False

    def factor_on_gradients(self, step_keywords: Mapping[str, Any]) -> float:
        """What an optimizer that is stepped with these keywords multiplies its gradients by, before it uses them."""
        return 1

    def watch_skips(self, decide: DecideSkip) -> None:
        """Let `decide` have the last word wherever the models described so far have a loss scaler of their own."""

    def drop_gathered(self, slots: Iterable[TensorSlot]) -> None:
        """Drop the gathered copies of shards that have been written to. Every rank calls this together."""
