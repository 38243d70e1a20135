"""Marks for tests whose scripts cannot run, or rightly get another verdict, on the oldest torch."""

import pytest
import torch


def not_on_torch_2_7(reason):
    return pytest.mark.skipif(torch.__version__.startswith("2.7."), reason=f"torch 2.7: {reason}")


needs_average = not_on_torch_2_7("its Gloo cannot average, as FSDP2 and DTensor ask")


def averaging(cases, is_averaged):
    """The cases of a parametrized test, with `needs_average` on some."""
    return [pytest.param(case, marks=[needs_average] if is_averaged(case) else []) for case in cases]
