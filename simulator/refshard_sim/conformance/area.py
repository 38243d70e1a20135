"""What an area of `refshard conform` provides."""

import abc
import traceback
from collections.abc import Hashable, Iterable, Set
from typing import Any, Generic, TypeVar

from hypothesis.strategies import SearchStrategy

from refshard.defects import Defect, Failure, matching
from refshard.errors import UnavailableError
from refshard.releases import Release
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.worlds import Worlds

Case = TypeVar("Case")


class Area(abc.ABC, Generic[Case]):
    """Generates cases and checks them. A case is a picklable value."""

    name: str
    classes: tuple[str, ...]
    """The kinds of hard input. The runner gives each at least 5% of a run's cases."""

    @abc.abstractmethod
    def cases(self, world_size: int, device: str) -> SearchStrategy[Case]:
        """Cases for a world of this size."""

    @abc.abstractmethod
    def world_size(self, case: Case) -> int:
        """How many ranks the case runs on."""

    @abc.abstractmethod
    def classify(self, case: Case) -> Set[str]:
        """The classes that the case belongs to."""

    @abc.abstractmethod
    def check(self, case: Case, check: Check) -> None:
        """Hold the model to the meaning, then torch to the meaning, then the two to each other."""

    @abc.abstractmethod
    def script(self, case: Case, release: Release) -> str:
        """A short program that needs only torch, and fails where torch differs from what is expected of the case."""

    def key(self, case: Case) -> str:
        """What tells the case from every other."""
        return repr(case)

    def signature(self, check: Check) -> Hashable:
        """What a shrunk case must keep of a divergence, so that it does not drift to another fault."""
        return check.unexcused[0].side, check.unexcused[0].failure

    def simpler(self, case: Case) -> Iterable[Case] | None:
        """Cases to try in the place of one that diverges. None leaves the shrinking to Hypothesis."""
        return None

    def defects(self, case: Case, release: Release) -> tuple[Defect, ...]:
        """The ledger entries whose predicates hold for the case."""
        return matching(case, release)


def run_case(area: Area[Any], case: Any, worlds: Worlds, release: Release) -> Check:
    """Check one case. An exception in the model is a divergence like any other."""
    check = Check(worlds, area.world_size(case), release, (), case)
    try:
        check.defects = area.defects(case, release)
        area.check(case, check)
    except UnavailableError:
        raise
    except Exception:
        check.fail(Side.MODEL, Failure.ERROR, traceback.format_exc())
    return check
