"""The steps of fused optimizers. DeepSpeed's kernels came from Apex's, and take the same lists of tensors."""

from dataclasses import dataclass
from typing import Any

import torch

from refshard_sim.standin.libraries.arithmetic import precise, updating


@dataclass(frozen=True)
class Adam:
    """One step's settings, in the order in which the kernels take them."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    step: int
    is_decoupled: bool
    corrects_bias: bool
    decay: float

    def update(self, gradient: Any, weight: Any, mean: Any, square: Any) -> None:
        with updating(weight, mean, square) as (weight, mean, square):
            weight.sub_(self.direction(gradient, weight, mean, square, 1 - self.beta1) * self.lr)

    def direction(self, gradient: Any, weight: Any, mean: Any, square: Any, share: float) -> Any:
        """Move the moments on, the first by this share of the gradient, and return the step for a rate of 1."""
        gradient = precise(gradient).reshape(weight.shape)
        if self.decay and not self.is_decoupled:
            gradient = gradient + self.decay * weight
        mean.mul_(self.beta1).add_(gradient, alpha=share)
        square.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        first, second = self.corrections
        direction = mean / first / ((square / second).sqrt() + self.eps)
        return direction + self.decay * weight if self.decay and self.is_decoupled else direction

    @property
    def corrections(self) -> tuple[float, float]:
        return (1 - self.beta1**self.step, 1 - self.beta2**self.step) if self.corrects_bias else (1.0, 1.0)


def multi_tensor_adam(chunk_size: int, overflow: Any, tensor_lists: Any, *settings: Any) -> None:
    for tensors in zip(*tensor_lists, strict=True):
        Adam(*settings).update(*tensors)


def lion(gradient: Any, weight: Any, mean: Any, lr: float, beta1: float, beta2: float, decay: float, tie: int) -> None:
    """Lion's step. The kernels' sign is never zero: it is `tie` there."""
    with updating(weight, mean) as (weight, mean):
        gradient = precise(gradient)
        sign = torch.lerp(gradient, mean, beta1).sign()
        weight.mul_(1 - lr * decay).sub_(sign.masked_fill(sign == 0, tie) * lr)
        mean.lerp_(gradient, 1 - beta2)


def adagrad(gradient: Any, weight: Any, squares: Any, lr: float, eps: float, decay: float, is_decoupled: bool) -> None:
    with updating(weight, squares) as (weight, squares):
        gradient = precise(gradient) + (0 if is_decoupled else decay * weight)
        squares.addcmul_(gradient, gradient)
        weight.sub_((gradient / (squares.sqrt() + eps) + (decay * weight if is_decoupled else 0)) * lr)


def trust_ratio(weight: Any, direction: Any, least: float | None = None, most: float | None = None) -> Any:
    """LAMB's factor for one tensor's step. It is 1 if either norm is zero."""
    above, below = weight.norm(), direction.norm()
    return torch.where((above != 0) & (below != 0), (above / below).clamp(least or 0.0, most), 1.0)
