"""CUDA's fused attention. DTensor has sharding rules for CUDA's attention ops, and none for the host's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from refshard_sim.standin.locations import HOST, run_at

aten = torch.ops.aten


def choose_attention(op: Any, _: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """`scaled_dot_product_attention`: flash attention, or with a mask, the memory-efficient kind."""
    is_fused = torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()
    if not (isinstance(query, DTensor) and query.is_cuda and query.ndim == 4 and is_fused):
        return op.decompose(query, key, value, *args, **kwargs)
    mask, dropout, is_causal = args + (None, 0.0, False)[len(args) :]
    scale = kwargs.get("scale")
    if mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)[0]
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    bias = mask.expand(*query.shape[:3], key.shape[2])
    arguments = query, key, value, bias, True, dropout, is_causal
    return aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]


class _Attention:
    """One call's scores, in float32 at least. Its tensors are `[batch, heads, sequence, features]`."""

    def __init__(self, query: Any, key: Any, value: Any, bias: Any, is_causal: bool, scale: float | None) -> None:
        self._groups = query.shape[1] // max(key.shape[1], 1)
        self._dtype = torch.promote_types(query.dtype, torch.float32)
        self._scale = query.shape[-1] ** -0.5 if scale is None else scale
        self._query = query.to(self._dtype)
        self._key, self._value = (tensor.to(self._dtype).repeat_interleave(self._groups, 1) for tensor in (key, value))
        self._scores = self._query @ self._key.mT * self._scale + (0 if bias is None else bias)
        if is_causal:
            self._scores.masked_fill_(torch.ones_like(self._scores, dtype=torch.bool).triu(1), -math.inf)

    def _kept(self, dropout: float, seed: Any) -> Any:
        """Dropout's factor for each score. The backward pass draws it again from the same seed."""
        if not dropout:
            return 1.0
        generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
        kept = run_at(HOST, torch.empty_like(self._scores).bernoulli_, (1 - dropout,), {"generator": generator})
        return kept / (1 - dropout)

    def forward(self, dropout: float, seed: Any) -> tuple[Any, Any]:
        """The output, and the log of each row's sum of exponentials."""
        log_sums = self._scores.logsumexp(-1).nan_to_num(neginf=0)
        return ((self._scores - log_sums[..., None]).exp() * self._kept(dropout, seed)) @ self._value, log_sums

    def backward(self, gradient: Any, output: Any, log_sums: Any, dropout: float, seed: Any) -> tuple[Any, ...]:
        """The gradients of the query, key, value and bias. In ring attention, `output` covers more keys than these."""
        gradient, kept = gradient.to(self._dtype), self._kept(dropout, seed)
        weights = (self._scores - log_sums[..., : self._scores.shape[2], None]).exp()
        of_scores = weights * (gradient @ self._value.mT * kept - (gradient * output).sum(-1, keepdim=True))
        per_head = of_scores.mT @ self._query * self._scale, (weights * kept).mT @ gradient
        of_key, of_value = (gradient.unflatten(1, (-1, self._groups)).sum(2) for gradient in per_head)
        return of_scores @ self._key * self._scale, of_key, of_value, of_scores


def _new_seed(like: Any, dropout: float) -> Any:
    seed = like.new_zeros((), dtype=torch.int64)
    return seed.random_() if dropout else seed


def _sequence_first(values: Any, dtype: torch.dtype) -> Any:
    """The order in memory that DTensor expects of the memory-efficient kernel's results."""
    return values.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


def _flash(
    query: Any, key: Any, value: Any, dropout: float = 0.0, is_causal: bool = False, *, scale: Any = None
) -> Any:
    seed = _new_seed(query, dropout)
    output, log_sums = _Attention(query, key, value, None, is_causal, scale).forward(dropout, seed)
    output = torch.empty_like(query).copy_(output) if output.shape == query.shape else output.to(query.dtype)
    state, unused = seed.repeat(2).view(torch.uint64), seed.new_zeros((), dtype=torch.uint64)
    return output, log_sums, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)


def _flash_backward(gradient: Any, query: Any, key: Any, value: Any, *rest: Any, scale: Any = None) -> Any:
    output, log_sums, *_, dropout, is_causal, state, _ = rest
    attention = _Attention(query, key, value, None, is_causal, scale)
    gradients = attention.backward(gradient, output, log_sums, dropout, state.view(torch.int64))
    return tuple(torch.empty_like(like).copy_(computed) for like, computed in zip((query, key, value), gradients))


def _efficient(
    query: Any, key: Any, value: Any, bias: Any, _: bool, dropout: float = 0.0, is_causal: bool = False, **options: Any
) -> Any:
    seed = _new_seed(query, dropout)
    output, log_sums = _Attention(query, key, value, bias, is_causal, options.get("scale")).forward(dropout, seed)
    padded = torch.nn.functional.pad(log_sums, (0, -log_sums.shape[-1] % 32))
    return _sequence_first(output, query.dtype), padded, seed, torch.zeros_like(seed)


def _efficient_backward(gradient: Any, query: Any, key: Any, value: Any, *rest: Any, scale: Any = None) -> Any:
    bias, output, log_sums, seed, _, dropout, wanted, *is_causal = rest
    attention = _Attention(query, key, value, bias, any(is_causal), scale)
    *gradients, of_bias = attention.backward(gradient, output, log_sums, dropout, seed)
    of_inputs = (_sequence_first(computed, query.dtype) for computed in gradients)
    return *of_inputs, of_bias.to(query.dtype) if wanted[3] else None


CUDA_ONLY_OPS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
