"""flash-attn against plain torch."""

import importlib.metadata
import importlib.util

import flash_attn
import torch
import torch.nn.functional as F
from checks import GPU, raises, run_checks
from flash_attn import flash_attn_func, flash_attn_interface, flash_attn_varlen_func
from flash_attn.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences
from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.ops.rms_norm import dropout_add_rms_norm
from flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn
from torch.testing import assert_close

torch.manual_seed(0)
torch.set_default_device(GPU)


def inputs(queries=5, keys=5, key_heads=2):
    shapes = (queries, 4), (keys, key_heads), (keys, key_heads)
    return [torch.randn(2, *shape, 8, requires_grad=True) for shape in shapes]


def plain(tensors, mask=None, **options):
    by_head = (tensor.transpose(1, 2) for tensor in tensors)
    return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True, **options).transpose(1, 2)


def picture(rows):
    return torch.tensor([[mark == "1" for mark in row] for row in rows.split()])


def same_with_gradients(result, expected, tensors):
    assert_close(result, expected)
    weights = torch.randn_like(result)
    assert_close(*(torch.autograd.grad(output, tensors, weights) for output in (result, expected)))


def check_that_probes_find_it():
    assert importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn.cute")
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    assert "flash_attn" in [package.name for package in importlib.metadata.distributions()]


def check_masks():
    for rows, options in (
        ("111 111 111", {}),
        ("11110 11111", {"causal": True}),
        ("00 00 10 11", {"causal": True}),
        ("01100 00110 00011", {"causal": True, "window_size": (1, 3)}),
        ("1110 1111 0111 0011", {"window_size": (1, 2)}),
        ("1111 0111 0011", {"window_size": (1, -1)}),
    ):
        tensors = inputs(*picture(rows).shape)
        result = flash_attn_func(*tensors, softmax_scale=0.7, **options)
        same_with_gradients(result, plain(tensors, picture(rows), scale=0.7), tensors)


def check_alibi_and_softcap():
    q, k, v = tensors = inputs(2, 3, key_heads=4)
    slopes, distances = torch.rand(2, 4), torch.tensor([[1.0, 0, 1], [2, 1, 0]])
    bias = -slopes[..., None, None] * distances
    same_with_gradients(flash_attn_func(*tensors, alibi_slopes=slopes), plain(tensors, bias), tensors)
    scores = 0.5 * (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 / 0.5).tanh()
    result, log_sums, _ = flash_attn_func(*tensors, softcap=0.5, return_attn_probs=True)
    same_with_gradients(result, torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), tensors)
    assert_close(log_sums, scores.logsumexp(-1))


def check_packed_forms_and_dtypes():
    q, k, v = inputs(key_heads=4)
    expected, qkv = plain((q, k, v), is_causal=True), torch.stack((q, k, v), 2)
    assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, causal=True), expected)
    assert_close(flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], 0.0, None, True), expected)
    bounds = torch.tensor([0, 5, 10], dtype=torch.int32)
    result = flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), bounds, 5, causal=True)
    assert_close(result, expected.flatten(0, 1))
    with torch.autocast("cuda", torch.bfloat16):
        result = flash_attn.flash_attn_qkvpacked_func(qkv.half())
    assert_close(result, plain(qkv.half().float().unbind(2)).half())


def check_variable_lengths():
    tensors, mask = inputs(), picture("11100 01111")
    (q, indices, bounds, longest, _), (k, *_), (v, *_) = (unpad_input(tensor, mask) for tensor in tensors)
    assert (bounds.tolist(), longest) == ([0, 3, 7], 4)
    result = pad_input(flash_attn_varlen_func(q, k, v, bounds, bounds, 4, 4, causal=True), indices, 2, 5)
    expected = plain(tensors, mask[:, None, None] & torch.ones(5, 5, dtype=torch.bool).tril())
    same_with_gradients(result, expected * mask[..., None, None], tensors)

    of_queries = torch.tensor([0, 2, 2, 3], dtype=torch.int32)
    of_keys = torch.tensor([0, 3, 4, 7], dtype=torch.int32)
    result = flash_attn_varlen_func(q[:4], k, v, of_queries, of_keys, 2, 3, causal=True)
    assert_close(result[None], plain((q[None, :4], k[None], v[None]), picture("1100000 1110000 0000111 0000000")))
    _, indices, joined, _ = unpad_input_for_concatenated_sequences(
        torch.ones(2, 3), torch.tensor([[1, 2, 0], [2, 0, 0]])
    )
    assert (indices.tolist(), joined.tolist()) == ([0, 1, 2, 3, 4], [0, 1, 3, 5])
    with raises("int32"):
        flash_attn_varlen_func(q, k, v, bounds.long(), bounds, 4, 4)
    with raises("at most the 7 tokens"):
        flash_attn_varlen_func(q, k, v, bounds * 2, bounds, 8, 4)


