"""flash-attn's rotary embeddings, norms and cross entropy."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from refshard_sim.standin.libraries.arithmetic import kernel, normalized, precise
from refshard_sim.standin.libraries.importing import Modules, lacking
from refshard_sim.standin.missing import no_stand_in


def rotate_half(x: Any, interleaved: bool = False) -> Any:
    """Each pair of features, turned by a right angle. A pair is two neighbours, or one from each half."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Any, cos: Any, sin: Any, interleaved: bool = False) -> Any:
    """The tables have a row for each position, and a column for each pair. Further features are left alone."""
    cos, sin = (
        torch.stack((table, table), -1 if interleaved else -2).flatten(-2)[..., None, :] for table in (cos, sin)
    )
    turned, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    return torch.cat((turned * cos + rotate_half(turned, interleaved) * sin, rest), -1)


def _positions(x: Any, offsets: Any, bounds: Any) -> Any:
    offsets = torch.as_tensor(offsets, device=x.device).reshape(-1)
    if bounds is None:
        return torch.arange(x.shape[1], device=x.device) + offsets[:, None]
    shifts = (offsets - bounds[:-1]).repeat_interleave(bounds.diff())
    return F.pad(torch.arange(len(shifts), device=x.device) + shifts, (0, len(x) - len(shifts)))


# fmt: off
@kernel("flash-attn's rotary embedding")
def apply_rotary_emb(
    x: Any, cos: Any, sin: Any, interleaved: bool = False, inplace: bool = False, seqlen_offsets: Any = 0,
    cu_seqlens: Any = None, max_seqlen: int | None = None,
) -> Any:
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    cos, sin = (precise(table.detach())[positions] for table in (cos, sin))
    turned = apply_rotary_emb_torch(precise(x), cos, sin, interleaved).type_as(x)
    if inplace:  # Behind autograd's back, as the kernel does, so that a view of any kind can be written.
        x.data.copy_(turned.data)
    return turned


