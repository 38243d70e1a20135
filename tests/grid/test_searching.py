import itertools

import pytest

from refshard.errors import InputError
from refshard.grid.covering import plan
from refshard.grid.results import GridPart
from refshard.grid.searching import read_shard

SIZES = {"ranks": 3, "accumulation": 2, "recompute": 2, "offload": 2, "optimizer": 3}
CHOICES = [(axis, index) for axis, size in SIZES.items() for index in range(1, size)]
PAIRS = [dict(pair) for pair in itertools.combinations(CHOICES, 2) if pair[0][0] != pair[1][0]]
ACCEPTED = '[[accept]]\nchoices = { recompute = 1 }\nkind = "grad*"\nreason = "It is known."'


def failures(results):
    return [failure["choices"] for failure in results.to_json()["failures"]]


def pairs_of(combinations):
    return {pair for combination in combinations for pair in itertools.combinations(enumerate(combination), 2)}


def test_few_combinations_have_every_pair_that_is_allowed(grid_of):
    grid = grid_of("[[exclude]]\nranks = 2\noffload = 1")
    allowed = [one for one in itertools.product(*map(range, SIZES.values())) if (one[0], one[3]) != (2, 1)]
    assert sorted(plan(grid, is_exhaustive=True)) == allowed[1:]
    assert pairs_of([grid.reference, *plan(grid)]) == pairs_of(allowed)
    assert len(plan(grid)) <= 12


def test_every_fault_of_one_or_two_choices_is_shrunk_to_those(searched):
    for fault in [*(dict([choice]) for choice in CHOICES), *PAIRS]:
        assert failures(searched(fault)) == [fault]


def test_one_fault_does_not_hide_another(searched):
    for faults in list(itertools.combinations(PAIRS, 2))[::7]:
        found = failures(searched(*faults))
        assert len(found) == 2 and all(fault in found for fault in faults)


def test_all_finds_a_fault_of_three_choices(searched):
    fault = {"ranks": 1, "recompute": 1, "optimizer": 2}
    assert failures(searched(fault, is_exhaustive=True)) == [fault]


def test_wrong_numbers_do_not_shrink_into_a_crash(searched):
    found = failures(searched(({"offload": 1}, "error"), {"ranks": 1, "recompute": 1}))
    assert found == [{"offload": 1}, {"ranks": 1, "recompute": 1}]


def test_resuming_does_not_stand_for_a_comparison_with_the_reference(grid_of):
    grid = grid_of("resume = [{}, { resume = true }]")
    against_the_reference = [one[:-1] for one in [grid.reference, *plan(grid)] if not one[-1]]
    assert pairs_of(against_the_reference) == pairs_of(itertools.product(*map(range, SIZES.values())))


def test_no_verdict_is_no_pass(searched):
    results = searched(({"offload": 1}, "no-verdict"))
    assert results.exit_status == 2 and [one["choices"] for one in results.to_json()["no_verdict"]] == [{"offload": 1}]
    assert results.unchecked_pairs > 0
    assert len(searched(({}, "no-verdict")).trials) == 2


def test_shards_share_the_plan_and_find_every_fault_between_them(searched, grid_of):
    shards = [GridPart(number, 3) for number in (1, 2, 3)]
    assert sorted(one for shard in shards for one in searched(shard=shard).planned) == sorted(plan(grid_of()))
    for fault in PAIRS:
        assert any(failures(searched(fault, shard=shard)) == [fault] for shard in shards)


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b", "1/2/3"])
def test_a_wrong_shard_is_refused(text):
    with pytest.raises(InputError, match="I/N"):
        read_shard(text)


def test_an_acceptance_covers_only_its_own_finding(searched):
    assert searched({"recompute": 1}, more=ACCEPTED).exit_status == 0
    assert failures(searched(({"recompute": 1}, "parameter"), more=ACCEPTED)) == [{"recompute": 1}]
    assert failures(searched({"recompute": 1}, {"offload": 1}, more=ACCEPTED)) == [{"offload": 1}]


def test_an_accepted_finding_that_has_gone_is_reported(searched):
    assert searched(more=ACCEPTED).to_json()["stale"] == [{"entry": 1, "reason": "It is known."}]
    assert searched({"recompute": 1}, more=ACCEPTED).to_json()["stale"] == []