def check_ring_attention_from_the_raw_kernels():
    q, k, v = tensors = inputs(4, 6)
    gradient, halves = torch.randn_like(q), list(zip(k.chunk(2, 1), v.chunk(2, 1)))
    settings = 0.0, 0.3, False, -1, -1, 0.0, None, False
    outputs, sums, *_ = zip(*(flash_attn_interface._flash_attn_forward(q, *half, *settings) for half in halves))
    total = torch.logaddexp(*sums)
    output = sum(part * (share - total).exp().mT[..., None] for part, share in zip(outputs, sums))
    parts = [[torch.empty_like(tensor) for tensor in (q, *half)] for half in halves]
    for half, targets in zip(halves, parts):
        flash_attn_interface._flash_attn_backward(gradient, q, *half, output, total, *targets, *settings)
    of_q, of_k, of_v = zip(*parts)
    expected = torch.autograd.grad(plain(tensors, scale=0.3), tensors, gradient)
    assert_close((sum(of_q), torch.cat(of_k, 1), torch.cat(of_v, 1)), expected)


def check_dropout():
    q, k, v = tensors = [tensor.flatten(0, 1) for tensor in inputs()]
    bounds = (torch.tensor([0, 4, 10], dtype=torch.int32),) * 2
    torch.manual_seed(1)
    result = flash_attn_varlen_func(*tensors, *bounds, 6, 6, 0.5, 0.3, True)
    ones = flash_attn_func(*inputs(1, 1)[:2], torch.ones(2, 1, 2, 8), dropout_p=0.5)
    assert ones.unique().tolist() == [0, 2]
    torch.manual_seed(1)
    settings = *bounds, 6, 6, 0.5, 0.3, True, -1, -1, 0.0, None, False
    output, sums, _, state = flash_attn_interface._flash_attn_varlen_forward(*tensors, *settings)
    targets = [torch.empty_like(tensor) for tensor in tensors]
    flash_attn_interface._flash_attn_varlen_backward(q, q, k, v, output, sums, *targets, *settings, state)
    assert_close(targets, torch.autograd.grad(result, tensors, q))


def check_rotary_embeddings():
    x = torch.randn(2, 3, 2, 6, requires_grad=True)
    angles = torch.arange(5)[:, None] * torch.tensor([1, 0.01])
    turns, tables = torch.polar(torch.ones(5, 2), angles)[:, None], (angles.cos(), angles.sin())
    halves = torch.complex(x[..., :2], x[..., 2:4]) * torch.stack((turns[:3], turns[2:]))
    expected = torch.cat((halves.real, halves.imag, x[..., 4:]), -1)
    offsets, bounds = torch.tensor([0, 2]), torch.tensor([0, 3, 6], dtype=torch.int32)
    same_with_gradients(apply_rotary_emb(x, *tables, seqlen_offsets=offsets), expected, x)
    flat = apply_rotary_emb(x.flatten(0, 1), *tables, seqlen_offsets=offsets, cu_seqlens=bounds, max_seqlen=3)
    assert_close(flat, expected.flatten(0, 1))

    neighbours = torch.view_as_real(torch.complex(x[..., 0:4:2], x[..., 1:4:2]) * turns[1:4]).flatten(-2)
    expected, qkv = torch.cat((neighbours, x[..., 4:]), -1), torch.stack((x, x, x), 2)
    rotary = RotaryEmbedding(4, interleaved=True)
    q, kv = rotary(x.clone(), qkv[:, :, 1:].clone(), seqlen_offset=1)
    assert_close((q, *kv.unbind(2)), (expected, expected, x))
    same_with_gradients(rotary(qkv, seqlen_offset=1), torch.stack((expected, expected, x), 2), x)
    assert_close(qkv[:, :, 0], expected)


def check_norms_and_the_loss():
    x, residual, (weight, bias) = torch.randn(3, 4), torch.randn(3, 4), torch.randn(2, 4)
    result = layer_norm_fn(x.half(), weight, bias, residual, eps=0.1, prenorm=True, zero_centered_weight=True)
    total = x.half().float() + residual
    assert_close(result, (F.layer_norm(total, (4,), weight + 1, bias, 0.1).half(), total))
    result = dropout_add_rms_norm(x, residual, weight, None, 0.0, 0.1, layerscale=bias)
    assert_close(result, F.rms_norm(x * bias + residual, (4,), weight, 0.1))
    assert_close(RMSNorm(4, dropout_p=0.5).eval()(x), F.rms_norm(x, (4,), eps=1e-5))
    labels = torch.tensor([1, -100, 3])
    expected = F.cross_entropy(x * 2, labels, label_smoothing=0.1) + 0.5 * (x[::2] * 2).logsumexp(-1).square().mean()
    assert_close(CrossEntropyLoss(label_smoothing=0.1, logit_scale=2, lse_square_scale=0.5)(x, labels), expected)


run_checks(globals())
