import itertools

import numpy as np
import pytest

from refshard.layout.boxes import TilingFault, overlapping_pairs, tiling_faults
from refshard.layout.overlap import box_slices


def random_boxes(rng, ndim):
    count = rng.integers(0, 7)
    return rng.integers(0, 4, (count, ndim)), rng.integers(0, 4, (count, ndim))


@pytest.mark.parametrize("ndim", range(4))
@pytest.mark.parametrize("scale", [1, 2**58])
def test_overlapping_pairs_equal_a_comparison_of_all_pairs(ndim, scale):
    rng = np.random.default_rng(ndim)
    for _ in range(200):
        (at, size), (other_at, other_size) = random_boxes(rng, ndim), random_boxes(rng, ndim)
        expected = [
            (a, b)
            for a, b in itertools.product(range(len(at)), range(len(other_at)))
            if ((at[a] < other_at[b] + other_size[b]) & (other_at[b] < at[a] + size[a])).all()
        ]
        assert (
            sorted(zip(*overlapping_pairs(at * scale, size * scale, other_at * scale, other_size * scale))) == expected
        )


@pytest.mark.parametrize("ndim", range(4))
def test_faults_are_exactly_the_elements_not_covered_once(ndim):
    rng = np.random.default_rng(ndim)
    for _ in range(100):
        shape, (offsets, sizes) = tuple(rng.integers(0, 5, ndim)), random_boxes(rng, ndim)
        covered = np.zeros((len(offsets), *shape), bool)
        for box, (at, size) in enumerate(zip(offsets, sizes)):
            covered[(box, *box_slices(at, size))] = True
        reported = np.zeros(shape, int)
        for fault in tiling_faults(shape, offsets, sizes, limit=1000):
            region = box_slices(fault.offsets, fault.sizes)
            reported[region] += 1
            assert all((covered[(box, *region)] == (box in fault.boxes)).all() for box in range(len(offsets)))
        assert (reported == (covered.sum(axis=0) != 1)).all()


def test_a_dropped_chunk_is_one_gap():
    offsets = np.array(list(itertools.product(range(0, 300, 3), range(0, 200, 2))))
    sizes = np.tile([3, 2], (len(offsets), 1))
    assert tiling_faults((300, 200), offsets, sizes) == []
    assert tiling_faults((300, 200), np.delete(offsets, 105, 0), sizes[1:]) == [TilingFault((3, 10), (3, 2), ())]
