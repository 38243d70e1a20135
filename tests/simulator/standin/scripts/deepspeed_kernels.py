"""DeepSpeed's optimizers against plain torch."""

from functools import partial

import cpuinfo
import torch
from checks import Lamb, run_checks, steps_alike
from deepspeed.accelerator import get_accelerator
from deepspeed.ops import adagrad, adam, lamb, lion, op_builder
from torch import optim

cpuinfo.get_cpu_info = dict  # It takes a second each time.
COMMON = {"lr": 0.1, "weight_decay": 0.2}
ADAM = COMMON | {"betas": (0.8, 0.9), "eps": 0.01}


class Lion(optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, COMMON)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].get("mean", 0)
                weight -= group["lr"] * ((0.5 * mean + 0.5 * weight.grad).sign() + group["weight_decay"] * weight)
                self.state[weight]["mean"] = 0.7 * mean + 0.3 * weight.grad


def check_the_accelerator():
    assert (get_accelerator().device_name(), get_accelerator().communication_backend_name()) == ("cuda", "nccl")
    assert op_builder.FusedAdamBuilder().is_compatible() and not op_builder.AsyncIOBuilder().is_compatible()


def check_adam():
    for is_decoupled, plain in ((True, optim.AdamW), (False, optim.Adam)):
        steps_alike(partial(adam.FusedAdam, adam_w_mode=is_decoupled, **ADAM), partial(plain, **ADAM))
        steps_alike(partial(adam.DeepSpeedCPUAdam, adamw_mode=is_decoupled, **ADAM), partial(plain, **ADAM), "cpu")
    steps_alike(partial(adam.FusedAdam, **ADAM), partial(optim.AdamW, fused=True, **ADAM), dtype=torch.bfloat16)


def check_the_scaled_step_with_a_copy():
    weight, copy = torch.ones(3, requires_grad=True), torch.zeros(3, dtype=torch.bfloat16)
    weight.grad = torch.full((3,), 4.0)
    pieces = 2, lambda _, start, count: copy[start : start + count], lambda *_: None
    adam.DeepSpeedCPUAdam([weight], lr=1, eps=3).step(grad_scale=0.25, bf16_copy=pieces)
    assert copy.tolist() == [0.75] * 3 and weight.grad.tolist() == [4] * 3


def check_the_others():
    steps_alike(partial(adagrad.DeepSpeedCPUAdagrad, **COMMON), partial(optim.Adagrad, **COMMON), "cpu")
    steps_alike(partial(lion.FusedLion, betas=(0.5, 0.7), **COMMON), Lion)
    steps_alike(partial(lion.DeepSpeedCPULion, betas=(0.5, 0.7), **COMMON), Lion, "cpu")
    unbiased = ADAM | {"betas": (0.0, 0.0)}
    clamped = partial(Lamb, ratio=lambda ratio, _: ratio.clamp(0.01, 0.9), **unbiased)
    steps_alike(partial(lamb.FusedLamb, max_coeff=0.9, **unbiased), clamped)


run_checks(globals())
