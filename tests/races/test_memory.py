"""`Memory` keeps few of a storage's uses. It must answer as a list of all of them would."""

import random

import pytest

from refshard_sim.capture.races.memory import WHOLE, Memory, Use
from refshard_sim.standin.lanes import Lane

ELEMENTS = 6


def draw_region(rng):
    """A region, and the elements that it covers."""
    if rng.random() < 0.8:
        return WHOLE, set(range(ELEMENTS))
    start, step = rng.randrange(ELEMENTS), rng.choice([1, 2])
    elements = range(start, rng.randint(start + 1, ELEMENTS), step)
    return (start, (len(elements),), (step,), 4, False), set(elements)


@pytest.mark.parametrize("is_allocation_seen", [False, True])
def test_a_conflict_is_found_exactly_when_some_earlier_use_is_unordered(is_allocation_seen):
    answers = []
    for seed in range(500):
        rng, memory, history = random.Random(seed), Memory(0), []
        lanes = [Lane("gloo", name) for name in "abc"]  # The stand-in keeps a list of every other kind of lane.
        if is_allocation_seen:
            memory.allocate(lanes[0], ())
        for _ in range(12):
            lane, is_write = rng.choices(lanes, [6, 1, 1])[0], rng.random() < 0.4
            if rng.random() < 0.5:
                lane.wait(rng.choice(lanes).mark())
            region, elements = draw_region(rng)
            unordered = [
                (use, has_written)
                for use, has_written, covered in history
                if (is_write or has_written) and covered & elements and not lane.follows(use.lane, use.tick)
            ]
            found = None if lane is memory.sole_lane else memory.conflict(lane, is_write, region)
            assert found in unordered if unordered else found is None, seed
            answers.append(found is None)
            use = Use(f"op {len(history)}", lane, lane.clock[lane], ())
            memory.note(use, is_write, region)
            history.append((use, is_write, elements))
    assert 0.2 < sum(answers) / len(answers) < 0.8
