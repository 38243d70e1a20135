"""flash-attn's attention. Tensors are `[batch, sequence, heads, features]`, or sequences end to end with no batch.

The functions have the signatures of release 2.8, which libraries read to learn what is supported.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from refshard_sim.standin.libraries.arithmetic import kernel, precise
from refshard_sim.standin.libraries.importing import Modules, lacking
from refshard_sim.standin.missing import no_stand_in

VERSION = "2.8.3"
_attention_kernel = kernel("flash-attn's attention")


@dataclass(frozen=True)
class _FlashAttention:
    dropout: float
    scale: float | None
    is_causal: bool
    window: tuple[int, int]
    softcap: float
    slopes: Any
    bounds: tuple[Any, Any] | None = None
    """For sequences of variable length, where each starts and ends among the queries and among the keys."""

    def _scores(self, query: Any, key: Any) -> tuple[Any, Any]:
        """The scores, `[batch, heads, queries, keys]`, and which are masked. The last query is at the last key."""
        scores = _by_head(query, query) @ _by_head(key, query).mT
        scores = scores * (query.shape[-1] ** -0.5 if self.scale is None else self.scale)
        if self.softcap > 0:
            scores = (scores / self.softcap).tanh() * self.softcap
        queries, keys = (torch.arange(length, device=query.device) for length in scores.shape[-2:])
        ahead = keys - (queries[:, None] + len(keys) - len(queries))
        if self.slopes is not None:
            scores = scores - self.slopes.detach()[..., None, None] * ahead.abs()
        left, right = (math.inf if reach < 0 else reach for reach in self.window)
        return scores, (ahead < -left) | (ahead > (0 if self.is_causal else right))

    def _attend(self, query: Any, key: Any, value: Any, log_sums: Any) -> tuple[Any, Any, Any]:
        """The output, each row's log of its sum of exponentials, and its weights' sum. A row with no key gives 0."""
        scores, masked = self._scores(query, key)
        if log_sums is None:
            is_empty = masked.all(-1)
            scores = scores.masked_fill(masked & ~is_empty[:, None], -math.inf)
            weights = scores.softmax(-1).masked_fill(masked, 0)
            log_sums = scores.detach().logsumexp(-1).masked_fill(is_empty, math.inf)
        else:
            weights = (scores - log_sums[..., None]).masked_fill(masked, -math.inf).exp()
        kept = F.dropout(weights, self.dropout) if self.dropout else weights
        return (kept @ _by_head(value, query)).transpose(1, 2), log_sums, weights.sum(-1)

    def _attend_all(self, query: Any, key: Any, value: Any, log_sums: Any = None) -> tuple[Any, ...]:
        _check(query, key, value, 4 if self.bounds is None else 3)
        if self.bounds is None:
            return self._attend(query, key, value, log_sums)
        parts = []
        spans = (_spans(bounds, len(tensor)) for bounds, tensor in zip(self.bounds, (query, key)))
        for index, (queries, keys) in enumerate(zip(*spans, strict=True)):
            one = replace(self, slopes=self.slopes[index]) if getattr(self.slopes, "ndim", 1) == 2 else self
            sums = None if log_sums is None else log_sums[None, :, queries]
            parts.append(one._attend(query[None, queries], key[None, keys], value[None, keys], sums))
        output, log_sums, totals = (torch.cat(results, dim)[0] for results, dim in zip(zip(*parts), (1, 2, 2)))
        # Tokens outside every sequence are padding.
        first = int(self.bounds[0][0])
        around = first, len(query) - first - len(output)
        return F.pad(output, (0, 0, 0, 0, *around)), F.pad(log_sums, around), F.pad(totals, around)

    @_attention_kernel
    def forward(self, query: Any, key: Any, value: Any, with_log_sums: bool) -> Any:
        output, log_sums, _ = self._attend_all(query, key, value)
        output = output.type_as(query).contiguous()
        return (output, log_sums, query.new_empty(0)) if with_log_sums else output

    def raw_forward(self, query: Any, key: Any, value: Any) -> tuple[Any, ...]:
        state = torch.cuda.get_rng_state().view(torch.int64)
        with torch.no_grad():
            return *self.forward(query, key, value, with_log_sums=True), state

    @_attention_kernel
    def raw_backward(self, gradient: Any, inputs: Any, output: Any, log_sums: Any, targets: Any, state: Any) -> Any:
        """The kernel's backward pass. In ring attention, `output` and `log_sums` cover more keys than `inputs` do."""
        gradient = precise(gradient.detach())
        shared = (gradient * precise(output.detach())).sum(-1).mT
        with torch.enable_grad(), _drawing_from(state if self.dropout else None):
            query, key, value = leaves = [precise(tensor.detach()).requires_grad_() for tensor in inputs]
            part, _, totals = self._attend_all(query, key, value, log_sums.detach())
            # With the sums held fixed, the second term is what the softmax's normalization takes away.
            gradients = torch.autograd.grad((part, totals), leaves, (gradient, -shared))
        for target, values in zip(targets, gradients):
            if target is not None:
                target.data.copy_(values)
        return shared


