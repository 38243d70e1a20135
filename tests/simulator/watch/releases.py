"""Marks for tests whose scripts cannot run, or rightly get another verdict, on another release of torch."""

import pytest
import torch


def not_on_torch_2_7(reason):
    return pytest.mark.skipif(torch.__version__.startswith("2.7."), reason=f"torch 2.7: {reason}")


needs_average = not_on_torch_2_7("its Gloo cannot average, as FSDP2 and DTensor ask")
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")


def marked(cases, mark, applies):
    """The cases of a parametrized test, with a mark on some."""
    return [pytest.param(case, marks=[mark] if applies(case) else []) for case in cases]
