"""What a launcher is asked, and what it answers."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

DEFAULT_RANKS = 4


class Hosts(NamedTuple):
    """What to go by where a line leaves the number of ranks to the machines that it runs on."""

    nproc: int | None = None
    nnodes: int | None = None
    gpus: int | None = None
    """How many GPUs the line makes visible on each host."""

    def gpus_of_each(self, nnodes: int) -> int:
        """The GPUs of each host: those that are visible, or else an equal share of the ranks."""
        return self.gpus or max((self.nproc or DEFAULT_RANKS) // nnodes, 1)


@dataclass(frozen=True)
class Launch:
    """What a launcher would have started."""

    command: list[str]
    per_node: int
    nnodes: int = 1
    env: Mapping[str, str] = field(default_factory=dict)
    local_rank_flag: str = ""
    place_variables: Mapping[str, str] | None = None


def command_for(script: str, args: list[str], module: bool, no_python: bool) -> list[str]:
    """The words that each rank is started with."""
    python = [sys.executable, "-m"] if module else [sys.executable]
    return [script, *args] if no_python else [*python, script, *args]


class Launcher(NamedTuple):
    """A program that starts ranks."""

    package: str
    programs: tuple[str, ...]
    """The words that start it. A module is written as `-m name`."""
    count_flag: str
    """Its option for the number of ranks."""
    read: Callable[[str, list[str], Hosts], Launch]
    """Takes one of `programs` and the words after it. It runs in a process that is then thrown away."""
