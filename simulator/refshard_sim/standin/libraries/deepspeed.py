"""DeepSpeed's CUDA accelerator, with nothing to compile.

Its optimizers are its own classes. What is replaced is the extension that each gets from its builder's `load()`.
"""

import os
import sys
from typing import Any

import torch

from refshard_sim.standin.libraries import updates
from refshard_sim.standin.libraries.arithmetic import kernel, precise, updating
from refshard_sim.standin.libraries.importing import Hooks
from refshard_sim.standin.missing import no_stand_in, refusing
from refshard_sim.standin.patching import constant, do_nothing

_is_decoupled: dict[int, bool] = {}
"""Whether each `DeepSpeedCPUAdam`, by its number, decouples its decay. Its other settings come with each step."""


def _create_adam(number: int, lr: float, beta1: float, beta2: float, eps: float, decay: float, *flags: bool) -> None:
    _is_decoupled[number] = flags[0]


@kernel("DeepSpeed's CPUAdam")
def _cpu_adam(number: int, step: int, lr: float, beta1: float, beta2: float, eps: float, *rest: Any) -> None:
    """After the tensors may come a factor for the gradient, and a tensor that gets a copy of the new weights."""
    decay, corrects_bias, weight, gradient, mean, square, *extras = rest
    for factor in (extra for extra in extras if not isinstance(extra, torch.Tensor)):
        gradient = precise(gradient) * factor
    adam = updates.Adam(lr, beta1, beta2, eps, step, _is_decoupled[number], corrects_bias, decay)
    adam.update(gradient, weight, mean, square)
    for copy in (extra for extra in extras if isinstance(extra, torch.Tensor)):
        copy.data.copy_(weight.reshape(copy.shape))


@kernel("DeepSpeed's CPUAdagrad")
def _cpu_adagrad(number: int, step: int, lr: float, eps: float, decay: float, weight: Any, *tensors: Any) -> None:
    gradient, squares = tensors
    updates.adagrad(gradient, weight, squares, lr, eps, decay, is_decoupled=False)


@kernel("DeepSpeed's CPULion")
def _cpu_lion(number: int, step: int, lr: float, beta1: float, beta2: float, decay: float, *tensors: Any) -> None:
    weight, gradient, mean = tensors
    updates.lion(gradient, weight, mean, lr, beta1, beta2, decay, tie=1)


@kernel("DeepSpeed's FusedLion")
def _fused_lion(chunk_size: int, overflow: Any, tensor_lists: Any, *settings: Any) -> None:
    lr, beta1, beta2, _, decay = settings
    for gradient, weight, mean in zip(*tensor_lists, strict=True):
        updates.lion(gradient, weight, mean, lr, beta1, beta2, decay, tie=-1)


@kernel("DeepSpeed's FusedLamb")
def _fused_lamb(weight: Any, copy: Any, mean: Any, square: Any, gradient: Any, *settings: Any) -> Any:
    """Unlike Apex's, it corrects the bias in the rate, after the trust ratio has been taken."""
    lr, beta1, beta2, most, least, eps, scale, step, is_eps_outside, corrects_bias, decay = settings
    first, second = updates.Adam(lr, beta1, beta2, eps, step, True, corrects_bias, decay).corrections
    with updating(weight, mean, square) as (weight, mean, square):
        gradient = precise(gradient) / scale
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        direction = mean / (square.sqrt() + eps if is_eps_outside else (square + eps).sqrt()) + decay * weight
        ratio = updates.trust_ratio(weight, direction, least, most)
        weight.sub_(direction * (ratio * lr * second**0.5 / first))
        if copy.numel():
            copy.data.copy_(weight)
    return ratio.reshape(1)


_OPS: dict[str, dict[str, object]] = {
    "fused_adam": {"multi_tensor_adam": kernel("DeepSpeed's FusedAdam")(updates.multi_tensor_adam)},
    "fused_lamb": {"lamb": _fused_lamb},
    "fused_lion": {"multi_tensor_lion": _fused_lion},
    "cpu_adam": {
        "create_adam": _create_adam,
        "destroy_adam": do_nothing,
        **{f"adam_update{form}": _cpu_adam for form in ("", "_copy", "_scaled", "_scaled_copy")},
        **dict.fromkeys(("adam_copy_supported", "adam_grad_scale_supported"), constant(True)),
        "adam_block_numel": constant(1),
    },
    "cpu_adagrad": {"create_adagrad": do_nothing, "destroy_adagrad": do_nothing, "adagrad_update": _cpu_adagrad},
    "cpu_lion": {"create_lion": do_nothing, "destroy_lion": do_nothing, "lion_update": _cpu_lion},
    "utils": {"flatten": torch._utils._flatten_dense_tensors, "unflatten": torch._utils._unflatten_dense_tensors},
}


class _Extension:
    def __init__(self, op: str) -> None:
        self._op = op
        vars(self).update(_OPS[op])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return refusing(f"{name} of DeepSpeed's {self._op} op")


def _load(builder: Any, verbose: bool = False) -> _Extension:
    if builder.name not in _OPS:
        raise no_stand_in(f"DeepSpeed's {builder.name} op")
    return _Extension(builder.name)


def _build_nothing(builders: Any) -> None:
    """Replace the builders' methods. `is_compatible` would run a compiler, and up to 0.19 all are asked at import."""

    def adopt(cls: Any) -> None:
        cls.load = cls.jit_load = _load
        cls.is_compatible = lambda builder, *_, **__: builder.name in _OPS

    if hasattr(builders, "CUDAOpBuilder"):
        adopt(builders.OpBuilder)
        adopt(builders.CUDAOpBuilder)
        builders.OpBuilder.__init_subclass__ = classmethod(adopt)


def _choose_cuda(_: Any) -> None:
    os.environ.setdefault("DS_ACCELERATOR", "cuda")  # On a Mac, it would find MPS first.
    # This is about its kernels for inference, which write tables into the home folder if they are merely imported.
    vars(sys.modules["deepspeed"])["HAS_TRITON"] = False


def _ask_no_driver(module: Any) -> None:
    module.CUDA_Accelerator._init_pynvml = do_nothing


HOOKS: Hooks = {
    "deepspeed.accelerator.real_accelerator": _choose_cuda,
    "deepspeed.accelerator.cuda_accelerator": _ask_no_driver,
    "deepspeed.ops.op_builder.builder": _build_nothing,
    "op_builder.builder": _build_nothing,  # Its name in a checkout.
}
