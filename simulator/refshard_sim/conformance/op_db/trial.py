"""What came of one call."""

import enum
from dataclasses import dataclass, field

from refshard.cases.aten import AtenCall
from refshard.defects import Observation


class TorchError(Exception):
    """The op itself raised. Any other exception on a rank is a fault of ours, and no verdict."""


class Spinning(BaseException):
    """The op is in a loop that does not end. Torch would dress an `Exception` up as its own."""


class Status(enum.StrEnum):
    AGREES = "agrees"
    UNSUPPORTED = "unsupported"
    """Torch has no rule for the op, or every rank refuses the call."""
    UNCHECKED = "unchecked"
    """The values cannot be judged, as when they are random."""
    FAILS = "fails"


@dataclass(frozen=True)
class Trial:
    """`kind` is that of a finding of `refshard run`, and `message` says what is wrong, or why nothing was judged."""

    call: AtenCall
    status: Status
    kind: str = ""
    message: str = ""
    as_run: tuple[AtenCall, ...] = field(default=(), repr=False)
    """The call, with its operands as torch redistributed them. There are several where the record leaves it open."""
    observations: tuple[Observation, ...] = field(default=(), repr=False)
    known_elsewhere: tuple[str, ...] = ()
    """The entries of other areas that `refshard run` names for this failure."""
    shown_elsewhere: tuple[str, ...] = ()
    """Those of them whose symptom it is."""


Case = AtenCall | Trial
"""A call to check, or the trial of one that is known not to be checked."""
