"""One entry of the ledger."""

import enum
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from refshard.defects.symptom import Failure, Observation, Symptom

GITHUB = "https://github.com/pytorch/pytorch"


class Severity(enum.StrEnum):
    """The worst that a defect does, from the most harmful down."""

    SILENT = "silent"
    """A wrong result, and no error."""
    HANG = "hang"
    ERROR = "error"
    """An exception or a crash on at least one rank. The others may be left waiting for it."""


class Reach(enum.StrEnum):
    """What a program must do to meet a defect."""

    PUBLIC = "public"
    """Use only torch's documented functions and placements, or those that `fully_shard` makes."""
    PRIVATE = "private"
    """Call a helper whose name or module starts with an underscore, or build a `_StridedShard` by hand."""


@dataclass(frozen=True)
class Defect:
    """A way in which torch breaks the meaning. It excuses only torch, and only the symptom that it describes."""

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
    """The symptom of `Failure.ERROR`: a regular expression that the error's report must match."""
    _: KW_ONLY
    symptom: Symptom | None = field(default=None, repr=False)
    """The symptom of every other kind of failure."""
    reach: Reach = Reach.PUBLIC
    was_searched_for: bool = False
    """For an entry with no `upstream`: whether a search of torch's tracker found no report of it."""

    @property
    def severity(self) -> Severity:
        if set(self.failures) - {Failure.ERROR, Failure.CRASH, Failure.HANG}:
            return Severity.SILENT
        return Severity.HANG if Failure.HANG in self.failures else Severity.ERROR

    @property
    def symptom_text(self) -> str:
        error = f"an error that matches /{self.error_pattern}/" if Failure.ERROR in self.failures else ""
        return "; or ".join(filter(None, [self.symptom.text if self.symptom else "", error]))

    @property
    def upstream_text(self) -> str:
        return self.upstream or ("none found in torch's tracker" if self.was_searched_for else "not searched for")

    def applies_to(self, case: object) -> bool:
        """Whether the predicate holds."""
        return isinstance(case, type(self.pinned)) and self.predicate(case)

    def excuses(self, failure: Failure, report: str) -> bool:
        """Whether this is the kind of failure that the entry names. `explains` also looks at the values."""
        return failure in self.failures and (
            failure is not Failure.ERROR or bool(re.search(self.error_pattern, report))
        )

    def explains(self, seen: Observation) -> bool:
        """Whether what was seen is this defect's symptom."""
        if not self.excuses(seen.failure, seen.report):
            return False
        if seen.failure is Failure.ERROR:
            return True
        if self.symptom is None:
            return False
        if self.symptom.test is None:
            # Where torch should have refused there is no right value, and so no wrong one to predict.
            return seen.failure is Failure.NO_REFUSAL or seen.is_as_replayed
        return self.applies_to(seen.case) and self.symptom.test(seen)

    def __str__(self) -> str:
        return f"{self.id}: {self.cause}"
