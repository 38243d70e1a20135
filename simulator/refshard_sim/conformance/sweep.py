"""One area's run: Hypothesis proposes cases, and shrinks those that diverge."""

import contextlib
import random
import time
import traceback
from collections.abc import Callable, Sequence, Set
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from refshard.defects import Failure
from refshard.errors import UnavailableError
from refshard.releases import Release
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.report import AreaReport, Divergence
from refshard_sim.conformance.worlds import CaseNotRunError, Worlds

CLASS_SHARE = 0.05
MAX_DIVERGENCES_SHRUNK = 3
SHRINK_CHECKS = 150
SHRINK_SECONDS = 60.0
_PATIENCE = 2000
"""Proposals in a row that may be passed over, before taking a class, or a new case, not to exist in these worlds."""
_BATCH = 9
"""From its tenth example on, Hypothesis mostly mutates earlier ones. Fresh ones cover more, so searches stop short."""
_SETTINGS = settings(
    max_examples=_BATCH,
    database=None,
    deadline=None,
    derandomize=False,
    phases=(Phase.generate, Phase.shrink),
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)


class _Stop(BaseException):
    """Leaves Hypothesis at once; it would catch and replay an `Exception`."""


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


class Sweep:
    """Runs exactly `count` distinct cases, with each class of hard input getting its share."""

    def __init__(
        self, area: Area[Any], count: int, worlds: Worlds, release: Release, advance: Callable[[], None]
    ) -> None:
        self.area, self.count, self.worlds, self.release, self.advance = area, count, worlds, release, advance
        self.report = AreaReport(dict.fromkeys(area.classes, 0))
        self._quota = -int(-count * CLASS_SHARE // 1)
        self._seen: set[str] = set()
        self._shrunk: set[object] = set()
        self._passed_over = 0
        self._shrinker: _Shrinker | None = None

    def run(self, world_sizes: Sequence[int], seed: int) -> AreaReport:
        started, seeds = time.monotonic(), random.Random(f"{seed} {self.area.name}")
        cases = st.one_of([self.area.cases(size, self.worlds.device) for size in world_sizes])
        while self.report.cases < self.count and not self.report.skipped:
            with contextlib.suppress(_Stop, NoSuchExample):
                find(cases, self._is_interesting, settings=_SETTINGS, random=seeds)
            if self._shrinker:
                case, check = self._shrinker.smallest
                self.report.divergences.append(Divergence(repr(case), check.unexcused, self._script(case)))
                self._shrinker = None
        self.report.seconds = round(time.monotonic() - started, 2)
        return self.report

    def _script(self, case: Any) -> str:
        try:
            return self.area.script(case, self.release)
        except Exception as error:
            return f"# No reproducer: the model failed on this case, with {error!r}.\n"

    def _is_interesting(self, case: Any) -> bool:
        try:
            return self._shrinker.still_fails(case) if self._shrinker else self._try(case)
        except CaseNotRunError as error:
            if not self._shrinker:
                self.report.record_not_run(str(error), self.count)
            if self.report.skipped:
                raise _Stop from None
            return False
        except UnavailableError as error:
            self.report.skipped = str(error)
            raise _Stop from None

    def _try(self, case: Any) -> bool:
        if self.report.cases >= self.count:
            raise _Stop
        classes, key = self.area.classify(case), repr(case)
        wanted = key not in self._seen and self._fits_quotas(classes)
        if not wanted and self._passed_over < _PATIENCE:
            self._passed_over += 1
            return False
        self._passed_over *= not wanted
        self._seen.add(key)
        check = run_case(self.area, case, self.worlds, self.release)
        self.report.record(check, classes)
        self.advance()
        signature = self.area.signature(check) if check.unexcused else None
        if signature is None or signature in self._shrunk or len(self._shrunk) >= MAX_DIVERGENCES_SHRUNK:
            return False
        self._shrunk.add(signature)
        self._shrinker = _Shrinker(
            self.area, case, check, lambda case: run_case(self.area, case, self.worlds, self.release)
        )
        if self.area.simpler(case) is None:
            return True
        while any(map(self._is_interesting, self.area.simpler(self._shrinker.smallest[0]) or ())):
            pass
        raise _Stop

    def _fits_quotas(self, classes: Set[str]) -> bool:
        short = {name: self._quota - seen for name, seen in self.report.classes.items() if seen < self._quota}
        return sum(short.values()) < self.count - self.report.cases or bool(short.keys() & classes)


class _Shrinker:
    """Tries smaller cases, within a budget, and keeps the last that still failed."""

    def __init__(self, area: Area[Any], case: Any, check: Check, run: Callable[[Any], Check]) -> None:
        self.smallest, self._signature, self._run = (case, check), area.signature, run
        self._checks = {repr(case): check}
        self._deadline = time.monotonic() + SHRINK_SECONDS

    def still_fails(self, case: Any) -> bool:
        key = repr(case)
        if key not in self._checks:
            if len(self._checks) > SHRINK_CHECKS or time.monotonic() > self._deadline:
                raise _Stop
            self._checks[key] = self._run(case)
        check = self._checks[key]
        if not check.unexcused or self._signature(check) != self._signature(self.smallest[1]):
            return False
        self.smallest = case, check
        return True
