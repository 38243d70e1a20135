"""The record of one case's comparisons, and its verdict."""

import contextlib
import dataclasses
import enum
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refshard.defects import Defect, Failure, Observation
from refshard.dtypes import same_bits
from refshard.errors import UnavailableError
from refshard.releases import Release
from refshard_sim.conformance.worlds import Worlds
from refshard_sim.ranks import Outcome, RankFailure
from refshard_sim.ranks.outcome import describe_failures

CASE_SECONDS = 60.0
EXPECTED_HANG_SECONDS = 5.0
_FAILURE_OF_KIND = {"crash": Failure.CRASH, "error": Failure.ERROR, "hang": Failure.HANG, "stranded": Failure.ERROR}


class Side(enum.StrEnum):
    """Who is at fault in a mismatch. The ledger can excuse only torch."""

    MODEL = "model"
    """The model breaks the meaning."""
    TORCH = "torch"
    """Torch breaks the meaning."""
    BEHAVIOUR = "behaviour"
    """Torch chooses otherwise than the model says that it does, in a plan, a cost or an order."""


@dataclass(frozen=True)
class Mismatch:
    """One failed comparison, with `(rank, expected, actual)` for each rank that differs."""

    side: Side
    failure: Failure
    message: str
    rows: tuple[tuple[int, str, str], ...] = ()
    seen: Observation | None = field(default=None, repr=False, compare=False)
    """What the ledger's symptoms are tested on."""

    def is_symptom_of(self, defect: Defect) -> bool:
        return self.side is Side.TORCH and self.seen is not None and defect.explains(self.seen)


def equal(expected: object, actual: object) -> bool:
    """Equality, bit for bit where arrays are concerned."""
    if isinstance(expected, np.ndarray) or isinstance(actual, np.ndarray):
        return isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and same_bits(expected, actual)
    return bool(expected == actual)


def _shown(value: object) -> str:
    return f"{value.dtype}{list(value.shape)} {value.tolist()}" if isinstance(value, np.ndarray) else str(value)


class Check:
    """Collects what an area finds in one case."""

    def __init__(
        self, worlds: Worlds, world_size: int, release: Release, defects: Sequence[Defect], case: Any = None
    ) -> None:
        self.worlds, self._seen = worlds, Observation(case)
        self.world_size, self.release, self.defects = world_size, release, defects
        self.device, self.backend = worlds.device, worlds.backend(world_size)
        self.shared_folder = worlds.shared_folder
        self.mismatches: list[Mismatch] = []
        self.refused = False
        self.unchecked: set[str] = set()
        """Each comparison that this case could not make, with the reason."""

    @contextlib.contextmanager
    def observing(self, seen: Observation) -> Iterator[None]:
        """Test symptoms on `seen`, for any mismatch inside the block. Values that it lacks come from the comparison."""
        outer, self._seen = self._seen, seen
        try:
            yield
        finally:
            self._seen = outer

    def fail(self, side: Side, failure: Failure, message: str) -> None:
        self._record(Mismatch(side, failure, message), self._seen)

    def _record(self, mismatch: Mismatch, seen: Observation) -> None:
        seen = dataclasses.replace(seen, failure=mismatch.failure, report=mismatch.message)
        self.mismatches.append(dataclasses.replace(mismatch, seen=seen))

    def compare(
        self,
        side: Side,
        failure: Failure,
        what: str,
        expected: Sequence[Any],
        actual: Sequence[Any],
        same: Callable[[Any, Any], bool] = equal,
    ) -> bool:
        """Compare two lists that are indexed by rank. Returns whether they agree."""
        pairs = enumerate(zip(expected, actual, strict=True))
        rows = tuple(
            (rank, _shown(wanted), _shown(found)) for rank, (wanted, found) in pairs if not same(wanted, found)
        )
        if rows:
            seen = (
                self._seen if self._seen.actual else dataclasses.replace(self._seen, expected=expected, actual=actual)
            )
            self._record(Mismatch(side, failure, what, rows), seen)
        return not rows

    def on_ranks(
        self,
        name: str,
        *arguments: object,
        refusal: object = None,
        may_refuse: object = None,
        saying: str = "",
        refusing_ranks: Iterable[int] | None = None,
        side: Side = Side.TORCH,
    ) -> list[Any] | None:
        """Call the simulator's `module:function` on every rank. Returns each rank's value, or None if there are none.

        Give `refusal` where the model refused, and `may_refuse` where it says that the backend might. An error counts
        as a refusal only if every one of `refusing_ranks` (by default, all) raises it, with a message that matches
        `saying`. Any other failure is recorded as a mismatch.
        """
        outcome = self._run(name, arguments)
        for failure in outcome.failures:
            if failure.error_type == UnavailableError.__name__:
                raise UnavailableError(failure.message)
        if outcome.ok and refusal:
            self.fail(side, Failure.NO_REFUSAL, f"torch accepts what the model refuses: {refusal}")
        elif outcome.ok:
            return outcome.values
        elif (refusal or may_refuse) and _all_refuse(
            outcome.failures, range(self.world_size) if refusing_ranks is None else refusing_ranks, saying
        ):
            self.refused = True
        else:
            foreseen = saying if refusal or may_refuse else ""
            self.fail(side, _gravest(outcome.failures, foreseen), describe_failures(outcome.failures))
        return None

    def _run(self, name: str, arguments: tuple[object, ...]) -> Outcome:
        """Call the ranks.

        A hang that the ledger foresees gets a short wait, and any other is retried with the full one.
        """
        hanging = [defect for defect in self.defects if Failure.HANG in defect.failures and defect.symptom]
        if self._seen.replay.buffers_differ or any(defect.symptom and defect.symptom.test for defect in hanging):
            outcome = self.worlds.run(self.world_size, name, arguments, EXPECTED_HANG_SECONDS)
            hung = [failure for failure in outcome.failures if failure.kind == "hang"]
            seen = dataclasses.replace(self._seen, failure=Failure.HANG, report=describe_failures(hung))
            if not hung or any(defect.explains(seen) for defect in hanging):
                return outcome
        return self.worlds.run(self.world_size, name, arguments, CASE_SECONDS)

    def excuses(self, mismatch: Mismatch) -> list[Defect]:
        """The matched ledger entries whose symptom this is."""
        return list(filter(mismatch.is_symptom_of, self.defects))

    @property
    def unexcused(self) -> list[Mismatch]:
        return [mismatch for mismatch in self.mismatches if not self.excuses(mismatch)]

    @property
    def verdict(self) -> str:
        """`agree`, `known` or `diverged`."""
        return "diverged" if self.unexcused else "known" if self.mismatches else "agree"


def _gravest(failures: Sequence[RankFailure], foreseen: str) -> Failure:
    """What went wrong. If some ranks hang, a refusal that was foreseen on the others is not the fault."""
    kinds = {failure.kind for failure in failures}
    errors = (failure.message for failure in failures if failure.kind == "error")
    if "hang" in kinds and foreseen and all(re.search(foreseen, message) for message in errors):
        kinds.discard("error")
    return next(failure for kind, failure in _FAILURE_OF_KIND.items() if kind in kinds)


def _all_refuse(failures: Sequence[RankFailure], ranks: Iterable[int], saying: str) -> bool:
    refusing = {failure.rank for failure in failures if failure.kind == "error" and re.search(saying, failure.message)}
    others = (failure for failure in failures if failure.rank not in refusing)
    return bool(refusing) and refusing >= set(ranks) and all(other.kind == "stranded" for other in others)
