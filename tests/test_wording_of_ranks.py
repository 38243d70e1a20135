import pytest

from refshard.text import format_ranks


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([3], "rank 3"),
        ([1, 0, 1], "ranks 0, 1"),
        ([*range(4), 6, *range(8, 12)], "ranks 0-3, 6, 8-11"),
        (range(16_384), "ranks 0-16383"),
        (range(0, 16, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14"),
        (range(0, 1024, 8), "128 ranks (0, 8, ..., 1016)"),
    ],
)
def test_ranks_are_listed_in_runs_and_a_long_list_is_counted(ranks, words):
    assert format_ranks(ranks) == words
