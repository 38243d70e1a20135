"""Apex's fused optimizers, and the ops of `amp_C` that its applier hands lists of tensors to."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from refshard_sim.standin.libraries import updates
from refshard_sim.standin.libraries.arithmetic import kernel, precise, updating
from refshard_sim.standin.libraries.importing import Modules, lacking
from refshard_sim.standin.replacements import note_replaced


class _Fused(torch.optim.Optimizer):
    """As in Apex, a setting that is not in the groups is an attribute, and a group counts its own steps."""

    def _begin(self, name: str, closure: Callable[[], Any] | None) -> Any:
        note_replaced(f"Apex's {name}")
        return None if closure is None else closure()

    def _trained(self, group: dict[str, Any]) -> Iterator[Any]:
        for weight in group["params"]:
            if weight.grad is not None and weight.grad.is_sparse:
                raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
            if weight.grad is not None:
                yield weight

    def _state_of(self, weight: Any, *names: str, like: Any = None) -> list[Any]:
        state = self.state[weight]
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(weight.data if like is None else like)
        return [state[name] for name in names]


def _next_step(group: dict[str, Any], is_decoupled: bool) -> updates.Adam:
    group["step"] = group.get("step", 0) + 1
    beta1, beta2 = group["betas"]
    rest = group["eps"], group["step"], is_decoupled, group["bias_correction"], group["weight_decay"]
    return updates.Adam(group["lr"], beta1, beta2, *rest)


class FusedAdam(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode, self.set_grad_none = int(adam_w_mode), set_grad_none
        self.capturable, self.master_weights = capturable, master_weights
        with_masters = (weight for group in self.param_groups for weight in group["params"] if master_weights)
        self._masters = {weight: weight.detach().float().clone() for weight in with_masters}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._begin("FusedAdam", closure)
        for group in (group for group in self.param_groups if group["params"]):
            adam = _next_step(group, bool(self.adam_w_mode))
            for weight in self._trained(group):
                master = self._masters.get(weight, weight)
                moments = self._state_of(weight, "exp_avg", "exp_avg_sq", like=precise(weight.data))
                adam.update(weight.grad.data, master, *moments)
                if master is not weight:
                    weight.data.copy_(master)
        return loss


class FusedLAMB(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLAMB does not support the AMSGrad variant.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(params, defaults)
        self.adam_w_mode, self.set_grad_none, self.use_nvlamb = int(adam_w_mode), set_grad_none, use_nvlamb

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._begin("FusedLAMB", closure)
        norm = _norms([weight.grad for group in self.param_groups for weight in self._trained(group)]).norm()
        excess = (norm / self.defaults["max_grad_norm"]).clamp(min=1)
        for group in self.param_groups:
            adam = _next_step(group, bool(self.adam_w_mode))
            share = 1 - adam.beta1 if group["grad_averaging"] else 1
            for weight in self._trained(group):
                with updating(weight, *self._state_of(weight, "exp_avg", "exp_avg_sq")) as (values, mean, square):
                    direction = adam.direction(precise(weight.grad) / excess, values, mean, square, share)
                    ratio = updates.trust_ratio(values, direction) if adam.decay or self.use_nvlamb else 1
                    values.sub_(direction * (ratio * adam.lr))
        return loss


class FusedSGD(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov})
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._begin("FusedSGD", closure)
        for group in self.param_groups:
            momentum, decay = group["momentum"], group["weight_decay"]
            before, after = (0, decay) if self.wd_after_momentum else (decay, 0)
            for weight in self._trained(group):
                share = 1 - group["dampening"] if "momentum_buffer" in self.state[weight] else 1
                with updating(weight, *self._state_of(weight, "momentum_buffer")) as (values, velocity):
                    direction = precise(weight.grad) + before * values
                    if momentum:
                        velocity.mul_(momentum).add_(direction, alpha=share)
                        direction = direction + momentum * velocity if group["nesterov"] else velocity
                    values.sub_((direction + after * values) * group["lr"])
        return loss


class FusedAdagrad(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.adagrad_w_mode, self.set_grad_none = int(adagrad_w_mode), set_grad_none

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._begin("FusedAdagrad", closure)
        for group in self.param_groups:
            settings = group["lr"], group["eps"], group["weight_decay"], bool(self.adagrad_w_mode)
            for weight in self._trained(group):
                (squares,) = self._state_of(weight, "sum")
                updates.adagrad(weight.grad, weight, squares, *settings)
        return loss


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: Any, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


def _norms(tensors: Any) -> Any:
    return torch.stack([precise(tensor.detach()).norm() for tensor in tensors]) if tensors else torch.zeros(0)


def _flag_overflow(flag: Any, *tensors: Any) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        flag.fill_(1)


@kernel("Apex's multi_tensor_l2norm")
def _l2norm(chunk_size: int, overflow: Any, tensor_lists: Any, per_tensor: bool | None = False) -> tuple[Any, Any]:
    norms = _norms(tensor_lists[0])
    _flag_overflow(overflow, norms)
    return norms.norm().reshape(1), norms if per_tensor else norms[:0]


@kernel("Apex's multi_tensor_scale")
def _scale(chunk_size: int, overflow: Any, tensor_lists: Any, scale: Any) -> None:
    _flag_overflow(overflow, *tensor_lists[0])
    for source, target in zip(*tensor_lists, strict=True):
        target.data.copy_((precise(source.data) * float(scale)).reshape(target.shape))


@kernel("Apex's multi_tensor_axpby")
def _axpby(chunk_size: int, overflow: Any, tensor_lists: Any, a: float, b: float, checked: int) -> None:
    """`checked` is the list to look for an overflow in, or -1 for both."""
    _flag_overflow(overflow, *([*tensor_lists[0], *tensor_lists[1]] if checked < 0 else tensor_lists[checked]))
    for x, y, target in zip(*tensor_lists, strict=True):
        target.data.copy_(a * precise(x.data) + b * precise(y.data))


@kernel("Apex's clip_grad_norm_")
def _clip(*args: Any, **kwargs: Any) -> Any:
    return torch.nn.utils.clip_grad_norm_(*args, **kwargs)


_OPTIMIZERS = FusedAdam, FusedLAMB, FusedSGD, FusedAdagrad
_APPLIER = {"MultiTensorApply": MultiTensorApply, "multi_tensor_applier": MultiTensorApply(2048 * 32)}
_OTHER_OPS = (
    *("sgd", "adagrad", "novograd", "lamb", "lamb_mp", "lamb_stage1_cuda", "lamb_stage2_cuda", "adam_capturable"),
    *("adam_capturable_master", "l2norm_mp", "l2norm_scale", "unscale_l2norm"),
)

MODULES: Modules = {
    "apex.optimizers": {
        **{optimizer.__name__: optimizer for optimizer in _OPTIMIZERS},
        **lacking("Apex", "FusedNovoGrad", "FusedMixedPrecisionLamb"),
    },
    **{f"apex.optimizers.fused_{kind.__name__[5:].lower()}": {kind.__name__: kind} for kind in _OPTIMIZERS},
    **dict.fromkeys(("apex.multi_tensor_apply", "apex.multi_tensor_apply.multi_tensor_apply"), _APPLIER),
    "apex.contrib.clip_grad": {"clip_grad_norm_": _clip},
    # Libraries import this one whenever they find Apex.
    "apex.amp": lacking("Apex", "initialize", "scale_loss", "master_params", "state_dict", "load_state_dict"),
    "amp_C": {
        "multi_tensor_adam": kernel("Apex's multi_tensor_adam")(updates.multi_tensor_adam),
        "multi_tensor_axpby": _axpby,
        "multi_tensor_l2norm": _l2norm,
        "multi_tensor_scale": _scale,
        **lacking("Apex", "update_scale_hysteresis", *(f"multi_tensor_{name}" for name in _OTHER_OPS)),
    },
    "apex_C": {"flatten": torch._utils._flatten_dense_tensors, "unflatten": torch._utils._unflatten_dense_tensors},
}
