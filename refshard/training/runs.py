"""The records that one verdict rests on."""

from dataclasses import dataclass
from functools import cached_property

from refshard.defects import Defect
from refshard.dtypes import DTYPES, is_floating
from refshard.errors import InputError
from refshard.numerics.rounding import unit_roundoff
from refshard.text import quoted
from refshard.training.feeding import Feed
from refshard.training.following import Following
from refshard.training.groups import Partition, partitions
from refshard.training.records.reader import Record
from refshard.training.records.schema import Place

DEFAULT_STEPS = 20
MAX_STEPS = 1000
_TF32_ROUNDOFF = 2.0**-11


@dataclass(frozen=True)
class RunFailure:
    """How a run ended before its record was whole."""

    kind: str
    """`error`, `exit`, `crash` or `hang`."""
    ranks: tuple[int, ...]
    text: str
    place: Place | None
    known: tuple[Defect, ...] = ()
    """The ledger's entries whose error it is."""


@dataclass(frozen=True)
class Runs:
    """A candidate, a reference, and the further runs of each that show what rounding and dropout do."""

    reference: Record
    candidate: Record
    steps: int | None = None
    """How many were asked for. By default, those that both records were made for."""
    following: Following | None = None
    """What the reference took over from the candidate, if anything."""
    jittered: tuple[Record, ...] = ()
    """The reference again, with its rounding disturbed."""
    tipped: tuple[Record, ...] = ()
    """The reference again, with near ties tipped too."""
    repeated: Record | None = None
    """The reference again, undisturbed."""
    with_dropout: Record | None = None
    """The candidate again, with dropout left on."""
    fed_one_rank: Record | None = None
    """The reference again, fed only the last rank's data."""
    is_one_program: bool = False
    """Whether both are known to be one script with the same arguments."""
    is_resumed: bool = False
    """Whether the candidate goes on from the reference's checkpoint, and neither has its earlier steps."""
    reference_failure: RunFailure | None = None
    candidate_failure: RunFailure | None = None

    @property
    def is_followed(self) -> bool:
        """Whether the reference took the candidate's weights before each step, and its gradients after its own."""
        return self.following is not None

    @cached_property
    def partitions(self) -> list[Partition]:
        return partitions(self.candidate)

    @cached_property
    def roundoff(self) -> float:
        """The coarsest rounding in either run."""
        return max(map(roundoff_of, (self.reference, self.candidate, *self.jittered)))

    @property
    def is_narrow(self) -> bool:
        """Whether that is coarser than float32's."""
        return self.roundoff > unit_roundoff("float32")

    @property
    def feed(self) -> Feed | None:
        return self.following.feed if self.following else None


def roundoff_of(record: Record) -> float:
    """The coarsest rounding in a run's reductions and its activations or, failing those, its parameters."""
    parts = record.step(min(1, record.steps))
    dtypes = {activation.value.dtype for part in parts for activation in part.activations}
    dtypes = dtypes or {stored.dtype for part in parts for stored in part.values.values()}
    dtypes.update(name for part in parts for name in part.narrow_types)
    roundoffs = [unit_roundoff(name) for name in dtypes if name in DTYPES and is_floating(DTYPES[name])]
    return max(*roundoffs, _TF32_ROUNDOFF * record.headers[0].tf32, unit_roundoff("float64"))


def check_steps(steps: int | None) -> None:
    if steps is not None and (not isinstance(steps, int) or not 1 <= steps <= MAX_STEPS):
        raise InputError(f"Cannot take {quoted(steps)} steps: give a number from 1 to {MAX_STEPS:,}.")
