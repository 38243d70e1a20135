"""One entry of the ledger."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


class Failure(enum.StrEnum):
    """The ways in which a side of a check can go wrong."""

    WRONG_DATA = "wrong-data"
    """A shard has the wrong values, shape or dtype."""
    WRONG_METADATA = "wrong-metadata"
    """A reported shape, offset, placement, chunk or read is wrong."""
    WRONG_STRIDES = "wrong-strides"
    WRONG_TIE = "wrong-tie"
    """An index picks one of several equal elements, but not the first."""
    WRONG_PLAN = "wrong-plan"
    """The steps, collectives or strategy differ."""
    WRONG_COST = "wrong-cost"
    ERROR = "error"
    """An exception, on one rank or all."""
    CRASH = "crash"
    HANG = "hang"
    NO_REFUSAL = "no-refusal"
    """Input that should have been refused was accepted."""


@dataclass(frozen=True)
class Defect:
    """A way in which torch breaks the meaning. It excuses only torch, and only the `failures` that it names."""

    id: str
    area: str
    """The area of `refshard conform` that runs the pinned case."""
    cause: str
    releases: tuple[str, ...]
    failures: tuple[Failure, ...]
    pinned: Any = field(repr=False, compare=False)
    """The smallest case that fails. The entry applies to cases of this type."""
    predicate: Callable[[Any], bool] = field(repr=False, compare=False)
    upstream: str | None = None
    error_pattern: str = field(default="", repr=False)
    """A regular expression that an error's report must match, for `Failure.ERROR` to be excused."""

    def excuses(self, failure: Failure, report: str) -> bool:
        """Whether this is the kind of failure that the entry names."""
        return failure in self.failures and (
            failure is not Failure.ERROR or bool(re.search(self.error_pattern, report))
        )

    def __str__(self) -> str:
        return f"{self.id}: {self.cause}"
