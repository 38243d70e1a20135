"""Truncated and altered files give right data or a RefshardError, and nothing else."""

import random

import numpy as np
import pytest

from refshard.dtypes import same_bits
from tests.checkpoint.files.fuzzing import exercise
from tests.checkpoint.files.samples import INTACT, copy_of, description, expected_tensors

CASES = 120


def mutated(data, rng, end=None):
    """`data` cut short, or altered somewhere before `end`."""
    at, count = rng.randrange(end or len(data)), rng.choice([1, 1, 2, 8, 40])
    count = min(count, (end or len(data)) - at)
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
    return rng.choice(
        [
            data[:at],
            data[:at] + flipped + data[at + 1 :],
            data[:at] + flipped + data[at + 1 :],
            data[:at] + rng.randbytes(count) + data[at + count :],
            data[:at] + rng.choice([b"\0", b"\xff"]) * count + data[at + count :],
            data[:at] + data[at + count :],
        ]
    )


def reads_after_mutations(name, pattern, tmp_path, end_of=lambda data: None):
    folder, rng = copy_of(INTACT / name, tmp_path), random.Random(f"{name} {pattern}")
    files = sorted(folder.glob(pattern))
    for _ in range(CASES):
        path = rng.choice(files)
        original = path.read_bytes()
        path.write_bytes(mutated(original, rng, end_of(original)))
        yield exercise(folder)
        path.write_bytes(original)


@pytest.mark.parametrize("pattern", ["*.metadata", "*.distcp"])
@pytest.mark.parametrize("name", ["dev-basic-t216", "dev-odd", "dev-no-collectives"])
def test_torch_format(name, pattern, tmp_path):
    tensors, values = expected_tensors(name), description(name)["non_tensors"]
    right = lost = 0
    for read in reads_after_mutations(name, pattern, tmp_path):
        # The metadata has no checksum, so a key's name can change unseen, and so can the shape of an empty tensor.
        for key in read.keys() & tensors.keys():
            assert same_bits(read[key], tensors[key]) or read[key].size == tensors[key].size == 0, key
            right += 1
        for key in read.keys() & values.keys():
            assert repr(read[key]) == values[key]["repr"]
        lost += len(tensors.keys() - read.keys())
    assert right and lost


@pytest.mark.parametrize("name", ["dev-hf-distributed", "dev-hf-consolidated"])
def test_safetensors_headers(name, tmp_path):
    """Data has no checksum, so only headers are altered. Shards store no global shape: losing one leaves a corner."""
    tensors = expected_tensors(name)
    right = lost = 0
    for read in reads_after_mutations(name, "*.safetensors", tmp_path, lambda d: 8 + int.from_bytes(d[:8], "little")):
        for key in read.keys() & tensors.keys():
            corner = tensors[key][tuple(map(slice, read[key].shape))] if "distributed" in name else tensors[key]
            assert same_bits(read[key], np.asarray(corner)), key
            right += 1
        lost += len(tensors.keys() - read.keys())
    assert right and lost
