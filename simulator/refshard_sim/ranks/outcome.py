"""What came of running one function on every rank."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from refshard.errors import RefshardError
from refshard.text import format_ranks

FailureKind = Literal["error", "crash", "hang", "stranded"]

_VERBS = {"error": "raised", "crash": "crashed:", "hang": "hung:", "stranded": "stranded:"}


@dataclass(frozen=True)
class RankFailure:
    """Why one rank gave no value.

    `kind` is "error" (it raised), "crash" (its process died), "hang" (it met the time limit) or "stranded" (it was
    left waiting, or lost its connection, because another rank failed). `error_type` is the exception's class name,
    or empty if there was none; `traceback` then holds the rank's stack.
    """

    rank: int
    kind: FailureKind
    error_type: str
    message: str
    traceback: str
    error_module: str = ""
    """The module that defines `error_type`."""

    @property
    def summary(self) -> str:
        """What happened, without the rank."""
        error = f"{self.error_type}: " if self.error_type else ""
        return f"{_VERBS[self.kind]} {error}{self.message}"


@dataclass(frozen=True)
class Outcome:
    """Each rank's value (None where it failed) and printed text, by rank, and the failures in rank order."""

    values: list[Any]
    failures: list[RankFailure]
    output: list[str]

    @property
    def ok(self) -> bool:
        """Whether every rank returned."""
        return not self.failures

    def unwrap(self) -> list[Any]:
        """The values, or a `RankError` that names the failed ranks and carries their tracebacks."""
        if self.failures:
            raise RankError(describe_failures(self.failures))
        return self.values


class RankError(RefshardError):
    """A function failed on at least one rank."""


def describe_failures(failures: Iterable[RankFailure]) -> str:
    """Each distinct failure once, with its ranks. Causes come before the ranks that they stranded."""
    ranks_by_text: dict[tuple[str, str], list[int]] = {}
    for failure in sorted(failures, key=lambda failure: failure.kind == "stranded"):
        # The summary gives the message, so the traceback's last line need not.
        frames = re.sub(rf"(?m)^[\w.<>]+: {re.escape(failure.message)}\n\Z", "", failure.traceback)
        ranks_by_text.setdefault((failure.summary, frames), []).append(failure.rank)
    return "\n\n".join(
        f"{format_ranks(ranks)} {summary}\n{traceback}".rstrip()
        for (summary, traceback), ranks in ranks_by_text.items()
    )
