"""Running a grid: the planned combinations, smaller ones for each that fails, and then the pairs that those hid."""

import itertools
import time
from collections.abc import Callable
from typing import Protocol

from refshard.errors import InputError
from refshard.grid.covering import Pair, cover, pairs_in, plan, simplest, without_resuming
from refshard.grid.results import GridPart, Results, Status, Trial
from refshard.grid.settings import Acceptance, Combination, Grid, Pattern, chosen
from refshard.text import printable, quoted
from refshard.training.comparison import Comparison

_FEW = 4
"""Up to this many choices, every subset is tried. Of more, only the subsets that lack one choice."""
_WHOLE = GridPart()


class Comparer(Protocol):
    def compare(self, combination: Combination) -> Comparison: ...

    def command(self, combination: Combination) -> str:
        """The shell line that makes the same comparison."""


def read_shard(text: str) -> GridPart:
    number, _, total = (part.strip() for part in text.partition("/"))
    if not (number.isdecimal() and total.isdecimal() and len(text) < 20 and 1 <= int(number) <= int(total)):
        raise InputError(f"Cannot read --shard {quoted(text)}. Give I/N, with I from 1 to N, as in 2/4.")
    return GridPart(int(number), int(total))


def share_of(grid: Grid, is_exhaustive: bool, shard: GridPart) -> tuple[list[Combination], set[Pair]]:
    """A shard's combinations, and the pairs that it answers for: those that one of its own is the first to have."""
    combinations, own, seen = [], set(), pairs_in(grid, grid.reference)
    for at, combination in enumerate(plan(grid, is_exhaustive)):
        pairs = pairs_in(grid, combination) - seen
        seen |= pairs
        if at % shard.total == shard.number - 1:
            combinations.append(combination)
            own |= pairs
    return combinations, own


def search(
    grid: Grid,
    comparer: Comparer,
    is_exhaustive: bool = False,
    shard: GridPart = _WHOLE,
    say: Callable[[str], None] = lambda line: None,
) -> Results:
    """`say` gets a line for each comparison that has ended."""
    planned, pairs = share_of(grid, is_exhaustive, shard)
    state = _Search(grid, comparer, say)
    for number, combination in enumerate(planned, 1):
        if not state.is_hopeless:
            state.settle(combination, f"{number} of {len(planned)}")
    # A failure says nothing of the other choices that were with it, and one of those may have a fault of its own.
    while further := next(cover(grid, state.unchecked(pairs), state.avoided()), None):
        state.settle(further, "past the failures")
    trials = list(state.trials.values())
    shrunk = sorted(state.shrunk, key=lambda trial: (len(chosen(trial.combination)), trial.combination[::-1]))
    shrunk = [trial for trial in shrunk if not any(other.explains(trial) for other in shrunk if other is not trial)]
    stale = [acceptance for acceptance in grid.accepted if state.is_stale(acceptance, planned)]
    unchecked = state.unchecked(pairs).difference(*(pairs_in(grid, trial.combination) for trial in shrunk))
    count = sum(one != other for one, other in unchecked)
    return Results(grid, shard, planned, trials, shrunk, stale, count)


class _Search:
    def __init__(self, grid: Grid, comparer: Comparer, say: Callable[[str], None]) -> None:
        self._grid, self._comparer, self._say = grid, comparer, say
        self.trials: dict[Combination, Trial] = {}
        self.shrunk: list[Trial] = []
        self._passed: set[Pair] = set()

    @property
    def is_hopeless(self) -> bool:
        """Whether even the reference does not agree with itself."""
        return any(not any(trial.combination) and trial.status is not Status.ACCEPTED for trial in self.shrunk)

    def unchecked(self, pairs: set[Pair]) -> set[Pair]:
        return pairs - self._passed

    def settle(self, combination: Combination, why: str) -> None:
        """Run it, and shrink whatever does not pass. Shrinking one failure may come upon another."""
        self._run(combination, why)
        while unexplained := next(filter(self._is_unexplained, self.trials.values()), None):
            self.shrunk.append(self._shrink(unexplained))

    def avoided(self) -> list[Pattern]:
        """The combinations that are known not to pass. One that resumes is another comparison, and still may."""
        patterns: list[Pattern] = [{}] if self.is_hopeless else []
        for trial in self.shrunk:
            own = {axis: frozenset({index}) for axis, index in chosen(trial.combination).items()}
            patterns.append(own if self._grid.resumes(trial.combination) else without_resuming(self._grid) | own)
        for combination, trial in self.trials.items():
            if trial.status is not Status.PASS:
                patterns.append({axis: frozenset({index}) for axis, index in enumerate(combination)})
        return patterns

    def is_stale(self, acceptance: Acceptance, planned: list[Combination]) -> bool:
        """Whether an acceptance's finding is gone. Only the shard that runs its combination can tell."""
        own = simplest(self._grid, acceptance.choices)
        if own is None:
            return True
        if own not in planned or own not in self.trials:
            return False
        is_decided = self.trials[own].status in (Status.PASS, Status.ACCEPTED)
        return is_decided and not any(acceptance in trial.acceptances for trial in self.trials.values())

    def _is_unexplained(self, trial: Trial) -> bool:
        return trial.status is not Status.PASS and not any(known.explains(trial) for known in self.shrunk)

    def _run(self, combination: Combination, why: str) -> Trial:
        if combination not in self.trials:
            start = time.monotonic()
            comparison, command = self._comparer.compare(combination), self._comparer.command(combination)
            trial = Trial(self._grid, combination, comparison, command, time.monotonic() - start)
            self.trials[combination] = trial
            if trial.status is Status.PASS:
                self._passed |= pairs_in(self._grid, combination)
            self._say(printable(f"{why}: {trial.status.value} in {trial.seconds:.1f} s: {trial.title}"))
        return self.trials[combination]

    def _shrink(self, trial: Trial) -> Trial:
        for smaller in self._smaller(trial):
            if self._run(smaller, "shrinking").symptom == trial.symptom:
                return self._shrink(self.trials[smaller])
        return trial

    def _smaller(self, trial: Trial) -> list[Combination]:
        """The combinations within one, likeliest to fail first.

        One that lies within a passing one probably passes too.
        """
        grid, choices = self._grid, chosen(trial.combination)
        resumes = grid.resumes(trial.combination)
        sizes = range(len(choices)) if len(choices) <= _FEW else (0, len(choices) - 1)
        subsets = (kept for size in sizes for kept in itertools.combinations(choices, size))
        smaller = (tuple(choices[axis] if axis in kept else 0 for axis in range(len(grid.axes))) for kept in subsets)
        passed = [
            chosen(combination).items()
            for combination, other in self.trials.items()
            if other.status is Status.PASS and grid.resumes(combination) == resumes
        ]

        def order(combination: Combination) -> tuple[bool, bool, int]:
            kept = chosen(combination).items()
            # With no verdict it is often the reference that cannot run, and one comparison shows that.
            size = -len(grid.axes) if not kept and trial.status is Status.NO_VERDICT else -len(kept)
            return combination not in self.trials, any(kept <= other for other in passed), size

        # A reference that agrees with another run needs no comparing with itself.
        possible = (one for one in smaller if grid.allows(one) and (any(one) or not passed))
        return sorted((one for one in possible if grid.resumes(one) == resumes), key=order)
