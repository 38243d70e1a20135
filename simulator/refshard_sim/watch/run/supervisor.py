"""The process that hears from every rank, lets collectives through, and decides when the run is over."""

import time

from refshard.errors import UnavailableError, warn
from refshard_sim.oracle.checker import Checker
from refshard_sim.oracle.report import Finding, Report
from refshard_sim.ranks.script import RunningJob
from refshard_sim.watch.run.endings import failure_findings
from refshard_sim.watch.run.stalls import GROUP_STALL_SECONDS, StallDetector

_TICK_SECONDS = 0.1
# How long slower ranks get to reach the place of a finding, so that the report can say what each did there.
_SETTLE_SECONDS = 5.0
# After a signal, how long ranks get to send the records that they hold.
_DRAIN_SECONDS = 0.5
# A rank this far ahead of its partners is not read, and so pauses, until they catch up.
_MOST_BACKLOG_BYTES = 32 * 2**20


class Supervisor:
    """Watches running ranks, and fills in a report."""

    def __init__(self, ranks: RunningJob, report: Report, timeout: float, keep_going: bool) -> None:
        self._ranks = ranks
        self._timeout = timeout
        self._keep_going = keep_going
        self._most_findings = None if keep_going else 1
        self._checker = Checker(report)
        self._collectives = self._checker.collectives
        self._stalls = StallDetector(ranks, self._checker, timeout)
        self._last_heard = time.monotonic()

    def watch(self) -> None:
        """Run until the script ends, goes wrong or is interrupted."""
        try:
            self._conclude(self._follow())
        except UnavailableError as error:
            if not self._checker.findings:
                raise
            # What was found stands, whether or not the ranks got this far before they were stopped.
            warn(f"the run ended early. {error}")
            self._checker.conclude(self._checker.finish((), was_cut_short=True), (), self._most_findings)

    def _follow(self) -> Finding | None:
        """Listen to the ranks until the run is over. Returns the deadlock or hang that ended it, if one did."""
        deadline, stall = float("inf"), None
        while self._ranks.running and not stall and time.monotonic() < deadline:
            self._listen()
            if self._ranks.interrupted:
                deadline = min(deadline, time.monotonic() + _DRAIN_SECONDS)
            elif self._is_doomed() or (self._checker.findings and not self._keep_going):
                deadline = min(deadline, time.monotonic() + (0 if self._has_settled() else _SETTLE_SECONDS))
            else:
                stall = self._stalls.diagnose(self._last_heard)
        return stall

    def _listen(self) -> None:
        pairing = self._checker.pairing
        ahead = [rank for rank in self._ranks.running if pairing.backlog[rank] > _MOST_BACKLOG_BYTES]
        messages = self._ranks.poll(_TICK_SECONDS, skip=ahead)
        if not messages and ahead and self._partners_will_not_come(ahead):
            pairing.lighten(ahead)
        for rank, message in messages:
            for record in message if isinstance(message, list) else ():
                if self._checker.add(rank, record):
                    self._ranks.reply(rank)
            self._last_heard = time.monotonic()

    def _partners_will_not_come(self, ahead: list[int]) -> bool:
        is_overdue = time.monotonic() - self._last_heard > min(GROUP_STALL_SECONDS, self._timeout) / 2
        return is_overdue or all(self._collectives.awaited_by(rank) for rank in set(self._ranks.running) - set(ahead))

    def _finished(self) -> set[int]:
        """The ranks that ended with status 0. The checker tells whether all their records came."""
        return {rank for rank, ending in self._ranks.endings.items() if ending.kind in ("finished", "lost")}

    def _is_doomed(self) -> bool:
        if not self._ranks.endings:
            return bool(self._collectives.held)
        finished = self._finished()
        return len(finished) < len(self._ranks.endings) or any(self._collectives.findings(finished))

    def _has_settled(self) -> bool:
        running = self._ranks.running
        if not self._is_doomed():
            # Ranks raise their own alerts, so each gets the time to raise the same one.
            reached = max([*self._checker.judge.noticed_at.values(), self._checker.order.noticed_at])
            if all(self._checker.serials[rank] >= reached for rank in running):
                return True
        stuck = set(self._ranks.endings) | self._collectives.held
        while more := {rank for rank in running if self._collectives.awaited_by(rank) & stuck} - stuck:
            stuck |= more
        return len(stuck) == self._ranks.job.nproc

    def _conclude(self, stall: Finding | None) -> None:
        finished = self._finished()
        is_any_lost = not finished <= self._checker.ends.keys()
        findings = self._checker.finish(finished, bool(self._ranks.interrupted) or is_any_lost)
        findings += [stall] if stall else []
        failed = {rank: ending for rank, ending in self._ranks.endings.items() if rank not in finished}
        findings += failure_findings(failed, self._checker, bool(findings) or is_any_lost)
        self._checker.conclude(findings, finished, self._most_findings)
