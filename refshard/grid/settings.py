"""A script, the settings that should not change what it trains, and what a team knows of them."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from refshard.text import counted
from refshard.training.comparison import TrainingFinding

Combination: TypeAlias = tuple[int, ...]
"""The index of a choice on each axis. All zeros is the reference."""
Pattern: TypeAlias = Mapping[int, frozenset[int]]
"""The combinations that have, on each of some axes, one of some choices."""


def matches(pattern: Pattern, combination: Combination) -> bool:
    return all(combination[axis] in indices for axis, indices in pattern.items())


def chosen(combination: Combination) -> dict[int, int]:
    """With first choices left out."""
    return {axis: index for axis, index in enumerate(combination) if index}


class Resuming(NamedTuple):
    """How an interrupted run is launched again."""

    args: tuple[str, ...] = ()
    nproc: int | None = None


@dataclass(frozen=True)
class AxisChoice:
    args: tuple[str, ...] = ()
    nproc: int | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    resume: Resuming | None = None
    name: str = field(default="", compare=False)

    def __or__(self, other: "AxisChoice") -> "AxisChoice":
        env = {**self.env, **other.env}
        return AxisChoice(self.args + other.args, other.nproc or self.nproc, env, other.resume or self.resume)

    def __str__(self) -> str:
        parts = [counted(self.nproc, "rank")] if self.nproc else []
        parts.append(shlex.join([*(f"{name}={value}" for name, value in self.env.items()), *self.args]))
        if self.resume:
            ranks = f" on {counted(self.resume.nproc, 'rank')}" if self.resume.nproc else ""
            parts.append(f"resumed{ranks}" + (f" with {shlex.join(self.resume.args)}" if self.resume.args else ""))
        return self.name or ", ".join(filter(None, parts))


class Axis(NamedTuple):
    name: str
    choices: tuple[AxisChoice, ...]

    def label(self, index: int) -> str:
        first = self.choices[0]
        return str(self.choices[index]) or (f"not {first}" if str(first) else "default")


@dataclass(frozen=True)
class Acceptance:
    """Findings that do not fail the check. `kind`, `cause` and `name` are globs."""

    choices: Pattern
    reason: str
    kind: str = "*"
    cause: str = "*"
    name: str = "*"

    def covers(self, combination: Combination, finding: TrainingFinding) -> bool:
        asked = (finding.kind, self.kind), (finding.cause, self.cause), (finding.name or "", self.name)
        return matches(self.choices, combination) and all(
            text == glob or fnmatchcase(text, glob) for text, glob in asked
        )


@dataclass(frozen=True)
class Grid:
    folder: Path
    """Where the script starts."""
    line: str | tuple[str, ...]
    """A launch line, or its words."""
    common: AxisChoice
    """What every run has, under its choices."""
    axes: tuple[Axis, ...]
    excluded: tuple[Pattern, ...] = ()
    accepted: tuple[Acceptance, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those of `compare`, by their names in Python."""

    @property
    def reference(self) -> Combination:
        return (0,) * len(self.axes)

    def allows(self, combination: Combination) -> bool:
        return not any(matches(pattern, combination) for pattern in self.excluded)

    def merged(self, combination: Combination) -> AxisChoice:
        """A combination's choices as one, in the order of the axes."""
        whole = AxisChoice()
        for axis, index in zip(self.axes, combination):
            whole |= axis.choices[index]
        return whole

    def resumes(self, combination: Combination) -> bool:
        return any(axis.choices[index].resume for axis, index in zip(self.axes, combination))

    def named(self, combination: Combination) -> dict[str, int]:
        return {self.axes[axis].name: index for axis, index in chosen(combination).items()}

    def title(self, combination: Combination) -> str:
        """`ranks[1] (2 ranks), recompute[1] (--recompute)`."""
        choices = [(self.axes[axis], index) for axis, index in chosen(combination).items()]
        titles = (f"{axis.name}[{index}] ({axis.label(index)})" for axis, index in choices)
        return ", ".join(titles) or "the reference against itself"
