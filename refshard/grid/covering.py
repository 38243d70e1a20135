"""Few combinations that between them have every pair of choices. The same grid gives the same ones on any machine."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from refshard.errors import InputError
from refshard.grid.settings import Combination, Grid, Pattern, chosen

MAX_COMBINATIONS = 1000
Pair: TypeAlias = tuple[tuple[int, int], tuple[int, int]]
"""Two choices, each an axis and an index. A choice paired with itself stands for that one alone."""
_Gain: TypeAlias = Callable[[dict[int, int], int, int], int]
_TRIES = 8
_MOST_DEAD_ENDS = 10_000


def pairs_in(grid: Grid, combination: Combination) -> set[Pair]:
    """Those that its comparison tests. A resumed run is held to itself, so it tests only what goes with resuming."""
    pairs = itertools.combinations_with_replacement(enumerate(combination), 2)
    resuming = {(axis, index) for axis, index in enumerate(combination) if grid.axes[axis].choices[index].resume}
    return {pair for pair in pairs if not resuming or resuming.intersection(pair)}


def plan(grid: Grid, is_exhaustive: bool = False) -> list[Combination]:
    """The combinations to run, with the fewest choices first. Each accepted finding's own is among them."""
    if is_exhaustive:
        found: Iterator[Combination] = filter(any, _combinations(grid, {}, grid.excluded))
    else:
        choices = [(at, index) for at, axis in enumerate(grid.axes) for index in range(len(axis.choices))]
        pairs = itertools.combinations_with_replacement(choices, 2)
        found = cover(grid, {(one, other) for one, other in pairs if one == other or one[0] != other[0]})
    planned = list(itertools.islice(found, MAX_COMBINATIONS + 1))
    if len(planned) > MAX_COMBINATIONS:
        repair = "Leave out --all" if is_exhaustive else "Share the axes among several files"
        raise InputError(f"That takes over {MAX_COMBINATIONS:,} combinations, which is the limit. {repair}.")
    accepted = filter(None, (simplest(grid, acceptance.choices) for acceptance in grid.accepted))
    return sorted({*planned, *accepted}, key=lambda combination: (len(chosen(combination)), combination[::-1]))


def cover(grid: Grid, pairs: Collection[Pair], avoided: Sequence[Pattern] = ()) -> Iterator[Combination]:
    """Combinations that test each of the pairs that any can, and match nothing that is excluded or avoided."""
    wanted, forbidden = set(pairs) - pairs_in(grid, grid.reference), [*grid.excluded, *avoided]

    def gain(taken: dict[int, int], axis: int, index: int) -> int:
        one = axis, index
        return sum((min(one, other), max(one, other)) in wanted for other in (one, *taken.items()))

    while wanted:
        seeds = sorted(wanted, reverse=True)[:: -(-len(wanted) // _TRIES)]
        built = {seed: next(_combinations(grid, _testing(grid, seed), forbidden, gain), None) for seed in seeds}
        wanted -= {seed for seed, combination in built.items() if combination is None}
        if best := max(filter(None, built.values()), key=lambda one: len(pairs_in(grid, one) & wanted), default=None):
            wanted -= pairs_in(grid, best)
            yield best


def simplest(grid: Grid, pattern: Pattern) -> Combination | None:
    """A combination that matches, with first choices wherever the exclusions let it have them."""
    return next(_combinations(grid, pattern, grid.excluded), None)


def without_resuming(grid: Grid) -> dict[int, frozenset[int]]:
    return {
        at: frozenset(index for index, choice in enumerate(axis.choices) if not choice.resume)
        for at, axis in enumerate(grid.axes)
        if any(choice.resume for choice in axis.choices)
    }


def _testing(grid: Grid, pair: Pair) -> Pattern:
    resumes = any(grid.axes[axis].choices[index].resume for axis, index in pair)
    return ({} if resumes else without_resuming(grid)) | {axis: frozenset({index}) for axis, index in pair}


def _combinations(
    grid: Grid, within: Pattern, forbidden: Sequence[Pattern], gain: _Gain = lambda *_: 0
) -> Iterator[Combination]:
    """All that match `within` and nothing forbidden, by backtracking. The first is the greedy one."""
    dead_ends = itertools.count(1)

    def extend(taken: dict[int, int], left: dict[int, set[int]], patterns: Sequence[Pattern]) -> Iterator[Combination]:
        # `patterns` are what is left of those that can still match. One that has a single axis rules choices out.
        left = {axis: set(indices) for axis, indices in left.items()}
        for axis, indices in (item for pattern in patterns if len(pattern) == 1 for item in pattern.items()):
            left[axis] -= indices
        if not (all(patterns) and all(left.values())):
            if next(dead_ends) > _MOST_DEAD_ENDS:
                raise InputError("The exclusions are too tangled to search. Join axes that depend on each other.")
        elif not left:
            yield tuple(index for _, index in sorted(taken.items()))
        else:
            # Free axes come last, so that a dead end is not met again for each of their choices.
            bound = {axis for pattern in patterns if len(pattern) > 1 for axis in pattern}
            axis = min(left, key=lambda axis: (len(left[axis]) > 1, axis not in bound, axis))
            for index in sorted(left.pop(axis), key=lambda index: (-gain(taken, axis, index), index)):
                alive = (pattern for pattern in patterns if index in pattern.get(axis, (index,)))
                rest = [{other: pattern[other] for other in pattern if other != axis} for pattern in alive]
                yield from extend(taken | {axis: index}, left, rest)

    return extend(
        {}, {at: set(within.get(at, range(len(axis.choices)))) for at, axis in enumerate(grid.axes)}, forbidden
    )
