"""One area's run: checking its cases, and shrinking those that diverge."""

import contextlib
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from refshard.errors import UnavailableError
from refshard.releases import Release
from refshard_sim.conformance.area import Area, run_case
from refshard_sim.conformance.report import AreaReport
from refshard_sim.conformance.shrinking import Shrinker, Stop
from refshard_sim.conformance.worlds import CaseNotRunError, Worlds

CLASS_SHARE = 0.05
MAX_DIVERGENCES_SHRUNK = 3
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


class Sweep:
    """Runs exactly `count` cases."""

    def __init__(
        self, area: Area[Any], count: int, worlds: Worlds, release: Release, advance: Callable[[], None]
    ) -> None:
        self.area, self.count, self.worlds, self.release, self.advance = area, count, worlds, release, advance
        self.report = AreaReport(dict.fromkeys(area.classes, 0))
        self._quota = -int(-count * CLASS_SHARE // 1)
        self._seen: set[str] = set()
        self._shrunk: set[object] = set()
        self._passed_over = 0
        self._shrinker: Shrinker | None = None

    def run(self, world_sizes: Sequence[int], seed: int) -> AreaReport:
        """On distinct cases from Hypothesis, with each class of hard input getting its share."""
        seeds = random.Random(f"{seed} {self.area.name}")
        cases = st.one_of([self.area.cases(size, self.worlds.device) for size in world_sizes])
        started = time.monotonic()
        while self.report.cases < self.count and not self.report.skipped:
            with self._reporting(started), contextlib.suppress(Stop, NoSuchExample):
                find(cases, self._is_interesting, settings=_SETTINGS, random=seeds)
        return self.report

    def run_listed(self, cases: Iterable[Any]) -> AreaReport:
        """On the first of these cases."""
        started, listed = time.monotonic(), iter(cases)
        while self.report.cases < self.count and not self.report.skipped:
            with self._reporting(started):
                try:
                    self._check(next(listed))
                except UnavailableError as error:
                    self.report.skipped = str(error)
        return self.report

    @contextlib.contextmanager
    def _reporting(self, started: float) -> Iterator[None]:
        """Report the divergence that the block has met, if any."""
        yield
        if self._shrinker:
            self.report.divergences.append(self._shrinker.divergence())
            self._shrinker = None
        self.report.seconds = round(time.monotonic() - started, 2)

    def _is_interesting(self, case: Any) -> bool:
        try:
            return self._shrinker.still_fails(case) if self._shrinker else self._try(case)
        except CaseNotRunError as error:
            self.report.record_not_run(str(error), self.count)
            if self.report.skipped:
                raise Stop from None
            return False
        except UnavailableError as error:
            self.report.skipped = str(error)
            raise Stop from None

    def _try(self, case: Any) -> bool:
        """Check a case unless it is passed over. Returns whether Hypothesis is to shrink it."""
        if self.report.cases >= self.count:
            raise Stop
        key = self.area.key(case)
        if key not in self._seen and self._fits_quotas(self.area.classify(case)):
            self._passed_over = 0
        elif self._passed_over < _PATIENCE:
            self._passed_over += 1
            return False
        self._seen.add(key)
        self._check(case)
        if self._shrinker and self.area.simpler(case) is not None:
            raise Stop
        return self._shrinker is not None

    def _check(self, case: Any) -> None:
        check = run_case(self.area, case, self.worlds, self.release)
        self.report.record(check, self.area.classify(case))
        self.advance()
        signature = self.area.signature(check) if check.unexcused else None
        if signature is not None and signature not in self._shrunk and len(self._shrunk) < MAX_DIVERGENCES_SHRUNK:
            self._shrunk.add(signature)
            self._shrinker = Shrinker(self.area, case, check)
            self._shrinker.try_simpler()

    def _fits_quotas(self, classes: Set[str]) -> bool:
        short = {name: self._quota - seen for name, seen in self.report.classes.items() if seen < self._quota}
        return sum(short.values()) < self.count - self.report.cases or bool(short.keys() & classes)
