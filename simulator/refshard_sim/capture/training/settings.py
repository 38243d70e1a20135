"""How a run is to be recorded. Importing this imports no torch."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from refshard.training.following import Following


class Fact(Enum):
    """What a rank tells its launcher, beside its record."""

    COMPLETE = auto()
    """Its record is whole. This comes last."""
    MET_CHOICES = auto()
    """A jittered run met ops that choose, such as ReLU or top-k."""
    USED_STAND_IN = auto()
    WIDENED = auto()
    """The script asked for a narrow float, and got float32."""


class Lacking(NamedTuple):
    """A rank's word that this torch lacks a name in the stand-in's tables."""

    name: str


@dataclass(frozen=True)
class Met:
    """A rank's word that it has met a silent defect of torch's."""

    defect: str


class Leg(Enum):
    """The two runs of a check of resuming."""

    UNINTERRUPTED = auto()
    """Its `steps` count from a save."""
    RESUMED = auto()


@dataclass(frozen=True)
class Jitter:
    """A disturbance of every sum's rounding."""

    seed: int = 0
    least_roundoff: float = 0.0
    """The rounding of the run to be judged, in case that computes in a narrower type than this one."""
    tie_direction: int = 0
    """1 or -1 to tip near ties as well, such as an input of ReLU near zero, one way or the other."""


FURTHER_JITTER_SEEDS = (2, 3)
"""For the further draws, when one may have left a small gradient alone by chance."""


@dataclass(frozen=True)
class Recording:
    folder: Path
    steps: int
    following: Following | None = None
    jitter: Jitter | None = None
    keeps_dropout: bool = False
    traces_origins: bool = False
    traces_inputs: bool = False
    is_wide: bool = False
    """Whether the script's bfloat16 and float16 are to be float32."""
    only: frozenset[str] | None = None
    """The tensors whose values are wanted, if not all are."""
    leg: Leg | None = None
    watches_order: bool = False
    may_be_killed: bool = False
    """Whether to write a step as soon as it looks whole, and not only once the next begins."""