def _by_head(tensor: Any, query: Any) -> Any:
    """Heads first, with each of a key's or a value's repeated for its group of the query's."""
    return precise(tensor).transpose(1, 2).repeat_interleave(query.shape[2] // tensor.shape[2], 1)


def _check(query: Any, key: Any, value: Any, ndim: int) -> None:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
    if query.ndim != ndim or key.ndim != ndim or key.shape != value.shape or query.shape[:-3] != key.shape[:-3]:
        raise RuntimeError(
            f"q, k and v must have {ndim} dimensions and one batch size, and k and v one shape: {shapes}"
        )
    if query.shape[-2] % key.shape[-2]:
        raise RuntimeError(f"The number of heads in k and v must divide that in q: {shapes}")


def _spans(bounds: Any, tokens: int) -> list[slice]:
    if bounds.dtype != torch.int32:
        raise RuntimeError(f"cu_seqlens must have dtype int32, not {bounds.dtype}")
    edges = bounds.tolist()
    if len(edges) < 2 or edges != sorted(edges) or edges[0] < 0 or edges[-1] > tokens:
        raise RuntimeError(f"cu_seqlens must rise from 0 to at most the {tokens} tokens that there are: {edges}")
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _bounds(of_queries: Any, of_keys: Any, most_queries: int, *unsupported: Any) -> tuple[Any, Any]:
    """Check the sequences' bounds. The kernel would leave unwritten the rows past `max_seqlen_q`, rounded up to 128."""
    if any(argument is not None for argument in unsupported):
        raise no_stand_in("flash-attn's attention over a paged or padded cache")
    if len(of_queries) > 1 and (longest := int(of_queries.diff().max())) > math.ceil(most_queries / 128) * 128:
        raise RuntimeError(f"max_seqlen_q is {int(most_queries)}, and cu_seqlens_q has a sequence of {longest}")
    return of_queries, of_keys


@contextlib.contextmanager
def _drawing_from(state: Any) -> Iterator[None]:
    """Draw from an earlier state of the generator, so that dropout repeats the forward pass's masks."""
    if state is None:
        yield
        return
    now = torch.cuda.get_rng_state()
    torch.cuda.set_rng_state(state.view(torch.uint8))
    try:
        yield
    finally:
        torch.cuda.set_rng_state(now)


# fmt: off
def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    attention = _FlashAttention(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attention.forward(q, k, v, return_attn_probs)


def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Any = None,
) -> Any:
    bounds = _bounds(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table)
    attention = _FlashAttention(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, bounds)
    return attention.forward(q, k, v, return_attn_probs)


def _flash_attn_forward(
    q: Any, k: Any, v: Any, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Any, return_softmax: bool,
) -> Any:
    window = window_size_left, window_size_right
    return _FlashAttention(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes).raw_forward(q, k, v)


def _flash_attn_backward(
    dout: Any, q: Any, k: Any, v: Any, out: Any, softmax_lse: Any, dq: Any, dk: Any, dv: Any, dropout_p: float,
    softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: Any, deterministic: bool, rng_state: Any = None,
) -> Any:
    window = window_size_left, window_size_right
    attention = _FlashAttention(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return attention.raw_backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), rng_state)