def apply_rotary(
    x: Any, cos: Any, sin: Any, seqlen_offsets: Any = 0, cu_seqlens: Any = None, max_seqlen: int | None = None,
    interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Any:
    """The bare kernel, which has no gradient."""
    turned = apply_rotary_emb(x.data, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens)
    return x if inplace else turned


def apply_rotary_emb_qkv_(
    qkv: Any, cos: Any, sin: Any, cos_k: Any = None, sin_k: Any = None, interleaved: bool = False,
    seqlen_offsets: Any = 0, num_heads_q: int | None = None,
) -> Any:
    """Queries, keys and values are stacked, or with `num_heads_q` lie side by side among the heads."""
    heads = qkv.shape[3] if qkv.ndim == 5 else num_heads_q
    flat = qkv.flatten(2, -2)
    query, (key, value) = flat[:, :, :heads], flat[:, :, heads:].chunk(2, 2)
    query = apply_rotary_emb(query, cos, sin, interleaved, False, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    key = apply_rotary_emb(key, cos, sin, interleaved, False, seqlen_offsets)
    turned = torch.cat((query, key, value), 2).view(qkv.shape)
    qkv.data.copy_(turned.data)
    return turned
# fmt: on


def apply_rotary_emb_kv_(kv: Any, cos: Any, sin: Any, interleaved: bool = False, seqlen_offsets: Any = 0) -> Any:
    return torch.stack((apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets), kv[:, :, 1]), 2)


class RotaryEmbedding(nn.Module):
    """Subclasses read its tables, so they have flash-attn's names."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise no_stand_in("flash-attn's RotaryEmbedding with a scale_base")
        self.dim, self.base, self.interleaved, self.scale_base, self.scale = dim, float(base), interleaved, None, None
        self.pos_idx_in_fp32, self._seq_len_cached = pos_idx_in_fp32, 0
        self._cos_cached = self._sin_cached = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)

    def _compute_inv_freq(self, device: Any = None) -> Any:
        return self.base ** (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / -self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        self._seq_len_cached = max(seqlen, self._seq_len_cached)
        angles = torch.arange(self._seq_len_cached, device=device)[:, None] * self._compute_inv_freq(device)
        self._cos_cached, self._sin_cached = angles.cos().to(dtype=dtype), angles.sin().to(dtype=dtype)

    def forward(
        self, qkv: Any, kv: Any = None, seqlen_offset: Any = 0, max_seqlen: int | None = None, num_heads_q: Any = None
    ) -> Any:
        self._update_cos_sin_cache(
            max_seqlen or qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max()), qkv.device, qkv.dtype
        )
        cos, sin, interleaved = self._cos_cached, self._sin_cached, self.interleaved
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, None, None, interleaved, seqlen_offset, num_heads_q)
        query = apply_rotary_emb(qkv, cos, sin, interleaved, True, seqlen_offset)
        return query, apply_rotary_emb_kv_(kv, cos, sin, interleaved, seqlen_offset)


# fmt: off
@kernel("flash-attn's norms")
def layer_norm_fn(
    x: Any, weight: Any, bias: Any, residual: Any = None, x1: Any = None, weight1: Any = None, bias1: Any = None,
    eps: float = 1e-6, dropout_p: float = 0.0, rowscale: Any = None, prenorm: bool = False,
    residual_in_fp32: bool = False, zero_centered_weight: bool = False, is_rms_norm: bool = False,
    return_dropout_mask: bool = False, out_dtype: Any = None, out: Any = None, residual_out: Any = None,
) -> Any:
    """The norm of `dropout(x) + dropout(x1) + residual`, a second with `weight1`, and with `prenorm` the sum."""
    if return_dropout_mask or out is not None or residual_out is not None:
        raise no_stand_in("flash-attn's norms with return_dropout_mask, out or residual_out")
    terms = [precise(x) if rowscale is None else precise(x) * rowscale[..., None], precise(x1)]
    terms = [F.dropout(term, dropout_p) if dropout_p else term for term in terms if term is not None]
    total = functools.reduce(torch.add, terms if residual is None else [*terms, precise(residual)])
    results = []
    for scale, shift in [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]:
        scale = precise(scale) + 1 if zero_centered_weight else scale
        result = normalized(total, x.shape[-1:], scale, shift, eps, is_rms_norm)
        results.append(result.type_as(x) if out_dtype is None else result.to(out_dtype))
    if prenorm:
        like = residual if residual is not None else total if residual_in_fp32 else x
        results.append(total.type_as(like))
    return tuple(results) if len(results) > 1 else results[0]


def _dropout_add_norm(
    is_rms: bool, x0: Any, residual: Any, weight: Any, bias: Any, dropout_p: float, epsilon: float,
    rowscale: Any = None, layerscale: Any = None, prenorm: bool = False, residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    scaled = x0 if layerscale is None else (x0 * layerscale).type_as(x0)
    return layer_norm_fn(
        scaled, weight, bias, residual, eps=epsilon, dropout_p=dropout_p, rowscale=rowscale, prenorm=prenorm,
        residual_in_fp32=residual_in_fp32, is_rms_norm=is_rms, return_dropout_mask=return_dropout_mask,
    )


class RMSNorm(nn.Module):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, zero_centered_weight: bool = False,
        device: Any = None, dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(self, x: Any, residual: Any = None, prenorm: bool = False, residual_in_fp32: bool = False) -> Any:
        return layer_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32,
            dropout_p=self.drop.p if self.drop and self.training else 0.0,
            zero_centered_weight=self.zero_centered_weight, is_rms_norm=True,
        )


@kernel("flash-attn's cross entropy")
def cross_entropy_loss(
    logits: Any, labels: Any, precomputed_lse: Any = None, label_smoothing: float = 0.0, logit_scale: float = 1.0,
    lse_square_scale: float = 0.0, ignore_index: int = -100, inplace_backward: bool = False, process_group: Any = None,
) -> tuple[Any, Any]:
    """Each token's loss, and the z-loss that is a part of it."""
    if process_group is not None and process_group.size() > 1:
        raise no_stand_in("flash-attn's cross entropy over a process group")
    logits = precise(logits) * logit_scale
    z_loss = (lse_square_scale * logits.logsumexp(-1).square()).masked_fill(labels == ignore_index, 0)
    losses = F.cross_entropy(
        logits, labels.long(), reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    return losses + z_loss, z_loss.detach()


class CrossEntropyLoss(nn.modules.loss._Loss):
    def __init__(
        self, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, logit_scale: float = 1.0,
        lse_square_scale: float = 0.0, inplace_backward: bool = False, process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__(reduction=reduction)
        self.ignore_index, self.process_group, self.return_z_loss = ignore_index, process_group, return_z_loss
        self.label_smoothing, self.logit_scale, self.lse_square_scale = label_smoothing, logit_scale, lse_square_scale

    def forward(self, input: Any, target: Any, precomputed_lse: Any = None) -> Any:
        settings = self.label_smoothing, self.logit_scale, self.lse_square_scale, self.ignore_index
        losses = cross_entropy_loss(input, target, None, *settings, process_group=self.process_group)
        if self.reduction != "none":
            count = {"mean": (target != self.ignore_index).sum(), "sum": 1}[self.reduction]
            losses = losses[0].sum() / count, losses[1].sum() / count
        return losses if self.return_z_loss else losses[0]
# fmt: on


def _lacking_forms(norm: str, layer: str) -> dict[str, object]:
    return lacking("flash-attn", f"dropout_add_{norm}_subset", f"dropout_add_{norm}_parallel_residual", layer)


_ROTARY = rotate_half, apply_rotary_emb_torch, apply_rotary_emb, apply_rotary_emb_qkv_, apply_rotary_emb_kv_

MODULES: Modules = {
    "flash_attn.layers.rotary": {
        **{function.__name__: function for function in _ROTARY},
        "apply_rotary_emb_func": apply_rotary_emb,
        "apply_rotary": apply_rotary,
        "RotaryEmbedding": RotaryEmbedding,
        **lacking("flash-attn", "ApplyRotaryEmb", "ApplyRotaryEmbQKV_", "ApplyRotaryEmbKV_"),
    },
    "flash_attn.ops.triton.rotary": {"apply_rotary": apply_rotary},
    "flash_attn.ops.triton.layer_norm": {
        "layer_norm_fn": layer_norm_fn,
        "rms_norm_fn": functools.partial(layer_norm_fn, is_rms_norm=True),
        "RMSNorm": RMSNorm,
        **lacking("flash-attn", "LayerNormFn", "layer_norm_linear_fn", "layer_norm_ref", "rms_norm_ref"),
    },
    "flash_attn.ops.layer_norm": {
        "layer_norm": lambda x, weight, bias, epsilon: layer_norm_fn(x, weight, bias, eps=epsilon),
        "dropout_add_layer_norm": functools.partial(_dropout_add_norm, False),
        **_lacking_forms("layer_norm", "DropoutAddLayerNorm"),
    },
    "flash_attn.ops.rms_norm": {
        "rms_norm": lambda x, weight, epsilon: layer_norm_fn(x, weight, None, eps=epsilon, is_rms_norm=True),
        "dropout_add_rms_norm": functools.partial(_dropout_add_norm, True),
        "RMSNorm": RMSNorm,
        **_lacking_forms("rms_norm", "DropoutAddRMSNorm"),
    },
    "flash_attn.ops.triton.cross_entropy": {"cross_entropy_loss": cross_entropy_loss},
    "flash_attn.losses.cross_entropy": {"CrossEntropyLoss": CrossEntropyLoss, "cross_entropy_loss": cross_entropy_loss},
}
