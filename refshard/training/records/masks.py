"""The channels that say what a rank's dropout and its recomputation did."""

from dataclasses import dataclass

from refshard.training.records.reader import Record
from refshard.training.records.schema import Place

MASKS, MODES, RECOMPUTATIONS = "masks", "modes", "recomputations"


@dataclass(frozen=True)
class Mask:
    """One call of dropout, in a run that has it on."""

    step: int
    module: str
    place: Place | None
    drawn_from: str
    """A hash of the state of the generator that it drew from."""


@dataclass(frozen=True)
class Mode:
    """The modules that a training step ran only in evaluation mode. A step with none has no entry."""

    step: int
    evaluating: tuple[str, ...]


def has_dropout(record: Record, step: int) -> bool:
    return any(rate != "0" for part in record.step(step) for rate in part.dropout.values())


def evaluating(record: Record, rank: int, step: int) -> set[str]:
    return {module for mode in record.channel(MODES, Mode)[rank] if mode.step == step for module in mode.evaluating}


@dataclass(frozen=True)
class Recomputation:
    """The first thing that a backward pass computed again, and otherwise than the forward pass had."""

    step: int
    module: str
    place: Place | None
    is_draw: bool
    """Whether it drew other random numbers. If not, a module put out other values for the same inputs."""
