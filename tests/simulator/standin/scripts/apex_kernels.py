"""Apex against plain torch."""

import copy
from functools import partial

import amp_C
import apex
import fused_weight_gradient_mlp_cuda
import scaled_masked_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda
import torch
import torch.nn.functional as F
from apex.multi_tensor_apply import multi_tensor_applier
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction, fused_rms_norm
from checks import GPU, Lamb, run_checks, steps_alike
from torch import optim
from torch.testing import assert_close

torch.manual_seed(0)
torch.set_default_device(GPU)


def check_optimizers():
    torch.set_default_device(None)
    fused, common = apex.optimizers, {"lr": 0.1, "weight_decay": 0.2}
    adam = common | {"betas": (0.8, 0.9), "eps": 0.01}
    steps_alike(partial(fused.FusedAdam, **adam), partial(optim.AdamW, **adam))
    steps_alike(partial(fused.FusedAdam, adam_w_mode=False, **adam), partial(optim.Adam, **adam))
    steps_alike(partial(fused.FusedAdagrad, **common), partial(optim.Adagrad, **common))
    for sgd in ({}, {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}):
        steps_alike(partial(fused.FusedSGD, **common, **sgd), partial(optim.SGD, **common, **sgd))
    steps_alike(partial(fused.FusedLAMB, use_nvlamb=True, **adam), partial(Lamb, max_norm=1, **adam))
    only_with_decay = partial(Lamb, ratio=lambda ratio, group: ratio if group["weight_decay"] else 1, **adam)
    steps_alike(partial(fused.FusedLAMB, max_grad_norm=100, **adam), only_with_decay)
    torch.set_default_device(GPU)


def check_master_weights_keep_steps_that_bfloat16_loses():
    for has_masters, end in ((False, 1.0), (True, 0.98828125)):
        weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
        optimizer = apex.optimizers.FusedAdam([weight], capturable=True, master_weights=has_masters)
        weight.grad = torch.ones_like(weight)
        for _ in range(12):
            optimizer.step()
        assert (weight.item(), optimizer.state[weight]["exp_avg"].dtype) == (end, torch.float32)


def check_multi_tensor_ops():
    flag, tensors = torch.zeros(1, dtype=torch.int32), [torch.tensor([3.0, 4.0]), torch.tensor([[12.0]])]
    total, each = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [tensors], True)
    assert (total.tolist(), each.tolist(), total.device) == ([13], [5, 12], GPU)
    halves = [torch.empty_like(tensor, dtype=torch.float16) for tensor in tensors]
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [tensors, halves], 0.5)
    multi_tensor_applier(amp_C.multi_tensor_axpby, flag, [tensors, halves, tensors], 1, 4, -1)
    assert (halves[0].tolist(), tensors[0].tolist(), flag.item()) == ([1.5, 2], [9, 12], 0)
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [[tensors[0] / 0], halves[:1]], 1.0)
    assert flag.item() == 1


def check_norms():
    x = torch.randn(2, 3, 4)
    for fused, plain in ((FusedLayerNorm, torch.nn.LayerNorm), (FusedRMSNorm, torch.nn.RMSNorm)):
        for arguments in ((4, 0.1), ((3, 4), 0.1, False)):
            norm, expected = copy.deepcopy(fused(*arguments)), plain(*arguments)
            assert_close(norm.state_dict(), expected.state_dict())
            for parameter in expected.parameters():
                torch.nn.init.normal_(parameter)
            norm.load_state_dict(expected.state_dict())
            assert_close(norm(x), expected(x))
    weight, bias = torch.randn(2, 4)
    result = FusedLayerNormAffineFunction.apply(x.bfloat16(), weight, bias, (4,), 0.1, True)
    assert_close(result, F.layer_norm(x.bfloat16().float(), (4,), weight, bias, 0.1).bfloat16())
    assert_close(fused_rms_norm(x, (4,), eps=0.1), F.rms_norm(x, (4,), eps=0.1))
    assert MixedFusedLayerNorm(4).half()(x).dtype == torch.float16
    with torch.autocast("cuda", torch.bfloat16):
        assert FusedLayerNorm(4)(x).dtype == torch.bfloat16


def check_the_extensions_for_megatron():
    scores, gradient = torch.randn(2, 4, 4, requires_grad=True), torch.randn(2, 4, 4)
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)
    expected = (scores * 0.5).masked_fill(future, -torch.inf).softmax(-1)
    assert_close(scaled_upper_triang_masked_softmax_cuda.forward(scores, 0.5), expected)
    assert_close(scaled_masked_softmax_cuda.forward(scores, future, 0.5), expected)
    (of_scores,) = torch.autograd.grad(expected, scores, gradient)
    assert_close(scaled_masked_softmax_cuda.backward(gradient, expected, 0.5), of_scores)
    x, weight, total = torch.randn(2, 4, 3), torch.zeros(4, 3, requires_grad=True), torch.ones(4, 3)
    fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(x, gradient, total)
    assert_close(total, 1 + torch.autograd.grad(F.linear(x, weight), weight, gradient)[0])


run_checks(globals())
