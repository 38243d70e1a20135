"""What a user asks to have compared."""

from dataclasses import dataclass

from refshard.errors import InputError
from refshard.text import quoted, suggestion
from refshard.training.matching.hints import Hints
from refshard.training.runs import check_steps
from refshard_sim.ranks.script import Job

PRECISIONS = ("both", "wide", "native")


@dataclass(frozen=True)
class Resume:
    """How the candidate is launched again once it has been interrupted."""

    args: tuple[str, ...] = ()
    """Added to its own."""
    nproc: int | None = None


@dataclass(frozen=True)
class Request:
    candidate: Job
    reference: Job
    is_one_program: bool
    steps: int | None
    same_data: bool
    precision: str
    hints: Hints
    strict: bool
    resume: Resume | None = None
    """If given, the candidate is held to itself, and there is no reference."""
    is_repeatable: bool = False
    """Whether the script is known to draw nothing that is not seeded."""

    def __post_init__(self) -> None:
        check_steps(self.steps)
        if self.precision not in PRECISIONS:
            raise InputError(
                f"Unknown precision {quoted(self.precision)}. {suggestion(str(self.precision), PRECISIONS)}"
            )
