"""The calls to try in the place of one that diverges."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from refshard.cases.aten import AtenCall, TensorArgument
from refshard.layout import Layout, Mesh, Replicate
from refshard_sim.conformance.op_db.drawing import placed


def simpler_calls(call: AtenCall) -> Iterator[AtenCall]:
    """Simpler calls to try in shrinking. Some are not valid on whole tensors, and the oracle passes those over."""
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
