"""A sample of training_matrix.py."""

import importlib.util

import pytest

from tests.simulator.watch.training_matrix import faults, train

needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")


@pytest.mark.parametrize(
    ("model", "parallel", "dtype"),
    [
        ("transformer", "ddp", "float32"),
        ("transformer", "hsdp", "float32"),
        ("transformer", "tp", "float32"),
        ("transformer", "fsdp+sp", "bfloat16"),
        pytest.param("llama", "fsdp+tp", "bfloat16", marks=needs_transformers),
    ],
)
def test_correct_training_gives_no_finding(model, parallel, dtype):
    assert faults(train(model, parallel, dtype, steps=2), parallel) == []
