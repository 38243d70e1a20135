"""Making a failing call smaller: fewer ranks, fewer placements, shorter dims and rounder values."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from refshard.cases.aten import AtenCall, Operand
from refshard.layout import Layout, Mesh, Replicate
from refshard_sim.conformance.op_db.drawing import placed
from refshard_sim.conformance.op_db.trial import Trial

MOST_CHECKS = 40


def shrink(trial: Trial, check: Callable[[AtenCall], Trial], still_fails: Callable[[Trial], bool]) -> Trial:
    """The smallest trial found that fails with the same kind of finding."""
    tried: set[object] = {_key(trial.call)}
    while len(tried) <= MOST_CHECKS:
        call = next((each for each in _smaller(trial.call) if _key(each) not in tried), None)
        if call is None:
            break
        tried.add(_key(call))
        smaller = check(call)
        if smaller.kind == trial.kind and still_fails(smaller):
            trial = smaller
    return trial


def _key(call: AtenCall) -> object:
    return repr((call, [each.values for each in call.operands]))


def _smaller(call: AtenCall) -> Iterator[AtenCall]:
    """Some are not valid on whole tensors. The oracle does not judge those, so they are passed over."""
    mesh, rows = call.mesh, [each.layout.placements for each in call.operands]
    yield call.map_operands(lambda each: dataclasses.replace(each, memory_order=None))
    for mesh_dim, size in enumerate(mesh.shape):
        for fewer in range(2, size + (mesh.ndim > 1)):
            yield placed(call, Mesh(fewer), [[row[mesh_dim]] for row in rows])
    for at, row in enumerate(rows):
        if any(each != Replicate() for each in row):
            texts = [str(each.layout) for each in call.operands]
            yield placed(call, mesh, [*texts[:at], [Replicate()] * mesh.ndim, *texts[at + 1 :]])
    for length in sorted({length for each in call.operands for length in each.layout.shape}, reverse=True):
        for shorter in sorted({each for each in (2, 3, length // 2) if 0 < each < length}):
            yield call.map_operands(lambda each, old=length, new=shorter: _cut(each, old, new))  # type: ignore[misc]
    yield call.map_operands(_rounded)


def _cut(operand: Operand, old: int, new: int) -> Operand:
    array = operand.array[tuple(slice(new if length == old else None) for length in operand.layout.shape)]
    layout = Layout(array.shape, operand.layout.mesh, str(operand.layout))
    return dataclasses.replace(operand, layout=layout, values=tuple(np.ravel(array).tolist()))


def _rounded(operand: Operand) -> Operand:
    if not operand.dtype.startswith("float"):
        return operand
    return dataclasses.replace(operand, values=tuple(np.round(operand.values).tolist()))
