"""Apex's fused norms, and the extensions that it builds for Megatron's layers."""

import importlib
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from refshard_sim.standin.libraries.arithmetic import kernel, normalized, precise, updating
from refshard_sim.standin.libraries.importing import Hooks, Modules

_MASKED = -10000.0
_layer_norm_kernel, _rms_norm_kernel = kernel("Apex's FusedLayerNorm"), kernel("Apex's FusedRMSNorm")


@_layer_norm_kernel
def _layer_norm(input: Any, weight: Any, bias: Any, normalized_shape: Any, eps: float = 1e-6, *_: bool) -> Any:
    return normalized(input, normalized_shape, weight, bias, eps, is_rms=False).type_as(input)


@_rms_norm_kernel
def _rms_norm(input: Any, weight: Any, normalized_shape: Any, eps: float = 1e-6, *_: bool) -> Any:
    return normalized(input, normalized_shape, weight, None, eps, is_rms=True).type_as(input)


def _plain_layer_norm(input: Any, *args: Any, **kwargs: Any) -> Any:
    return _layer_norm(input, None, None, *args, **kwargs)


def _plain_rms_norm(input: Any, *args: Any, **kwargs: Any) -> Any:
    return _rms_norm(input, None, *args, **kwargs)


def _mixed(norm: Callable[..., Any]) -> Callable[..., Any]:
    """The form of a norm whose result has the weight's dtype, and not the input's."""
    return lambda input, weight, *args, **kwargs: norm(precise(input), weight, *args, **kwargs).type_as(weight)


def _autocasting(norm: Callable[..., Any]) -> Callable[..., Any]:
    """Under autocast Apex narrows a norm's tensors, where torch widens them."""

    def call(*args: Any, memory_efficient: bool = False, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled("cuda"):
            args = tuple(arg.to(torch.get_autocast_dtype("cuda")) if torch.is_tensor(arg) else arg for arg in args)
        return norm(*args, **kwargs)

    return call


def _as_function(norm: Callable[..., Any]) -> SimpleNamespace:
    """What stands in for a norm's `autograd.Function`. Megatron reads the signature of its `forward`."""
    return SimpleNamespace(apply=norm, forward=norm)


class _Norm(nn.Module):
    _parameter_names: tuple[str, ...]
    _norm: Callable[..., Any]

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape = torch.Size(
            normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        )
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in self._parameter_names:
            self.register_parameter(
                name, nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, initialize in zip(self._parameter_names if self.elementwise_affine else (), ("ones_", "zeros_")):
            getattr(nn.init, initialize)(getattr(self, name))

    def forward(self, input: Any) -> Any:
        parameters = (getattr(self, name) for name in self._parameter_names)
        return _autocasting(type(self)._norm)(input, *parameters, self.normalized_shape, self.eps)


class FusedLayerNorm(_Norm):
    _parameter_names, _norm = ("weight", "bias"), _layer_norm


class FusedRMSNorm(_Norm):
    _parameter_names, _norm = ("weight",), _rms_norm


class MixedFusedLayerNorm(FusedLayerNorm):
    _norm = _mixed(_layer_norm)


class MixedFusedRMSNorm(FusedRMSNorm):
    _norm = _mixed(_rms_norm)


def _fast_layer_norm(input: Any, weight: Any, bias: Any, eps: float, *_: bool) -> Any:
    return _layer_norm(input, weight, bias, weight.shape, eps)


@kernel("Apex's fused softmax")
def _softmax(scores: Any, mask: Any, scale: Any, masked: float = _MASKED) -> Any:
    """A scaled, masked softmax. A row that is wholly masked gives zeros."""
    scaled = precise(scores) * float(scale)
    if mask is None:
        return scaled.softmax(-1).type_as(scores)
    mask = mask.bool()
    return scaled.masked_fill(mask, masked).softmax(-1).masked_fill(mask.all(-1, keepdim=True), 0).type_as(scores)


def _causal_softmax(scores: Any, scale: Any) -> Any:
    return _softmax(scores, scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), scale, -math.inf)


def _softmax_backward(gradient: Any, result: Any, scale: Any) -> Any:
    weighted = precise(gradient) * precise(result)
    return ((weighted - precise(result) * weighted.sum(-1, keepdim=True)) * float(scale)).type_as(gradient)


@kernel("Apex's fused weight gradient")
def _accumulate_weight_gradient(input: Any, gradient: Any, total: Any) -> None:
    with updating(total) as (total,):
        total.addmm_(precise(gradient).flatten(0, -2).T, precise(input).flatten(0, -2))


_NORMS = {norm.__name__: norm for norm in (FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm)}
_FORMS: dict[tuple[str, str], Callable[..., Any]] = {
    ("FusedLayerNormAffineFunction", "fused_layer_norm_affine"): _layer_norm,
    ("FusedLayerNormFunction", "fused_layer_norm"): _plain_layer_norm,
    ("FusedLayerNormAffineMixedDtypesFunction", "mixed_dtype_fused_layer_norm_affine"): _mixed(_layer_norm),
    ("FusedRMSNormAffineFunction", "fused_rms_norm_affine"): _rms_norm,
    ("FusedRMSNormFunction", "fused_rms_norm"): _plain_rms_norm,
    ("FusedRMSNormAffineMixedDtypesFunction", "mixed_dtype_fused_rms_norm_affine"): _mixed(_rms_norm),
}
_FAST_NORM = {"FastLayerNorm": FusedLayerNorm, "FastLayerNormFN": _as_function(_fast_layer_norm)}

MODULES: Modules = {
    "apex.normalization": _NORMS,
    "apex.normalization.fused_layer_norm": {
        **_NORMS,
        **{name: _as_function(norm) for (name, _), norm in _FORMS.items()},
        **{name: _autocasting(norm) for (_, name), norm in _FORMS.items()},
        "manual_rms_norm": lambda input, normalized_shape, weight, eps: _rms_norm(input, weight, normalized_shape, eps),
    },
    **dict.fromkeys(("apex.contrib.layer_norm", "apex.contrib.layer_norm.layer_norm"), _FAST_NORM),
    "fused_weight_gradient_mlp_cuda": {f"wgrad_gemm_accum_fp{bits}": _accumulate_weight_gradient for bits in (16, 32)},
    "scaled_softmax_cuda": {
        "forward": lambda scores, scale: _softmax(scores, None, scale),
        "backward": _softmax_backward,
    },
    "scaled_upper_triang_masked_softmax_cuda": {"forward": _causal_softmax, "backward": _softmax_backward},
    "scaled_masked_softmax_cuda": {
        "forward": _softmax,
        "backward": _softmax_backward,
        "get_batch_per_block": lambda queries, keys, batch, heads: 8 if keys <= 128 else 4,
    },
}


def _keep_megatrons_other_norms(module: Any) -> None:
    """Let Megatron use torch's RMS norm. It does so without Apex, but would refuse once it finds ours."""

    def new(cls: type, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if getattr(config, "normalization", "LayerNorm") == "LayerNorm":
            return object.__new__(cls)
        fallback = importlib.import_module("megatron.core.transformer.torch_norm")
        return fallback.WrappedTorchNorm(config, *args, **kwargs)

    module.FusedLayerNorm.__new__ = staticmethod(new)


HOOKS: Hooks = {"megatron.core.fusions.fused_layer_norm": _keep_megatrons_other_norms}
