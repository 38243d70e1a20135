"""From a case that diverges to the smallest one that still does, and its reproducer."""

import contextlib
import time
from typing import Any

from refshard_sim.conformance.area import Area, run_case
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.report import Divergence
from refshard_sim.conformance.worlds import CaseNotRunError

SHRINK_CHECKS = 150
SHRINK_SECONDS = 60.0


class Stop(BaseException):
    """Leaves Hypothesis at once; it would catch and replay an `Exception`."""


class Shrinker:
    """Tries smaller cases, within a budget, and keeps the last that still failed."""

    def __init__(self, area: Area[Any], case: Any, check: Check) -> None:
        self._area, self._case, self._check = area, case, check
        self._checks = {area.key(case): check}
        self._deadline = time.monotonic() + SHRINK_SECONDS

    def still_fails(self, case: Any) -> bool:
        """Raises `Stop` once the budget is spent."""
        key = self._area.key(case)
        if key not in self._checks:
            if len(self._checks) > SHRINK_CHECKS or time.monotonic() > self._deadline:
                raise Stop
            try:
                self._checks[key] = run_case(self._area, case, self._check.worlds, self._check.release)
            except CaseNotRunError:
                return False
        check = self._checks[key]
        if not check.unexcused or self._area.signature(check) != self._area.signature(self._check):
            return False
        self._case, self._check = case, check
        return True

    def try_simpler(self) -> None:
        """Go through the area's own simpler cases, until none still fails."""
        with contextlib.suppress(Stop):
            while any(
                self._area.key(case) not in self._checks and self.still_fails(case)
                for case in self._area.simpler(self._case) or ()
            ):
                pass

    def divergence(self) -> Divergence:
        try:
            script = self._area.script(self._case, self._check.release)
        except Exception as error:
            script = f"# No reproducer: the model failed on this case, with {error!r}.\n"
        return Divergence(repr(self._case), self._check.unexcused, script)
