"""Which epochs repeat or leave out samples."""

import numpy as np
import pytest

from refshard.training.checks.epochs import RankEpoch, count_crossings, dropped, repeated, same_order, takes_each_once
from refshard.training.records.schema import Stored
from refshard.training.records.split import Epoch

LENGTH, BATCH = 103, 4
ORDER = np.random.default_rng(0).permutation(LENGTH)


def streams(*indices, fingerprint="one", is_shuffled=True):
    stored = Stored(1, 0, "0", (), "int64")
    epoch = Epoch(0, 1, BATCH, 1, 0, True, stored, (), LENGTH, fingerprint, is_shuffled)
    return [RankEpoch(rank, epoch, np.asarray(own)) for rank, own in enumerate(indices)]


def strided(order):
    return order[::2], order[1::2]


@pytest.mark.parametrize(
    ("ranks", "causes"),
    [
        (streams(*strided(np.resize(ORDER, 104))), []),
        (streams(*strided(ORDER[:96])), []),
        (streams(*strided(ORDER), *strided(ORDER)), []),
        (streams(ORDER, ORDER[::-1], fingerprint=""), []),
        (streams(ORDER, ORDER[::-1]), ["repeated-samples"]),
        (streams(ORDER[::2], np.arange(LENGTH)[1::2]), ["repeated-samples", "dropped-samples"]),
        (streams(*strided(ORDER[:95])), ["dropped-samples"]),
    ],
    ids=["padded", "drop-last", "shared", "own-datasets", "no-sampler", "two-seeds", "a-step-short"],
)
def test_an_epoch_is_held_to_one_ranks(ranks, causes):
    findings = (rule(ranks, streams(ORDER)) for rule in (repeated, dropped))
    assert [finding.cause for finding in findings if finding] == causes


def test_a_reference_that_repeats_or_draws_a_few_sets_no_standard():
    orders = ORDER, ORDER[:100], ORDER[:30], np.random.default_rng(0).integers(LENGTH, size=LENGTH)
    assert [takes_each_once(streams(order)) for order in orders] == [True, True, False, False]


def test_only_a_shuffled_order_that_comes_again_is_warned_of():
    assert [warning.kind for warning in same_order([streams(ORDER)] * 2)] == ["same-order"]
    assert not list(same_order([streams(ORDER), streams(ORDER[::-1])]))
    assert not list(same_order([streams(ORDER, is_shuffled=False)] * 2))


def test_rows_tell_own_shuffles_from_draws_with_replacement_and_from_later_epochs():
    generator = np.random.default_rng(0)
    assert count_crossings([generator.permutation(320)[:160].reshape(20, 8).tolist() for _ in range(2)])
    for length in range(8, 2000, 8):
        assert not count_crossings(generator.integers(length, size=(2, 20, 8)).tolist())
    halves = np.arange(160).reshape(2, 10, 8)
    assert not count_crossings(np.concatenate([halves, halves[::-1]], 1).tolist())
