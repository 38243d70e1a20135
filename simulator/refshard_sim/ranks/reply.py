"""What a rank tells the pool when a call ends."""

from dataclasses import dataclass

from refshard_sim.ranks.outcome import RankFailure
from refshard_sim.ranks.progress import Progress


@dataclass(frozen=True)
class Reply:
    """A pickled value or a failure, and the state that the rank is left in."""

    value: bytes | None
    failure: RankFailure | None
    progress: Progress
    reusable: bool
    imported: list[str]
    has_hung_up: bool = False
