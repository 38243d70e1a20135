"""The backward of `redistribute`, `from_locals` and `to_local`: each runs its plan from `redistribute.backward`."""

from collections.abc import Sequence

import numpy as np

from refshard.arrays.derivatives.registry import BACKWARDS, derivative
from refshard.arrays.dist_array import DistArray, on_one_rank
from refshard.arrays.graph import Node
from refshard.arrays.shards import checked_shards
from refshard.arrays.tracing import record
from refshard.cases.ops import Conversion
from refshard.errors import InputError
from refshard.execution.steps import run_steps
from refshard.redistribute.backward import BackwardPlan, plan_backward, plan_from_local_backward


def _run(plan: BackwardPlan, grad: DistArray) -> DistArray:
    record(plan.case.call, (plan,))
    shards = run_steps(plan.steps, {rank: grad.local(rank) for rank in grad.mesh.members})
    return DistArray(plan.dst, shards, grad.topology, grad.torch)


@derivative(Conversion.REDISTRIBUTE)
def _redistribute(node: Node, grad: DistArray, at: int) -> DistArray:
    src, dst = node.args[0].layout, node.result.layout
    return _run(plan_backward(src, dst, grad.layout, dtype=grad.dtype, torch=node.result.torch, **node.kwargs), grad)


def _from_locals(node: Node, grads: Sequence[DistArray | None], ranks: Sequence[int]) -> dict[int, DistArray]:
    grad, whole = grads[0], node.result
    assert grad is not None
    plan = plan_from_local_backward(
        whole.layout, grad.layout, dtype=grad.dtype, topology=whole.topology, torch=whole.torch, **node.kwargs
    )
    moved = _run(plan, grad)
    return {rank: on_one_rank(moved, rank, node.args[rank].mesh) for rank in ranks}


def _to_local(node: Node, grads: Sequence[DistArray | None], positions: Sequence[int]) -> dict[int, DistArray]:
    whole, plan = node.args[0], node.kwargs["plan"]
    shards = {
        rank: np.zeros_like(whole.local(rank)) if grad is None else grad.full()
        for rank, grad in zip(whole.mesh.members, grads)
    }
    try:
        held = checked_shards(shards, plan.src)
    except InputError as error:
        raise InputError(
            f"the local gradients of {whole!r} do not fit grad_placements: {error} "
            "Torch does not check this, and goes on with a wrong gradient."
        ) from None
    return {0: _run(plan, DistArray(plan.src, held, whole.topology, whole.torch))}


BACKWARDS.update({Conversion.FROM_LOCAL: _from_locals, Conversion.TO_LOCAL: _to_local})
