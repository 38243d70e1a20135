"""A reported bug, the two releases that bracket it, and how to see it without `compare`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
DRIVERS = HERE / "drivers"
"""Scripts that call the libraries as their users do. They know nothing of refshard."""

OPTIONAL = ("deepspeed", "megatron", "transformers", "peft", "trl", "datasets", "tensorboard", "pandas", "triton")
"""What libraries import if they find it. That takes time, and an old release may not know the new one."""

Shown = Mapping[str, list[list[float]]]
"""What a driver printed in lines such as `rank 1 weights: 0.5 -2e-3`: for each label, each rank's numbers."""
Symptom = Callable[[Shown, Shown], bool]
"""Whether the faulty release's numbers, and then the fixed one's if there is one, are as the report says."""


@dataclass(frozen=True)
class Bug:
    report: str
    """The URL of the issue or of its fix."""
    fault: str
    """One line for the table."""
    package: str
    faulty: str
    fixed: str | None
    """None if no release has a fix. Such a bug is run, and is not part of the score."""
    driver: str
    symptom: Symptom
    causes: tuple[str, ...]
    """The causes of a finding that would be true of this fault."""
    args: str = ""
    nproc: int = 2
    reference_args: str | None = None
    reference_nproc: int = 1
    resume_args: str | None = None
    companions: tuple[str, ...] = ()
    """What both releases need besides the base environment, or in place of its version, as `name==version`."""
    absent: tuple[str, ...] = ()
    """Modules of the base environment to hide, since the release would load them if it found them."""
    environment: Mapping[str, str] = field(default_factory=dict)
    miss: str = ""
    """Why it is not found, if it is not."""

    def pins(self, release: str) -> tuple[str, ...]:
        """Torch is that of the base environment."""
        return self.companions if self.package == "torch" else (f"{self.package}=={release}", *self.companions)

    @property
    def second_args(self) -> str | None:
        """Those of a second launch, among the first one's files, where the symptom is how the two differ."""
        if self.resume_args is not None:
            return f"{self.args} {self.resume_args}"
        return None if self.fixed else self.reference_args

    @property
    def flags(self) -> list[str]:
        """All that `compare` is told: the plan of each run."""
        if self.resume_args is not None:
            return [f"--nproc={self.nproc}", "--resume", f"--resume-args={self.resume_args}"]
        flags = [f"--nproc={self.nproc}", f"--reference-nproc={self.reference_nproc}"]
        return flags if self.reference_args is None else [*flags, f"--reference-args={self.reference_args}"]


def all_but(*needed: str) -> tuple[str, ...]:
    """For `absent`."""
    return tuple(name for name in OPTIONAL if name not in needed)


def collect(table: str) -> dict:
    """Join one table of every file in `libraries/`: `BUGS` by name, or `LEADS`, the unconfirmed reports by URL."""
    joined = {}
    for path in sorted((HERE / "libraries").glob("*.py")):
        entries = getattr(importlib.import_module(f"tests.real_bugs.libraries.{path.stem}"), table, {})
        if repeated := joined.keys() & entries.keys():
            raise ValueError(f"{path.name} repeats {', '.join(sorted(repeated))}")
        joined |= entries
    return joined


def are_close(first, second, tolerance: float = 1e-4) -> bool:
    """In the 2-norm. NaN is close to nothing."""
    first, second = np.asarray(first), np.asarray(second)
    return first.shape == second.shape and bool(np.linalg.norm(first - second) <= tolerance * np.linalg.norm(second))


def ranks_agree(shown: Shown, label: str) -> bool:
    return all(are_close(numbers, shown[label][0], 1e-7) for numbers in shown[label])


def ranks_part(label: str) -> Symptom:
    """The ranks have the same numbers only in the fixed release."""
    return lambda faulty, fixed: not ranks_agree(faulty, label) and ranks_agree(fixed, label)


def ranks_coincide(label: str) -> Symptom:
    """The ranks have the same numbers only in the faulty release."""
    return lambda faulty, fixed: ranks_agree(faulty, label) and not ranks_agree(fixed, label)


def ranks_overlap(label: str) -> Symptom:
    """Some number is on two ranks only in the faulty release."""

    def overlap(shown: Shown) -> bool:
        return sum(len(set(numbers)) for numbers in shown[label]) > len(set().union(*shown[label]))

    return lambda faulty, fixed: overlap(faulty) and not overlap(fixed)


def is_scaled(label: str, factor: float, tolerance: float = 1e-4) -> Symptom:
    """The faulty release's numbers are the fixed one's times `factor`."""
    return lambda faulty, fixed: (
        bool(np.any(fixed[label])) and are_close(faulty[label], factor * np.array(fixed[label]), tolerance)
    )


def second_launch_parts(label: str) -> Symptom:
    """Only in the faulty release are the second launch's numbers not the last of the first's."""

    def parts(shown: Shown) -> bool:
        first, second = shown[label][0], shown[f"second {label}"][0]
        return not are_close(second, first[-len(second) :])

    return lambda faulty, fixed: parts(faulty) and not (fixed and parts(fixed))


def is_a_race(label: str) -> Symptom:
    """A race has no symptom on the stand-in, which runs each op at once. Both releases must give the same numbers."""
    return lambda faulty, fixed: bool(np.any(fixed[label])) and are_close(faulty[label], fixed[label], 1e-2)


def differs(label: str, tolerance: float = 1e-3) -> Symptom:
    """For a report that says no more than that these numbers are wrong."""
    return lambda faulty, fixed: (
        bool(np.isfinite(fixed[label]).all()) and not are_close(faulty[label], fixed[label], tolerance)
    )
