"""Planting a fault in torch or in the model, and finding the first case that reports it."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest

from refshard_sim.conformance import sweep
from refshard_sim.conformance.areas import get_area
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.runner import DEFAULT_CASES, installed_release
from refshard_sim.conformance.worlds import DEFAULT_WORLDS, Worlds, call_by_name
from refshard_sim.ranks import shared_pool


@dataclass(frozen=True)
class Fault:
    """Replaces `target`, a `module:attribute`, with `change(original)`. A target in torch is patched on each rank."""

    target: str
    change: Callable | None

    @property
    def is_in_torch(self):
        return self.target.startswith("torch")

    @contextlib.contextmanager
    def planted(self):
        module, _, path = self.target.partition(":")
        parent, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{parent}")
        with pytest.MonkeyPatch.context() as patch:
            if self.change is None:
                patch.delattr(owner, name)
            else:
                patch.setattr(owner, name, self.change(getattr(owner, name)))
            yield


def result(target, change):
    """The function's result goes through `change`."""
    return Fault(target, lambda original: lambda *args, **kwargs: change(original(*args, **kwargs)))


def arguments(target, change):
    """The function's positional arguments go through `change`."""
    return Fault(target, lambda original: lambda *args, **kwargs: original(*change(*args), **kwargs))


def around(target, wrapper):
    """The function becomes `wrapper(original, ...)`."""
    return Fault(target, lambda original: lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def replaced(target, value):
    return Fault(target, lambda original: value)


def removed(target):
    return Fault(target, None)


def call_with_fault(fault, name, *args):
    with fault.planted() if fault else contextlib.nullcontext():
        return call_by_name(name, *args)


class FaultyWorlds(Worlds):
    """This process's warm ranks, with a fault in their torch if one is given."""

    def __init__(self, fault=None, ranks="cpu"):
        super().__init__()
        self.fault, self._ranks = fault, ranks

    @property
    def on_gpus(self):
        return FaultyWorlds(self.fault, "stand-in")

    def run(self, world_size, name, args, timeout):
        return shared_pool(world_size, self._ranks).run(call_with_fault, self.fault, name, *args, timeout=timeout)


def check_with(fault, area, case):
    """One case's `Check`, with the fault planted, or none."""
    in_torch = fault if fault and fault.is_in_torch else None
    with fault.planted() if fault and not in_torch else contextlib.nullcontext():
        return sweep.run_case(get_area(area), case, FaultyWorlds(in_torch), installed_release())


@functools.cache
def default_cases(area, worlds=DEFAULT_WORLDS, seed=0):
    """The cases that `refshard conform` runs with no options, in order. They do not depend on any verdict."""
    cases = []

    def note(area, case, worlds, release):
        cases.append(case)
        return Check(worlds, area.world_size(case), release, ())

    with mock.patch.object(sweep, "run_case", note):
        sweep.Sweep(get_area(area), DEFAULT_CASES, Worlds(), installed_release(), lambda: None).run(worlds, seed)
    return cases


def first_divergence(fault, area, inside=None):
    """The number of the first default case that diverges, and its check; or None.

    With `inside`, a ledger id, the fault acts only on the cases that the entry matches.
    """
    for number, case in enumerate(default_cases(area), 1):
        if inside is None or inside in [each.id for each in get_area(area).defects(case, installed_release())]:
            check = check_with(fault, area, case)
            if check.verdict == "diverged":
                return number, check
    return None
