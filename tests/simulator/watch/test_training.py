"""A sample of training_matrix.py."""

import importlib.util

import pytest

from tests.simulator.watch.releases import needs_average
from tests.simulator.watch.training_matrix import faults, train

needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")


@pytest.mark.parametrize(
    ("model", "parallel", "dtype"),
    [
        ("transformer", "ddp", "float32"),
        pytest.param("transformer", "hsdp", "float32", marks=needs_average),
        pytest.param("transformer", "tp", "float32", marks=pytest.mark.long),
        pytest.param("transformer", "fsdp+sp", "bfloat16", marks=[needs_average, pytest.mark.long]),
        pytest.param("llama", "fsdp+tp", "bfloat16", marks=[needs_transformers, needs_average, pytest.mark.long]),
    ],
)
def test_correct_training_gives_no_finding(model, parallel, dtype):
    assert faults(train(model, parallel, dtype, steps=2), parallel) == []
