"""Triton's kernels against plain torch."""

import torch
import triton
import triton.language as tl
from checks import GPU, run_checks
from torch.testing import assert_close
from triton.language.extra.libdevice import rsqrt

from refshard_sim.capture.training.widening import widen
from refshard_sim.standin import NoStandInError

torch.manual_seed(0)


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=["width"])
@triton.jit
def rms_norm(x, weight, out, width, eps, BLOCK: tl.constexpr):
    for row in range(tl.program_id(0) * 2, tl.program_id(0) * 2 + 2):
        columns = tl.arange(0, BLOCK)
        values = tl.load(x + row * width + columns, columns < width, 0).to(tl.float32)
        scaled = values * rsqrt((values * values).sum(0) / width + eps.to(tl.float32))
        result = scaled.to(out.dtype.element_ty) * tl.load(weight + columns, columns < width) * 2
        tl.store(out + row * width + columns, result, columns < width)


@triton.jit
def rounded(x):
    tl.store(x, tl.load(x).to(tl.bfloat16))


@triton.jit
def in_assembly(x):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(x + tl.arange(0, 4), tl.inline_asm_elementwise("neg.f32 $0, $1;", "=r,r", [values], tl.float32, True, 1))


@triton.jit
def misspelt(x):
    tl.store(x, tl.lod(x))


def check_a_norm_in_each_dtype():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x, weight = torch.randn(4, 6, device=GPU, dtype=dtype), torch.randn(6, device=GPU, dtype=dtype)
        out = torch.empty_like(x)
        rms_norm[lambda meta: [meta["width"] // 3]](x, weight, out, 6, 0.1)
        assert_close(out, torch.nn.functional.rms_norm(x.float(), (6,), eps=0.1).to(dtype) * weight * 2)


def check_that_a_wrong_kernel_is_told_from_a_limit_of_the_interpreter():
    for kernel, expected in ((misspelt, triton.CompilationError), (in_assembly, NoStandInError)):
        try:
            kernel[(1,)](torch.ones(4, device=GPU))
        except expected as error:
            assert kernel.fn.__name__ in str(error)
            assert "Nor could it be compiled" not in str(getattr(error.__cause__, "__notes__", ""))
        else:
            raise AssertionError(f"{kernel} ran")


def check_that_widening_reaches_a_kernels_casts():
    x = torch.full((1,), 1.006, device=GPU)
    rounded[(1,)](x)
    assert x.item() == 1.0078125
    widen()
    x = torch.full((1,), 1.006, device=GPU, dtype=torch.bfloat16)
    rounded[(1,)](x)
    assert x.dtype == torch.bfloat16 and abs(x.item() - 1.006) < 1e-6


run_checks(globals())