def _flash_attn_varlen_forward(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, alibi_slopes: Any = None, return_softmax: bool = False, block_table: Any = None,
    leftpad_k: Any = None, seqused_k: Any = None, zero_tensors: bool = False,
) -> Any:
    window = window_size_left, window_size_right
    bounds = _bounds(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table, leftpad_k, seqused_k)
    return _FlashAttention(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, bounds).raw_forward(q, k, v)


def _flash_attn_varlen_backward(
    dout: Any, q: Any, k: Any, v: Any, out: Any, softmax_lse: Any, dq: Any, dk: Any, dv: Any, cu_seqlens_q: Any,
    cu_seqlens_k: Any, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Any, deterministic: bool,
    rng_state: Any = None, zero_tensors: bool = False,
) -> Any:
    window, bounds = (window_size_left, window_size_right), _bounds(cu_seqlens_q, cu_seqlens_k, max_seqlen_q)
    attention = _FlashAttention(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, bounds)
    return attention.raw_backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), rng_state)
# fmt: on


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **kwargs: Any) -> Any:
    query, key, value = qkv.unbind(-3)
    return flash_attn_func(query, key, value, *args, **kwargs)


def flash_attn_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    key, value = kv.unbind(-3)
    return flash_attn_func(q, key, value, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **kwargs: Any) -> Any:
    query, key, value = qkv.unbind(-3)
    return flash_attn_varlen_func(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    key, value = kv.unbind(-3)
    return flash_attn_varlen_func(q, key, value, *args, **kwargs)


def index_first_axis(input: Any, indices: Any) -> Any:
    return input[indices]


def index_put_first_axis(values: Any, indices: Any, first_axis_dim: int) -> Any:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def pad_input(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _unpadded(states: Any, kept: Any, lengths: Any) -> tuple[Any, Any, Any, int]:
    indices = kept.flatten().nonzero().flatten()
    return states.flatten(0, 1)[indices], indices, F.pad(lengths.cumsum(0).int(), (1, 0)), int(lengths.max())


def unpad_input(hidden_states: Any, attention_mask: Any, unused_mask: Any = None) -> tuple[Any, ...]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_unpadded(hidden_states, kept, kept.int().sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(hidden_states: Any, attention_mask_in_length: Any) -> tuple[Any, ...]:
    """Each row of the mask lists the lengths of the sequences in that row, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


_PUBLIC = {name: function for name, function in globals().items() if name.startswith("flash_attn_")}
_PUBLIC |= lacking("flash-attn", "flash_attn_with_kvcache")
_RAW = _flash_attn_forward, _flash_attn_backward, _flash_attn_varlen_forward, _flash_attn_varlen_backward
_PADDING = index_first_axis, index_put_first_axis, pad_input, unpad_input, unpad_input_for_concatenated_sequences

MODULES: Modules = {
    "flash_attn": {"__version__": VERSION, **_PUBLIC},
    "flash_attn.flash_attn_interface": {
        **_PUBLIC,
        **{prefix + function.__name__: function for function in _RAW for prefix in ("", "_wrapped")},
        **lacking(
            "flash-attn", *(f"FlashAttn{a}{b}Func" for a in ("", "Varlen") for b in ("", "KVPacked", "QKVPacked"))
        ),
    },
    "flash_attn.bert_padding": {
        **{function.__name__: function for function in _PADDING},
        **lacking("flash-attn", "IndexFirstAxis", "IndexPutFirstAxis", "index_first_axis_residual"),
    },
}
