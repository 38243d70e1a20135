from types import SimpleNamespace

import numpy as np

from refshard.training import choices
from refshard.training.choices import FEATURES, TokenRoutes
from tests.training.records import drawn


def routes_of(monkeypatch, *calls):
    """Each rank has made one call, in bfloat16."""
    monkeypatch.setattr(choices, "roundoff_of", lambda record: 2**-8)
    parts = [SimpleNamespace(choices=[call]) for call in calls]
    record = SimpleNamespace(steps=1, step=lambda number: parts, load=lambda rank, call: call)
    return TokenRoutes(SimpleNamespace(reference=record, candidate=record))


def test_two_uses_of_a_token_that_rounding_cannot_tell_apart_keep_their_own_scores(monkeypatch):
    rows = drawn(0, 12, FEATURES + 4)
    rows[9] = rows[2] * 1.001
    own = rows.copy()
    own[[2, 9]] = rows[[9, 2]]
    assert np.array_equal(routes_of(monkeypatch, rows[:6], rows[6:]).scores_for(1, own), rows[:, FEATURES:])


def test_tokens_in_another_order_are_found_and_other_scores_are_not_taken(monkeypatch):
    rows = drawn(0, 12, FEATURES + 4)
    own = rows[::-1] * 1.001
    own[0, FEATURES:] += 1
    followed = routes_of(monkeypatch, rows[:6], rows[6:]).scores_for(1, own)
    assert np.array_equal(followed[1:], rows[::-1][1:, FEATURES:]) and np.array_equal(followed[0], own[0, FEATURES:])
