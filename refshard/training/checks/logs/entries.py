"""The channel `logged`. In each entry `order` counts a rank's events, and `step` is the latest that has begun."""

from dataclasses import dataclass, field

from refshard.training.records.schema import Place

CHANNEL = "logged"


@dataclass(frozen=True)
class Read:
    """A number that the script took out of a tensor. Each loss counts too, as often only one rank reads its own."""

    order: int
    step: int
    site: str
    """A hash of the call stack, and which element it was."""
    value: str
    samples: int
    """The count that it may be a mean or a sum over: of targets not ignored, or else of the latest batch's rows."""


@dataclass(frozen=True)
class Forward:
    """A call of a model from outside any other."""

    order: int
    step: int
    samples: int
    is_evaluation: bool
    hashes: tuple[int, ...] = ()
    """One for each sample of an evaluation, unless there are too many, or the call drew random numbers."""


@dataclass(frozen=True)
class Number:
    label: str
    """The last few words before it."""
    text: str
    unit: str = ""


@dataclass(frozen=True)
class Shown:
    """A line of output, or a value that was given to a tracker or a progress bar."""

    order: int
    step: int
    form: str
    """A hash of the call stack, and of the text without its numbers."""
    places: tuple[Place, ...]
    """The script's line and, if that is in a function with arguments, the line that called it."""
    numbers: tuple[Number, ...]
    destination: str = ""
    """The digits in the path of the file that it was written to."""


@dataclass
class Events:
    reads: list[Read] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    shown: list[Shown] = field(default_factory=list)
