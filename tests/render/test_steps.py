"""A step's picture shows the buffers that running the step really hands to its collective and gets back."""

import numpy as np
from hypothesis import given, settings

from refshard.execution.steps import run_step
from refshard.execution.transport import InProcess
from refshard.layout.meaning import shard_of
from refshard.redistribute.traffic import step_traffic
from refshard.render.bands import BandKind
from refshard.render.scene import PAGE
from refshard.render.step_buffers import StepBuffers
from refshard.render.steps import redistribute_picture
from tests.render.plans import plans


class Recording(InProcess):
    def __init__(self):
        self.inputs, self.outputs = {}, {}

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if name not in ("all_gather", "all_to_all", "reduce_scatter", "all_reduce"):
            return found

        def recorded(group, buffers, *arguments):
            result = found(group, buffers, *arguments)
            self.inputs.update(buffers)
            self.outputs.update(result)
            return result

        return recorded


def as_drawn(buffer, numbered):
    """The array that a drawn buffer stands for, with zeros as padding."""
    with_zeros = np.pad(numbered, [(0, 1)] * numbered.ndim) if numbered.ndim else numbered
    indices = [
        [index if band.kind is BandKind.DATA else -1 for band in bands for index in range(band.start, band.stop)]
        for bands in buffer.dims
    ]
    assert tuple(map(len, indices)) == buffer.shape
    return with_zeros[np.ix_(*(np.array(each, int) for each in indices))]


@settings(max_examples=300)
@given(plans())
def test_drawn_buffers_are_the_executed_ones(plan):
    numbered = np.arange(1.0, plan.src.numel + 1).reshape(plan.src.shape)
    for step in plan.steps:
        transport, drawn, members = Recording(), StepBuffers(step, most=1000), step.src.mesh.members
        run_step(step, {rank: shard_of(numbered, step.src, rank) for rank in members}, transport)
        assert {rank for rank in members if drawn.has_buffers(rank)} == set(transport.inputs) - step.unmerged_ranks
        op, divisor = step.src.pending_reduction(step.mesh_dims) if step.before.is_partial() else ("max", 1)
        factor = step.group_size / divisor if op == "sum" else 1
        for rank in filter(drawn.has_buffers, members):
            assert np.array_equal(as_drawn(drawn.sent(rank), numbered), transport.inputs[rank])
            assert np.array_equal(as_drawn(drawn.received(rank), numbered) * factor, transport.outputs[rank])


@settings(max_examples=100)
@given(plans())
def test_the_traffic_matrix_adds_up_to_the_plans_bytes(plan):
    members = sorted(plan.src.mesh.members)
    for step, frame in zip(plan.steps, redistribute_picture(plan, PAGE, None).frames[1:], strict=True):
        traffic, matrix = step_traffic(step), np.zeros((len(members),) * 2, int)
        for grid in frame.sections[-1].grids:
            matrix[:] = [[int(cell.tip.partition(" ")[0].replace(",", "") or 0) for cell in row] for row in grid.cells]
        assert matrix.sum(axis=1).tolist() == traffic.sent[members].tolist()
        assert matrix.sum(axis=0).tolist() == traffic.received[members].tolist()
