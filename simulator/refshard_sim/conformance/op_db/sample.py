"""The area's part in `refshard conform`: a number of cases, each on real ranks, from all ops or from chosen ones."""

import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from refshard.cases.aten import AtenCall, TensorArgument
from refshard.defects.aten.verdicts import matching_names
from refshard.errors import InputError, UnavailableError
from refshard.layout import Layout, Mesh, Replicate
from refshard.releases import Release
from refshard.text import quoted, suggestion
from refshard_sim.conformance.check import Check
from refshard_sim.conformance.op_db.checking import ask, check_on_ranks
from refshard_sim.conformance.op_db.drawing import CLASSES, classes_of, placed
from refshard_sim.conformance.op_db.script import script_for
from refshard_sim.conformance.op_db.trial import CallStatus, CallTrial, Case, enter, explaining_defects
from refshard_sim.conformance.report import AreaReport, Divergence
from refshard_sim.conformance.worlds import JobWorlds, Worlds

WORLD_SIZES = (2, 3, 4, 6)
"""Most dims of the samples are 5 long, which these cut unevenly. The last two leave a shard empty."""
_LEAST_CASES_PER_OP = 4
_MOST_SHRUNK = 3
MOST_CHECKS = 40


def select_ops(worlds: Worlds, globs: Sequence[str]) -> list[str]:
    """The installed database's ops that the globs match, or all."""
    names: list[str] = ask(worlds, "bridge.op_db:op_names")
    for glob in globs:
        if not matching_names(glob, names):
            raise InputError(f"torch's op database has no op {quoted(glob)}. {suggestion(glob, names)}")
    return list(dict.fromkeys(name for glob in globs for name in matching_names(glob, names))) or names


def divergence_of(trial: CallTrial, worlds: Worlds, release: Release) -> Divergence:
    """An unexplained failure, shrunk on real ranks."""

    def is_unexplained(checked: CallTrial) -> bool:
        return checked.status is CallStatus.FAILS and not explaining_defects(checked, release)

    smallest = shrink(trial, lambda call: check_on_ranks(worlds, call), is_unexplained)
    check = Check(worlds, smallest.call.mesh.size, release, ())
    enter(smallest, check)
    return Divergence(repr(smallest.call), check.unexcused, script_for(smallest.call))


class Sample:
    """Runs exactly `count` cases. Ops take their turns in an order that the seed decides."""

    def __init__(
        self, globs: Sequence[str], count: int, worlds: Worlds, release: Release, advance: Callable[[], None]
    ) -> None:
        self.globs, self.count, self.worlds, self.release, self.advance = globs, count, worlds, release, advance
        self.report = AreaReport(dict.fromkeys(CLASSES, 0))
        self._shrunk: set[tuple[str, str]] = set()

    def run(self, asked_sizes: Sequence[int] | None, seed: int) -> AreaReport:
        world_sizes = self.worlds.sizes(asked_sizes or (None if isinstance(self.worlds, JobWorlds) else WORLD_SIZES))
        started = time.monotonic()
        try:
            for case in itertools.islice(self._cases(world_sizes, seed), self.count):
                self._check(case)
        except UnavailableError as error:
            self.report.skipped = str(error)
        self.report.seconds = round(time.monotonic() - started, 2)
        return self.report

    def _cases(self, world_sizes: Sequence[int], seed: int) -> Iterator[Case]:
        names = select_ops(self.worlds, self.globs)
        random.Random(seed).shuffle(names)
        obstacles: list[str] = []
        per_op = max(-(-self.count // len(names)), _LEAST_CASES_PER_OP)
        for turn in itertools.count():
            for name in list(names):
                cases = ask(
                    self.worlds, "conformance.op_db.planning:first_cases", name, seed + turn, world_sizes, per_op
                )
                if isinstance(cases, str):
                    names.remove(name)
                    obstacles.append(f"{name}, since {cases}")
                    self.report.unchecked.update([f"the op {obstacles[-1]}"] if self.globs else [])
                else:
                    yield from cases
            if not names:
                raise UnavailableError(f"there is no case of {obstacles[0]}")

    def _check(self, case: Case) -> None:
        trial = case if isinstance(case, CallTrial) else check_on_ranks(self.worlds, case)
        check = Check(self.worlds, trial.call.mesh.size, self.release, ())
        enter(trial, check)
        self.report.record(check, classes_of(trial.call))
        self.advance()
        cause = trial.call.family, trial.kind
        if check.unexcused and cause not in self._shrunk and len(self._shrunk) < _MOST_SHRUNK:
            self._shrunk.add(cause)
            self.report.divergences.append(divergence_of(trial, self.worlds, self.release))


def shrink(
    trial: CallTrial, check: Callable[[AtenCall], CallTrial], still_fails: Callable[[CallTrial], bool]
) -> CallTrial:
    """The smallest trial found that fails with the same kind of finding."""
    tried: set[object] = {_key(trial.call)}
    while len(tried) <= MOST_CHECKS:
        call = next((smaller for smaller in _smaller(trial.call) if _key(smaller) not in tried), None)
        if call is None:
            break
        tried.add(_key(call))
        smaller = check(call)
        if smaller.kind == trial.kind and still_fails(smaller):
            trial = smaller
    return trial


def _key(call: AtenCall) -> object:
    return repr((call, [operand.values for operand in call.operands]))


def _smaller(call: AtenCall) -> Iterator[AtenCall]:
    """Some are not valid on whole tensors. The oracle does not judge those, so they are passed over."""
    mesh, rows = call.mesh, [operand.layout.placements for operand in call.operands]
    yield call.map_operands(lambda operand: dataclasses.replace(operand, memory_order=None))
    for mesh_dim, size in enumerate(mesh.shape):
        for fewer in range(2, size + (mesh.ndim > 1)):
            yield placed(call, Mesh(fewer), [[row[mesh_dim]] for row in rows])
    for at, row in enumerate(rows):
        if any(placement != Replicate() for placement in row):
            texts = [str(operand.layout) for operand in call.operands]
            yield placed(call, mesh, [*texts[:at], [Replicate()] * mesh.ndim, *texts[at + 1 :]])
    for length in sorted({length for operand in call.operands for length in operand.layout.shape}, reverse=True):
        for shorter in sorted({fewer for fewer in (2, 3, length // 2) if 0 < fewer < length}):
            yield call.map_operands(lambda operand, old=length, new=shorter: _cut(operand, old, new))  # type: ignore[misc]
    yield call.map_operands(_rounded)


def _cut(operand: TensorArgument, old: int, new: int) -> TensorArgument:
    array = operand.array[tuple(slice(new if length == old else None) for length in operand.layout.shape)]
    layout = Layout(array.shape, operand.layout.mesh, str(operand.layout))
    return dataclasses.replace(operand, layout=layout, values=tuple(np.ravel(array).tolist()))


def _rounded(operand: TensorArgument) -> TensorArgument:
    if not operand.dtype.startswith("float"):
        return operand
    return dataclasses.replace(operand, values=tuple(np.round(operand.values).tolist()))
