"""Telling a deadlock or a hang from ranks that are only quiet."""

import time
from traceback import FrameSummary

from refshard.text import format_ranks
from refshard_sim.bridge.groups import GROUP_CREATOR
from refshard_sim.oracle.checker import Checker
from refshard_sim.oracle.report import Finding
from refshard_sim.ranks.outcome import RankFailure, describe_failures
from refshard_sim.ranks.processes import format_stack
from refshard_sim.ranks.script import RunningJob
from refshard_sim.ranks.sites import Site, is_hidden

# Silence after which stacks are compared. Creating groups is quiet but slow, so it gets longer.
_STALL_SECONDS = 1.0
GROUP_STALL_SECONDS = 15.0


class StallDetector:
    """Samples the ranks' stacks while none of them is heard from."""

    def __init__(self, ranks: RunningJob, checker: Checker, timeout: float) -> None:
        self._ranks = ranks
        self._checker = checker
        self._timeout = timeout
        self._last_sampled = 0.0
        self._stacks: dict[int, list[FrameSummary]] = {}

    def diagnose(self, last_heard: float) -> Finding | None:
        """A finding, if the ranks will not move again or the time limit has passed."""
        now = time.monotonic()
        if now - max(last_heard, self._last_sampled) < min(_STALL_SECONDS, self._timeout):
            return None
        silence, self._last_sampled = now - last_heard, now
        timed_out = silence > self._timeout
        all_await = all(self._checker.collectives.awaited_by(rank) for rank in self._ranks.running)
        if not (timed_out or all_await or silence > GROUP_STALL_SECONDS):
            return None
        earlier, self._stacks = self._stacks, self._ranks.stacks(insist=timed_out)
        is_still = earlier == self._stacks and silence > 2 * _STALL_SECONDS
        if is_still and all(map(self._is_blocked, self._stacks)):
            return self._finding("deadlock", "every rank is waiting for another.")
        if timed_out:
            return self._finding("hang", f"no rank ran a tensor op for {self._timeout:g} s (the --timeout).")
        return None

    def _is_blocked(self, rank: int) -> bool:
        stack = self._stacks[rank]
        if not stack:
            return False
        if _is_creating_group(stack):
            return True
        in_wait = is_hidden(stack[-1].filename) or "wait" in (stack[-1].line or "")
        return in_wait and bool(self._checker.collectives.awaited_by(rank))

    def _finding(self, kind: str, opening: str) -> Finding:
        detail = describe_failures(
            RankFailure(rank, "hang", "", f"at {Site.of(stack)}", format_stack(stack))
            for rank, stack in self._stacks.items()
        )
        creating = tuple(rank for rank, stack in self._stacks.items() if _is_creating_group(stack))
        if creating:
            opening += f" A group is being created on {format_ranks(creating)}; every rank must make that call."
        elif found := self._checker.collectives.stalemate(kind, opening, detail):
            return found
        ranks, ended = creating or tuple(self._stacks), self._ranks.endings
        done = f" {format_ranks(ended).capitalize()} finished." if ended else ""
        site = Site.of(self._stacks[ranks[0]])
        return Finding(kind, f"{opening}{done}", site, ranks, max(self._checker.serials) + 1, detail=detail)


def _is_creating_group(stack: list[FrameSummary]) -> bool:
    return any(frame.name == GROUP_CREATOR for frame in stack)
